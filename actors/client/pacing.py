"""Gives an ingress's streams turns to send, so that a new request's first token never waits behind a pile of events.

A stream that waits for its turn merges its tokens into one event.
"""

import asyncio
import time
from itertools import islice

# Serve queues events for its proxy without a bound, and tells nothing of their progress. This is well below what one
# proxy carries, which leaves it time for new requests.
PROXY_EVENTS_PER_S = 2500
_BURST_EVENTS = 32
_MIN_PAUSE_S = 0.002
# A new request takes about ten iterations of the event loop, and waits for this many events in each.
_EVENTS_IN_A_TURN = 2
# A busy loop drops the GIL often, and too briefly for another thread to wake. That thread can starve for a second.
_MAX_BUSY_S = 0.001
_GIL_HANDOVER_S = 50e-6


class Pacer:
    """Sets asyncio events in FIFO order, a few in each iteration of the loop.

    Where the loop itself writes to the sockets, streams thus send as fast as it can, and no faster. Anywhere else,
    `max_events_per_s` adds a token bucket.
    """

    def __init__(self, max_events_per_s: float | None = None) -> None:
        self._max_events_per_s, self._loop = max_events_per_s, asyncio.get_running_loop()
        self._waiting: dict[asyncio.Event, None] = {}
        self._credit: float = _BURST_EVENTS
        self._credited_s = self._last_turn_s = self._busy_since_s = 0.0
        self._is_scheduled = False

    def set_in_turn(self, event: asyncio.Event) -> None:
        if not event.is_set():
            self._waiting[event] = None
            if not self._is_scheduled:
                self._is_scheduled = True
                self._last_turn_s = self._busy_since_s = self._loop.time()
                self._loop.call_soon(self._release)

    def forget(self, event: asyncio.Event) -> None:
        self._waiting.pop(event, None)

    def _release(self) -> None:
        now_s = self._loop.time()
        if self._max_events_per_s:
            self._credit = min(_BURST_EVENTS, self._credit + (now_s - self._credited_s) * self._max_events_per_s)
            self._credited_s = now_s
            self._credit -= self._set(int(self._credit))
        else:
            if now_s - self._busy_since_s > _MAX_BUSY_S:
                # The loop's own timers cannot pause for less than a millisecond.
                time.sleep(_GIL_HANDOVER_S)
                self._busy_since_s = now_s
            # Other work can make iterations long. Streams then still get what a proxy would give them.
            num_due, self._last_turn_s = int((now_s - self._last_turn_s) * PROXY_EVENTS_PER_S), now_s
            self._set(min(max(_EVENTS_IN_A_TURN, num_due), _BURST_EVENTS))
        if not self._waiting:
            self._is_scheduled = False
        elif self._max_events_per_s:
            self._loop.call_later(_MIN_PAUSE_S, self._release)
        else:
            self._loop.call_soon(self._release)

    def _set(self, max_events: int) -> int:
        events = list(islice(self._waiting, max_events))
        for event in events:
            del self._waiting[event]
            event.set()
        return len(events)

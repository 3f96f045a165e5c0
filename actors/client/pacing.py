"""Rate-limits the events that an ingress streams.

Without a limit, events pile up in the ingress or in Serve's proxy, and a new request's first token waits behind them.
"""

import asyncio

# Well below what one proxy carries, which leaves it time for new requests.
EVENTS_PER_S = 2500
_BURST_EVENTS = 32
_MIN_PAUSE_S = 0.002


class Pacer:
    """A token bucket that sets asyncio events in FIFO order."""

    def __init__(self) -> None:
        self._waiting: dict[asyncio.Event, None] = {}
        self._credit: float = _BURST_EVENTS
        self._credited_s = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def set_in_turn(self, event: asyncio.Event) -> None:
        if not event.is_set():
            self._waiting[event] = None
            if self._timer is None:
                self._release()

    def forget(self, event: asyncio.Event) -> None:
        self._waiting.pop(event, None)

    def _release(self) -> None:
        loop = asyncio.get_running_loop()
        now_s = loop.time()
        self._credit = min(_BURST_EVENTS, self._credit + (now_s - self._credited_s) * EVENTS_PER_S)
        self._credited_s = now_s
        while self._waiting and self._credit >= 1:
            event = next(iter(self._waiting))
            del self._waiting[event]
            event.set()
            self._credit -= 1
        self._timer = loop.call_later(_MIN_PAUSE_S, self._release) if self._waiting else None

"""The order and the rate at which streams are woken."""

import asyncio

from outrider.actors.client import pacing


def test_a_burst_passes_at_once_and_the_rest_wait_in_order_for_credit(monkeypatch):
    async def scenario():
        loop, timers, now_s = asyncio.get_running_loop(), [], 100.0
        monkeypatch.setattr(loop, "time", lambda: now_s)
        monkeypatch.setattr(loop, "call_later", lambda _, release: timers.append(release) or release)
        pacer, events = pacing.Pacer(), [asyncio.Event() for _ in range(50)]

        def woken():
            return [index for index, event in enumerate(events) if event.is_set()]

        for event in [*events, events[32]]:
            pacer.set_in_turn(event)
        assert woken() == [*range(32)]
        pacer.forget(events[33])
        now_s += 3.5 / pacing.EVENTS_PER_S
        timers.pop()()
        assert woken() == [*range(33), 34, 35]
        now_s += 1
        timers.pop()()
        assert woken() == [*range(33), *range(34, 50)] and not timers

    asyncio.run(scenario())

"""The order and the rate at which streams are woken."""

import asyncio

import pytest

from outrider.actors.client import pacing


class FakeLoop:
    def __init__(self):
        self.now_s, self.ready, self.timers, self.sleeps = 100.0, [], [], []
        self.call_soon = self.ready.append

    def time(self):
        return self.now_s

    def call_later(self, _, callback):
        self.timers.append(callback)


@pytest.fixture
def loop(monkeypatch):
    loop = FakeLoop()
    monkeypatch.setattr(asyncio, "get_running_loop", lambda: loop)
    monkeypatch.setattr(pacing.time, "sleep", loop.sleeps.append)
    return loop


def queued(pacer, count):
    events = [asyncio.Event() for _ in range(count)]
    for event in events:
        pacer.set_in_turn(event)
    return events


def woken(events):
    return [index for index, event in enumerate(events) if event.is_set()]


def test_without_a_cap_each_iteration_of_the_loop_wakes_two_and_no_time_need_pass(loop):
    events = queued(pacer := pacing.Pacer(), 256)
    pacer.set_in_turn(events[0])
    assert woken(events) == []
    for count in range(2, 257, 2):
        loop.ready.pop()()
        assert woken(events) == [*range(count)]
    assert (loop.ready, loop.timers, loop.sleeps) == ([], [], [])


def test_a_stream_that_has_sent_goes_behind_those_that_wait(loop):
    events = queued(pacer := pacing.Pacer(), 4)
    loop.ready.pop()()
    events[0].clear()
    pacer.set_in_turn(events[0])
    loop.ready.pop()()
    assert woken(events) == [1, 2, 3]
    loop.ready.pop()()
    assert woken(events) == [0, 1, 2, 3] and not loop.ready


def test_long_iterations_get_longer_turns_up_to_a_bound(loop):
    events = queued(pacing.Pacer(), 256)
    loop.now_s += 10.5 / pacing.PROXY_EVENTS_PER_S
    loop.ready.pop()()
    assert len(woken(events)) == 10
    loop.now_s += 1
    loop.ready.pop()()
    assert len(woken(events)) == 10 + 32


def test_a_busy_loop_lets_other_threads_have_the_gil_each_millisecond(loop):
    loop.now_s += 60  # idle time does not count
    queued(pacing.Pacer(), 20)
    counts = []
    while loop.ready:
        loop.now_s += 0.0004
        loop.ready.pop()()
        counts.append(len(loop.sleeps))
    assert counts == [0, 0, 1, 1, 1, 2, 2, 2, 3, 3]


def test_under_a_cap_a_burst_passes_at_once_and_the_rest_wait_in_order_for_credit(loop):
    events = queued(pacer := pacing.Pacer(1000), 50)
    loop.ready.pop()()
    assert woken(events) == [*range(32)]
    pacer.forget(events[33])
    loop.now_s += 0.0035
    loop.timers.pop()()
    assert woken(events) == [*range(33), 34, 35]
    loop.now_s += 1
    loop.timers.pop()()
    assert woken(events) == [*range(33), *range(34, 50)]
    assert (loop.ready, loop.timers, loop.sleeps) == ([], [], [])

"""The real scheduler against a fake device that tracks what every KV slot holds."""

import random
from collections import deque
from dataclasses import replace
from types import SimpleNamespace

import pytest
from msgspec.structs import replace as changed

from outrider.engine.config.engine_config import EngineConfig, HeadSource, ModelSource
from outrider.engine.config.options import parse_options
from outrider.engine.config.parallel import SCHEDULER, TARGET, ActorId
from outrider.engine.messages import DECODING, Abort, Commit, Submit
from outrider.engine.requests.types import Request, Sampling
from outrider.engine.role import Epoch, RoleContext
from outrider.engine.scheduling.kv_cache.block_pool import BlockPool
from outrider.engine.scheduling.scheduler import Scheduler
from outrider.engine.supervision.board import StatusBoard
from outrider.models.heads.spec import HeadSpec
from tests.support.fake_device import BLOCK, CACHES, FakeDevice, expected_output, fake_block_head, fake_spec

MAX_LEN, EPOCH = 40, 5


def make_scheduler(spare_blocks=10, policy="fcfs", cache="full", **changes):
    speculation = {"method": "ngram", "num_speculative_tokens": 4, "enable_adaptive_verification": False}
    given = {"model": "m", "block_size": BLOCK, "max_num_seqs": 5, "scheduling_policy": policy}
    options = parse_options(given | {"speculative_config": speculation})
    config = EngineConfig(
        options, ModelSource(fake_spec(cache), None, MAX_LEN), None, "cpu", "float32", 16, 2, (), frozenset(), ""
    )
    plans = deque()

    def send(to, message):
        if to.role == TARGET:
            plans.append(message)

    config = replace(config, draft_method="ngram", **changes)
    scheduler = Scheduler(config, RoleContext(ActorId(SCHEDULER), send, StatusBoard()))
    scheduler.start(Epoch(EPOCH, config.cache.request_blocks(MAX_LEN) + spare_blocks))
    return scheduler, plans


@pytest.mark.parametrize("cache", CACHES)
def test_random_traffic_finishes_and_frees_every_block(cache):
    hits = [run_random_traffic(cache, seed) for seed in range(200)]
    assert sum(map(bool, hits)) > 100


def run_random_traffic(cache, seed):
    rng = random.Random(seed)
    limits = {"max_batch_rows": rng.choice([3, 8, 64]), "steps_in_flight": rng.choice([1, 2, 2])}
    spare_blocks = rng.choice([0, 4, 60])
    head = HeadSpec("", SimpleNamespace(max_positions=rng.choice([20, MAX_LEN])), num_stages=rng.choice([1, 6]))
    head = fake_block_head(head.blocks.max_positions, 4) if seed % 4 == 3 else head
    policy, num_priorities = ("fcfs", 1) if seed % 3 else ("priority", 3)
    scheduler, plans = make_scheduler(
        spare_blocks, policy, cache, **limits, head=HeadSource(head, None) if seed % 2 else None
    )
    device, commits, requests, aborted = FakeDevice(rng, scheduler.config), deque(), [], set()
    for turn in range(5000):
        if len(requests) < 20 and rng.random() < 0.3:
            prompt = [1] * rng.randrange(30) + rng.choices([1, 2], k=rng.randint(1, 6))
            max_len, depth = rng.randint(len(prompt) + 1, MAX_LEN), rng.randrange(5)
            priority = turn % num_priorities
            requests.append(Request(str(turn), prompt, max_len, Sampling(0), max_drafts=depth, priority=priority))
            scheduler.deliver(Submit(EPOCH, requests[-1], "client"))
        if requests and rng.random() < 0.02:
            victim = rng.choice(requests).request_id
            aborted.add(victim)
            scheduler.deliver(Abort(EPOCH, victim))
        if plans and rng.random() < 0.7:
            plan = plans.popleft()
            assert sum(entry.num_tokens + entry.max_drafts for entry in plan.entries) <= limits["max_batch_rows"]
            commits.append(device.run(plan))
        if commits and rng.random() < 0.7:
            scheduler.deliver(commits.popleft())
        scheduler.tick()
        if len(requests) == 20 and not plans and not commits:
            break
    for request in requests:
        assert request.request_id in aborted or device.outputs[request.request_id] == expected_output(request)
    assert scheduler._pool.num_available == scheduler._pool.num_blocks
    return scheduler._metrics.cache_hits._value.get()


def test_the_lowest_priority_is_admitted_first_and_preempted_last(monkeypatch):
    monkeypatch.setattr("tests.support.fake_device.STOP", -1)
    scheduler, plans = make_scheduler(2, "priority")
    device, joined = FakeDevice(random.Random(0), scheduler.config), []
    for priorities in ([9], [3, -1]):
        for priority in priorities:
            request = Request(str(priority), [priority % 7], MAX_LEN, Sampling(0), priority=priority)
            scheduler.deliver(Submit(EPOCH, request, "client"))
        scheduler.tick()
    while plans:
        joined += [new_request.request_id for new_request in plans[0].new_requests]
        scheduler.deliver(device.run(plans.popleft()))
        scheduler.tick()
    # The oldest gives way too, and comes back last.
    assert joined[:4] == ["9", "-1", "3", "3"] and joined[-1] == "9" and joined.count("-1") == 1


def test_a_choice_waits_for_its_siblings_prefill_and_holds_up_nobody():
    scheduler, plans = make_scheduler(200, max_batch_rows=512)
    first, other = Request("a", [1] * 100, 110, Sampling(0)), Request("b", [2], 9, Sampling(0))
    for request in (first, *(changed(first, request_id=f"a-{n}", follows="a") for n in (1, 2)), other):
        scheduler.deliver(Submit(EPOCH, request, "client"))
    scheduler.tick()
    assert [[each.request_id for each in plan.new_requests] for plan in plans] == [["a", "b"], []]
    # Without the first, another takes its place.
    scheduler.deliver(Abort(EPOCH, "a"))
    for step in range(3):
        scheduler.deliver(Commit(EPOCH, step, [[1] for _ in plans[step].entries], []))
        scheduler.tick()
    joined = [[(each.request_id, each.num_cached) for each in plan.new_requests] for plan in plans]
    assert joined[2:] == [[("a-1", 0)], [], [("a-2", 99 // BLOCK * BLOCK)]]


def cached_tokens_of(scheduler, plans, *prompts):
    """Serves them one after another."""
    device, num_cached = FakeDevice(random.Random(0), scheduler.config), []
    for number, prompt in enumerate(prompts):
        scheduler.deliver(Submit(EPOCH, Request(str(number), prompt, len(prompt) + 1, Sampling(0)), "client"))
        scheduler.tick()
        num_cached.append(plans[0].new_requests[0].num_cached)
        while plans:
            scheduler.deliver(device.run(plans.popleft()))
            scheduler.tick()
    return num_cached


def test_passed_windows_do_not_push_out_another_conversation():
    scheduler, plans = make_scheduler(6, cache="mixed", max_batch_rows=4)
    assert cached_tokens_of(scheduler, plans, [1] * 20, [2] * 38, [1] * 21) == [0, 0, 20]


def submit(scheduler, epoch=EPOCH):
    scheduler.deliver(Submit(epoch, Request("a", [1, 2], MAX_LEN, Sampling(0), max_drafts=4), "client"))
    scheduler.tick()


def test_the_second_step_is_planned_before_the_first_is_committed():
    scheduler, plans = make_scheduler()
    submit(scheduler)
    assert [(plan.max_drafts, plan.entries[0].start) for plan in plans] == [(0, 0), (4, DECODING)]


def test_a_message_of_another_epoch_is_dropped():
    scheduler, plans = make_scheduler()
    submit(scheduler, EPOCH - 1)
    assert not plans


def test_the_audit_finds_a_leak():
    pool = BlockPool(4)
    pool.allocate(1)
    with pytest.raises(RuntimeError, match="1 held"):
        pool.audit_idle()

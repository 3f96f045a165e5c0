"""What hangs other engines' pipelines, and how the watchdog names a stage."""

import threading
import time

import pytest

from outrider.engine.config.parallel import TARGET, VERIFIER, ActorId
from outrider.engine.execution.progress_feed import PendingProgress
from outrider.engine.messages import DrafterLost
from outrider.engine.supervision.faults import Fault
from outrider.engine.supervision.watchdog import Watchdog
from outrider.kernels.trace import Phase
from tests.parallel.test_lockstep import sampled
from tests.support.checkpoints import POISON, encode, save_random, save_scripted
from tests.support.engines import make_llm, random_prompt, tokens_of
from tests.support.servers import wait_until
from tests.support.threaded import EPOCH, Alarm, ids_of, layout, threaded

BATCH = [[seed + 1] for seed in range(6)], [sampled(seed, 60) for seed in range(6)]


@pytest.fixture(scope="module")
def three_layers(tmp_path_factory):
    return save_random(tmp_path_factory.mktemp("three"), num_hidden_layers=3)


def rank_of(engine, rank):
    return engine.roles[engine.config.layout.actor_id_of(rank)]


def test_steps_with_and_without_drafts_follow_each_other(trained):
    batch = [[5], [6], [7], [8]], [sampled(seed, 10 + 5 * seed, depth=(0, 3, 0, 1)[seed]) for seed in range(4)]
    with threaded(trained[0], "mtp", **layout(pp=2)) as engine:
        assert ids_of(engine.generate(*batch)) == tokens_of(make_llm(trained[0]).generate(*batch))
    assert {0, 1, 3} <= {plan.max_drafts for plan in engine.plans}


def test_a_request_index_is_not_given_its_last_owners_progress(trained):
    with threaded(trained[0], "mtp", max_num_seqs=2, **layout(pp=2)) as engine:
        for number in range(4):
            doomed = engine.submit(random_prompt(9, number), sampled(0, 100), 0)
            engine.run_until(lambda: len(engine.outputs[doomed]) > number)  # noqa: B023
            engine.abort(doomed, 0)
        batch = BATCH[0], [sampled(seed, 2 + seed) for seed in range(6)]
        assert ids_of(engine.generate(*batch)) == tokens_of(make_llm(trained[0]).generate(*batch))
        assert engine.metrics()["request_success/abort"] == 4


def test_a_request_whose_sampling_fails_leaves_the_others_whole(tmp_path):
    scripted = save_scripted(tmp_path, num_hidden_layers=2)
    prompts, params = [encode(">one"), encode(POISON), encode(">one two")], [sampled(0, 8, temperature=0)] * 3
    with threaded(scripted, "ngram", **layout(pp=2)) as engine:
        first, failed, last = engine.generate(prompts, params)
    assert failed.finish_reason == "error"
    assert ids_of([first, last]) == tokens_of(make_llm(scripted).generate(prompts[::2], params[::2]))


def test_a_slow_stage_gets_no_buffer_that_a_later_step_has_written(three_layers):
    """A prompt's chunks follow each other at once, and all leave a stage from one buffer."""
    batch = [random_prompt(100), [5]], [sampled(0, 6), sampled(1, 12)]
    with threaded(three_layers, max_num_batched_tokens=16, **layout(pp=3)) as engine:
        link = rank_of(engine, 2)._parallel._previous_stage
        receive = link.receive
        link.receive = lambda out: time.sleep(0.05) or receive(out)
        assert ids_of(engine.generate(*batch)) == tokens_of(make_llm(three_layers).generate(*batch))
    assert max(plan.overlap for plan in engine.plans) == 2


def test_the_last_stage_begins_no_step_whose_drafts_it_has_yet_to_share(trained, monkeypatch):
    """On a GPU, a compile could then block its host behind a receive, for which the first stage needs those drafts."""
    is_drafted = threading.Event()
    monkeypatch.setattr(PendingProgress, "is_ready", lambda _: is_drafted.is_set())
    with threaded(trained[0], "mtp", **layout(pp=2)) as engine:
        request_id, last = engine.submit([5], sampled(0), 0), rank_of(engine, 1)
        engine.run_until(lambda: last._plans and last._plans[0].header.step == 1)
        ticks = last.board.read().words.copy()
        engine.run_until(lambda: (last.board.read().words - ticks).max() > 20)
        assert [rank_of(engine, rank).board.read().position.step for rank in (0, 1)] == [0, 0]
        is_drafted.set()
        assert ids_of(engine.finish([request_id])) == tokens_of(make_llm(trained[0]).generate([5], sampled(0)))


def test_the_first_stage_uploads_a_steps_tables_while_it_awaits_the_tokens(trained, monkeypatch):
    is_drafted = threading.Event()
    monkeypatch.setattr(PendingProgress, "is_ready", lambda _: is_drafted.is_set())
    with threaded(trained[0], "mtp", block_size=4, **layout(pp=2)) as engine:
        request_id, first = engine.submit([5, 6, 7], sampled(0), 0), rank_of(engine, 0)
        engine.run_until(lambda: first._staged)
        assert first._staged.header.step == first.num_launched == 1
        is_drafted.set()
        outputs = engine.finish([request_id])
    assert ids_of(outputs) == tokens_of(make_llm(trained[0]).generate([5, 6, 7], sampled(0)))


def test_steps_go_on_when_the_draft_actor_is_lost(tiny):
    with threaded(tiny, "ngram", **layout(pp=2)) as engine:
        ids = [engine.submit(*each, 0) for each in zip(*BATCH, strict=True)]
        engine.run_until(lambda: engine.outputs[ids[-1]])
        for actor_id, role in engine.roles.items():
            if actor_id.role == "draft":
                role.receive = lambda _: None
            else:
                engine.mail[actor_id].put(DrafterLost(EPOCH))
        assert ids_of(engine.finish(ids)) == tokens_of(make_llm(tiny).generate(*BATCH))


@pytest.mark.parametrize(
    ("sizes", "fault", "sentence"),
    [
        (
            layout(pp=3),
            {"rank": 0},
            r"^rank 0 \(stage 0\) stalled in the forward pass of step 9; ranks 1, 2 wait in the receive from the stage",
        ),
        (layout(pp=3), {"rank": 1}, r"^rank 1 \(stage 1\) stalled in the forward pass of step 9; rank 0 .* the send"),
        (layout(pp=3), {"rank": 2, "phase": "verify"}, r"^rank 2 \(stage 2\) stalled in verification of step 9"),
        (layout(tp=2, pp=2), {"rank": 1}, r"^rank 1 \(stage 0\) stalled in the forward pass of step 9"),
        (layout(tp=2, pp=2), {"rank": 3}, r"^rank 3 \(stage 1\) stalled in the forward pass of step 9"),
    ],
    ids=["first", "middle", "last", "beside the first leader", "beside the last"],
)
def test_the_stage_that_stalls_is_named(three_layers, sizes, fault, sentence):
    with threaded(three_layers, timeout_s=2, **sizes) as engine:
        rank_of(engine, fault["rank"]).faults.armed.append(Fault(kind="stall", step=9, seconds=3.5, **fault))
        with pytest.raises(Alarm, match=sentence):
            engine.generate(*BATCH)


def test_requests_that_enter_earlier_stages_do_not_put_off_the_alarm(three_layers):
    """On the watchdog's own clock. The second request's step gets as far as the second stage."""
    with threaded(three_layers, **layout(pp=3)) as engine:
        rank_of(engine, 2).faults.armed.append(Fault(kind="stall", rank=2, step=0, phase="verify", seconds=5))
        watchdog = Watchdog(engine.config.layout, 1.5, 120)

        def check_after(step, now_s):
            engine.submit([5], sampled(step), 0)
            engine.run_until(lambda: rank_of(engine, 0).board.read().steps_ended > step)
            engine.run_until(lambda: rank_of(engine, 2).board.read().position.phase == Phase.VERIFY)
            engine.run_until(lambda: rank_of(engine, 1).board.read().steps_ended > 0)
            return watchdog.check(engine.snapshots(), now_s)

        assert not check_after(0, 0) and not check_after(1, 1)
        findings = [watchdog.check(engine.snapshots(), now_s) for now_s in (1.6, 1.7)]
    assert findings[-1] and findings[-1].summary.startswith("rank 2 (stage 2) stalled in verification of step 0")


def test_a_last_stage_that_keeps_its_progress_is_named_and_not_those_that_await_it(three_layers, monkeypatch):
    monkeypatch.setattr(PendingProgress, "is_ready", lambda _: False)
    sentence = r"^rank 2 \(stage 2\) stalled before step 1"
    with threaded(three_layers, timeout_s=2, **layout(pp=3)) as engine, pytest.raises(Alarm, match=sentence):
        engine.generate([[5]], [sampled(0)])


def test_a_step_with_a_wrong_tag_on_an_earlier_link_is_not_committed(three_layers):
    with threaded(three_layers, **layout(pp=3)) as engine:
        trace, verifier = rank_of(engine, 0)._trace, engine.roles[ActorId(VERIFIER)]
        enter = trace.enter
        trace.enter = lambda step, phase: enter(step + (step == 3), phase)
        request_id = engine.submit([5], sampled(0), 0)
        wait_until(lambda: verifier.board.read().error, 60, "the verifier to refuse a step")
        assert engine.roles[ActorId(TARGET)]._trace.saw_mismatch
    assert "step 3 was not committed" in verifier.board.read().error
    engine.take_outputs()
    assert sum(len(each.token_ids) for each in engine.outputs[request_id]) == 3

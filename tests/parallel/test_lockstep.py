"""What hangs other engines under DP+EP+MTP. After each case, the next request to every group must finish too."""

import threading
from functools import cache

import pytest
import torch

from outrider.engine import SamplingParams
from outrider.engine.config.parallel import DRAFT, TARGET, VERIFIER, ActorId
from outrider.engine.drafting.ngram import NgramDrafter
from outrider.engine.drafting.role import DraftRole
from outrider.engine.execution import target
from outrider.engine.execution.wait_budget import SilenceTimer, WaitBudget
from outrider.engine.supervision.faults import Fault
from outrider.engine.verification import compiler, constraint, masker
from outrider.models.layers.vocabulary import LMHead
from tests.support.engines import GRAMMARS, generate_counted, imitate_graphs, make_llm, random_prompt, tokens_of
from tests.support.servers import wait_until
from tests.support.threaded import SYMMETRIC, Alarm, ids_of, layout, threaded

LAYOUTS = {"dp2": layout(1, 2, True), "dp2-tp2": layout(2, 2, True)}
WITH_BACKENDS = LAYOUTS | {"dp2-tp2-symmetric": layout(2, 2, True) | SYMMETRIC}


def sampled(seed, max_tokens=12, depth=None, **fields):
    speculation = {"max_draft_tokens": depth}
    return SamplingParams(seed=seed, max_tokens=max_tokens, ignore_eos=True, speculation=speculation, **fields)


@pytest.fixture(scope="module")
def plain(trained):
    return make_llm(trained[0], device="cpu")


@pytest.fixture(scope="module")
def check(trained, plain):
    """Holds an engine against plain decoding, and its acceptance against one rank's. Returns its metrics' rise."""
    one_rank = cache(lambda head: make_llm(trained[0], head, device="cpu"))

    def run(engine, prompts, params, dp_ranks):
        before = engine.metrics()
        assert ids_of(engine.generate(prompts, params, dp_ranks)) == tokens_of(plain.generate(prompts, params))
        risen = engine.metrics() - before
        _, alone = generate_counted(one_rank(engine.config.speculation.model or "mtp"), prompts, params)
        assert risen["accepted_tokens"] == alone["accepted_tokens"]
        return risen

    return run


@pytest.fixture(
    scope="module", params=[*(f"mtp {name}" for name in WITH_BACKENDS), *(f"dspark {name}" for name in LAYOUTS)]
)
def running(request, trained, drafter_for_trained):
    head, name = request.param.split()
    with threaded(trained[0], drafter_for_trained(head), max_num_seqs=32, **WITH_BACKENDS[name]) as engine:
        yield engine


@pytest.fixture
def engine(running, check):
    running.headers.clear()
    yield running
    check(running, [[5], [6]], [sampled(1, 4)] * 2, [0, 1])


@pytest.mark.parametrize("dp_rank", [0, 1])
def test_an_idle_group_runs_every_draft_pass(engine, check, dp_rank):
    risen = check(engine, [random_prompt(9)], [sampled(0, 20)], [dp_rank])
    parallel = engine.config.layout
    planned = sum(header.head_passes for header in engine.headers)
    for rank in range(parallel.num_ranks):
        assert risen[f"rank_draft_passes_begun/{rank}"] == risen[f"rank_draft_passes_ended/{rank}"] == planned > 0
        is_busy = parallel.actor_id_of(rank).dp_rank == dp_rank
        assert risen[f"rank_accepted_tokens/{rank}"] == risen["accepted_tokens"] * is_busy
        assert risen[f"rank_draft_tokens/{rank}"] == risen["draft_tokens"] * is_busy


def test_one_groups_request_reaches_the_context_limit(engine, check):
    check(engine, [random_prompt(124), [7]], [sampled(0, 50), sampled(1, 24)], [0, 1])


def test_batch_1_at_depth_3_beside_batch_32_at_depths_0_and_1(engine, check):
    params = [sampled(0, 8), *(sampled(seed, 14, depth=seed % 2) for seed in range(32))]
    check(engine, [random_prompt(2, seed) for seed in range(33)], params, [0] + [1] * 32)
    assert set(map(engine.config.num_draft_passes, (1, 3))) <= {header.head_passes for header in engine.headers}


def test_greedy_beside_sampled_with_penalties_and_logprobs(engine, check):
    params = [sampled(0, temperature=0), sampled(1, top_p=0.8, frequency_penalty=1, logprobs=2, prompt_logprobs=1)]
    check(engine, [[5, 6], [7, 8, 9]], params, [0, 1])


def test_prefill_beside_decode(engine, check, plain):
    decoding = engine.submit([3], sampled(5, 60), 0)
    engine.run_until(lambda: engine.outputs[decoding])
    prompts, params = [random_prompt(110, 50 + seed) for seed in range(4)], [sampled(2, 3)] * 4
    assert ids_of(engine.generate(prompts, params, [1] * 4)) == tokens_of(plain.generate(prompts, params))
    assert ids_of(engine.finish([decoding])) == tokens_of(plain.generate([3], sampled(5, 60)))
    assert {header.has_prefill for header in engine.headers} == {True, False}


def test_bursts_with_idle_gaps(engine, check):
    for burst, dp_ranks in enumerate([[0], [1, 1], [0, 1], [1]]):
        check(engine, [[burst + 1]] * len(dp_ranks), [sampled(burst, 1 + 2 * burst)] * len(dp_ranks), dp_ranks)


def test_aborts_and_a_slow_compile_land_between_steps(engine, plain, monkeypatch):
    may_compile = threading.Event()
    monkeypatch.setattr(compiler, "Constraint", lambda *args: may_compile.wait(60) and constraint.Constraint(*args))
    params = [sampled(3, 40), SamplingParams(seed=4, **GRAMMARS[0])]
    kept = [engine.submit([4], each, dp_rank) for dp_rank, each in enumerate(params)]
    for num_outputs in (0, 1, 2):
        doomed = engine.submit([8], sampled(0, 100), 1)
        engine.run_until(lambda: len(engine.outputs[doomed]) >= num_outputs)  # noqa: B023
        engine.abort(doomed, 1)
    may_compile.set()
    assert ids_of(engine.finish(kept)) == tokens_of(plain.generate([[4]] * 2, params))


def test_logits_that_differ_on_a_following_rank_change_nothing(engine, check, monkeypatch):
    if engine.config.layout.tp_size == 1:
        pytest.skip("no rank follows another")
    logits_of = LMHead.__call__

    def nudged(self, hidden):
        logits = logits_of(self, hidden)
        return logits if self._parallel.is_leader else logits + torch.randn_like(logits)

    monkeypatch.setattr(LMHead, "__call__", nudged)
    check(engine, [[5], [6]], [sampled(0, temperature=0), sampled(1)], [0, 1])


def test_late_masks_hold_up_no_other_group(engine, plain, monkeypatch):
    fill, is_released = masker.Masker.fill, threading.Event()
    monkeypatch.setattr(masker.Masker, "fill", lambda *args: is_released.wait(60) and fill(*args))
    params = SamplingParams(seed=4, **GRAMMARS[0])
    constrained = engine.submit([4, 5], params, 1)
    engine.run_until(lambda: engine.headers)
    assert ids_of(engine.generate([[3]], [sampled(0)], [0])) == tokens_of(plain.generate([3], sampled(0)))
    assert not engine.outputs[constrained]
    is_released.set()
    assert ids_of(engine.finish([constrained])) == tokens_of(plain.generate([4, 5], params))


def test_a_grammar_whose_masks_are_always_late_still_ends(trained, plain, monkeypatch):
    fill, params = (
        masker.fill_next_token_bitmask_par_with_draft_tokens,
        SamplingParams(seed=4, max_tokens=6, **GRAMMARS[0]),
    )
    expected = tokens_of(plain.generate([4], params))
    with threaded(trained[0], "mtp", **LAYOUTS["dp2"]) as engine:
        rank, verifier = engine.roles[ActorId(TARGET)], engine.roles[ActorId(VERIFIER)]

        def fill_late(*args):
            wait_until(lambda: rank._num_samplings > verifier._current.header.step, 60, "the step to go without masks")
            fill(*args)

        monkeypatch.setattr(masker, "fill_next_token_bitmask_par_with_draft_tokens", fill_late)
        assert ids_of(engine.generate([[4]], [params])) == expected
        assert len(engine.headers) > 6


def test_a_role_that_skipped_steps_to_catch_up_is_waited_for_again():
    budget = WaitBudget(lambda: 0.0, adapts=True)
    assert [budget.is_spent(step) for step in range(6)] == [False, False, True, True, True, True]
    budget.note_answer(0)
    assert budget.is_spent(6)
    budget.note_answer(6)
    assert not budget.is_spent(7)


def test_a_group_that_runs_alone_comes_to_wait_for_a_slow_drafter(trained, plain, monkeypatch):
    """On a fake clock, the drafter takes 7 s for each step. In each second, every other role gets a turn."""
    now_s, begin = 0, DraftRole._begin
    monkeypatch.setattr(target, "SilenceTimer", lambda _: SilenceTimer(lambda: now_s))
    llm = make_llm(trained[0], "ngram", device="cpu")
    inboxes, others = llm._engine._inboxes, [role for role in llm._engine.roles.values() if role.actor_id.role != DRAFT]

    def begin_slowly(drafter, plan):
        nonlocal now_s
        for _ in range(7):
            now_s += 1
            for role in others:
                while inboxes[role.actor_id]:
                    role.deliver(inboxes[role.actor_id].popleft())
                role.tick()
        return begin(drafter, plan)

    batch = ([[5, 6] * 4], [sampled(0, 110, temperature=0, allowed_token_ids=[5])])
    in_time = generate_counted(llm, *batch)[1]["accepted_tokens"]
    monkeypatch.setattr(DraftRole, "_begin", begin_slowly)
    results, risen = generate_counted(llm, *batch)
    assert tokens_of(results) == tokens_of(plain.generate(*batch))
    # Only the first few steps go without drafts.
    assert in_time - 10 < risen["accepted_tokens"] < in_time


@pytest.mark.parametrize("sizes", [*LAYOUTS.values(), layout(), layout(tp=2)], ids=[*LAYOUTS, "one rank", "tp2"])
def test_late_drafts_hold_up_no_group_and_come_back(trained, plain, monkeypatch, sizes):
    propose, is_released = NgramDrafter.propose, threading.Event()
    monkeypatch.setattr(NgramDrafter, "propose", lambda *args: is_released.wait(60) and propose(*args))
    batch = ([[5, 6] * 4] * 2, [sampled(0, temperature=0, allowed_token_ids=[5])] * 2)
    expected = tokens_of(plain.generate(*batch))
    with threaded(trained[0], "ngram", **sizes) as engine:
        assert ids_of(engine.generate(*batch)) == expected
        assert engine.metrics()["draft_tokens"] == 0
        is_released.set()

        def has_accepted():
            assert ids_of(engine.generate(*batch)) == expected
            return engine.metrics()["accepted_tokens"] > 0

        # No step waits for a drafter that is catching up, so a whole batch can pass before it has.
        wait_until(has_accepted, 60, "drafts to come back")


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("head", ["mtp", "dspark"])
def test_sizes_around_graph_buckets_with_a_full_pool(trained, drafter_for_trained, head, plain, monkeypatch, name):
    replayed = imitate_graphs(monkeypatch)
    prompts = [random_prompt(3 + 2 * seed, seed) for seed in range(8)]
    params = [sampled(seed, 8 + 4 * seed) for seed in range(8)]
    small = {"graph_sizes": (2, 4, 8, 16), "num_blocks": 20, "block_size": 4, "max_model_len": 64}
    with threaded(trained[0], drafter_for_trained(head), **small, **LAYOUTS[name]) as engine:
        outputs = engine.generate(prompts, params, [0, 0, 0, 1, 0, 0, 0, 0])
        assert ids_of(outputs) == tokens_of(plain.generate(prompts, params))
        assert engine.metrics()["num_preemptions"] > 0
        assert {4, 8, 16} <= {header.rows for header in engine.headers}
        assert {header.use_graph for header in engine.headers} == {True, False}
    assert replayed == {
        "forward",
        "verify",
        *(("fill", "first draft", "next draft") if head == "mtp" else ("context", "deferred context", "block")),
    }


@pytest.mark.parametrize("backends", [{}, SYMMETRIC], ids=["default", "symmetric"])
def test_a_pass_that_takes_several_exchanges(trained, check, monkeypatch, backends):
    for module in ("layers.experts", "parallel.symmetric"):
        monkeypatch.setattr(f"outrider.models.{module}.MAX_EXCHANGED_ROWS", 24)
    with threaded(trained[0], "mtp", **LAYOUTS["dp2-tp2"], **backends) as engine:
        check(engine, [random_prompt(41), random_prompt(15, 1)], [sampled(0, 5), sampled(1, 5)], [0, 1])


def test_long_prompts_stay_in_graphs_while_another_group_decodes(trained, plain, monkeypatch):
    imitate_graphs(monkeypatch)
    prompts, params = [random_prompt(110, 60 + seed) for seed in range(3)], [sampled(2, 3)] * 3
    with threaded(trained[0], "mtp", graph_sizes=(4, 16, 80), max_prefill_step_ms=1e6, **LAYOUTS["dp2"]) as engine:
        # Else the decoding could end before the prompts come.
        rank, are_submitted = engine.roles[ActorId(TARGET)], threading.Event()
        launch = rank._launch_forward
        rank._launch_forward = lambda plan: (plan.header.step < 4 or are_submitted.wait(60)) and launch(plan)
        decoding = engine.submit([3], sampled(5, 120), 0)
        engine.run_until(lambda: len(engine.outputs[decoding]) > 2)
        prefilling = [engine.submit(*each, 1) for each in zip(prompts, params, strict=True)]
        are_submitted.set()
        assert ids_of(engine.finish(prefilling)) == tokens_of(plain.generate(prompts, params))
        assert ids_of(engine.finish([decoding])) == tokens_of(plain.generate([3], sampled(5, 120)))
        assert max(header.max_query_len for header in engine.headers) == 80
        assert engine.metrics()["graph_steps"] == engine.metrics()["steps"]


@pytest.mark.parametrize("backends", [{}, SYMMETRIC], ids=["default", "symmetric"])
def test_a_skipped_pass_that_pairs_with_the_next_step_sends_no_token(trained, plain, monkeypatch, backends):
    imitate_graphs(monkeypatch)
    with threaded(trained[0], "mtp", graph_sizes=(8,), **LAYOUTS["dp2"], **backends) as engine:
        engine.roles[ActorId(TARGET, 1)].faults.armed.append(
            Fault(kind="skip_draft_pass", rank=1, step=2, draft_pass=3)
        )
        request_id, verifier = engine.submit([5], sampled(0, 40), 1), engine.roles[ActorId(VERIFIER, 1)]
        with pytest.raises(Alarm, match=r"^rank 1 ran 2 of 3 draft passes in step 2"):
            engine.finish([request_id])
        # The watchdog can be ahead of the verifier.
        wait_until(lambda: verifier.board.read().error, 60, "the verifier to refuse a step")
    assert "step 3 was not committed" in verifier.board.read().error
    engine.take_outputs()
    sent = [token for output in engine.outputs[request_id] for token in output.token_ids]
    assert len(engine.outputs[request_id]) == 3
    assert sent == tokens_of(plain.generate([5], sampled(0, 40)))[0][: len(sent)]


@pytest.mark.parametrize(
    ("name", "fault", "sentence"),
    [
        # Under TP this ends a process, so `tests/served/test_layouts.py` has that case.
        ("dp2", {"kind": "skip_draft_pass"}, r"^rank 1 ran 0 of 1 draft passes in step 2"),
        *(
            (name, {"kind": "stall", "seconds": 5, "phase": "draft"}, r"^rank 1 stalled in draft pass 1 of step 2")
            for name in LAYOUTS
        ),
    ],
)
@pytest.mark.slow_on_cpu(when=lambda name, **_: name != "dp2")
def test_a_block_is_one_pass_to_the_watchdog(trained, drafter_for_trained, name, fault, sentence):
    with threaded(trained[0], drafter_for_trained("dspark"), timeout_s=3, **LAYOUTS[name]) as engine:
        engine.roles[engine.config.layout.actor_id_of(1)].faults.armed.append(Fault(**fault, rank=1, step=2))
        with pytest.raises(Alarm, match=sentence):
            engine.generate([[5]], [sampled(0, 100)], [0])


def test_a_compiling_rank_is_not_taken_for_a_stuck_one(trained, check):
    with threaded(trained[0], "mtp", timeout_s=3, **LAYOUTS["dp2"]) as engine:
        faults = engine.roles[ActorId(TARGET, 1)].faults.armed
        faults.append(Fault(kind="compile", rank=1, seconds=5))
        check(engine, [[5]], [sampled(0)], [0])
        faults.append(Fault(kind="stall", rank=1, seconds=5, draft_pass=2))
        sentence = r"^rank 1 stalled in draft pass 2 of step \d+; rank 0 waits in the expert all-to-all of pass 2$"
        with pytest.raises(Alarm, match=sentence):
            engine.generate([[5]], [sampled(0)])

"""Pipeline stages give one rank's tokens, acceptance and states, with several batches in flight."""

from functools import cache

import pytest

from outrider.engine import SamplingParams
from outrider.engine.config.parallel import TARGET, ActorId
from outrider.engine.drafting.adaptive.planner import Planner
from outrider.engine.messages import PassTimes
from outrider.engine.scheduling.micro_batches import MicroBatches
from tests.capture.test_rows import flush
from tests.model.test_families import CHECKPOINTS
from tests.parallel.test_shards import assert_equals_one_rank, save
from tests.support.block_heads import save_speculators
from tests.support.captures import assert_captured, assert_same_records, capturing
from tests.support.checkpoints import save_random
from tests.support.engines import (
    GRAMMARS,
    OPTIONS,
    THINKING,
    generate_counted,
    imitate_graphs,
    make_llm,
    mixed_batch,
    option_batch,
    random_prompt,
    tokens_of,
)
from tests.support.gemma4 import VARIANTS, save_gemma4
from tests.support.heads import TAPS, save_random_eagle3, save_random_mtp
from tests.support.newer_families import NEWER, save_with_head
from tests.support.threaded import SYMMETRIC, ids_of, layout, threaded
from tests.transfer.test_handover import assert_equal_to_one_engine, lease, pair

LAYOUTS = {"pp2": layout(pp=2), "pp2-tp2": layout(tp=2, pp=2), "pp2-dp2-ep": layout(dp=2, ep=True, pp=2)}
IMPOSED = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 3}
CRAMPED = {"block_size": 4, "max_model_len": 72, "max_num_batched_tokens": 16}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def find(name):
        folder = tmp_path_factory.mktemp("staged")
        if name == "deepseek-mtp":
            return save_random_mtp(folder, num_hidden_layers=4)
        if name in VARIANTS:
            return save_gemma4(folder, name)
        return (save_with_head if name in NEWER else save)(name, folder)

    return find


def assert_accepts_as_one_rank(sizes, model, *drafter, batch=None, end=None, **options):
    batch = batch or mixed_batch(7, 16)
    results, alone = generate_counted(make_llm(model, *drafter, async_scheduling=False), *batch)
    with threaded(model, *drafter, **sizes, **options) as engine:
        assert [ids[:end] for ids in ids_of(engine.generate(*batch))] == [ids[:end] for ids in tokens_of(results)]
        assert engine.metrics()["accepted_tokens"] == alone["accepted_tokens"] > 0


@pytest.mark.parametrize("name", [*CHECKPOINTS, "experts", "unified"])
@pytest.mark.slow_on_cpu(
    when=lambda name: name not in ("llama-biases-tied", "gemma3", "olmo2", "glm-5", "qwen3-next", "experts")
)
def test_each_family_gives_one_ranks_logprobs(saved, name):
    assert_equals_one_rank(layout(pp=2), saved(name))


@pytest.mark.parametrize("head", ["mtp", "eagle3", "dspark", "ngram"])
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.slow_on_cpu(when=lambda name, head: name != "pp2" and head != "mtp")
def test_a_drafter_is_accepted_as_on_one_rank(trained, drafter_for_trained, name, head):
    """So the first stage has each rejection and draft, and the head on the last has the embedding and its `fc`."""
    assert_accepts_as_one_rank(LAYOUTS[name], trained[0], drafter_for_trained(head))


@pytest.mark.parametrize("name", ["deepseek-mtp", "nemotron"])
@pytest.mark.parametrize("sizes", [*LAYOUTS.values(), layout(pp=3)], ids=[*LAYOUTS, "pp3"])
@pytest.mark.slow_on_cpu(when=lambda name, sizes: sizes != layout(pp=3))
def test_mtp_gives_one_ranks_tokens_acceptance_and_captured_states(saved, name, sizes, tmp_path):
    """Four or five layers make three uneven stages. A random head is accepted through the noise that it shares."""
    model, batch, options = saved(name), mixed_batch(7, 24), {"async_scheduling": False}
    results, alone = generate_counted(make_llm(model, "mtp", **options, **capturing(tmp_path / "one", [0, 2])), *batch)
    with threaded(model, "mtp", **sizes, **capturing(tmp_path / "stages", [0, 2])) as engine:
        assert ids_of(engine.generate(*batch)) == tokens_of(results)
        assert flush(engine, 7)["accepted_tokens"] == alone["accepted_tokens"] > 0
    assert_same_records(tmp_path / "stages", tmp_path / "one")


def test_a_draft_model_is_accepted_as_on_one_rank(tiny, tiny_draft):
    assert_accepts_as_one_rank(layout(pp=2), tiny, tiny_draft)


@pytest.mark.parametrize("sizes", [*LAYOUTS.values(), layout(pp=3), layout(pp=5)], ids=[*LAYOUTS, "pp3", "pp5"])
@pytest.mark.slow_on_cpu(when=lambda sizes: sizes in (LAYOUTS["pp2-tp2"], LAYOUTS["pp2-dp2-ep"]))
def test_recurrent_states_do_not_run_ahead_of_rejected_drafts(saved, sizes):
    """With five stages, most have no attention, and some no state either."""
    batch = mixed_batch(4, 12)
    with threaded(saved("nemotron"), "mtp", **sizes) as engine:
        assert ids_of(engine.generate(*batch)) == tokens_of(make_llm(saved("nemotron")).generate(*batch))
        assert engine.metrics()["draft_tokens"] > 2 * engine.metrics()["accepted_tokens"]
    assert_accepts_as_one_rank(sizes, saved("nemotron"), "mtp", 3, IMPOSED, batch=batch, async_scheduling=False)
    # A step that is planned ahead can hold a draft for the last token. Synthetic acceptance takes it, on one rank too.
    assert_accepts_as_one_rank(sizes, saved("nemotron"), "mtp", 3, IMPOSED, batch=batch, end=-1)


@pytest.mark.parametrize(("name", "pp"), [("nemotron", 3), ("nemotron", 5), ("qwen3-next", 2), ("gemma3", 3)])
def test_a_cached_prefix_is_whole_on_every_stage(saved, name, pp, monkeypatch):
    replayed, asked = imitate_graphs(monkeypatch), ([random_prompt(50)], [SamplingParams(seed=1, max_tokens=8)])
    with threaded(saved(name), graph_sizes=(8, 16), num_blocks=2000, **layout(pp=pp), **CRAMPED) as engine:
        first, second = (engine.generate(*asked)[0] for _ in range(2))
    assert ids_of([first, second]) == 2 * tokens_of(make_llm(saved(name)).generate(*asked))
    assert second.num_cached_tokens >= 40 and "forward" in replayed


@pytest.mark.parametrize("head", ["eagle3", "dspark"])
def test_auxiliary_states_cross_uneven_stages_to_the_head_and_to_capture(head, tmp_path, monkeypatch):
    """The head's states are those that enter the first layer, a stage's first layer, and one within a stage."""
    model, layers, batch = save_random(tmp_path / "model", num_hidden_layers=8), [0, 3, 4], mixed_batch(4, 8)
    if head == "eagle3":
        folder = save_random_eagle3(tmp_path / "head", **{TAPS: layers})
    else:
        folder = save_speculators(tmp_path / "head", head, aux_hidden_state_layer_ids=layers)

    def drafts_of(sizes):
        options, drafts = capturing(output := tmp_path / f"pp{sizes.get('pipeline_parallel_size')}", [0, 2, 5, 6]), []
        with threaded(model, folder, graph_sizes=(8, 32), async_scheduling=False, **sizes, **options) as engine:
            rank = engine.roles[ActorId(TARGET)]
            record = rank._record_drafts
            rank._record_drafts = lambda plan, made: drafts.extend(filter(None, made)) or record(plan, made)
            outputs = [engine.generate([prompt], [params])[0].token_ids for prompt, params in zip(*batch, strict=True)]
            flush(engine, 4)
        assert_captured(output, model, batch[0], outputs, layers=[0, 2, 5, 6])
        return drafts

    imitate_graphs(monkeypatch)
    assert drafts_of(layout(pp=3) | {"pp_layer_partition": "3,3,2"}) == drafts_of(layout()) != []


@pytest.mark.parametrize("drafter", ["mtp", "ngram"])
def test_options_and_grammars_under_preemption(trained, drafter):
    batch = option_batch([*OPTIONS[:3], *OPTIONS[6:8], *GRAMMARS])
    with threaded(trained[0], drafter, num_blocks=24, **layout(pp=2), **CRAMPED, **THINKING) as engine:
        assert ids_of(engine.generate(*batch)) == tokens_of(make_llm(trained[0], **THINKING).generate(*batch))
        assert engine.metrics()["num_preemptions"] > 0


@pytest.mark.parametrize("drafter", ["mtp", "dspark", "draft model"])
def test_an_adaptive_depth_changes_no_token(trained, drafter_for_trained, tiny, tiny_draft, drafter, monkeypatch):
    """By this machine's own times, no draft might pay. So the policy starts from times by which all do."""
    take_times, times = Planner.take_times, [PassTimes([1, 32], [each] * 2, 0) for each in (0.1, 1e-5)]
    monkeypatch.setattr(Planner, "take_times", lambda self, *_: take_times(self, *times))
    model, draft = (tiny, tiny_draft) if drafter == "draft model" else (trained[0], drafter_for_trained(drafter))
    batch, adaptive = mixed_batch(6, 40), {"enable_adaptive_verification": True}
    with threaded(model, draft, 3, adaptive, **layout(pp=2)) as engine:
        assert ids_of(engine.generate(*batch)) == tokens_of(make_llm(model).generate(*batch))
        assert engine.metrics()["draft_tokens"] > 0


@pytest.mark.parametrize(
    ("first", "second"), [(layout(pp=2),) * 2, (layout(pp=2), layout(tp=2)), (layout(), layout(2, pp=2))]
)
def test_a_transfer_moves_every_stage_and_the_heads_cache(trained, first, second):
    with pair(trained[0], "mtp", first, second | {"block_size": 4}) as engines:
        assert_equal_to_one_engine(trained[0], "mtp", *engines, [2, 17, 50], num_stages=1)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("glm-5", layout(), layout(pp=2)),
        ("gemma3", layout(pp=3), layout(pp=2)),
        ("experts", layout(tp=2, pp=2), layout(pp=3)),
        ("nemotron", layout(pp=3), layout(pp=3)),
        ("gemma3", *(layout(pp=2) | {"pp_layer_partition": each} for each in ("1,2", "2,1"))),
    ],
    ids=["index keys", "windows", "two KV shapes", "recurrent state", "two partitions"],
)
def test_a_transfer_between_stages_changes_no_token(saved, name, first, second):
    prompt, params = random_prompt(45), SamplingParams(seed=1, max_tokens=12, ignore_eos=True)
    with pair(saved(name), None, first, second | {"block_size": 4}, num_blocks=2000) as (prefill, decode):
        outputs = decode.finish([decode.submit(prompt, params, 0, source=lease(prefill, prompt))])
        assert decode.metrics()["prefill_tokens"] < 10
    assert ids_of(outputs) == tokens_of(make_llm(saved(name)).generate([prompt], params))


@pytest.mark.parametrize(
    ("second", "cause"),
    [(layout(), "pipeline_parallel_size"), (layout(pp=2) | {"pp_layer_partition": "1,4"}, "pp_layer_partition")],
)
def test_a_recurrent_state_is_not_sent_to_other_stages(saved, second, cause):
    with pair(saved("nemotron"), None, layout(pp=2), second) as (prefill, decode):
        prompt = random_prompt(30)
        [output] = decode.finish([decode.submit(prompt, SamplingParams(), 0, source=lease(prefill, prompt))])
    assert f"{cause} of a recurrent model" in output.stop_reason


def test_the_stages_of_a_batch_invariant_engine_change_no_bit(trained):
    options, params = {"dtype": "bfloat16", "batch_invariant": True}, SamplingParams(seed=1, max_tokens=8, logprobs=2)
    outputs = []
    for sizes in (layout(), layout(pp=2)):
        with threaded(trained[0], "mtp", **sizes, **options) as engine:
            outputs += [(each.token_ids, each.logprobs) for each in engine.generate([random_prompt(20)], [params])]
    assert outputs[0] == outputs[1]


def test_the_symmetric_back_ends_work_within_each_stage(trained):
    assert assert_equals_one_rank(layout(2, 2, True, pp=2) | SYMMETRIC, trained[0], "mtp") > 0


@pytest.mark.parametrize("pp", [2, 3])
def test_under_load_each_stage_has_a_batch_of_an_equal_share(saved, pp):
    params = [SamplingParams(seed=seed, max_tokens=30, ignore_eos=True) for seed in range(12)]
    with threaded(saved("gemma3"), **layout(pp=pp)) as engine:
        engine.generate([[seed + 1] for seed in range(12)], params)
    steady = engine.plans[4 * pp : -4 * pp]
    assert {(len(plan.entries), plan.overlap) for plan in steady} == {(12 // pp, pp - 1)}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("name", ["pp2", "pp2-dp2-ep"])
def test_a_requests_next_step_is_planned_before_its_last_is_committed(trained, name, is_async, monkeypatch):
    in_flight, note_batch = set(), MicroBatches.note_batch

    def count_steps(self, batch):
        note_batch(self, batch := list(batch))
        in_flight.update(each.min_in_flight for each in batch)

    monkeypatch.setattr(MicroBatches, "note_batch", count_steps)
    with threaded(trained[0], "mtp", **LAYOUTS[name], async_scheduling=is_async) as engine:
        engine.generate(*mixed_batch(8, 20))
    assert max(in_flight) == 1 + is_async


def test_a_long_prompts_chunks_are_in_flight_together(saved):
    with threaded(saved("gemma3"), **layout(pp=3), max_num_batched_tokens=16) as engine:
        engine.generate([random_prompt(100)], [SamplingParams(max_tokens=1)])
    assert [plan.overlap for plan in engine.plans] == [0, 1, 2, 2, 2, 2, 2]

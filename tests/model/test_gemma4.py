"""Gemma 4's language model, with every feature of the engine."""

from functools import cache

import pytest

from outrider.engine import SamplingParams
from outrider.kernels import dispatch
from tests.capture.test_rows import flush
from tests.model.test_cache_groups import SMALL_BLOCKS, sampled
from tests.model.test_families import assert_logits_match
from tests.model.test_heads import DEPTH, IMPOSED, drafted, generate_and_compare  # noqa: F401
from tests.model.test_long_prefill import OPTIONS, take_shortcuts
from tests.offline.test_invariance import INVARIANT, PROMPTS, asking
from tests.parallel.test_shards import assert_equals_one_rank
from tests.support.captures import assert_captured, capturing
from tests.support.engines import (
    assert_same_logprobs,
    generate_counted,
    imitate_graphs,
    make_llm,
    mixed_batch,
    random_prompt,
    tokens_of,
)
from tests.support.gemma4 import COMMON, VARIANTS, save_gemma4
from tests.support.head_references import eagle3_reference
from tests.support.heads import TAPS, save_random_eagle3
from tests.support.threaded import ids_of, layout, threaded
from tests.transfer.test_handover import lease, pair

both = pytest.mark.parametrize("name", ["experts", "shared"])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: save_gemma4(tmp_path_factory.mktemp("gemma4"), name))


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_match_transformers(saved, name, monkeypatch):
    llm = make_llm(saved(name), max_num_batched_tokens=16, enforce_eager=True, **SMALL_BLOCKS)
    assert_logits_match(llm, saved(name), monkeypatch)


@both
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.slow_on_cpu
def test_the_triton_kernels_give_transformers_logits(saved, name, monkeypatch):
    monkeypatch.setattr(dispatch, "runs_triton", lambda tensor: True)
    assert_logits_match(make_llm(saved(name), enforce_eager=True), saved(name), monkeypatch)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("experts", layout(tp=4)), ("experts", layout(tp=2, dp=2, ep=True)), ("shared", layout(tp=2))],
    ids=["TP4", "DP+EP", "TP2"],
)
def test_several_ranks_give_one_ranks_logprobs(saved, name, sizes):
    assert_equals_one_rank(sizes, saved(name))


@both
def test_it_drafts_for_itself_as_a_draft_model(saved, name):
    batch = mixed_batch(4, max_tokens=12)
    results, counts = generate_counted(make_llm(saved(name), saved(name), **SMALL_BLOCKS), *batch)
    assert tokens_of(results) == tokens_of(make_llm(saved(name)).generate(*batch))
    assert counts["accepted_tokens"] == counts["draft_tokens"] > 0


def test_an_eagle3_head_has_its_own_cache_and_reads_transformers_states(saved, tmp_path, drafted):  # noqa: F811
    """The target's first table has multiplied block ids, and the head's cache must not go by those."""
    block = {"hidden_size": COMMON["hidden_size"]}
    head = save_random_eagle3(tmp_path, is_original=True, block=block, **{TAPS: [0, 2, 5]})
    llm = make_llm(saved("experts"), head, DEPTH, IMPOSED, enforce_eager=True, **SMALL_BLOCKS)
    generate_and_compare(llm, eagle3_reference(saved("experts"), head), drafted, [random_prompt(20)], max_compared=3)


@both
def test_the_shortcuts_of_a_long_prefill_change_no_logprob(saved, name, monkeypatch):
    asked = [[*range(1, 60)], *mixed_batch(4)[0]], SamplingParams(temperature=0, max_tokens=4, logprobs=2)
    expected, taken = make_llm(saved(name), **OPTIONS).generate(*asked), take_shortcuts(monkeypatch)
    for ours, theirs in zip(make_llm(saved(name), **OPTIONS).generate(*asked), expected, strict=True):
        assert_same_logprobs(ours.outputs[0], theirs.outputs[0])
    assert taken == {"dense", "some rows", "no rows"}


def test_captured_states_in_padded_passes(saved, tmp_path, monkeypatch):
    (prompts, params), replayed = mixed_batch(3, max_tokens=12), imitate_graphs(monkeypatch)
    with threaded(saved("shared"), graph_sizes=(8, 32), **capturing(tmp_path, layers=[0, 5])) as engine:
        outputs = ids_of(engine.generate(prompts, params))
        flush(engine, 3)
    assert "forward" in replayed
    assert_captured(tmp_path, saved("shared"), prompts, outputs, layers=[0, 5])


@both
@pytest.mark.slow_on_cpu(when=lambda name: name != "experts")
def test_the_batch_the_chunks_and_the_depth_change_no_bit(saved, name):
    prompts, llm = PROMPTS[:3], make_llm(saved(name), **INVARIANT)
    expected = [llm.generate(*each)[0] for each in zip(prompts, asking(0), strict=False)]
    with_drafts = make_llm(saved(name), saved(name), 5, max_num_batched_tokens=37, **INVARIANT)
    assert with_drafts.generate(prompts, asking(5)[:3]) == expected


@pytest.mark.parametrize(("name", "tp_sizes"), [("experts", (1, 4)), ("experts", (2, 1)), ("shared", (1, 2))])
def test_a_transfer_between_layouts_with_a_draft_model_changes_nothing(saved, name, tp_sizes):
    """For `experts` the two sides have other block tables, and other places in a block."""
    model, prompt = saved(name), random_prompt(45)
    with pair(model, model, layout(tp_sizes[0]), layout(tp_sizes[1]) | SMALL_BLOCKS) as (prefill, decode):
        outputs = decode.finish([decode.submit(prompt, sampled(), 0, source=lease(prefill, prompt))])
        counts = decode.metrics()
    assert ids_of(outputs) == tokens_of(make_llm(model, device="cpu").generate([prompt], sampled()))
    assert counts["prefill_tokens"] == 1 and counts["accepted_tokens"] == counts["draft_tokens"] > 0

"""Gemma 4's assistant as the `mtp` drafter, against transformers, and whatever the target's cache went through."""

import inspect
import shutil
from functools import cache

import pytest
import torch
from transformers.generation import candidate_generator

from outrider.engine import SamplingParams, StartupError
from outrider.kernels import dispatch
from tests.model.test_cache_groups import SMALL_BLOCKS, answer, sampled
from tests.model.test_heads import DEPTH, IMPOSED, drafted, generate_and_compare  # noqa: F401
from tests.model.test_long_prefill import OPTIONS, take_shortcuts
from tests.offline.test_invariance import INVARIANT, PROMPTS, asking
from tests.support.engines import (
    GRAMMARS,
    RATIO_RULE,
    generate_counted,
    imitate_graphs,
    make_llm,
    mixed_batch,
    option_batch,
    random_prompt,
    tokens_of,
)
from tests.support.gemma4 import WINDOW, assistant_reference, save_assistant, save_gemma4
from tests.support.head_references import load_target
from tests.support.heads import edit_weights
from tests.support.threaded import ids_of, layout, threaded
from tests.transfer.test_handover import lease, pair

EAGER = {"enforce_eager": True, **SMALL_BLOCKS}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The target and its assistant. As published, only the small model's has clusters."""

    @cache
    def folders(name):
        target, assistant = (tmp_path_factory.mktemp(each) for each in ("gemma4", "assistant"))
        return save_gemma4(target, name), save_assistant(assistant, name, has_clusters=name == "shared")

    return folders


@pytest.mark.parametrize("name", ["experts", "shared", "unified", "one shape"])
def test_draft_logits_match_transformers(saved, name, drafted):  # noqa: F811
    llm = make_llm(*saved(name), DEPTH, IMPOSED | {"method": "mtp"}, max_num_batched_tokens=16, **EAGER)
    prompts = [random_prompt(length, length) for length in (40, 1, 17)]
    _, counts = generate_and_compare(llm, assistant_reference(*saved(name)), drafted, prompts, max_compared=8)
    assert 0 < counts["accepted_tokens"] < counts["draft_tokens"]


@pytest.mark.parametrize("name", ["experts", "shared"])
def test_it_is_fed_as_in_transformers_assisted_generation(saved, name, drafted):  # noqa: F811
    """The prompt is within the window, since transformers shows the assistant one position more than that."""
    # Older releases give the assistant the prompt's first state, and not its last.
    length = WINDOW - 1 if "is_main_model_prefill" in inspect.getsource(candidate_generator) else 1
    prompt, (target, assistant), seen = random_prompt(length), map(load_target, saved(name)), []
    assistant.generation_config.num_assistant_tokens = DEPTH
    assistant.register_forward_hook(lambda _, __, output: seen.append(output.logits[0, 0]))
    ids = torch.tensor([prompt])
    target.generate(ids, attention_mask=torch.ones_like(ids), assistant_model=assistant, max_new_tokens=8)
    make_llm(*saved(name), DEPTH, **EAGER).generate([prompt], SamplingParams(temperature=0, max_tokens=8))
    ours, theirs = torch.stack(drafted[0][3]), torch.stack(seen[:DEPTH])
    torch.testing.assert_close(ours, theirs.where(ours.isfinite(), -torch.inf), atol=2e-4, rtol=2e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.slow_on_cpu
def test_the_triton_kernels_give_transformers_draft_logits(saved, drafted, monkeypatch):  # noqa: F811
    monkeypatch.setattr(dispatch, "runs_triton", lambda tensor: True)
    llm, reference = make_llm(*saved("shared"), DEPTH, IMPOSED, **EAGER), assistant_reference(*saved("shared"))
    generate_and_compare(llm, reference, drafted, [random_prompt(20)], max_tokens=8)


def test_after_a_narrowed_prefill(saved, drafted, monkeypatch):  # noqa: F811
    taken, reference = take_shortcuts(monkeypatch), assistant_reference(*saved("shared"))
    llm = make_llm(*saved("shared"), DEPTH, IMPOSED, **OPTIONS)
    generate_and_compare(llm, reference, drafted, [random_prompt(59), random_prompt(9, 1)], max_compared=2)
    assert {"some rows", "no rows"} <= taken


@pytest.mark.parametrize("name", ["experts", "shared"])
def test_it_changes_no_token(saved, name):
    (prompts, params), (more_prompts, more_params) = mixed_batch(7, max_tokens=12), option_batch(GRAMMARS[:1])
    batch = prompts + more_prompts, params + more_params
    results, counts = generate_counted(make_llm(*saved(name)), *batch)
    assert tokens_of(results) == tokens_of(make_llm(saved(name)[0]).generate(*batch))
    assert 0 < counts["accepted_tokens"] < counts["draft_tokens"]


@pytest.mark.parametrize("own", [RATIO_RULE, {"enable_adaptive_verification": True}], ids=["ratio", "adaptive"])
def test_the_other_rules_change_no_greedy_token(saved, own):
    asked = [random_prompt(20)], SamplingParams(temperature=0, max_tokens=10, ignore_eos=True)
    expected = tokens_of(make_llm(saved("shared")[0]).generate(*asked))
    assert tokens_of(make_llm(*saved("shared"), 2, own, max_num_seqs=2).generate(*asked)) == expected


def test_with_an_fp8_cache_no_bit_changes(saved):
    options = INVARIANT | {"kv_cache_dtype": "fp8"}
    expected = make_llm(saved("experts")[0], **options).generate(PROMPTS[:2], asking(0)[:2])
    results, counts = generate_counted(make_llm(*saved("experts"), **options), PROMPTS[:2], asking(3)[:2])
    assert results == expected and counts["draft_tokens"] > 0


def test_a_hit_at_any_block_boundary_changes_nothing(saved):
    llm, cold = (make_llm(*saved("experts"), **SMALL_BLOCKS, enable_prefix_caching=on) for on in (None, False))
    num_accepted = 0
    for length in (5, *range(12, 18), 41):
        prompt, params = random_prompt(length, length), sampled(length, 6)
        expected, _ = answer(cold, prompt, params)
        assert [answer(llm, prompt, params) for _ in range(2)] == [(expected, 0), (expected, (length - 1) // 4 * 4)]
        num_accepted += expected[2]
    assert num_accepted


def test_draft_logits_after_hits_and_preemptions(saved, drafted):  # noqa: F811
    tight = {"num_gpu_blocks_override": 64, "max_model_len": 64, "max_num_batched_tokens": 13, **EAGER}
    llm, prompts = make_llm(*saved("experts"), DEPTH, IMPOSED, **tight), [random_prompt(21 + n) for n in range(5)]
    llm.generate(prompts[:1], sampled(max_tokens=1))
    _, counts = generate_and_compare(llm, assistant_reference(*saved("experts")), drafted, prompts, 30, 30)
    assert counts["num_preemptions"] > 0 and counts["prefix_cache_hits"] > 0


@pytest.mark.parametrize(
    ("name", "sizes"), [("experts", layout(tp=2, dp=2, ep=True)), ("shared", layout(tp=2))], ids=["DP+EP", "TP"]
)
def test_several_ranks_in_padded_passes_accept_what_one_does(saved, name, sizes, monkeypatch):
    params = [sampled(seed, 12) for seed in range(2)]
    prompts, replayed = [random_prompt(30), random_prompt(5, 1)], imitate_graphs(monkeypatch)
    results, alone = generate_counted(make_llm(*saved(name), device="cpu"), prompts, params)
    with threaded(*saved(name), graph_sizes=(8, 32), **sizes) as engine:
        assert ids_of(engine.generate(prompts, params)) == tokens_of(results)
        assert engine.metrics()["accepted_tokens"] == alone["accepted_tokens"] > 0
    assert {"forward", "fill", "first draft", "next draft"} <= replayed


def test_a_transfer_from_an_engine_without_it_changes_nothing(saved):
    model, assistant = saved("experts")
    prompts = [random_prompt(1), random_prompt(17, 1), random_prompt(33), random_prompt(60)]
    cold, num_accepted = make_llm(model, assistant, device="cpu", enable_prefix_caching=False), 0
    drafter = {"speculative_config": cold._factory._config.speculation.model_dump(exclude_unset=True)}
    with pair(model, None, layout(tp=2), SMALL_BLOCKS | drafter) as (prefill, decode):
        for seed, prompt in enumerate(prompts):
            before, source = decode.metrics(), lease(prefill, prompt)
            [output] = decode.finish([decode.submit(prompt, sampled(seed), 0, source=source)])
            risen = decode.metrics() - before
            outcome = (output.token_ids, risen["draft_tokens"], risen["accepted_tokens"])
            assert outcome == answer(cold, prompt, sampled(seed))[0] and risen["prefill_tokens"] == 1
            num_accepted += outcome[2]
    assert num_accepted and risen["prefix_cache_hits"] > 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"backbone_hidden_size": 48}, "takes states of width 48"),
        ({"text": {"sliding_window": 9}}, "read 4 KV heads of 16 in a window of 9, and the target has 4 KV heads of"),
        ({"text": {"num_global_key_value_heads": 2}}, "full-attention layers read 2 KV heads of 32, and the target"),
        ({"has_clusters": True, "num_centroids": 20}, "num_centroids must divide vocab_size"),
    ],
)
def test_an_assistant_that_does_not_fit_is_refused(saved, tmp_path, changes, message):
    with pytest.raises(StartupError, match=message):
        make_llm(saved("experts")[0], save_assistant(tmp_path, "experts", **changes))


def test_other_mistakes_are_refused(saved, tmp_path):
    model, assistant = saved("shared")
    with pytest.raises(StartupError, match=r"Name its assistant in speculative_config\.model"):
        make_llm(model, "mtp")
    with pytest.raises(StartupError, match=r"not for method 'draft_model'\. Set method to 'mtp'"):
        make_llm(model, assistant, 3, {"method": "draft_model"})
    with pytest.raises(StartupError, match="architecture Gemma4AssistantForCausalLM is not supported"):
        make_llm(assistant, tokenizer=model)
    broken = edit_weights(
        shutil.copytree(assistant, tmp_path / "broken"),
        lambda each: each["masked_embedding.token_ordering"][:1].fill_(10**6),
    )
    with pytest.raises(StartupError, match="token_ordering must hold each token once"):
        make_llm(model, broken)


def test_dummy_weights(saved):
    _, counts = generate_counted(make_llm(*saved("shared"), load_format="dummy"), [random_prompt(9)], sampled())
    assert counts["accepted_tokens"] > 0

"""DFlash, DFlash 2 and DSpark against the dflash package and speculators, in each layout and past their windows.

Acceptance is imposed, so that random heads meet runs of every length.
"""

import random
from dataclasses import replace
from itertools import count

import pytest
import torch

from outrider.engine import SamplingParams
from outrider.engine import llm as llm_module
from outrider.engine.execution.proposers import block as block_proposer
from outrider.engine.execution.proposers import deferred_rows
from outrider.engine.execution.proposers.confidences import PendingConfidences
from outrider.kernels import dispatch
from tests.model.test_heads import DEPTH, IMPOSED, deep, drafted  # noqa: F401
from tests.support.block_heads import MASK_TOKEN, as_deepspec, save_speculators, save_zlab, sliding
from tests.support.block_references import speculators_reference, zlab_reference
from tests.support.engines import (
    generate_counted,
    imitate_graphs,
    make_llm,
    random_prompt,
    set_depth_limit,
    vary_ceiling,
)
from tests.support.heads import DRAFT_IDS, edit_config, edit_weights
from tests.support.tensors import ON_GPU

MIXED = sliding(7, "sliding", "full")
SCALES = {"input_embedding_scale": 3.0, "output_multiplier": 0.5, "final_logit_softcapping": 2.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
ZLAB = {
    "default layers": {},
    "scales and biases": {"layers": {"attention_bias": True}, "target_layer_ids": [4, 0, 2], **SCALES},
    "causal window": {"layers": MIXED},
    "bidirectional window": {"layers": MIXED | {"is_causal": False}},
    "causal throughout": {"layers": {"is_causal": True, "num_hidden_layers": 1}},
    "dflash2": {"is_dflash2": True, "layers": MIXED, **SCALES},
}
SPECULATORS = {
    "dflash": ("dflash", {"layers": MIXED, "draft_vocab_size": len(DRAFT_IDS)}),
    "dflash from the anchor": ("dflash", {"sample_from_anchor": True}),
    "speculators' dflash2": ("dflash2", {"layers": MIXED}),
    "vanilla": ("dspark", {"draft_vocab_size": len(DRAFT_IDS)}),
    "gated": ("dspark", {"markov_head_type": "gated", "confidence_head_with_markov": False}),
    "rnn": ("dspark", {"markov_head_type": "rnn", "layers": MIXED, "sliding_window_non_causal": True}),
    "after the anchor": (
        "dspark",
        {
            "sample_from_anchor": False,
            "layers": {"model_type": "llama", "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 16}},
        },
    ),
}
DEEPSPEC = {f"deepspec {kind}": {"markov_head_type": kind} for kind in ("vanilla", "gated", "rnn")}
DEEPSPEC["deepspec dflash"] = {"markov_rank": 0, "enable_confidence_head": False}
EAGER = {"enforce_eager": True}


@pytest.fixture
def saved(deep, tmp_path):  # noqa: F811
    """A head's folder, its reference, and the rows of its block that predict nothing."""

    def save(name, **reference_options):
        if name in ZLAB:
            head = save_zlab(tmp_path, **ZLAB[name])
            return head, zlab_reference(deep, head), 1
        if name in DEEPSPEC:
            source = save_speculators(tmp_path / "source", "dspark", **DEEPSPEC[name])
            head = as_deepspec(source, tmp_path / "head")
            return head, speculators_reference(deep, source, head, **reference_options), 0
        kind, own = SPECULATORS[name]
        head = save_speculators(tmp_path, kind, **own)
        spare_rows = not own.get("sample_from_anchor", kind == "dspark")
        return head, speculators_reference(deep, head, **reference_options), int(spare_rows)

    return save


@pytest.fixture
def compare(drafted):  # noqa: F811
    @torch.no_grad()
    def generate_and_compare(llm, reference, spare_rows, prompts, max_tokens=14, max_compared=8):
        drafted.clear()
        params = [SamplingParams(seed=seed, max_tokens=max_tokens, ignore_eos=True) for seed in range(len(prompts))]
        results, counts = generate_counted(llm, prompts, params)
        assert max(len(tokens) for _, _, tokens, _ in drafted) == DEPTH
        firsts = {chain[0]: chain for chain in reversed(drafted)}
        chains = [*firsts.values(), drafted[-1], *random.Random(0).sample(drafted, len(drafted))]
        for seed, position, tokens, logits in chains[:max_compared]:
            committed = (prompts[seed] + results[seed].outputs[0].token_ids)[: position + 1]
            # A block ends with its request's last input.
            rows = min(DEPTH + spare_rows, len(prompts[seed]) + max_tokens - 1 - position)
            expected = reference(committed, tokens[1:], rows).log_softmax(1)
            torch.testing.assert_close(torch.stack(logits).log_softmax(1), expected, atol=2e-4, rtol=2e-4)
        return results, counts

    return generate_and_compare


@pytest.mark.parametrize("name", [*ZLAB, *SPECULATORS, *DEEPSPEC])
def test_draft_logits_match_the_reference(deep, saved, compare, name):  # noqa: F811
    head, *reference = saved(name)
    llm = make_llm(deep, head, DEPTH, IMPOSED, max_num_batched_tokens=16, **EAGER)
    _, counts = compare(llm, *reference, [random_prompt(length, length) for length in (40, 3, 17)])
    assert 0 < counts["accepted_tokens"] < counts["draft_tokens"]


@pytest.mark.parametrize("name", ["vanilla", "gated", "after the anchor"])
def test_confidences_match_speculators(deep, saved, monkeypatch, name):  # noqa: F811
    (head, reference, spare_rows), sent, read = saved(name, confidences=(expected := [])), [], PendingConfidences.read
    monkeypatch.setattr(PendingConfidences, "read", lambda self: sent.append(read(self)) or sent[-1])
    monkeypatch.setattr("outrider.engine.scheduling.depths.DepthController.for_head", lambda *_, **__: DEPTH)
    llm, prompt = make_llm(deep, head, DEPTH, {"enable_adaptive_verification": True}), random_prompt(9)
    [result] = llm.generate(prompt, SamplingParams(seed=0, max_tokens=12, ignore_eos=True))
    [drafts], [values] = sent[0].token_ids, sent[0].values
    with torch.no_grad():
        reference(prompt + result.outputs[0].token_ids[:1], drafts[:-1], DEPTH + spare_rows)
    torch.testing.assert_close(torch.tensor(values), expected[0], atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(
    ("keys", "same"),
    [
        (
            {"use_swa": True, "causal": False, "swa_window_size": 7},
            sliding(7, "sliding", "sliding") | {"is_causal": False},
        ),
        ({"causal": True}, {"is_causal": True}),
    ],
)
def test_masks_in_dflash_config_equal_their_usual_spelling(deep, tmp_path, compare, keys, same):  # noqa: F811
    reference = zlab_reference(deep, save_zlab(tmp_path / "same", layers=same))
    compare(
        make_llm(deep, save_zlab(tmp_path / "own", **keys), DEPTH, IMPOSED, **EAGER), reference, 1, [random_prompt(20)]
    )


@pytest.mark.parametrize("is_dict", [False, True])
def test_a_mask_embedding_takes_the_mask_tokens_place(deep, tmp_path, compare, is_dict):  # noqa: F811
    head, values = save_zlab(tmp_path, **SCALES), torch.linspace(-1, 1, 48)
    torch.save(
        {"embedding": values[None], "mask_token_id": MASK_TOKEN} if is_dict else values, tmp_path / "mask_embedding.pt"
    )
    compare(make_llm(deep, head, DEPTH, IMPOSED, **EAGER), zlab_reference(deep, head, values), 1, [[5, 6]])


def test_a_sink_takes_its_share_of_attention(deep, tmp_path, compare):  # noqa: F811
    """No reference has sinks. One far below every score changes nothing, and one far above silences its layer."""
    sinks = {
        f"layers.{n}.self_attn.attention_sink_bias": torch.full((4,), each) for n, each in enumerate((-99.0, 99.0))
    }
    head = edit_weights(save_zlab(tmp_path / "own", attention_sink_bias=True), lambda tensors: tensors.update(sinks))
    same = edit_weights(
        save_zlab(tmp_path / "same"), lambda tensors: tensors["layers.1.self_attn.o_proj.weight"].zero_()
    )
    compare(make_llm(deep, head, DEPTH, IMPOSED, **EAGER), zlab_reference(deep, same), 1, [random_prompt(9)])


@pytest.mark.parametrize("name", ["vanilla", "deepspec rnn"])
def test_a_top_k_biases_only_the_best_tokens(deep, saved, tmp_path, compare, name):  # noqa: F811
    head, whole, _ = saved(name)
    source = tmp_path / "source" if name in DEEPSPEC else head
    llm = make_llm(deep, head, DEPTH, IMPOSED | {"dspark_draft_topk": 9, "draft_temperature_scale": 0.5}, **EAGER)
    edit_weights(head, lambda tensors: tensors["markov_head.markov_w2.weight"].zero_())
    unbiased = speculators_reference(deep, source, head)

    def reference(*text):
        base = unbiased(*text)
        return 2 * whole(*text).masked_fill(base < base.topk(9).values[:, -1:], -torch.inf)

    compare(llm, reference, 0, [random_prompt(9)])


def test_speculators_heads_take_the_targets_logit_scale_and_zlabs_do_not(deep, saved, compare, tmp_path):  # noqa: F811
    head, reference, _ = saved("dflash from the anchor")
    options = {"hf_overrides": {"logit_scale": 0.25}, **EAGER}
    compare(make_llm(deep, head, DEPTH, IMPOSED, **options), lambda *text: reference(*text) / 4, 0, [[5, 6]])
    head = save_zlab(tmp_path / "zlab")
    compare(make_llm(deep, head, DEPTH, IMPOSED, **options), zlab_reference(deep, head), 1, [[5, 6]])


def test_the_comparison_fails_for_layers_that_are_numbered_the_other_way(deep, saved, compare):  # noqa: F811
    head, *reference = saved("vanilla")
    llm = make_llm(deep, edit_config(head, aux_hidden_state_layer_ids=[6, 1, 3]), DEPTH, IMPOSED, **EAGER)
    with pytest.raises(AssertionError, match="Tensor-likes are not close"):
        compare(llm, *reference, [random_prompt(9)])


@pytest.mark.parametrize("name", ["dflash2", "vanilla"])
def test_drafts_are_as_when_cold_after_hits_preemptions_and_pauses(deep, saved, compare, name):  # noqa: F811
    head, *reference = saved(name)
    small = {"block_size": 4, "max_model_len": 64, "num_gpu_blocks_override": 26, "max_num_batched_tokens": 16}
    llm, steps = make_llm(deep, head, DEPTH, IMPOSED, **small, **EAGER), count()
    set_depth_limit(llm, 0)
    [first] = llm.generate([prompt := random_prompt(5)], SamplingParams(seed=9, max_tokens=28, ignore_eos=True))
    vary_ceiling(llm, lambda _: (DEPTH, DEPTH, 1, 2, 0, 0, 0)[next(steps) % 7])
    prompts = [prompt + first.outputs[0].token_ids, *(random_prompt(length, length) for length in (3, 14, 9))]
    results, counts = compare(llm, *reference, prompts, max_tokens=30, max_compared=24)
    assert results[0].num_cached_tokens == 28 and counts["num_preemptions"] > 0


@pytest.mark.parametrize("capacity", [6, 128])
def test_deferred_rows_reach_cached_blocks_and_spare_reused_ones(deep, saved, compare, monkeypatch, capacity):  # noqa: F811
    """Requests end one by one without drafts, in a pool so small that the others take their blocks."""
    monkeypatch.setattr(deferred_rows, "CAPACITY", capacity)
    (head, *reference), small = saved("vanilla"), {"block_size": 4, "max_model_len": 48, "num_gpu_blocks_override": 16}
    llm, prompts = make_llm(deep, head, DEPTH, IMPOSED, **small, **EAGER), [random_prompt(2, seed) for seed in range(3)]
    set_depth_limit(llm, 0)
    results = llm.generate(prompts, [SamplingParams(seed=n, max_tokens=n, ignore_eos=True) for n in (13, 21, 31)])
    set_depth_limit(llm, DEPTH)
    [result], _ = compare(llm, *reference, [prompts[2] + results[2].outputs[0].token_ids], max_compared=2)
    assert result.num_cached_tokens >= 28


@pytest.mark.skipif(ON_GPU, reason="there the engine tests run the kernels in real graphs")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("on_triton", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["dflash2", "rnn"])
def test_padded_passes_that_replay_what_start_up_captured(deep, saved, compare, monkeypatch, name, on_triton):  # noqa: F811
    replayed, resolve, (head, *reference) = imitate_graphs(monkeypatch), llm_module.resolve, saved(name)
    monkeypatch.setattr(llm_module, "resolve", lambda options: replace(resolve(options), graph_sizes=(2, 4, 8, 16)))
    monkeypatch.setattr(dispatch, "runs_triton", lambda tensor: on_triton)
    monkeypatch.setattr(block_proposer, "MAX_LOGIT_ROWS", 6)
    prompts = [random_prompt(length, length) for length in ((9,) if on_triton else (20, 3, 9))]
    llm, steps = make_llm(deep, head, DEPTH, IMPOSED, block_size=4), count()
    vary_ceiling(llm, lambda _: DEPTH * (next(steps) > 3))
    compare(llm, *reference, prompts, 10 if on_triton else 14)
    assert replayed == {"forward", "verify", "context", "deferred context", "block"}

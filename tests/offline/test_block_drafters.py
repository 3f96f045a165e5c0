"""Block drafters beside the rest of the engine: their keys, bad heads, other targets, and several ranks."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from outrider.engine import SamplingParams, StartupError
from outrider.engine.config.options import parse_options
from outrider.engine.config.parallel import TARGET, ActorId
from outrider.engine.drafting.adaptive.cost_model import CostModel
from outrider.engine.drafting.health import DraftHealth
from outrider.engine.startup.resolve import resolve
from tests.parallel.test_shards import assert_equals_one_rank
from tests.support.block_heads import save_plain_dspark, save_speculators, save_zlab, sliding
from tests.support.checkpoints import VOCAB_SIZE, save_random
from tests.support.engines import RATIO_RULE, generate_counted, make_llm, random_prompt, tokens_of
from tests.support.fp8 import FORMS, save_fp8
from tests.support.heads import edit_config, edit_weights
from tests.support.newer_families import save_with_head
from tests.support.tensors import ON_GPU
from tests.support.threaded import SYMMETRIC, ids_of, layout, threaded

TWO_LAYERS = {"num_target_layers": 2, "target_layer_ids": [0, 1]}
# So hot that a random head is often right under the shared noise.
HOT = [SamplingParams(seed=seed, temperature=3, max_tokens=20, ignore_eos=True) for seed in range(3)]
PROMPTS = [random_prompt(length, length) for length in (3, 30, 17)]


def resolved(model, /, **speculation):
    return resolve(parse_options({"model": model, "speculative_config": speculation}))


def accepted(llm):
    results, counts = generate_counted(llm, PROMPTS, HOT)
    return tokens_of(results), counts["accepted_tokens"]


@pytest.fixture(scope="module")
def plain_tokens(tiny):
    return accepted(make_llm(tiny))[0]


def test_each_layout_shows_its_method_and_its_depth(tiny, tmp_path):
    heads = {
        save_zlab(tmp_path / "a", **TWO_LAYERS): ("dflash", 5),
        save_zlab(tmp_path / "b", is_dflash2=True, **TWO_LAYERS): ("dflash", 5),
        save_speculators(tmp_path / "c", "dflash2", aux_hidden_state_layer_ids=[1]): ("dflash", 5),
        save_speculators(tmp_path / "d", "dspark", aux_hidden_state_layer_ids=[1]): ("dspark", 6),
        save_plain_dspark(tmp_path / "e", rank=0): ("dspark", 8),
    }
    for head, (method, depth) in heads.items():
        for config in (resolved(tiny, model=head), resolved(tiny, model=head, method=method)):
            assert (config.draft_method, config.num_speculative_tokens) == (method, depth)
            assert config.num_draft_passes(depth) == 1
        with pytest.raises(StartupError, match=f"is a {method} head, not for method 'eagle3'"):
            resolved(tiny, model=head, method="eagle3", num_speculative_tokens=2)
        with pytest.raises(StartupError, match=f"num_speculative_tokens is {depth + 1}, but .* holds {depth} drafts"):
            resolved(tiny, model=head, num_speculative_tokens=depth + 1)


@pytest.mark.parametrize(
    "name", ["fc.weight", "hidden_norm.weight", "markov_head.markov_w2.weight", "layers.0.self_attn.k_norm.weight"]
)
def test_a_missing_left_over_or_misshapen_tensor_is_named(tiny, tmp_path, name):
    whole = load_file(f"{save_plain_dspark(tmp_path)}/model.safetensors")[name].clone()
    for edit, message in [
        (lambda tensors: tensors.pop(name), f"lacks the weight {name}"),
        (lambda tensors: tensors.update({name: whole[1:]}), f"weight {name} in .* has shape"),
        (lambda tensors: tensors.update({name: whole, f"{name}_2": whole.clone()}), f"holds {name}_2, for which"),
    ]:
        with pytest.raises(StartupError, match=message):
            resolved(tiny, model=edit_weights(tmp_path, edit))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 64}, "states of width 64, and the target's hidden_size is 48"),
        ({"vocab_size": 400}, "vocab_size of 400, and the target one of 331"),
        ({"num_target_layers": 36}, "num_target_layers is 36, and the target has 2 layers"),
        ({"target_layer_ids": [2]}, r"enter layers \[3\], which are not distinct layers of the target's 2"),
        ({"target_layer_ids": None}, "does not say which of the target's layers it reads"),
        ({"mask_token_id": None}, "mask_token_id: Field required"),
        ({"mask_token_id": VOCAB_SIZE}, "mask_token_id is 331, beyond the target's vocabulary"),
        ({"markov_head_type": "lstm"}, "markov_head_type: Input should be 'vanilla', 'gated' or 'rnn'"),
        ({"markov_rank": 0}, "holds markov_head.markov_w1.weight and 1 more"),
        ({"enable_confidence_head": True}, "lacks the weight confidence_head.proj.weight"),
        ({"block_size": 1, "sample_from_anchor": False}, "holds only the anchor"),
        ({"layer_types": ["sliding_attention"]}, "has sliding-attention layers, but no sliding_window"),
        ({"dspark_draft_topk": 400}, "dspark_draft_topk is 400, above the head's 331 tokens"),
        ({"dflash_config": [1]}, "has an invalid config"),
    ],
)
def test_a_config_that_does_not_fit(tiny, tmp_path, changes, message):
    with pytest.raises(StartupError, match=message):
        resolved(tiny, model=edit_config(save_plain_dspark(tmp_path), **changes))


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (torch.zeros(47), "has 47 values for token 330, and the head needs 48"),
        ({"embedding": torch.zeros(48), "mask_token_id": 5}, "for token 5, and the head needs 48 for token 330"),
        ({"weight": torch.zeros(48)}, "cannot read .* as an embedding"),
    ],
)
def test_a_mask_embedding_that_does_not_fit(tiny, tmp_path, saved, message):
    torch.save(saved, tmp_path / "mask_embedding.pt")
    with pytest.raises(StartupError, match=message):
        resolved(tiny, model=save_plain_dspark(tmp_path))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"method": "dspark", "model": None}, "model: name a draft model or head"),
        ({"method": "dspark", "model": "target"}, "none of the architectures .* Name a block drafter"),
        ({"model": "target"}, "num_speculative_tokens: method 'draft_model' needs it"),
        ({"model": "target", "num_speculative_tokens": 2, "kv_cache_dtype": "fp8"}, "kv_cache_dtype: .* no use for it"),
        (
            {"method": "ngram", "model": None, "num_speculative_tokens": 2, "draft_temperature_scale": 2},
            "no use for it",
        ),
        ({"subfolder": "../head"}, "subfolder: must be a folder inside the model's"),
        ({"subfolder": "other"}, "has no other/config.json"),
        ({"dspark_draft_topk": 4}, "dspark_draft_topk limits a Markov head's bias, and this head has none"),
        ({"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 10}, "must be from 1 to 9"),
    ],
)
def test_keys_that_do_not_fit(tiny, tmp_path, keys, message):
    keys = {"model": save_plain_dspark(tmp_path, rank=0)} | keys | ({"model": tiny} if keys.get("model") else {})
    with pytest.raises(StartupError, match=message):
        resolved(tiny, **keys)


def test_a_head_in_a_subfolder_of_the_target_or_of_another_model(tiny, tmp_path, plain_tokens):
    target = shutil.copytree(tiny, tmp_path / "target")
    tokens, count = accepted(make_llm(tiny, save_plain_dspark(target / "head [1]")))
    assert tokens == plain_tokens and count > 0
    fixed = {"subfolder": "head [1]/", "num_speculative_tokens": 3, "enable_adaptive_verification": False}
    assert accepted(make_llm(str(target), speculative_config=fixed)) == (tokens, count)
    assert accepted(make_llm(tiny, speculative_config=fixed | {"model": str(target)})) == (tokens, count)


@pytest.mark.parametrize("head", ["dspark", "eagle3", "mtp"])
def test_a_heads_cache_in_fp8_takes_less_and_accepts_about_as_much(trained, drafter_for_trained, head):
    engines = [make_llm(trained[0], drafter_for_trained(head), 3, keys) for keys in ({}, {"kv_cache_dtype": "fp8"})]
    (tokens, count), (fp8_tokens, fp8_count) = map(accepted, engines)
    assert fp8_tokens == tokens and fp8_count == pytest.approx(count, rel=0.2)
    caches = (llm._engine.roles[ActorId(TARGET)]._runner.pools()["drafter keys"][0] for llm in engines)
    assert [each.element_size() for each in caches] == [4, 1]


@pytest.mark.parametrize("encoding", ["fp8", "nvfp4"])
@pytest.mark.parametrize("head", ["dspark", "eagle3", "mtp"])
def test_a_quantized_lm_head_changes_only_the_drafts(trained, drafter_for_trained, head, encoding):
    options, keys = {"dtype": "bfloat16", "batch_invariant": True}, {"draft_lm_head_quantization": encoding}
    if not ON_GPU:
        with pytest.raises(StartupError, match="draft_lm_head_quantization: needs a GPU and 16 bits"):
            make_llm(trained[0], drafter_for_trained(head), 3, keys, **options)
        return
    options |= {"enforce_eager": True}
    (tokens, count), quantized = (
        accepted(make_llm(trained[0], drafter_for_trained(head), 3, x, **options)) for x in ({}, keys)
    )
    assert quantized == (tokens, pytest.approx(count, rel=0.2)) and count > 10


def test_a_head_that_would_overflow_in_float16_runs_in_bfloat16(tiny, tmp_path):
    """Its norm undoes the scale of `fc`."""
    options = {"dtype": "float16", "batch_invariant": True}
    tokens, count = accepted(make_llm(tiny, save_plain_dspark(tmp_path), **options))
    head = edit_weights(tmp_path, lambda tensors: tensors["fc.weight"].mul_(2**24))
    assert accepted(make_llm(tiny, head, **options)) == (tokens, pytest.approx(count, abs=2)) and count > 5


def test_a_quantized_head_drafts_as_its_twin_does(tiny, tmp_path):
    fp8, twin = save_fp8(save_plain_dspark(tmp_path / "source"), tmp_path, FORMS["block"])
    assert accepted(make_llm(tiny, fp8)) == accepted(make_llm(tiny, twin))


@pytest.mark.parametrize("name", ["qwen3-next", "nemotron", "sliding"])
def test_other_caches_give_the_same_tokens_and_acceptance_after_hits(tmp_path, name):
    if name == "sliding":
        target = save_random(tmp_path / "target", "qwen3", **sliding(6, "sliding", "sliding"))
    else:
        target = save_with_head(name, tmp_path / "target")
    head = save_plain_dspark(tmp_path / "head", target_layer_ids=[-1, 0])
    llm = make_llm(target, head, 5, block_size=4, max_num_batched_tokens=24)
    cold = accepted(llm)
    assert cold[0] == accepted(make_llm(target))[0] and cold[1] > 0
    assert accepted(llm) == cold and llm.generate(PROMPTS[1], HOT[0])[0].num_cached_tokens >= 20


@pytest.mark.parametrize(
    ("kind", "sizes", "keys"),
    [
        ("dflash2", layout(tp=2), {}),
        ("dspark", layout(tp=2) | SYMMETRIC, RATIO_RULE),
        pytest.param("dspark", layout(tp=2, dp=2), {}, marks=pytest.mark.slow),
    ],
)
def test_ranks_give_one_ranks_tokens_and_acceptance(tiny, tmp_path, kind, sizes, keys):
    head = save_speculators(tmp_path, kind, aux_hidden_state_layer_ids=[1, 2], selector_top_k=200)
    assert assert_equals_one_rank(sizes, tiny, head, 4, keys, params=HOT[:2]) > 0


@pytest.mark.parametrize("has_estimate", [True, False], ids=["own estimate", "gaps"])
def test_the_policy_cuts_blocks_where_they_go_wrong(trained, drafter_for_trained, tmp_path, monkeypatch, has_estimate):
    """The clock is replaced: a row costs a third of a plain step, and the head nothing."""
    monkeypatch.setattr(CostModel, "step_s", lambda _, shape: 2 + np.asarray(shape.rows) + 0.0 * shape.passes)
    head = shutil.copytree(drafter_for_trained("dspark"), tmp_path / "head")
    if not has_estimate:
        edit_weights(head, lambda tensors: [tensors.pop(f"confidence_head.proj.{x}") for x in ("weight", "bias")])
        edit_config(head, enable_confidence_head=False)
    params = [SamplingParams(seed=seed, temperature=seed % 2, max_tokens=90, ignore_eos=True) for seed in range(4)]
    prompts, results = [random_prompt(5, seed) for seed in range(4)], []
    monkeypatch.setattr(DraftHealth, "note", lambda _, result: results.append(result))
    with threaded(trained[0], speculative_config={"model": str(head)}, async_scheduling=False) as engine:
        outputs = [engine.generate([prompt], [each])[0] for prompt, each in zip(prompts, params, strict=True)]
    assert ids_of(outputs) == tokens_of(make_llm(trained[0]).generate(prompts, params))
    verified, accepted = np.array([(*each.num_drafts, len(each.sampled_ids[0]) - 1) for each in results]).T
    assert len(set(verified)) >= 3
    if not has_estimate:
        # The toy language is about as hard everywhere, so only the noise tells a safe draft from a risky one.
        assert (accepted[verified >= 2] > 0).mean() > 0.8

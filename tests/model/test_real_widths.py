"""The tuned kernels only run at real widths on a GPU. They must agree with the batch-invariant ones, and not race."""

import json

import pytest
import torch

from benchmarks.versus_vllm.rows import ROWS
from outrider.engine import SamplingParams
from outrider.models.weights.checkpoint import RandomWeights
from tests.support.engines import generate_counted, make_llm, random_prompt, tokens_of
from tests.support.servers import ROOT
from tests.support.tensors import ON_GPU

pytestmark = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
MODELS = {
    "llama": ("llama-3.1-8b", {"num_hidden_layers": 2}, {}),
    "llama-fp8": ("llama-3.1-8b", {"num_hidden_layers": 2}, {"quantization": "fp8"}),
    "llama-int4": ("llama-3.1-8b", {"num_hidden_layers": 2, **ROWS["int4"].shape.overrides}, {}),
    "llama-fp8-cache": ("llama-3.1-8b", {"num_hidden_layers": 2}, {"kv_cache_dtype": "fp8"}),
    "gpt-oss": ("gpt-oss-20b", {"num_hidden_layers": 2, "num_local_experts": 16}, {}),
    "deepseek": ("deepseek-v3-cut", {"num_hidden_layers": 2, "n_routed_experts": 16, "num_experts_per_tok": 4}, {}),
    "qwen3-next": ("qwen3-next-cut", {"num_hidden_layers": 4, "num_experts": 128}, {}),
}
_S, _F = "sliding_attention", "full_attention"
_GEMMA4 = {"model_type": "gemma4_text", "head_dim": 256, "global_head_dim": 512, "vocab_size": 4096}
_GEMMA4 |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "num_hidden_layers": 4}
_GEMMA4 |= {"layer_types": [_S, _F, _S, _F], "tie_word_embeddings": False}
# What a model has in common with its assistant, then the model's own keys, and the assistant's.
GEMMA4 = {
    "gemma4-26b-a4b": (
        {"num_key_value_heads": 8, "num_global_key_value_heads": 2, "attention_k_eq_v": True, "sliding_window": 1024},
        {"hidden_size": 2816, "intermediate_size": 2112, "num_attention_heads": 16, "enable_moe_block": True}
        | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
        {"hidden_size": 1024, "intermediate_size": 8192, "num_attention_heads": 16},
    ),
    "gemma4-e2b": (
        {"num_key_value_heads": 1, "sliding_window": 512},
        {"hidden_size": 1536, "intermediate_size": 6144, "num_attention_heads": 8, "num_kv_shared_layers": 2}
        | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 4096},
        {"hidden_size": 256, "intermediate_size": 2048, "num_attention_heads": 4},
    ),
}
# Alone; a few rows; prefill beside decode, in a graph and outside; a second chunk.
BATCHES = [[3500], [20, 700, 90], [30] * 20 + [600, 3000], [6000]]
# The token is forced, so that a near-tie cannot part two runs. Its logprob is the model's own.
FORCED = SamplingParams(temperature=0, max_tokens=6, logprobs=0, allowed_token_ids=[7])


def logprobs_of(llm):
    results = [
        result
        for lengths in BATCHES
        for result in llm.generate([random_prompt(length, seed) for seed, length in enumerate(lengths)], FORCED)
    ]
    return torch.tensor([[place[7].logprob for place in result.outputs[0].logprobs] for result in results])


def with_random_weights(tokenizer, num_blocks=1024):
    options = {"load_format": "dummy", "tokenizer": tokenizer, "num_gpu_blocks_override": num_blocks}
    options |= {"dtype": "bfloat16", "max_model_len": 8192, "max_num_batched_tokens": 4096, "max_num_seqs": 32}
    return options | {"enable_prefix_caching": False, "async_scheduling": False}


@pytest.mark.parametrize("name", MODELS)
def test_the_tuned_kernels_agree_with_the_invariant_ones(name, tiny):
    shape, overrides, options = MODELS[name]
    options = options | with_random_weights(tiny) | {"hf_overrides": overrides | {"vocab_size": 4096}}
    assert_tuned_agree(name, str(ROOT / "benchmarks/shapes" / shape), options)


@pytest.fixture
def gemma4(name, tmp_path, monkeypatch):
    """The folders of its config and its assistant's."""
    whole, (common, own, assistant) = RandomWeights._whole, GEMMA4[name]

    def as_trained(self, weight, shape, dtype):
        # Its attention has no scale. With norms of 1, a rounding would change which position it picks.
        return whole(self, weight, shape, dtype) * (shape[0] ** -0.5 if weight.endswith("k_norm.weight") else 1)

    monkeypatch.setattr(RandomWeights, "_whole", as_trained)
    outer = {"model_type": "gemma4_assistant", "backbone_hidden_size": own["hidden_size"], "num_centroids": 32}
    outer |= {"use_ordered_embeddings": name == "gemma4-e2b", "centroid_intermediate_top_k": 24}
    configs = {
        "model": _GEMMA4 | common | own | {"architectures": ["Gemma4ForCausalLM"], "final_logit_softcapping": 30.0},
        "assistant": outer | {"text_config": _GEMMA4 | common | assistant | {"num_kv_shared_layers": 4}},
    }
    for folder, settings in configs.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "config.json").write_text(json.dumps(settings))
    return [str(tmp_path / folder) for folder in configs]


@pytest.mark.parametrize("options", [{}, {"quantization": "fp8"}, {"kv_cache_dtype": "fp8"}], ids=["16", "fp8", "kv8"])
@pytest.mark.parametrize("name", GEMMA4)
def test_gemma4s_tuned_kernels_agree_with_the_invariant_ones(name, gemma4, options, tiny):
    # In FP8 the two paths scale rows differently. With 8 of 128 experts, that alone parts a CPU's twins by 0.25.
    slack = 2.5 if name == "gemma4-26b-a4b" and "quantization" in options else 1
    assert_tuned_agree(name, gemma4[0], options | with_random_weights(tiny, 4096), slack)


@pytest.mark.parametrize("name", GEMMA4)
def test_gemma4s_assistant_changes_no_token_and_drafts_in_graphs_as_it_does_eagerly(name, gemma4, tiny):
    """The text is hot, so that a random assistant is often right under the shared noise."""
    prompts = [random_prompt(length, length) for length in (20, 700, 1500, 90)]
    params = SamplingParams(seed=0, temperature=2, max_tokens=40, ignore_eos=True)
    options = with_random_weights(tiny, 4096) | {"batch_invariant": True}
    expected, accepted = tokens_of(make_llm(gemma4[0], **options, enforce_eager=True).generate(prompts, params)), []
    for is_eager in (True, False):
        results, counts = generate_counted(make_llm(*gemma4, **options, enforce_eager=is_eager), prompts, params)
        assert tokens_of(results) == expected
        accepted.append(counts["accepted_tokens"])
    assert accepted[0] > 10 and accepted[1] == pytest.approx(accepted[0], rel=0.2)


def assert_tuned_agree(name, model, options, slack=1):
    expected = logprobs_of(make_llm(model, **options, batch_invariant=True, enforce_eager=True))
    tuned = make_llm(model, **options)
    ours = logprobs_of(tuned)
    errors = (ours - expected).abs()
    print(f"errors of {errors.mean():.3f}, at most {errors.max():.3f}, in logprobs that vary by {expected.std():.2f}")
    # A rounding can change a row's experts, so single errors may be large. A wrong kernel gives about 1.1 deviations.
    bound = {"llama": 0.02, "llama-int4": 0.02, "llama-fp8-cache": 0.06, "deepseek": 0.06}.get(name, 0.2)
    unit = slack * expected.std()
    assert errors.mean() < bound * unit and errors.median(1).values.max() < 0.3 * unit
    assert torch.equal(logprobs_of(tuned), ours)

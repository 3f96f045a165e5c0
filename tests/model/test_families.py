import pytest
import torch

from outrider.engine import SamplingParams, StartupError
from outrider.engine.execution.sampling import sampler
from outrider.kernels import dispatch
from tests.support.checkpoints import GROUPED, LATENT, save_random
from tests.support.engines import generate_counted, make_llm, mixed_batch, random_prompt, tokens_of
from tests.support.head_references import load_target
from tests.support.newer_families import NEWER


def scaled(rope_type, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0, "factor": 4.0, **parameters}}


MULTIPLIERS = {
    "embedding_multiplier": 12,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.1,
    "logits_scaling": 6,
}
GEMMA = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "sliding_window": 7,
    "query_pre_attn_scalar": 24,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
# transformers checks the count of LongRoPE's factors against hidden_size / num_attention_heads.
PHI = {"hidden_size": 96, "pad_token_id": None}
FACTORS = {"short_factor": [1.0, 1.1, 1.3, 1.5, 2.0, 2.5], "long_factor": [1.2, 2.0, 4.0, 7.0, 11.0, 16.0]}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.75, **FACTORS}
CHECKPOINTS = {
    "llama": ("llama", {"max_shard_size": "50KB"}),
    "llama-biases-tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-llama3": (
        "llama",
        scaled("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32),
    ),
    "llama-linear": ("llama", scaled("linear")),
    "llama-dynamic": ("llama", scaled("dynamic")),
    "mistral-window": ("mistral", {"sliding_window": 11}),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2-some-windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "qwen2-yarn": ("qwen2", scaled("yarn", original_max_position_embeddings=32)),
    "qwen3": ("qwen3", {}),
    "qwen3-yarn": ("qwen3", scaled("yarn", original_max_position_embeddings=32)),
    "gemma3": ("gemma3_text", GEMMA),
    "gemma3-capped": (
        "gemma3_text",
        GEMMA | {"final_logit_softcapping": 4.0, "attention_bias": True, "tie_word_embeddings": False},
    ),
    "olmo2": ("olmo2", {}),
    "phi3-window": ("phi3", PHI | {"sliding_window": 11}),
    "phi4-mini": (
        "phi3",
        PHI | {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 32, "tie_word_embeddings": True},
    ),
    "granite": ("granitemoe", {"num_local_experts": 5, "num_experts_per_tok": 2, **MULTIPLIERS}),
    # The limit is low, so that it clamps.
    "gpt-oss": (
        "gpt_oss",
        dict.fromkeys(("hidden_size", "intermediate_size"), 64)
        | {"num_attention_heads": 4, "num_local_experts": 6, "sliding_window": 9, "swiglu_limit": 0.9},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 11}),
    "qwen3-moe": ("qwen3_moe", {"num_experts": 9, "moe_intermediate_size": 24, "norm_topk_prob": True}),
    "qwen3-moe-one-dense": ("qwen3_moe", {"num_experts": 9, "moe_intermediate_size": 24, "mlp_only_layers": [1]}),
    "glm": ("glm4_moe", {**GROUPED, "use_qk_norm": True, "attention_bias": True}),
    "ernie": ("ernie4_5_moe", {"moe_num_experts": 8, "moe_k": 3, "moe_intermediate_size": 24, "pad_token_id": None}),
    "deepseek": (
        "deepseek_v3",
        LATENT | scaled("yarn", original_max_position_embeddings=32, mscale=0.7, mscale_all_dim=1.0),
    ),
    "deepseek-whole-queries": (
        "deepseek_v3",
        LATENT | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "norm_topk_prob": False},
    ),
    **NEWER,
}


def logits_beside_reference(llm, reference_folder, monkeypatch):
    """Over a chunked prefill and then decoding."""
    seen, draw = [], sampler.sample_tokens

    def recording(logits, *args):
        seen.append(logits.float().cpu())
        return draw(logits, *args)

    monkeypatch.setattr(sampler, "sample_tokens", recording)
    prompt = random_prompt(40)
    [output] = tokens_of(llm.generate(prompt, SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)))
    reference = load_target(reference_folder)
    return torch.cat(seen), reference(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1].detach()


def assert_logits_match(llm, reference_folder, monkeypatch, tolerance=1e-4):
    ours, expected = logits_beside_reference(llm, reference_folder, monkeypatch)
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_match_transformers(name, tmp_path, monkeypatch):
    family, settings = CHECKPOINTS[name]
    folder = save_random(tmp_path, family, **settings)
    assert_logits_match(make_llm(folder, max_num_batched_tokens=16, enforce_eager=True), folder, monkeypatch)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.25), ("half", 0.04)])
def test_logits_are_close_in_16_bits(tiny, dtype, tolerance, monkeypatch):
    assert_logits_match(make_llm(tiny, dtype=dtype, enforce_eager=True), tiny, monkeypatch, tolerance)


def test_overrides_in_the_old_spelling_change_rope(tiny, tmp_path, monkeypatch):
    overrides = {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 4.0}}
    llm = make_llm(tiny, hf_overrides=overrides, max_model_len=512, enforce_eager=True)
    assert_logits_match(llm, save_random(tmp_path, **scaled("linear")), monkeypatch)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.slow_on_cpu
def test_a_whole_engine_on_triton_equals_one_on_the_twins(tiny, tiny_draft, monkeypatch):
    batch = [random_prompt(5), random_prompt(18)], mixed_batch(count=4, max_tokens=5)[1][::3]
    expected = tokens_of(make_llm(tiny, device="cpu").generate(*batch))
    monkeypatch.setattr(dispatch, "runs_triton", lambda tensor: True)
    assert tokens_of(make_llm(tiny, tiny_draft, depth=2).generate(*batch)) == expected


@pytest.mark.parametrize("name", ["granite", "deepseek"])
def test_experts_give_the_same_tokens_drafted_batched_and_alone(name, tmp_path):
    family, settings = CHECKPOINTS[name]
    folder, batch = save_random(tmp_path, family, **settings), mixed_batch(count=7, max_tokens=12)
    plain = make_llm(folder, enforce_eager=True)
    results, counts = generate_counted(make_llm(folder, folder), *batch)
    assert tokens_of(results) == [tokens_of(plain.generate(*pair))[0] for pair in zip(*batch, strict=True)]
    assert counts["accepted_tokens"] == counts["draft_tokens"] > 0


def test_a_checkpoint_may_hold_the_head_that_its_config_declares(tmp_path):
    folder = save_random(tmp_path, "deepseek_v3", **LATENT, num_hidden_layers=3, num_nextn_predict_layers=1)
    assert tokens_of(make_llm(folder, hf_overrides={"num_hidden_layers": 2}).generate([9]))[0]
    with pytest.raises(StartupError, match=r"holds model\.layers\.2\."):
        make_llm(folder, hf_overrides={"num_hidden_layers": 1})
    with pytest.raises(StartupError, match="can't take 9 of 12 experts from 2 of 3 groups"):
        make_llm(folder, hf_overrides={"num_experts_per_tok": 9})


def test_dummy_weights_need_no_weight_file_and_repeat(tmp_path):
    folder = save_random(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    first, second = (tokens_of(make_llm(folder, load_format="dummy").generate(*mixed_batch(3))) for _ in range(2))
    assert first == second
    assert [len(tokens) for tokens in first] == [24] * 3

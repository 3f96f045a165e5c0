import pytest
import torch
from transformers import AutoModelForCausalLM

from outrider.engine import SamplingParams
from outrider.engine.execution import sampler
from outrider.kernels import dispatch
from tests.support.checkpoints import save_random
from tests.support.engines import make_llm, mixed_batch, random_prompt, tokens_of


def scaled(rope_type, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0, "factor": 4.0, **parameters}}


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
}


def assert_logits_match(llm, reference_folder, monkeypatch, tolerance=1e-4):
    """Over a chunked prefill and then decoding."""
    seen, draw = [], sampler.draw

    def recording(logits, *args):
        seen.append(logits.float().cpu())
        return draw(logits, *args)

    monkeypatch.setattr(sampler, "draw", recording)
    prompt = random_prompt(40)
    [output] = tokens_of(llm.generate(prompt, SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)))
    reference = AutoModelForCausalLM.from_pretrained(reference_folder, dtype=torch.float32)
    expected = reference(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]
    torch.testing.assert_close(torch.cat(seen), expected, atol=tolerance, rtol=tolerance)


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
def test_a_whole_engine_on_triton_equals_one_on_the_twins(tiny, tiny_draft, monkeypatch):
    batch = [random_prompt(5), random_prompt(18)], mixed_batch(count=4, max_tokens=5)[1][::3]
    expected = tokens_of(make_llm(tiny, device="cpu").generate(*batch))
    monkeypatch.setattr(dispatch, "runs_triton", lambda tensor: True)
    assert tokens_of(make_llm(tiny, tiny_draft, depth=2).generate(*batch)) == expected


def test_dummy_weights_need_no_weight_file_and_repeat(tmp_path):
    folder = save_random(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    first, second = (tokens_of(make_llm(folder, load_format="dummy").generate(*mixed_batch(3))) for _ in range(2))
    assert first == second
    assert [len(tokens) for tokens in first] == [24] * 3

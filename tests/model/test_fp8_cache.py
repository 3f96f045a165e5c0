"""An FP8 KV cache: against transformers with a cache that rounds, and with the engine's other features."""

import shutil
from pathlib import Path

import pytest
import torch
from transformers import DynamicCache

from outrider.engine import SamplingParams, StartupError
from outrider.engine.config.options import parse_options
from outrider.engine.config.validation.problems import Problems
from outrider.engine.startup.memory_estimate import Hardware, MemoryEstimate
from outrider.engine.startup.outline import outline
from tests.model.test_fp8 import SMALL, perplexity
from tests.model.test_long_prefill import OPTIONS, take_shortcuts
from tests.offline.test_invariance import INVARIANT, PROMPTS, asking
from tests.support.engines import generate_counted, make_llm, random_prompt, tokens_of
from tests.support.head_references import load_target
from tests.support.heads import edit_weights
from tests.support.newer_families import save_with_head
from tests.support.tensors import ON_GPU
from tests.support.threaded import ids_of, layout, threaded
from tests.transfer.test_handover import lease, pair

FP8 = {"kv_cache_dtype": "fp8"}
PROMPT, SCORED = random_prompt(60), SamplingParams(max_tokens=1, prompt_logprobs=0)
SAMPLED = SamplingParams(seed=1, max_tokens=8, ignore_eos=True)
# For keys and values, by layer. The smallest ones clamp, so that a wrong scale shows.
SCALES = [(0.002, 0.3), (0.7, 0.001)]


class RoundingCache(DynamicCache):
    def __init__(self, scales):
        super().__init__()
        self.scales = scales

    def update(self, keys, values, layer, *rest, **others):
        rounded = (
            (part / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for part, scale in zip((keys, values), self.scales[layer], strict=True)
        )
        return super().update(*rounded, layer, *rest, **others)


def reference_logprobs(folder, scales):
    logits = load_target(folder)(torch.tensor([PROMPT]), past_key_values=RoundingCache(scales)).logits[0, :-1]
    return logits.detach().log_softmax(1).gather(1, torch.tensor(PROMPT[1:])[:, None])[:, 0]


def logprobs(llm):
    [result] = llm.generate([PROMPT], SCORED)
    return torch.tensor(
        [table[token].logprob for table, token in zip(result.prompt_logprobs[1:], PROMPT[1:], strict=True)]
    )


def calibrated(model, folder, name="{}_scale", scales=SCALES):
    added = {
        f"model.layers.{layer}.self_attn.{name.format(part)}": torch.tensor(scale)
        for layer, own in enumerate(scales)
        for part, scale in zip("kv", own, strict=True)
    }
    return edit_weights(shutil.copytree(model, folder / "calibrated"), lambda tensors: tensors.update(added))


@pytest.mark.parametrize("name", [None, "{}_scale", "{0}_proj.{0}_scale"])
def test_logprobs_match_transformers_with_the_same_rounding(tiny, tmp_path, name):
    folder = calibrated(tiny, tmp_path, name) if name else tiny
    expected = reference_logprobs(tiny, SCALES if name else [(1, 1)] * 2)
    error = (logprobs(make_llm(folder, max_num_batched_tokens=23, **FP8)) - expected).abs().median()
    # One key lies so close to a tie that a GPU rounds it the other way, which costs 4e-4. A wrong scale costs 1e-2.
    assert error < 1e-3 and (logprobs(make_llm(folder)) - expected).abs().median() > 1e-3


def test_long_chunks_read_it_too(tiny, tmp_path, monkeypatch):
    folder = calibrated(tiny, tmp_path)
    take_shortcuts(monkeypatch)
    assert (logprobs(make_llm(folder, **OPTIONS | FP8)) - reference_logprobs(tiny, SCALES)).abs().median() < 1e-3


@pytest.mark.parametrize("name", ["glm-5", "qwen3-next"])
def test_latents_index_keys_and_saved_states(name, tmp_path):
    model = save_with_head(name, tmp_path)
    # Later rows have a top-k, which any rounding changes in a random model.
    assert 0 < (logprobs(make_llm(model, **FP8)) - logprobs(make_llm(model)))[:9].abs().median() < 0.2
    expected = make_llm(model, **INVARIANT, **FP8).generate(PROMPTS, asking(0))
    drafted = make_llm(model, "mtp", max_num_batched_tokens=37, **INVARIANT | FP8 | {"enable_prefix_caching": True})
    for _ in range(2):
        results, counts = generate_counted(drafted, PROMPTS, asking(3))
        assert [each.outputs for each in results] == [each.outputs for each in expected]
    assert counts["prefix_cache_hits"] > 0 and counts["draft_tokens"] > 0


def test_a_transfer_between_tensor_parallel_sizes(tiny, tiny_draft, tmp_path):
    folder = calibrated(tiny, tmp_path)
    with pair(folder, tiny_draft, layout(tp=2), **FP8) as (prefill, decode):
        outputs = decode.finish([decode.submit(PROMPT, SAMPLED, 0, source=lease(prefill, PROMPT))])
        with threaded(tiny, kv_transfer_config=decode.config.transfer.model_dump(), **FP8) as other:
            [refused] = other.finish([other.submit(PROMPT, SAMPLED, 0, source=lease(prefill, PROMPT))])
    assert ids_of(outputs) == tokens_of(make_llm(folder, device="cpu", **FP8).generate([PROMPT], SAMPLED))
    assert "kv_cache_dtype is 'fp8 with the scales" in refused.stop_reason


def test_a_scale_of_zero_is_named(tiny, tmp_path):
    with pytest.raises(StartupError, match=r"model.layers.0.self_attn.v_scale is 0"):
        make_llm(calibrated(tiny, tmp_path, scales=[(1.0, 0.0)]), **FP8)


def test_it_halves_a_block_and_needs_a_gpu_that_converts_fp8(tiny):
    def block_bytes(hardware, **options):
        problems = Problems()
        config = outline(parse_options({"model": tiny, **options}), Path(tiny), hardware, problems)
        problems.raise_if_any()
        return MemoryEstimate(config, hardware).rank.sizes.block_bytes

    hopper = Hardware.hopper(2**36)
    assert 2 * block_bytes(hopper, kv_cache_dtype="fp8_e4m3") == block_bytes(hopper)
    with pytest.raises(StartupError, match=r"compute capability 8\.9"):
        block_bytes(hopper._replace(has_fp8_cache=False), **FP8)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_real_weights_keep_their_perplexity():
    options = {"dtype": "bfloat16", "enforce_eager": True, "num_gpu_blocks_override": 2048} if ON_GPU else {}
    whole, narrow = perplexity(SMALL, **options), perplexity(SMALL, **options, **FP8)
    print(f"perplexity {whole:.3f}; {narrow:.3f} with the KV cache in FP8")
    assert whole < narrow < 1.01 * whole

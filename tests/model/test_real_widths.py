"""The tuned kernels only run at real widths on a GPU. They must agree with the batch-invariant ones, and not race."""

import pytest
import torch

from benchmarks.versus_vllm.rows import ROWS
from outrider.engine import SamplingParams
from tests.support.engines import make_llm, random_prompt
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


@pytest.mark.parametrize("name", MODELS)
def test_the_tuned_kernels_agree_with_the_invariant_ones(name, tiny):
    shape, overrides, options = MODELS[name]
    options = options | {"hf_overrides": overrides | {"vocab_size": 4096}, "load_format": "dummy", "tokenizer": tiny}
    options |= {"dtype": "bfloat16", "max_model_len": 8192, "max_num_batched_tokens": 4096, "max_num_seqs": 32}
    options |= {"num_gpu_blocks_override": 1024, "enable_prefix_caching": False, "async_scheduling": False}
    model = str(ROOT / "benchmarks/shapes" / shape)
    expected = logprobs_of(make_llm(model, **options, batch_invariant=True, enforce_eager=True))
    tuned = make_llm(model, **options)
    ours = logprobs_of(tuned)
    errors = (ours - expected).abs()
    print(f"errors of {errors.mean():.3f}, at most {errors.max():.3f}, in logprobs that vary by {expected.std():.2f}")
    # A rounding can change a row's experts, so single errors may be large. A wrong kernel gives about 1.1 deviations.
    bound = {"llama": 0.02, "llama-int4": 0.02, "llama-fp8-cache": 0.06, "deepseek": 0.06}.get(
        name, 0.2
    ) * expected.std()
    assert errors.mean() < bound and errors.median(1).values.max() < 0.3 * expected.std()
    assert torch.equal(logprobs_of(tuned), ours)

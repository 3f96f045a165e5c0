"""A decode step of mixture-of-experts shapes with random weights, beside the time to read what it touches.

It uses `LLM`, since it must count the experts that each step chooses. That takes a second, eager run of the same seeds.
"""

import argparse
import gc
import math
import random
import statistics
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from outrider.engine import LLM, SamplingParams
from outrider.engine.config.options import parse_options
from outrider.engine.config.resolve import resolve
from outrider.kernels.routing import Routes, route
from outrider.models.decoder import weight_shapes
from outrider.models.spec import ModelSpec

SHAPES = Path(__file__).parent / "shapes"
PROMPT_TOKENS, FEW_TOKENS, MANY_TOKENS = 512, 8, 72


def generate_s(llm: LLM, batch: int, max_tokens: int) -> float:
    prompts = [random.Random(index).choices(range(1000, 40_000), k=PROMPT_TOKENS) for index in range(batch)]
    params = [SamplingParams(seed=index, max_tokens=max_tokens, ignore_eos=True) for index in range(batch)]
    start_s = time.perf_counter()
    llm.generate(prompts, params)
    return time.perf_counter() - start_s


def step_ms(llm: LLM, batch: int) -> float:
    """The difference of two lengths leaves the prompts out."""
    generate_s(llm, batch, FEW_TOKENS)
    extra_s = statistics.median(
        generate_s(llm, batch, MANY_TOKENS) - generate_s(llm, batch, FEW_TOKENS) for _ in range(3)
    )
    return 1000 * extra_s / (MANY_TOKENS - FEW_TOKENS)


def experts_per_layer(llm: LLM, batch: int) -> float:
    counts = []

    def counting(logits: torch.Tensor, *rest: Any) -> Routes:
        routes = route(logits, *rest)
        if len(logits) == batch:
            counts.append(routes.counts.count_nonzero())
        return routes

    with patch("outrider.models.experts.route", counting):
        generate_s(llm, batch, MANY_TOKENS)
    return float(torch.stack(counts).float().mean())


def touched_bytes(spec: ModelSpec, batch: int, num_experts: float) -> float:
    assert spec.experts is not None
    shares = {".experts.": num_experts / spec.experts.count, "embed_tokens": 0}
    weights = sum(
        math.prod(shape) * next((share for part, share in shares.items() if part in name), 1)
        for name, shape in weight_shapes(spec).items()
    )
    cell = spec.num_kv_heads * (spec.head_dim + (spec.latent.rank if spec.latent else spec.head_dim))
    return 2 * (weights + batch * (PROMPT_TOKENS + (FEW_TOKENS + MANY_TOKENS) / 2) * cell * len(spec.layer_windows))


def read_bytes_per_ms() -> float:
    words = torch.zeros(2**30, dtype=torch.int64, device="cuda")
    times_s = []
    for _ in range(10):
        start_s = time.perf_counter()
        words.sum().item()
        times_s.append(time.perf_counter() - start_s)
    return words.nbytes / (1000 * min(times_s))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["qwen3-30b-a3b", "deepseek-v3-cut"])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any will do")
    args = parser.parse_args()
    batches, rate = (1, 64), read_bytes_per_ms()
    print(f"{torch.cuda.get_device_name()}: reads {rate / 1e9:.2f} TB/s")
    for name in args.shapes:
        options = {"model": str(SHAPES / name), "tokenizer": args.tokenizer, "load_format": "dummy"}
        options |= {"max_model_len": 1024, "max_num_seqs": max(batches)}
        results = []
        for measure, is_eager in ((step_ms, False), (experts_per_layer, True)):
            llm = LLM(**options, enforce_eager=is_eager)
            results.append([measure(llm, batch) for batch in batches])
            del llm
            gc.collect()
        spec = resolve(parse_options(options)).target.spec
        for batch, ms, num_experts in zip(batches, *results, strict=True):
            read_ms = touched_bytes(spec, batch, num_experts) / rate
            print(
                f"{name:<16} batch {batch:>2}  step {ms:6.2f} ms  read {read_ms:6.2f} ms  ratio {ms / read_ms:.2f}  "
                f"{num_experts:.1f} experts a layer",
                flush=True,
            )


if __name__ == "__main__":
    main()

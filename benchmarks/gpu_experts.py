"""A decode step of mixture-of-experts shapes with random weights, beside the time to read what it touches.

It must count the experts that a batch's steps choose. That takes a second, eager run of the same seeds.
"""

import argparse
import math
import random
import statistics
from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import torch
from gpu_floors import read_bytes_per_s
from gpu_targets import LONG_CONTEXT, LONG_PROMPT, PROMPT_TOKENS, SHAPES, Body, Engine, bodies, first_token_ms

from outrider.engine.config.options import parse_options
from outrider.engine.startup.resolve import resolve
from outrider.kernels.linear.fp8_gemm import has_fp8_gemm
from outrider.kernels.moe.routing import Routing, route
from outrider.models.decoder import weight_bytes, weight_shapes
from outrider.models.parallel.sharding import UNSHARDED
from outrider.models.spec import ModelSpec

EXPERT_SHAPES = ("qwen3-30b-a3b", "deepseek-v3-cut", "glm-5-cut", "qwen3-next-cut", "nemotron-h-cut")
BATCH, OUTPUT_TOKENS = 64, 72
CASES = ((1, PROMPT_TOKENS), (BATCH, PROMPT_TOKENS), (1, LONG_CONTEXT))


def run(engine: Engine, batch: int, context: int) -> float:
    """The step, in ms."""
    random.seed(0)
    asked = [bodies(1, context, temperature=1, seed=seed, max_tokens=OUTPUT_TOKENS)[0] for seed in range(batch)]
    engine.run(asked, [batch] * batch)
    return engine.token_ms


def time_shape(options: Body, cases: Sequence[tuple[int, int]]) -> tuple[list[float], float]:
    """Each case's step, and a long prompt."""
    engine = Engine(options)
    steps_ms = [statistics.median(run(engine, *case) for _ in range(3)) for case in cases]
    return steps_ms, first_token_ms(engine.run(bodies(3, LONG_PROMPT, max_tokens=1), [1] * 3))


def experts_per_layer(options: Body) -> float:
    counts = []

    def counting(logits: torch.Tensor, *rest: Any) -> Routing:
        routes = route(logits, *rest)
        if len(logits) == BATCH:
            counts.append(routes.counts.count_nonzero())
        return routes

    engine = Engine(options | {"enforce_eager": True})
    with patch("outrider.models.layers.moe.route", counting):
        run(engine, BATCH, PROMPT_TOKENS)
    return float(torch.stack(counts).float().mean())


def request_bytes(spec: ModelSpec, context: int) -> int:
    """Of its cache in 16 bits, and of its recurrent state, which is read and written."""
    layers, seen = spec.sublayers("attention"), min(context, spec.indexer.top_k) if spec.indexer else context
    values = (
        len(layers) * seen * spec.num_kv_heads * (spec.head_dim + (spec.latent.rank if spec.latent else spec.head_dim))
    )
    if spec.indexer and seen < context:
        values += sum(each.has_indexer for each in layers) * context * spec.indexer.head_dim
    if own := spec.recurrent:
        values += 4 * len(spec.sublayers("recurrent")) * own.num_heads * own.value_dim * own.key_dim
    return 2 * values


def touched_bytes(spec: ModelSpec, num_experts: float) -> float:
    assert spec.experts is not None
    routed = sum(math.prod(shape) for name, shape in weight_shapes(spec).items() if ".experts." in name)
    unread = routed * (1 - num_experts / spec.experts.count) * (1 if spec.quantization else 2)
    embedding = 2 * spec.vocab_size * spec.hidden_size
    device = torch.device("cuda")
    return (
        weight_bytes(spec, torch.bfloat16, device, UNSHARDED, has_fp8_gemm(device, torch.bfloat16)) - unread - embedding
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=EXPERT_SHAPES)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any will do")
    parser.add_argument("--one-request", action="store_true", help="leave out the batch of 64")
    args = parser.parse_args()
    cases = [case for case in CASES if case[0] == 1 or not args.one_request]
    rate = read_bytes_per_s()
    print(f"{torch.cuda.get_device_name()}: reads {rate / 1e12:.2f} TB/s")
    for name in args.shapes:
        options = {"model": str(SHAPES / name), "tokenizer": args.tokenizer, "load_format": "dummy"}
        options |= {"max_model_len": LONG_CONTEXT + 768, "max_num_seqs": BATCH, "enable_prefix_caching": False}
        spec = resolve(parse_options(options)).target.spec
        steps_ms, prompt_ms = time_shape(options, cases)
        for (batch, context), ms in zip(cases, steps_ms, strict=True):
            num_experts = experts_per_layer(options) if batch > 1 else spec.experts.per_token
            size_bytes = touched_bytes(spec, num_experts) + batch * request_bytes(spec, context + OUTPUT_TOKENS // 2)
            read_ms = 1000 * size_bytes / rate
            print(
                f"{name:<16} batch {batch:>2}  context {context:>5}  step {ms:6.2f} ms  read {read_ms:6.2f} ms  "
                f"ratio {ms / read_ms:.2f}  {num_experts:.1f} experts a layer"
            )
        print(f"{name:<16} a prompt of {LONG_PROMPT}: {prompt_ms:.0f} ms", flush=True)


if __name__ == "__main__":
    main()

"""Projects how busy each pipeline stage is, from one rank of each that is timed alone on a GPU.

The weights are random, the routing is even, and TP's all-reduces take no time. The shares are a projection, and not a
measurement: no pipeline runs here.
"""

import argparse
import json
import multiprocessing
import statistics
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

from harness import serving, stream_all
from lone_rank import device_name, load_rank, median_ms, route_evenly

from outrider.engine.config.engine_config import EngineConfig
from outrider.engine.config.options import parse_options
from outrider.engine.execution.batch.inputs import RequestInput
from outrider.engine.messages import NewRequest, PlanEntry
from outrider.engine.requests.types import Sampling
from outrider.engine.startup.resolve import resolve

SHAPES = Path(__file__).parent / "shapes"
FIXED_DEPTH = {"num_speculative_tokens": 3, "enable_adaptive_verification": False}
GLM = {
    "model": str(SHAPES / "glm-5-cut"),
    "hf_overrides": {"num_hidden_layers": 78, "first_k_dense_replace": 3, "num_nextn_predict_layers": 1},
    "tensor_parallel_size": 8,
    "speculative_config": {"method": "mtp", **FIXED_DEPTH},
}
LLAMA = {"model": str(SHAPES / "llama-3.1-8b")}
SIZES_70B = {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
EAGLE3 = {"method": "eagle3", "model": str(SHAPES / "llama-3.1-8b-eagle3"), **FIXED_DEPTH}
CASES: dict[str, dict[str, Any]] = {
    "glm-5-pp2": GLM | {"pipeline_parallel_size": 2},
    "glm-5-pp4": GLM | {"pipeline_parallel_size": 4},
    "llama-70b-pp4": LLAMA | {"hf_overrides": SIZES_70B, "pipeline_parallel_size": 4},
    "llama-8b-pp2": LLAMA | {"speculative_config": EAGLE3, "pipeline_parallel_size": 2},
}
# Its step is short, so that the host's part of it is a large difference of two small times.
STUB = {"model": str(SHAPES / "llama-3.2-1b"), "hf_overrides": {"num_hidden_layers": 1, "vocab_size": 49152}}
STUB_TOKENS = 512
COMMON = {"load_format": "dummy", "max_model_len": 2048, "max_num_batched_tokens": 512}
# Assumed, for each link: 400 Gb/s carry a step's largest packet here in a third of this.
LINK_MS = 0.1


def time_stage(config: EngineConfig, stage: int, num_requests: int, context: int) -> float:
    """A decode step in which each request verifies all its drafts. The last stage also samples and drafts."""
    depth, rows = config.num_speculative_tokens, config.num_speculative_tokens + 1
    with patch("outrider.models.layers.moe.route", route_evenly):
        runner = load_rank(config, config.layout.actor_id_of(stage * config.layout.tp_size))[0].runner
        max_len, sizes = context + 3 * rows, {config.padded_size(num_requests * each) for each in (1, rows)}
        num_blocks = config.cache.blocks_for(max_len)
        runner.allocate(num_requests * num_blocks, sorted(sizes) if config.graph_sizes else ())
        for pool, _ in runner.pools().values():
            pool.zero_()
        requests, entries, inputs = [], [], []
        for index in range(num_requests):
            tokens, blocks = [1 + index] * context, [*range(index * num_blocks, (index + 1) * num_blocks)]
            requests.append(NewRequest(index, "", tokens, context - 1, max_len, Sampling(index), depth, context))
            entries.append(PlanEntry(index, context - 1, 1, depth, samples=True, new_blocks=[blocks]))
            inputs.append(RequestInput(index, context - 1, tokens[:rows], rows, next_drafts=depth))
        runner.apply(requests, entries)
        return median_ms(lambda: runner.launch(inputs), config.device)


def time_apart(*arguments: Any) -> float:
    """In a process of its own, so that it finds no memory that another stage has left."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(time_stage, arguments)


@cache
def host_turn_ms(num_requests: int, tokenizer: str) -> float:
    """From a step's end on the device, through the verifier and the scheduler, until the next one begins there."""
    options = COMMON | STUB | {"tokenizer": tokenizer, "max_num_seqs": num_requests, "async_scheduling": False}
    alone_ms = time_apart(resolve(parse_options(options)), 0, num_requests, STUB_TOKENS // 2)
    bodies = [{"prompt": [1 + each], "max_tokens": STUB_TOKENS, "ignore_eos": True} for each in range(num_requests)]
    with serving(**options) as client:
        replies = [stream_all(client, bodies, num_requests) for _ in range(2)][-1]
    return 1000 * statistics.median(each.last_s - each.first_s for each in replies) / (STUB_TOKENS - 1) - alone_ms


def busy_shares(stages_ms: list[float], turn_ms: float) -> list[float]:
    """Each stage runs each batch once in a round. That lasts as long as the slowest stage needs, or one batch's way."""
    count = len(stages_ms)
    round_ms = max(count * max(stages_ms), sum(stages_ms) + (count - 1) * LINK_MS + turn_ms)
    return [count * each / round_ms for each in stages_ms]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--options", type=json.loads, default={}, help="JSON: engine options that replace a case's")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any will do")
    args = parser.parse_args()
    for name in args.cases:
        options = COMMON | {"tokenizer": args.tokenizer, "max_num_seqs": args.clients} | CASES[name] | args.options
        config = resolve(parse_options(options))
        num_requests = -(-args.clients // (pp_size := config.layout.pp_size))
        stages_ms = [time_apart(config, stage, num_requests, args.context) for stage in range(pp_size)]
        turn_ms = host_turn_ms(num_requests, args.tokenizer)
        print(f"{name} on {device_name(config.device)}, batches of {num_requests}: the host's turn is {turn_ms:.2f} ms")
        for layers, took_ms, share in zip(config.pp_partition, stages_ms, busy_shares(stages_ms, turn_ms), strict=True):
            print(f"  {layers:3} layers {took_ms:7.2f} ms  projected: busy {share:.0%}", flush=True)


if __name__ == "__main__":
    main()

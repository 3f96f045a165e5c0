"""One DP+EP rank's own forward pass, alone on a GPU: no wire, no context, random weights and even routing.

The model is DeepSeek-V3 in FP8, cut to 1 dense and 12 MoE layers. The other ranks echo this one's rows. The last
columns are a projection to 61 layers, and not a measurement.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from gpu_floors import read_bytes_per_s
from lone_rank import load_rank, median_ms, route_evenly

from outrider.engine.config.engine_config import EngineConfig
from outrider.engine.config.options import parse_options
from outrider.engine.config.parallel import TARGET, ActorId
from outrider.engine.execution.batch.inputs import RequestInput
from outrider.engine.execution.loader import LoadedModel
from outrider.engine.execution.model_runner import ModelRunner
from outrider.engine.messages import NewRequest, PlanEntry
from outrider.engine.requests.types import Sampling
from outrider.engine.startup.memory_estimate import Hardware, MemoryEstimate
from outrider.engine.startup.resolve import resolve
from outrider.engine.supervision.board import StatusBoard
from outrider.kernels.trace import COLLECTIVES, Operation

SHAPE = Path(__file__).parent / "shapes" / "deepseek-v3-cut"
FP8_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
LAYERS, FULL_LAYERS, FULL_MOE_LAYERS = 13, 61, 58
# Each request's rows.
CASES = {"128 rows": [1] * 128, "256 rows": [1] * 256, "128 rows and a prompt": [1] * 128 + [100]}
BLOCKS_EACH = 8
# Dispatch plus combine of 128 tokens, from DeepEP's own table for its low-latency kernels on H800s with 400 Gb/s cards.
DEEPEP_S = {8: 77e-6 + 114e-6, 16: 118e-6 + 195e-6, 64: 173e-6 + 314e-6}
# A host's eight such cards, and about NVLink's rate too. A ring is taken to reach it, with no latency.
RING_BYTES_PER_S = 400e9


def prepare(num_ranks: int, tokenizer: str, layers: int = LAYERS) -> tuple[EngineConfig, LoadedModel, StatusBoard]:
    options = {"model": str(SHAPE), "tokenizer": tokenizer, "load_format": "dummy", "max_model_len": 4096}
    options |= {"data_parallel_size": num_ranks, "enable_expert_parallel": True}
    options |= {"hf_overrides": {"num_hidden_layers": layers, "quantization_config": FP8_BLOCKS}}
    config = resolve(parse_options(options))
    loaded, board = load_rank(config, ActorId(TARGET))
    sizes = {config.graph_size(sum(lengths)) for lengths in CASES.values()}
    loaded.runner.allocate(BLOCKS_EACH * config.max_requests, sorted(sizes))
    return config, loaded, board


def admit(runner: ModelRunner, lengths: list[int]) -> list[RequestInput]:
    requests, entries = [], []
    for index, length in enumerate(lengths):
        tokens = [1000 + index + row for row in range(length)]
        requests.append(NewRequest(index, "", tokens, 0, 128, Sampling(0), max_drafts=0, num_prompt_tokens=length))
        blocks = list(range(index * BLOCKS_EACH, (index + 1) * BLOCKS_EACH))
        entries.append(PlanEntry(index, start=0, num_tokens=length, max_drafts=0, samples=True, new_blocks=[blocks]))
    runner.apply(requests, entries)
    return [RequestInput(each.request_index, 0, each.token_ids, 1) for each in requests]


def forward_ms(runner: ModelRunner, inputs: list[RequestInput]) -> float:
    if not runner.forward(runner.stage(inputs)).graphs:
        raise SystemExit("The pass did not run in a CUDA graph.")
    return median_ms(lambda: runner.forward(runner.stage(inputs)), "cuda")


def traffic(runner: ModelRunner, inputs: list[RequestInput], board: StatusBoard, num_ranks: int) -> tuple[int, int]:
    """A pass's collectives, and the bytes that each rank's link carries for them in a ring. Both are from the trace."""
    before = int(board.trace[COLLECTIVES])
    runner.forward(runner.stage(inputs))
    torch.cuda.synchronize()
    count = int(board.trace[COLLECTIVES]) - before
    lines = board.read().collectives()
    parts = [size if kind == Operation.DISPATCH else size // num_ranks for *_, kind, size in lines]
    return count, sum(parts[-count:]) * (num_ranks - 1)


def report(num_ranks: int, config: EngineConfig, loaded: LoadedModel, board: StatusBoard) -> None:
    spec, forecast = config.target.spec, MemoryEstimate(config, Hardware.here("cuda")).rank
    # The forward pass reads neither the embedding nor the LM head.
    read_ms = 1000 * (forecast.sizes.weight_bytes - 4 * spec.vocab_size * spec.hidden_size) / read_bytes_per_s()
    working_gib = (loaded.footprint.fixed_bytes - forecast.sizes.weight_bytes) / 2**30
    print(f"{torch.cuda.get_device_name()}, {num_ranks} ranks: reading its weights takes {read_ms:.1f} ms")
    print(f"  activations and graphs: {working_gib:.2f} GiB, forecast {forecast.working_bytes / 2**30:.2f}")
    for name, lengths in CASES.items():
        inputs = admit(loaded.runner, lengths)
        took_ms, (count, size_bytes) = (
            forward_ms(loaded.runner, inputs),
            traffic(loaded.runner, inputs, board, num_ranks),
        )
        line = f"  {name:<22}{took_ms:6.2f} ms  {count} collectives  {size_bytes / 1e6:5.0f} MB"
        if name == "128 rows" and num_ranks in DEEPEP_S:
            own_ms, ring_s = took_ms * FULL_LAYERS / LAYERS, size_bytes / (LAYERS - 1) / RING_BYTES_PER_S
            ring_ms, deepep_ms = (own_ms + 1000 * FULL_MOE_LAYERS * each for each in (ring_s, DEEPEP_S[num_ranks]))
            line += f"  projected: {own_ms:.1f} ms alone, {ring_ms:.1f} with an ideal ring, {deepep_ms:.1f} with DeepEP"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 16, 64])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any will do")
    args = parser.parse_args()
    if len(args.ranks) == 1:
        with patch("outrider.models.layers.moe.route", route_evenly):
            report(args.ranks[0], *prepare(args.ranks[0], args.tokenizer))
    else:
        # A process each, so that none finds memory that another has left.
        for num_ranks in args.ranks:
            subprocess.run(
                [sys.executable, __file__, "--ranks", str(num_ranks), "--tokenizer", args.tokenizer], check=True
            )


if __name__ == "__main__":
    main()

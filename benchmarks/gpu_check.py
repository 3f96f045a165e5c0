"""A rank's working memory as `outrider check` forecasts it, beside what a start measures on this GPU.

The weights are random. Most shapes are cut to three layers, since that memory does not grow with them. A rank of a
larger layout is loaded alone, so NCCL's buffers are left out.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from gpu_ep_rank import FP8_BLOCKS

from outrider.engine.config.options import parse_options
from outrider.engine.config.parallel import TARGET, ActorId
from outrider.engine.execution.loader import load_model
from outrider.engine.startup.memory_estimate import Hardware, MemoryEstimate
from outrider.engine.startup.resolve import resolve
from outrider.engine.supervision.board import StatusBoard
from outrider.kernels.device_trace import DeviceTrace
from outrider.models.parallel.state import ParallelState

SHAPES = Path(__file__).parent / "shapes"
CUT = {"hf_overrides": {"num_hidden_layers": 3}}
CUT_FP8 = {"hf_overrides": {"num_hidden_layers": 3, "num_nextn_predict_layers": 1, "quantization_config": FP8_BLOCKS}}
EP = {"enable_expert_parallel": True}
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3, "enable_adaptive_verification": False}}
CASES: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": CUT,
    "llama-3.1-8b, TP4": CUT | {"tensor_parallel_size": 4},
    "qwen3-30b-a3b": CUT,
    "qwen3-30b-a3b, DP8+EP": CUT | EP | {"data_parallel_size": 8},
    "deepseek-v3-cut, TP8+EP": CUT_FP8 | EP | {"tensor_parallel_size": 8},
    "deepseek-v3-cut, DP16+EP": CUT_FP8 | EP | {"data_parallel_size": 16},
    "deepseek-v3-cut, DP16+EP+MTP": CUT_FP8 | EP | MTP | {"data_parallel_size": 16},
    "glm-5-cut, TP8+EP": EP | {"tensor_parallel_size": 8},
}


def compare(name: str, tokenizer: str) -> str:
    given = {"model": str(SHAPES / name.partition(",")[0]), "load_format": "dummy", "tokenizer": tokenizer}
    config, board = resolve(parse_options(given | {"max_model_len": 32768} | CASES[name])), StatusBoard()
    parallel = ParallelState(config.layout.shard(ActorId(TARGET)))
    parallel.trace = DeviceTrace(board.trace, torch.device(config.device))
    loaded = load_model(config, config.target, parallel, config.num_speculative_tokens + 1, is_target=True)
    forecast = MemoryEstimate(config, Hardware.here(config.device)).rank
    # Any error in the weights' size counts too.
    found_bytes = loaded.footprint.fixed_bytes - forecast.sizes.weight_bytes
    return f"{name:<32}forecast {forecast.working_bytes / 2**30:.2f} GiB, found {found_bytes / 2**30:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any will do")
    parser.add_argument("--case", choices=CASES, help="only this one")
    args = parser.parse_args()
    if args.case:
        print(compare(args.case, args.tokenizer))
    else:
        # A process each, so that none finds memory that another has left.
        for name in CASES:
            subprocess.run([sys.executable, *sys.argv, "--case", name], check=True)


if __name__ == "__main__":
    main()

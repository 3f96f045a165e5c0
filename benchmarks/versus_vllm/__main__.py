"""Measures Outrider and vLLM side by side. `python -m benchmarks.versus_vllm.report` makes the tables and the plot."""

import argparse
import math
import signal
import sys
from pathlib import Path
from typing import get_args

from .cells import CELLS
from .rows import H200_GROUPS, ROWS, Size


def _group(text: str) -> list[str]:
    rows = list(dict.fromkeys(text.split(",")))
    if unknown := [row for row in rows if row not in ROWS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(ROWS)}")
    return rows


def _path(text: str) -> Path:
    return Path(text).resolve()


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.versus_vllm", description=__doc__)
    add, servers = parser.add_argument, ["outrider", "vllm"]
    add(
        "groups",
        nargs="*",
        type=_group,
        default=H200_GROUPS,
        metavar="ROW[,ROW...]",
        help=f"rows that share the GPU; by default, for an H200: {' '.join(map(','.join, H200_GROUPS))}",
    )
    add("--folder", type=_path, required=True, help="for checkpoints, logs and compile caches; needs about 50 GB")
    add("--output", type=_path, required=True, help="a JSON Lines file to append the results to")
    add("--vllm", default="vllm", help="the command that comes before `serve`, with absolute paths")
    add("--vllm-flags", default="", help="more flags for vLLM, as in --vllm-flags='--gdn-prefill-backend triton'")
    add("--outrider-flags", default="", help="more flags for Outrider")
    add("--servers", nargs="+", choices=servers, default=servers, help="one alone gives no ratios")
    add("--cells", nargs="+", choices=list(CELLS), default=list(CELLS))
    add("--repeats", type=int, default=3, help="with 0, the servers only start and warm up")
    add("--size", choices=get_args(Size), default="full", help="thin has few layers; tiny is for a CPU")
    add("--max-num-seqs", type=int, default=256, help="below 256, vLLM captures fewer CUDA graphs than by default")
    add("--real-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a name on the Hub")
    add("--questions", help="Spec-Bench's question.jsonl, for the rows with real weights")
    add("--keep-checkpoints", action="store_true", help="for the next run; all of them take about 115 GB")
    add("--start-timeout", type=float, default=600, help="seconds for a server to start and warm up")
    add("--cell-timeout", type=float, default=60, help="seconds for one server's turn at a cell")
    add("--time-limit", type=float, default=math.inf, help="seconds after which no group or cell begins")
    args = parser.parse_args(argv)
    needs_questions = any(ROWS[row].shape is None for group in args.groups for row in group)
    if needs_questions and not Path(args.questions or "").is_file():
        parser.error("the rows with real weights need a file in --questions")
    return args


def main() -> None:
    args = parse_arguments(sys.argv[1:])
    from .comparison import Comparison

    # So that the servers are stopped.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    comparison = Comparison(args)
    comparison.run()
    sys.exit(1 if comparison.failures else 0)


if __name__ == "__main__":
    main()

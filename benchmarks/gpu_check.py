"""What `outrider check` forecasts, beside what a start then finds on this GPU. The weights are random."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from outrider.deploy.cli.check.plan import GIB, make_plan
from outrider.engine.config.options import parse_options
from outrider.engine.config.validation.problems import Problems
from outrider.engine.local import LocalEngine
from outrider.engine.startup.resolve import resolve

SHAPES = Path(__file__).parent / "shapes"
HEAD = {"model": str(SHAPES / "llama-3.1-8b-eagle3"), "num_speculative_tokens": 3}
CASES: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": {},
    "llama-3.1-8b, FP8, EAGLE3": {"quantization": "fp8", "speculative_config": HEAD},
    "qwen3-30b-a3b": {},
    "deepseek-v3-cut": {},
    "qwen3-next-cut": {},
    "nemotron-h-cut": {},
    "llama-3.1-8b, auto in 30% of the card": {"max_model_len": "auto", "gpu_memory_utilization": 0.3},
}


def compare(name: str, tokenizer: str) -> dict[str, Any]:
    given = {"model": str(SHAPES / name.partition(",")[0]), "load_format": "dummy", "tokenizer": tokenizer}
    options, problems = parse_options(given | CASES[name]), Problems()
    plan = make_plan(options, None, problems)
    problems.raise_if_any()
    assert plan and plan.num_blocks
    engine, rank = LocalEngine(config := resolve(options)), plan.forecast.rank
    return {
        "case": name,
        "weights_gib": round(rank.sizes.weight_bytes / GIB, 2),
        "max_model_len": config.max_model_len,
        "forecast_tokens": plan.num_blocks * options.block_size,
        "found_tokens": engine.num_blocks * options.block_size,
        "error_gib": round((plan.num_blocks - engine.num_blocks) * rank.sizes.block_bytes / GIB, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any will do")
    parser.add_argument("--case", choices=CASES, help="only this one")
    args = parser.parse_args()
    if args.case:
        print(json.dumps(compare(args.case, args.tokenizer)))
    else:
        # A process each, so that none finds memory that another has left.
        for name in CASES:
            subprocess.run([sys.executable, *sys.argv, "--case", name], check=True)


if __name__ == "__main__":
    main()

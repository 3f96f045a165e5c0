"""Trained heads on prompts that they have not seen: acceptance under each rule, and speed. All weights are real."""

import argparse
import gc
import time
from pathlib import Path
from typing import Any

import torch
from trained_head import CONTEXT, MAX_TOKENS, read_chats

from outrider.deploy.cli.bench.server import sum_metrics
from outrider.engine import LLM, SamplingParams

Chats = dict[str, list[Any]]

RULES = {
    "shared noise": {},
    "ratio rule": {"rejection_sample_method": "standard", "draft_sample_method": "probabilistic"},
}
CLIENTS, SEEDS = 64, 8


def start(model: str, speculation: dict[str, Any] | None, **options: Any) -> LLM:
    gc.collect()
    torch.cuda.empty_cache()
    options |= {"max_model_len": CONTEXT, "max_num_seqs": CLIENTS, "num_gpu_blocks_override": 4096}
    return LLM(model, speculative_config=speculation, enable_prefix_caching=False, **options)


def generate(llm: LLM, chats: list[Any], temperature: float, count: int = 1) -> int:
    """Returns the number of tokens."""
    params = [
        SamplingParams(temperature=temperature, seed=count * number, n=count, max_tokens=MAX_TOKENS)
        for number in range(len(chats))
    ]
    return sum(len(each.token_ids) for result in llm.chat(chats, params, use_tqdm=False) for each in result.outputs)


def draft_counts(llm: LLM) -> list[float]:
    """Steps with drafts, drafts, accepted drafts, and accepted first drafts."""
    text = llm.metrics()
    sums, prefix = sum_metrics(text), "vllm:spec_decode_num_"
    firsts = (line for line in text.splitlines() if line.startswith(prefix) and 'position="0"' in line)
    counts = [sums[f"{prefix}{name}_total"] for name in ("drafts", "draft_tokens", "accepted_tokens")]
    return [*counts, sum(float(line.split()[-1]) for line in firsts if "_created" not in line)]


def acceptance(model: str, head: str, depth: int, chats: Chats) -> None:
    for rule, keys in RULES.items():
        fixed = {"model": head, "num_speculative_tokens": depth, "enable_adaptive_verification": False, **keys}
        llm = start(model, fixed)
        for name, batch in chats.items():
            for temperature in (1,) if keys else (0, 1):
                before = draft_counts(llm)
                generate(llm, batch, temperature, SEEDS if temperature else 1)
                steps, _, accepted, firsts = (now - then for now, then in zip(draft_counts(llm), before, strict=True))
                print(
                    f"{Path(head).name}, {name}, temperature {temperature}, {rule}: length {1 + accepted / steps:.2f}, "
                    f"first draft {firsts / steps:.3f} of {steps:.0f}",
                    flush=True,
                )
        del llm


def speed(model: str, head: str | None, depth: int, chats: Chats, num_alone: int) -> None:
    llm = start(model, {"model": head, "num_speculative_tokens": depth} if head else None)
    for name, batch in chats.items():
        for temperature in (0, 1):
            rates = []
            for calls in ([[each] for each in batch[:: len(batch) // num_alone]], [batch * 4]):
                # So that the adaptive depth has settled on this load.
                generate(llm, calls[-1][:CLIENTS], temperature)
                began_s, num_tokens = time.perf_counter(), sum(generate(llm, each, temperature) for each in calls)
                rates.append(num_tokens / (time.perf_counter() - began_s))
            print(
                f"{Path(head or 'plain').name}, {name}, temperature {temperature}: "
                f"{rates[0]:.0f} tokens a second alone, {rates[1]:.0f} with {CLIENTS} at once",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("heads", nargs="+", help="folders")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--prompts", type=Path, nargs="+", required=True, help="such as held_out.jsonl and Spec-Bench's"
    )
    parser.add_argument("--parts", nargs="+", choices=("acceptance", "speed"), default=("acceptance", "speed"))
    parser.add_argument("--count", type=int, default=CLIENTS, help="prompts from each file")
    parser.add_argument("--alone", type=int, default=8, help="of those, how many are also timed one by one")
    parser.add_argument("--depth", type=int, default=7)
    args = parser.parse_args()
    chats = {path.stem: read_chats(path, args.count) for path in args.prompts}
    for head in args.heads if "acceptance" in args.parts else ():
        acceptance(args.model, head, args.depth, chats)
    for head in (None, *args.heads) if "speed" in args.parts else ():
        speed(args.model, head, args.depth, chats, args.alone)


if __name__ == "__main__":
    main()

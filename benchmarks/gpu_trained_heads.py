"""Trained heads on prompts that they have not seen: acceptance under each rule, and speed. All weights are real."""

import argparse
import gc
import json
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from gpu_targets import rate
from prompt_files import read_chats
from transformers import AutoTokenizer
from versus_vllm.servers import Server

from outrider.deploy.cli.bench.clients import ask_all
from outrider.deploy.cli.bench.server import sum_metrics
from outrider.engine import LLM, SamplingParams

Chats = dict[str, list[Any]]

RULES = {
    "shared noise": {},
    "ratio rule": {"rejection_sample_method": "standard", "draft_sample_method": "probabilistic"},
}
CLIENTS, SEEDS, MAX_TOKENS, CONTEXT = 64, 8, 128, 1024
SIZES = {"max_model_len": CONTEXT, "max_num_seqs": CLIENTS, "num_gpu_blocks_override": 4096}
PARTS = ("acceptance", "served", "offline")


def start(model: str, speculation: dict[str, Any] | None, **options: Any) -> LLM:
    gc.collect()
    torch.cuda.empty_cache()
    return LLM(model, speculative_config=speculation, enable_prefix_caching=False, **SIZES, **options)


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


def offline_rate(llm: LLM, chats: list[Any], temperature: float, clients: int) -> float:
    calls = [[each] for each in chats] if clients == 1 else [chats]
    began_s, num_tokens = time.perf_counter(), sum(generate(llm, each, temperature) for each in calls)
    return num_tokens / (time.perf_counter() - began_s)


def served_rate(server: Server, tokenizer: Any, chats: list[Any], temperature: float, clients: int) -> float:
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    fields = {"temperature": temperature, "max_tokens": MAX_TOKENS}
    return rate(
        ask_all(server.endpoint, [{"prompt": ids, "seed": n, **fields} for n, ids in enumerate(prompts)], clients)
    )


def speed(name: str, measure: Callable[[list[Any], float, int], float], chats: Chats, num_alone: int) -> None:
    for source, batch in chats.items():
        for temperature in (0, 1):
            rates = []
            for clients, asked in ((1, batch[:: len(batch) // num_alone]), (CLIENTS, batch * 4)):
                # So that the adaptive depth has settled on this load.
                measure(asked[-clients:], temperature, clients)
                rates.append(measure(asked, temperature, clients))
            print(
                f"{name}, {source}, temperature {temperature}: "
                f"{rates[0]:.0f} tokens a second alone, {rates[1]:.0f} with {CLIENTS} at once",
                flush=True,
            )


def start_server(model: str, speculation: dict[str, Any] | None, log: Path) -> Server:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SIZES.items()] + ["--no-enable-prefix-caching"]
    flags += [f"--speculative-config={json.dumps(speculation)}"] if speculation else []
    return Server(log.name, [sys.executable, "-m", "outrider.deploy.cli", "serve", model, *flags], {}, log)


def served_speeds(model: str, drafters: dict[str, Any], chats: Chats, num_alone: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(model)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        servers = [start_server(model, each, Path(folder, name)) for name, each in drafters.items()]
        for server in servers:
            stack.callback(server.stop)
        for server in servers:
            server.wait_until_healthy()
        for server in servers:
            speed(f"{server.name}, served", partial(served_rate, server, tokenizer), chats, num_alone)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("heads", nargs="+", help="folders")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--prompts", type=Path, nargs="+", required=True, help="such as held_out.jsonl and Spec-Bench's"
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--count", type=int, default=CLIENTS, help="prompts from each file")
    parser.add_argument("--alone", type=int, default=8, help="of those, how many are also timed one by one")
    parser.add_argument("--depth", type=int, default=7)
    args = parser.parse_args()
    chats = {path.stem: read_chats(path, args.count) for path in args.prompts}
    for head in args.heads if "acceptance" in args.parts else ():
        acceptance(args.model, head, args.depth, chats)
    drafters = {"plain": None} | {
        Path(each).name: {"model": each, "num_speculative_tokens": args.depth} for each in args.heads
    }
    if "served" in args.parts:
        served_speeds(args.model, drafters, chats, args.alone)
    for name, drafter in drafters.items() if "offline" in args.parts else ():
        speed(f"{name}, offline", partial(offline_rate, start(args.model, drafter)), chats, args.alone)


if __name__ == "__main__":
    main()

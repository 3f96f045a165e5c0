"""Real weights on a CPU: each drafter by Spec-Bench task, beside transformers. Greedy, in float32.

All take turns on each prompt, in a random order and in one process. Times include the prompt.
"""

import argparse
import random
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from cpu_assisted import read_prompts
from transformers import AutoModelForCausalLM, AutoTokenizer

from outrider.deploy.bench.server import sum_metrics
from outrider.engine import LLM, SamplingParams

# "control" is plain decoding again, and shows the noise.
DRAFTERS = ("control", "ngram", "suffix", "draft_model", "draft_model+suffix", "eagle3")
PEERS = ("hf_assisted", "hf_lookup")
CONTEXT = 2048


class Answer(NamedTuple):
    token_ids: list[int]
    drafted_steps: float = 0
    accepted: float = 0


Generate = Callable[[list[int], int], Answer]


def outrider(name: str, args: argparse.Namespace) -> Generate:
    method, _, lookup = name.partition("+")
    model = {"draft_model": args.draft, "eagle3": args.head}.get(method)
    speculation = {"method": method, "model": model, "lookup": lookup or None, "num_speculative_tokens": args.depth}
    speculation |= {"prompt_lookup_min": 2, "prompt_lookup_max": 5} if method == "ngram" else {}
    # One request's blocks, since all share this machine.
    options = {"max_model_len": CONTEXT, "num_gpu_blocks_override": CONTEXT // 16, "enable_prefix_caching": False}
    is_plain = name in ("plain", "control")
    llm = LLM(args.model, device="cpu", speculative_config=None if is_plain else speculation, **options)

    def counts() -> np.ndarray:
        values = sum_metrics(llm.metrics())
        return np.array([values[f"vllm:spec_decode_num_{each}_total"] for each in ("drafts", "accepted_tokens")])

    def generate(prompt_ids: list[int], max_tokens: int) -> Answer:
        before = counts()
        [result] = llm.generate([prompt_ids], SamplingParams(temperature=0, max_tokens=max_tokens))
        return Answer(list(result.outputs[0].token_ids), *(counts() - before))

    return generate


def peer(name: str, args: argparse.Namespace) -> Generate:
    def load(model: str) -> Any:
        return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    target = load(args.model)
    how = {"assistant_model": load(args.draft)} if name == "hf_assisted" else {"prompt_lookup_num_tokens": args.depth}

    def generate(prompt_ids: list[int], max_tokens: int) -> Answer:
        prompt = torch.tensor([prompt_ids])
        mask = torch.ones_like(prompt)
        output = target.generate(prompt, attention_mask=mask, do_sample=False, max_new_tokens=max_tokens, **how)
        return Answer(output[0, len(prompt_ids) :].tolist())

    return generate


def report(totals: dict[str, dict[str, np.ndarray]]) -> None:
    for by_task in totals.values():
        by_task["all"] = np.sum(list(by_task.values()), 0)
    plain = {task: tokens / took_s for task, (tokens, took_s, *_) in totals.pop("plain").items()}
    print(f"\n{'':<20}" + "".join(f"{task:>20}" for task in plain))
    print(f"{'plain, tokens/s':<20}" + "".join(f"{rate:>20.2f}" for rate in plain.values()))
    for name, by_task in totals.items():
        cells = [
            f"{tokens / took_s / plain[task]:.2f}x" + (f" ({1 + accepted / steps:.2f}, {steps:.0f})" if steps else "")
            for task, (tokens, took_s, steps, accepted, _) in by_task.items()
        ]
        print(f"{name:<20}" + "".join(f"{cell:>20}" for cell in cells) + f"  {by_task['all'][-1]:.0f} equal to plain")
    print("In brackets: the acceptance length, and the number of steps with drafts.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, help="Spec-Bench's question.jsonl, or part of it")
    parser.add_argument("--variants", nargs="+", choices=DRAFTERS + PEERS, default=DRAFTERS[:-1] + PEERS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--head", help="for eagle3")
    parser.add_argument("--depth", type=int, default=5)
    parser.add_argument("--per-task", type=int, default=2)
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    variants = {name: (peer if name in PEERS else outrider)(name, args) for name in ("plain", *args.variants)}
    for generate in variants.values():
        generate([1, 2, 3], 8)
    # Tokens, seconds, steps with drafts, accepted drafts, and answers that equal the plain one.
    totals: dict[str, dict[str, np.ndarray]] = {name: defaultdict(lambda: np.zeros(5)) for name in variants}
    random.seed(0)
    for task, text in read_prompts(args.prompts, args.per_task):
        chat = [{"role": "user", "content": text}]
        prompt_ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        answers, took_s = {}, {}
        for name in random.sample(list(variants), len(variants)):
            began_s = time.perf_counter()
            answers[name] = variants[name](prompt_ids, args.max_tokens)
            took_s[name] = time.perf_counter() - began_s
        for name, (token_ids, *counts) in answers.items():
            totals[name][task] += [len(token_ids), took_s[name], *counts, token_ids == answers["plain"].token_ids]
        times = ", ".join(f"{name} {took_s[name]:.1f} s" for name in variants)
        print(f"{task}: {len(prompt_ids)} in, {len(answers['plain'].token_ids)} out; {times}", flush=True)
    report(totals)


if __name__ == "__main__":
    main()

"""Real weights on a CPU: each drafter by Spec-Bench task, beside transformers. Greedy, in float32.

A shared host's speed drifts by more than is being measured, so our engines take turns step by step, each on a clock of
its own. transformers cannot be paused, and answers after them. Times include the prompt.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from cpu_assisted import generate_timed, read_prompts
from transformers import AutoModelForCausalLM, AutoTokenizer

from outrider.deploy.cli.bench.server import sum_metrics
from outrider.engine import SamplingParams
from outrider.engine.config.options import parse_options
from outrider.engine.local import LocalEngine
from outrider.engine.requests.factory import RequestFactory
from outrider.engine.startup.resolve import resolve

# "control" is plain decoding again, and shows the noise.
DRAFTERS = ("control", "ngram", "suffix", "draft_model", "draft_model+suffix", "eagle3")
PEERS = ("hf_assisted", "hf_lookup")
CONTEXT, CHUNK_TOKENS = 2048, 128


class Answer(NamedTuple):
    token_ids: list[int]
    took_s: float
    drafted_steps: float = 0
    accepted: float = 0


class Runner:
    """An engine for which time passes only during its own turns."""

    def __init__(self, name: str, args: argparse.Namespace) -> None:
        method, _, lookup = name.partition("+")
        model = {"draft_model": args.draft, "eagle3": args.head}.get(method)
        drafter = {"method": method, "model": model, "lookup": lookup or None, "num_speculative_tokens": args.depth}
        drafter |= {"prompt_lookup_min": 2, "prompt_lookup_max": 5} if method == "ngram" else {}
        options = {"model": args.model, "device": "cpu", "max_model_len": CONTEXT, "enable_prefix_caching": False}
        # One request's blocks, since all share this machine; and prompts in chunks, so that they take turns too.
        options |= {"num_gpu_blocks_override": CONTEXT // 16, "max_num_batched_tokens": CHUNK_TOKENS, "max_num_seqs": 8}
        options["speculative_config"] = None if name in ("plain", "control") else drafter
        config = resolve(parse_options(options))
        self._factory, self.engine = RequestFactory(config), LocalEngine(config)
        self.token_ids: list[int] = []
        self._used_s = self._turn_began_s = self._asked_s = 0.0
        for role in self.engine.roles.values():
            role.clock = lambda: self._used_s + time.perf_counter() - self._turn_began_s

    def _counts(self) -> np.ndarray:
        values = sum_metrics(self.engine.metrics())
        return np.array([values[f"vllm:spec_decode_num_{each}_total"] for each in ("drafts", "accepted_tokens")])

    def ask(self, prompt_ids: list[int], max_tokens: int) -> None:
        self.token_ids, self._asked_s, self._counts_before = [], self._used_s, self._counts()
        [request] = self._factory.make(prompt_ids, SamplingParams(temperature=0, max_tokens=max_tokens), None)
        self.engine.submit(request)

    def take_turn(self) -> None:
        self._turn_began_s = time.perf_counter()
        for output in self.engine.advance():
            self.token_ids += output.token_ids
        self._used_s += time.perf_counter() - self._turn_began_s

    @property
    def took_s(self) -> float:
        return self._used_s - self._asked_s

    def answer(self) -> Answer:
        return Answer(self.token_ids, self.took_s, *(self._counts() - self._counts_before))


def answer_in_turns(runners: dict[str, Runner], prompt_ids: list[int], max_tokens: int) -> dict[str, Answer]:
    for runner in runners.values():
        runner.ask(prompt_ids, max_tokens)
    while busy := [each for each in runners.values() if each.engine.is_busy]:
        min(busy, key=lambda each: (len(each.token_ids), each.took_s)).take_turn()
    return {name: runner.answer() for name, runner in runners.items()}


def peer(name: str, args: argparse.Namespace) -> Callable[[list[int], int], Answer]:
    load = partial(AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    target = load(args.model)
    how = {"assistant_model": load(args.draft)} if name == "hf_assisted" else {"prompt_lookup_num_tokens": args.depth}
    return lambda prompt_ids, max_tokens: Answer(*generate_timed(target, prompt_ids, max_tokens, **how))


def report(totals: dict[str, dict[str, np.ndarray]]) -> None:
    for by_task in totals.values():
        by_task["all"] = np.sum(list(by_task.values()), 0)
    plain = {task: tokens / took_s for task, (tokens, took_s, *_) in totals.pop("plain").items()}
    print(f"\n{'':<20}" + "".join(f"{task:>20}" for task in plain))
    print(f"{'plain, tokens/s':<20}" + "".join(f"{rate:>20.2f}" for rate in plain.values()))
    for name, by_task in totals.items():
        slot_mapping = [
            f"{tokens / took_s / plain[task]:.3f}x" + (f" ({1 + accepted / steps:.2f}, {steps:.0f})" if steps else "")
            for task, (tokens, took_s, steps, accepted, _) in by_task.items()
        ]
        print(
            f"{name:<20}"
            + "".join(f"{slot:>20}" for slot in slot_mapping)
            + f"  {by_task['all'][-1]:.0f} equal to plain"
        )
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
    names = ["plain", *args.variants]
    runners = {name: Runner(name, args) for name in names if name not in PEERS}
    peers = {name: peer(name, args) for name in names if name in PEERS}

    def answer_all(prompt_ids: list[int], max_tokens: int) -> dict[str, Answer]:
        ours = answer_in_turns(runners, prompt_ids, max_tokens)
        return ours | {name: generate(prompt_ids, max_tokens) for name, generate in peers.items()}

    answer_all([1, 2, 3], 8)
    # Tokens, seconds, steps with drafts, accepted drafts, and answers that equal the plain one.
    totals: dict[str, dict[str, np.ndarray]] = {name: defaultdict(lambda: np.zeros(5)) for name in names}
    for task, text in read_prompts(args.prompts, args.per_task):
        chat = [{"role": "user", "content": text}]
        prompt_ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        answers = answer_all(prompt_ids, args.max_tokens)
        for name, (token_ids, *figures) in answers.items():
            totals[name][task] += [len(token_ids), *figures, token_ids == answers["plain"].token_ids]
        times = ", ".join(f"{name} {answer.took_s:.2f} s" for name, answer in answers.items())
        print(f"{task}: {len(prompt_ids)} in, {len(answers['plain'].token_ids)} out; {times}", flush=True)
    report(totals)


if __name__ == "__main__":
    main()

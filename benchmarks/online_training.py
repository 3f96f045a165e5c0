"""A head that trains itself from none, beside a plain server: what it costs, what it learns, and a shift of traffic.

All weights are real. The evaluation's requests use an API key that the head does not learn from.
"""

import argparse
import json
import shlex
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any

import torch
from gpu_targets import Body, rate
from gpu_trained_heads import draft_counts, start
from prompt_files import read_chats, read_tasks, spaced
from training_curve import Curve
from transformers import AutoConfig, AutoTokenizer
from versus_vllm.checkpoints import spec_of
from versus_vllm.servers import Server

from outrider.deploy.cli.bench.clients import ask_all
from outrider.deploy.cli.bench.server import get, sum_metrics
from outrider.engine import SamplingParams
from outrider.models.cache import cache_bytes

LEARNT, UNLEARNT = "traffic", "evaluation"
NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 2, "prompt_lookup_max": 5}
TRAFFIC_TEMPERATURE = 0.7
TEMPERATURES = (0, TRAFFIC_TEMPERATURE)


def start_servers(args: argparse.Namespace, folder: Path) -> Iterator[Server]:
    training = {"output_directory": str(folder / "heads"), "api_keys": [LEARNT]}
    drafter = {"method": args.method, "num_speculative_tokens": args.depth, "online_training": training}
    ours, common = [sys.executable, "-m", "outrider.deploy.cli"], ["serve", args.model, "--max-model-len=1024"]
    spec = spec_of(AutoConfig.from_pretrained(args.model).to_dict())
    pool_bytes = cache_bytes(spec, 512 * max(16, args.clients), torch.bfloat16)
    common += [f"--max-num-seqs={args.clients}", f"--kv-cache-memory-bytes={pool_bytes}"]
    own = [*common, *["--batch-invariant"] * args.batch_invariant, "--api-key", LEARNT, UNLEARNT]
    commands = {"training": [*ours, *own, f"--speculative-config={json.dumps(drafter)}"], "plain": [*ours, *own]}
    if args.vllm:
        # With a fixed KV cache, vLLM only checks that this share is free.
        theirs = [*shlex.split(args.vllm), *common, "--gpu-memory-utilization=0.01"]
        commands |= {"vLLM": theirs, "vLLM ngram": [*theirs, f"--speculative-config={json.dumps(NGRAM)}"]}
    for name, command in commands.items():
        # vLLMs that share a cache could compile into one folder at once.
        cache = {"VLLM_CACHE_ROOT": str(args.output / name.replace(" ", "-"))}
        yield Server(name, command, cache, args.output / f"{name}.log")


class Study:
    def __init__(self, args: argparse.Namespace, servers: list[Server]) -> None:
        self._args, self._servers, self._seeds = args, servers, count()
        self._tokenizer = AutoTokenizer.from_pretrained(args.model)
        self._kept: list[tuple[Body, list[int], float]] = []  # with the reply's tokens, and the head just after

    def _bodies(self, chats: list[Any], temperature: float, **fields: Any) -> list[Body]:
        prompts = self._tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        fields |= {"temperature": temperature, "max_tokens": self._args.max_tokens}
        return [{"prompt": each, "seed": next(self._seeds), **fields} for each in prompts]

    def _ask(self, server: Server, key: str, bodies: list[Body], clients: int) -> list[Any]:
        return ask_all(server.endpoint._replace(api_key=key), bodies, clients)

    def metrics(self) -> dict[str, float]:
        sums = sum_metrics(get(f"{self._servers[0].endpoint.url}/metrics"))
        return defaultdict(float, {name.partition(":")[2].removesuffix("_total"): each for name, each in sums.items()})

    def _measure(
        self, name: str, bodies: list[Body], clients: int, key: str, has_vllm: bool = False
    ) -> Callable[[], None]:
        """Times the other servers now, and returns what times the one in training.

        Call it before any traffic. After that, an idle server's trainer takes the GPU from the others.
        """
        warm_up, timed = bodies[:clients], bodies[clients:]

        def rate_of(server: Server) -> float:
            self._ask(server, key, warm_up, clients)
            return rate(self._ask(server, key, timed, clients))

        others = {server.name: rate_of(server) for server in self._servers[1 : None if has_vllm else 2]}

        def finish() -> None:
            before, began_s, own = self.metrics(), time.monotonic(), rate_of(self._servers[0])
            risen = {series: each - before[series] for series, each in self.metrics().items()}
            ratios = ", ".join(f"{own / each:.2f} times {server}" for server, each in others.items())
            share, length = (
                risen["trainer_seconds"] / (time.monotonic() - began_s),
                risen["generation_tokens"] / risen["steps"],
            )
            print(
                f"{name}: {own:.0f} a second, {ratios}; {length:.2f} tokens a step; the trainer took {share:.2f}",
                flush=True,
            )

        return finish

    def full_load(self, folder: Path, key: str, rounds: int) -> Callable[[], None]:
        """Without drafts, so that a gain hides no cost."""
        clients, chats = self._args.clients, read_chats(folder / "train.jsonl", rounds * self._args.clients)
        bodies = self._bodies(chats, TRAFFIC_TEMPERATURE, speculation={"max_draft_tokens": 0})
        return self._measure(f"{clients} clients, no drafts, key {key}", bodies, clients, key)

    def traffic(self, folder: Path, curve: Curve, end_minute: float) -> None:
        args, chats = self._args, cycle(read_chats(folder / "train.jsonl", 10**5))
        while curve.minute < end_minute:
            bodies = self._bodies([*islice(chats, 8 * args.clients)], TRAFFIC_TEMPERATURE)
            replies, now = self._ask(self._servers[0], LEARNT, bodies, args.clients), self.metrics()
            pairs = islice(zip(bodies, replies, strict=True), 0, None, args.clients)
            self._kept += [(body, reply.token_ids, now["head_version"]) for body, reply in pairs]
            names = ("steps", "seconds", "loss", "held_out_length", "restarts")
            shown = {name: round(now[f"trainer_{name}"], 2) for name in names}
            print(
                f"{curve.minute:.1f} min: head {now['head_version']:.0f}, {rate(replies):.0f} a second, {shown}",
                flush=True,
            )

    def compare_with_plain(self) -> None:
        """Call it last. It leaves the training server idle, and so gives the trainer more than its share."""
        bodies, own_ids, versions = zip(*self._kept, strict=True)
        plain = self._ask(self._servers[1], LEARNT, list(bodies), self._args.clients)
        num_same = sum(ours == theirs.token_ids for ours, theirs in zip(own_ids, plain, strict=True))
        num_accepted = self.metrics()["spec_decode_num_accepted_tokens"]
        print(
            f"{num_same} of {len(plain)} seeded replies, under heads {min(versions):.0f} to {max(versions):.0f}, "
            f"equal plain decoding. In all, {num_accepted:.0f} drafts were accepted",
            flush=True,
        )

    def _one_client(self, name: str, chats: list[Any], temperature: float, has_vllm: bool) -> Callable[[], None]:
        bodies = self._bodies(chats, temperature)
        return self._measure(f"{name}, temperature {temperature}", bodies, 1, UNLEARNT, has_vllm)

    def held_out(self, folder: Path, has_vllm: bool) -> list[Callable[[], None]]:
        """Each prompt is sent once, or the lookup would know its answer."""
        chats = read_chats(folder / "held_out.jsonl", 2 * (self._args.alone + 1))
        pairs = enumerate(TEMPERATURES)
        return [self._one_client(f"{folder.name}, held out", chats[first::2], each, has_vllm) for first, each in pairs]

    def spec_bench(self, tasks: dict[str, list[Any]]) -> list[Callable[[], None]]:
        count = self._args.alone // 2 + 1
        return [
            self._one_client(f"Spec-Bench, {task}", spaced(chats, count), 0, False) for task, chats in tasks.items()
        ]


def keep_head(folder: Path, copy: Path) -> list[Path]:
    if not (latest := folder / "heads/latest").exists():
        print(f"{copy.name}: no head is saved yet", flush=True)
        return []
    return [shutil.copytree(latest.resolve(), copy, dirs_exist_ok=True)]


def run_servers(args: argparse.Namespace, tasks: dict[str, list[Any]]) -> list[Path]:
    """Returns the heads that each kind of traffic ended with."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        servers = list(start_servers(args, Path(folder)))
        for server in servers:
            stack.callback(server.stop)
        for server in servers:
            server.wait_until_healthy()
        study = Study(args, servers)
        after_shift = study.held_out(args.second, has_vllm=False)
        before_shift = study.held_out(args.first, has_vllm=True) + study.spec_bench(tasks)
        # Nothing is recorded or trained here, so the difference from the next is the cost of those.
        study.full_load(args.first, UNLEARNT, rounds=8)()
        # Last, since the host's speed drifts, and a full load feels that.
        full_load = study.full_load(args.first, LEARNT, rounds=32)
        curve = Curve(lambda: study.metrics()["trainer_held_out_length"], args.output / "training.log")
        with curve.phase(f"traffic: {args.first.name}"):
            full_load()
            study.traffic(args.first, curve, args.minutes[0])
        heads = keep_head(Path(folder), args.output / "head-before-shift")
        with curve.phase("one client, not learnt from"):
            for finish in before_shift:
                finish()
        with curve.phase(f"traffic: {args.second.name}"):
            study.traffic(args.second, curve, curve.minute + args.minutes[1])
        heads += keep_head(Path(folder), args.output / "head-after-shift")
        for finish in after_shift:
            finish()
        curve.save(args.output / "online-training.png")
        if args.batch_invariant:
            study.compare_with_plain()
    return heads


def print_lengths(args: argparse.Namespace, head: Path, tasks: dict[str, list[Any]]) -> None:
    """At full depth, with no lookup. The trainer's own figure is on prompts that the traffic repeats."""
    llm = start(args.model, {"model": str(head), "enable_adaptive_verification": False}, enforce_eager=True)
    sources = [(f"{each.name}, held out", each / "held_out.jsonl") for each in (args.first, args.second)]
    cases = [(name, read_chats(path, args.clients), each) for name, path in sources for each in TEMPERATURES]
    cases += [(f"Spec-Bench, {task}", spaced(chats, args.clients), 0) for task, chats in tasks.items()]
    for name, chats, temperature in cases:
        before, fields = draft_counts(llm), {"temperature": temperature, "max_tokens": args.max_tokens}
        llm.chat(chats, [SamplingParams(seed=seed, **fields) for seed in range(len(chats))], use_tqdm=False)
        steps, _, accepted, _ = (now - then for now, then in zip(draft_counts(llm), before, strict=True))
        print(f"{head.name}, {name}, temperature {temperature}: length {1 + accepted / steps:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("first", type=Path, help="a folder from examples/make_prompts.py")
    add("second", type=Path, help="another, for the traffic after the shift")
    add("--output", type=Path, required=True, help="a folder for the plot, two heads and the servers' logs")
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    add("--method", default="dspark")
    add("--depth", type=int, default=6)
    add("--minutes", type=float, nargs=2, default=(8, 1.5), help="of traffic, before and after the shift")
    add("--clients", type=int, default=64)
    add("--alone", type=int, default=31, help="prompts for a figure with one client; half for Spec-Bench")
    add("--max-tokens", type=int, default=192)
    add("--questions", type=Path, help="Spec-Bench's question.jsonl")
    add("--vllm", help="the command that comes before `serve`")
    add("--batch-invariant", action="store_true", help="also compares replies with plain decoding")
    args = parser.parse_args()
    args.output = args.output.resolve()
    args.output.mkdir(parents=True, exist_ok=True)
    tasks = read_tasks(args.questions) if args.questions else {}
    for head in run_servers(args, tasks):
        print_lengths(args, head, tasks)


if __name__ == "__main__":
    main()

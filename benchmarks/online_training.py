"""A head that trains itself from none, beside a plain server: what it costs, what it learns, and a shift of traffic.

All weights are real. The evaluation's requests use an API key that the head does not learn from.
"""

import argparse
import json
import shlex
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any

from gpu_targets import Body, rate
from matplotlib.figure import Figure
from prompt_files import LONGEST_PROMPT_CHARS, read_chats
from transformers import AutoTokenizer
from versus_vllm.servers import Server

from outrider.deploy.cli.bench.clients import ask_all
from outrider.deploy.cli.bench.server import get, sum_metrics

LEARNT, UNLEARNT = "traffic", "evaluation"
NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 2, "prompt_lookup_max": 5}
TRAFFIC_TEMPERATURE = 0.7


def start_servers(args: argparse.Namespace, folder: Path) -> Iterator[Server]:
    training = {"output_directory": str(folder / "heads"), "api_keys": [LEARNT]}
    drafter = {"method": args.method, "num_speculative_tokens": args.depth, "online_training": training}
    ours, common = [sys.executable, "-m", "outrider.deploy.cli"], ["serve", args.model, "--max-model-len=1024"]
    common += [f"--max-num-seqs={args.clients}", f"--num-gpu-blocks-override={64 * args.clients}"]
    own = [*common, *["--batch-invariant"] * args.batch_invariant, "--api-key", LEARNT, UNLEARNT]
    commands = {"training": [*ours, *own, f"--speculative-config={json.dumps(drafter)}"], "plain": [*ours, *own]}
    if args.vllm:
        theirs = [*shlex.split(args.vllm), *common, "--gpu-memory-utilization=0.2"]
        commands |= {"vLLM": theirs, "vLLM ngram": [*theirs, f"--speculative-config={json.dumps(NGRAM)}"]}
    for name, command in commands.items():
        yield Server(name, command, {}, args.output / f"{name}.log")


class Study:
    def __init__(self, args: argparse.Namespace, servers: list[Server]) -> None:
        self._args, self._servers, self._seeds = args, servers, count()
        self._tokenizer = AutoTokenizer.from_pretrained(args.model)
        self._began_s = time.monotonic()
        self.points: list[tuple[float, float]] = []

    def _bodies(self, chats: list[Any], temperature: float, **fields: Any) -> list[Body]:
        prompts = self._tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        fields |= {"temperature": temperature, "max_tokens": self._args.max_tokens}
        return [{"prompt": each, "seed": next(self._seeds), **fields} for each in prompts]

    def _ask(self, server: Server, key: str, bodies: list[Body], clients: int) -> list[Any]:
        return ask_all(server.endpoint._replace(api_key=key), bodies, clients)

    def _metrics(self) -> dict[str, float]:
        sums = sum_metrics(get(f"{self._servers[0].endpoint.url}/metrics"))
        return defaultdict(float, {name.partition(":")[2].removesuffix("_total"): each for name, each in sums.items()})

    def full_load(self, folder: Path) -> None:
        """Without drafts, so that a gain hides no cost."""
        clients, chats = self._args.clients, read_chats(folder / "train.jsonl", 8 * self._args.clients)
        bodies = self._bodies(chats, TRAFFIC_TEMPERATURE, speculation={"max_draft_tokens": 0})
        for server in self._servers[:2]:
            self._ask(server, LEARNT, bodies[: 2 * clients], clients)
        plain, before = rate(self._ask(self._servers[1], LEARNT, bodies, clients)), self._metrics()
        began_s, training = time.monotonic(), rate(self._ask(self._servers[0], LEARNT, bodies, clients))
        share = (self._metrics()["trainer_seconds"] - before["trainer_seconds"]) / (time.monotonic() - began_s)
        print(
            f"{clients} clients without drafts: {training / plain:.3f} of {plain:.0f}; the trainer took {share:.2f}",
            flush=True,
        )

    def traffic(self, folder: Path, minutes: float) -> None:
        args, end_s, kept = self._args, time.monotonic() + 60 * minutes, []
        chats = cycle(read_chats(folder / "train.jsonl", 10**5))
        while time.monotonic() < end_s:
            bodies = self._bodies([*islice(chats, 8 * args.clients)], TRAFFIC_TEMPERATURE)
            replies, now = self._ask(self._servers[0], LEARNT, bodies, args.clients), self._metrics()
            kept += islice(zip(bodies, replies, strict=True), 0, None, args.clients)
            self.points.append(((time.monotonic() - self._began_s) / 60, now["trainer_held_out_length"] or 1))
            shown = {
                name: round(now[f"trainer_{name}"], 2) for name in ("steps", "loss", "held_out_length", "restarts")
            }
            print(
                f"{self.points[-1][0]:.1f} min: head {now['head_version']:.0f}, {rate(replies):.0f} a second, {shown}",
                flush=True,
            )
        if args.batch_invariant:
            plain = self._ask(self._servers[1], LEARNT, [body for body, _ in kept], args.clients)
            num_same = sum(ours.token_ids == theirs.token_ids for (_, ours), theirs in zip(kept, plain, strict=True))
            print(f"{num_same} of {len(kept)} seeded replies, from all through this traffic, equal plain decoding")

    def one_client(self, name: str, chats: list[Any], temperature: float) -> None:
        # Each prompt is sent once, or the lookup would know its answer.
        (warm_up, *bodies), rates = self._bodies(chats, temperature), {}
        for server in self._servers:
            self._ask(server, UNLEARNT, [warm_up], 1)
            before, began_s = self._metrics(), time.monotonic()
            rates[server.name] = round(rate(self._ask(server, UNLEARNT, bodies, 1)))
            if server is self._servers[0]:
                risen = {key: each - before[key] for key, each in self._metrics().items()}
                length, share = (
                    risen["generation_tokens"] / risen["steps"],
                    risen["trainer_seconds"] / (time.monotonic() - began_s),
                )
        print(
            f"{name}, temperature {temperature}: {rates}; {length:.2f} tokens a step; the trainer took {share:.2f}",
            flush=True,
        )

    def held_out(self, folder: Path) -> None:
        chats = read_chats(folder / "held_out.jsonl", 2 * (self._args.alone + 1))
        for first, temperature in enumerate((0, TRAFFIC_TEMPERATURE)):
            self.one_client(f"{folder.name}, held out", chats[first::2], temperature)

    def spec_bench(self, path: Path) -> None:
        tasks = defaultdict(list)
        for each in map(json.loads, path.read_text().splitlines()):
            text = each["turns"][0]
            text = (
                text
                if len(text) <= 2 * LONGEST_PROMPT_CHARS
                else text[:LONGEST_PROMPT_CHARS] + text[-LONGEST_PROMPT_CHARS:]
            )
            # MT-Bench's eight categories are one task, and only its questions have two turns.
            tasks["mt_bench" if each["turns"][1:] else each["category"]].append([{"role": "user", "content": text}])
        for task, chats in tasks.items():
            self.one_client(f"Spec-Bench, {task}", chats[:: max(1, len(chats) // (self._args.alone + 1))], 0)


def save_plot(points: list[tuple[float, float]], shift_minute: float, path: Path) -> None:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    panel = figure.add_subplot(xlabel="minutes", ylabel="acceptance length on held-out requests")
    panel.plot(*zip(*points, strict=True))
    panel.axvline(shift_minute, color="grey", linestyle="--", label="the traffic shifts")
    panel.set(xlim=0, ylim=1)
    panel.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("first", type=Path, help="a folder from examples/make_prompts.py")
    add("second", type=Path, help="another, for the traffic after the shift")
    add("--output", type=Path, required=True, help="a folder for the plot and the servers' logs")
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    add("--method", default="dspark")
    add("--depth", type=int, default=6)
    add("--minutes", type=float, nargs=2, default=(8, 3), help="of traffic, before and after the shift")
    add("--clients", type=int, default=64)
    add("--alone", type=int, default=12, help="prompts for each figure with one client")
    add("--max-tokens", type=int, default=192)
    add("--questions", type=Path, help="Spec-Bench's question.jsonl")
    add("--vllm", help="the command that comes before `serve`")
    add("--batch-invariant", action="store_true", help="also compares replies with plain decoding")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        servers = list(start_servers(args, Path(folder)))
        for server in servers:
            stack.callback(server.stop)
        for server in servers:
            server.wait_until_healthy()
        study = Study(args, servers)
        study.full_load(args.first)
        study.traffic(args.first, args.minutes[0])
        study.held_out(args.first)
        if args.questions:
            study.spec_bench(args.questions)
        shift_minute = study.points[-1][0]
        study.traffic(args.second, args.minutes[1])
        save_plot(study.points, shift_minute, args.output / "online-training.png")
        study.held_out(args.second)


if __name__ == "__main__":
    main()

"""A head that trains itself from none, beside a plain server: what it costs, what it learns, and a shift of traffic.

All weights are real. The evaluation's requests use an API key that the head does not learn from.
"""

import argparse
import json
import re
import shlex
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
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
REPLACED_LENGTH = re.compile(r"held-out acceptance length is [\d.]+, against (\d+\.\d+)")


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
        self._began_s = 0.0  # of the first traffic
        self._num_replaced = 0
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

    def _measure(self, name: str, bodies: list[Body], clients: int, key: str) -> Callable[[], None]:
        """Times the other servers now, and returns what times the one in training.

        Call it before any traffic. After that, an idle server's trainer takes the GPU from the others.
        """
        warm_up, timed = bodies[:clients], bodies[clients:]

        def rate_of(server: Server) -> float:
            self._ask(server, key, warm_up, clients)
            return rate(self._ask(server, key, timed, clients))

        others = {server.name: rate_of(server) for server in self._servers[1:]}

        def finish() -> None:
            before, began_s, own = self._metrics(), time.monotonic(), rate_of(self._servers[0])
            risen = {series: each - before[series] for series, each in self._metrics().items()}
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

    def full_load(self, folder: Path) -> Callable[[], None]:
        """Without drafts, so that a gain hides no cost."""
        clients, chats = self._args.clients, read_chats(folder / "train.jsonl", 16 * self._args.clients)
        bodies = self._bodies(chats, TRAFFIC_TEMPERATURE, speculation={"max_draft_tokens": 0})
        return self._measure(f"{clients} clients, no drafts", bodies, clients, LEARNT)

    def _add_points(self, length: float) -> None:
        """The gauge has only the winner's length. The log has the loser's too, which shows the dip after a shift."""
        replaced = REPLACED_LENGTH.findall((self._args.output / "training.log").read_text())[self._num_replaced :]
        self._num_replaced += len(replaced)
        minute = (time.monotonic() - self._began_s) / 60
        self.points += [(minute, float(each)) for each in (*replaced, length)]

    def traffic(self, folder: Path, minutes: float) -> None:
        args, end_s, kept = self._args, time.monotonic() + 60 * minutes, []
        self._began_s = self._began_s or time.monotonic()
        chats = cycle(read_chats(folder / "train.jsonl", 10**5))
        while time.monotonic() < end_s:
            bodies = self._bodies([*islice(chats, 8 * args.clients)], TRAFFIC_TEMPERATURE)
            replies, now = self._ask(self._servers[0], LEARNT, bodies, args.clients), self._metrics()
            kept += islice(zip(bodies, replies, strict=True), 0, None, args.clients)
            self._add_points(now["trainer_held_out_length"] or 1)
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

    def _one_client(self, name: str, chats: list[Any], temperature: float) -> Callable[[], None]:
        return self._measure(f"{name}, temperature {temperature}", self._bodies(chats, temperature), 1, UNLEARNT)

    def held_out(self, folder: Path) -> list[Callable[[], None]]:
        """Each prompt is sent once, or the lookup would know its answer."""
        chats = read_chats(folder / "held_out.jsonl", 2 * (self._args.alone + 1))
        pairs = enumerate((0, TRAFFIC_TEMPERATURE))
        return [self._one_client(f"{folder.name}, held out", chats[first::2], each) for first, each in pairs]

    def spec_bench(self, path: Path) -> list[Callable[[], None]]:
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
        count = self._args.alone + 1
        return [
            self._one_client(f"Spec-Bench, {task}", chats[:: max(1, len(chats) // count)], 0)
            for task, chats in tasks.items()
        ]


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
        full_load, after_shift = study.full_load(args.first), study.held_out(args.second)
        before_shift = study.held_out(args.first) + (study.spec_bench(args.questions) if args.questions else [])
        full_load()
        study.traffic(args.first, args.minutes[0])
        for finish in before_shift:
            finish()
        shift_minute = study.points[-1][0]
        study.traffic(args.second, args.minutes[1])
        save_plot(study.points, shift_minute, args.output / "online-training.png")
        for finish in after_shift:
            finish()


if __name__ == "__main__":
    main()

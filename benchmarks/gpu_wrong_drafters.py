"""What a drafter that is always wrong costs: a server for each drafter and a plain one, which take turns.

The model is the Llama-3.1-8B shape with random weights. The drafters really run, and every draft is rejected.
The servers share one GPU, and each takes about 32 GiB.
"""

import argparse
import json
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from gpu_targets import DRAFTERS, LONG_CONTEXT, TARGET, Body, bodies, speculation
from versus_vllm.servers import Server

from outrider.deploy.cli.bench.clients import ask_all
from outrider.deploy.cli.bench.server import get, sum_metrics

# The swinging load's clients, one burst after another. Its bursts of 1 and 64 are also the figures for those loads.
SWINGS = (1, 64, 4, 128, 16, 1)
KV_BLOCKS = 6500


def start(name: str, tokenizer: str, folder: Path) -> Server:
    flags = [f"--tokenizer={tokenizer}", "--load-format=dummy", f"--max-model-len={LONG_CONTEXT + 768}"]
    flags.append(f"--num-gpu-blocks-override={KV_BLOCKS}")
    if name in DRAFTERS:
        drafter = speculation(name, 1, adapts=True)
        if name == "dspark":
            # A random head is wrong by itself, and imposed acceptance would spare it the work of its confidences.
            del drafter["rejection_sample_method"], drafter["synthetic_acceptance_length"]
        flags.append(f"--speculative-config={json.dumps(drafter)}")
    return Server(name, [sys.executable, "-m", "outrider.deploy.cli", "serve", TARGET, *flags], {}, folder / name)


def warm_up(server: Server) -> None:
    try:
        server.wait_until_healthy()
    except Exception as error:
        raise SystemExit(f"{server.name}: {error}\n{server.log_tail()}") from None
    # Too short for the policy to learn much, so its first probes are still timed.
    for count, length in ((1, LONG_CONTEXT), (16, 512)):
        ask_all(server.endpoint, bodies(count, length, max_tokens=2), count)


class Turn(NamedTuple):
    took_s: float
    drafts: float  # each is a verified row that was wasted


def take_turn(server: Server, asked: list[Body]) -> Turn:
    def drafts() -> float:
        return sum_metrics(get(f"{server.endpoint.url}/metrics")).get("vllm:spec_decode_num_draft_tokens_total", 0)

    before, replies = drafts(), ask_all(server.endpoint, asked, len(asked))
    return Turn(max(each.last_s for each in replies) - min(each.sent_s for each in replies), drafts() - before)


def one_round(servers: list[Server]) -> dict[str, dict[str, Turn]]:
    """Each load's turns, by server."""

    def turns(asked: list[Body]) -> dict[str, Turn]:
        return {server.name: take_turn(server, asked) for server in random.sample(servers, len(servers))}

    bursts = [turns(bodies(clients)) for clients in SWINGS]
    return {
        "1 client": bursts[0],
        "8": turns(bodies(8)),
        "64": bursts[1],
        "256, prompts of 128": turns(bodies(256, 128)),
        "swinging": {name: Turn(*map(sum, zip(*(each[name] for each in bursts), strict=True))) for name in bursts[0]},
        f"a context of {LONG_CONTEXT}": turns(bodies(1, LONG_CONTEXT)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drafters", nargs="+", choices=DRAFTERS, default=["eagle3", "draft_model", "ngram"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any will do")
    args = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        servers = [start(name, args.tokenizer, Path(folder)) for name in ("plain", *args.drafters)]
        for server in servers:
            stack.callback(server.stop)
        with ThreadPoolExecutor(len(servers)) as pool:
            list(pool.map(warm_up, servers))
        for number in range(1, args.repeats + 1):
            print(f"Round {number}, as times the plain rate:")
            for load, turns in one_round(servers).items():
                plain_s = turns.pop("plain").took_s
                texts = [
                    f"{n} {plain_s / each.took_s:.3f} ({each.drafts:.0f} drafts)" for n, each in sorted(turns.items())
                ]
                print(f"  {load}: plain {plain_s:.2f} s; {', '.join(texts)}", flush=True)


if __name__ == "__main__":
    main()

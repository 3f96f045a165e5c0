"""Decode speed through Serve on a GPU: the Llama-3.1-8B shape with random weights, plain and drafted.

Each drafter, a model of the Llama-3.2-1B shape or an EAGLE3 head, really runs, but its acceptance is imposed.
"""

import argparse
import json
import random
import socket
import statistics
import time
from pathlib import Path

import httpx
from harness import draft_counts, read_metrics, serving, stream_all

SHAPES = Path(__file__).parent / "shapes"
DRAFTERS = {"plain": None, "draft_model": "llama-3.2-1b", "eagle3": "llama-3.1-8b-eagle3"}
PROMPT_TOKENS, OUTPUT_TOKENS = 512, 256
TOP_P = {"temperature": 0.7, "top_p": 0.9}
SAMPLINGS = {
    "greedy": {"temperature": 0},
    "top-p 0.9": TOP_P,
    "penalties, logprobs": {**TOP_P, "repetition_penalty": 1.1, "frequency_penalty": 0.3, "logprobs": 5},
    "grammar": {**TOP_P, "structured_outputs": {"regex": '[^"]*'}, "min_tokens": OUTPUT_TOKENS},
}


def measure(client: httpx.Client, name: str, streams: int, repeats: int, **params: object) -> None:
    def wave() -> list[dict[str, object]]:
        prompts = (random.choices(range(1000, 40_000), k=PROMPT_TOKENS) for _ in range(streams))
        return [{"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True, **params} for prompt in prompts]

    stream_all(client, wave(), streams)
    drafts_before, accepted_before = draft_counts(client)
    replies = [reply for _ in range(repeats) for reply in stream_all(client, wave(), streams)]
    drafts, accepted = draft_counts(client)
    length = 1 + (accepted - accepted_before) / max(1, drafts - drafts_before)
    token_ms = sorted(1000 * (reply.last_s - reply.first_s) / (len(reply.token_ids) - 1) for reply in replies)
    median_ms = statistics.median(token_ms)
    first_ms = 1000 * statistics.median(reply.first_s - reply.sent_s for reply in replies)
    print(
        f"{name:<32} streams {streams:>3}  step {median_ms * length:6.2f} ms  token {median_ms:5.2f} ms "
        f"({token_ms[0]:.2f} to {token_ms[-1]:.2f})  acceptance length {length:.2f}  first token {first_ms:.0f} ms",
        flush=True,
    )


def measure_abort(client: httpx.Client, stream: bool) -> None:
    body = {"prompt": [1] * PROMPT_TOKENS, "max_tokens": 4096, "ignore_eos": True, "stream": stream}
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(json.dumps(body))}\r\n\r\n"
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        connection.sendall((head + json.dumps(body)).encode())
        time.sleep(1)
        if not read_metrics(client)["vllm:kv_cache_usage_perc"]:
            raise SystemExit("The request to abort is not running.")
    closed_s = time.perf_counter()
    while read_metrics(client)["vllm:kv_cache_usage_perc"]:
        time.sleep(0.005)
    print(f"blocks free {1000 * (time.perf_counter() - closed_s):.0f} ms after a disconnect (stream: {stream})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any will do")
    parser.add_argument("--drafters", nargs="+", choices=DRAFTERS, default=list(DRAFTERS), help="one server each")
    parser.add_argument("--depth", type=int, default=4)
    parser.add_argument("--acceptance-length", type=float, default=3)
    parser.add_argument("--streams", type=int, nargs="+", default=[1])
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    random.seed(0)
    for drafter in args.drafters:
        options = {"load_format": "dummy", "device": "cuda", "tokenizer": args.tokenizer, "max_model_len": 8192}
        if shape := DRAFTERS[drafter]:
            options["speculative_config"] = {
                "method": drafter,
                "model": str(SHAPES / shape),
                "num_speculative_tokens": args.depth,
                "enable_adaptive_verification": False,
                "rejection_sample_method": "synthetic",
                "synthetic_acceptance_length": args.acceptance_length,
            }
        with serving(str(SHAPES / "llama-3.1-8b"), **options) as client:
            for streams in args.streams:
                for name, params in SAMPLINGS.items():
                    # Acceptance cannot be imposed under a grammar.
                    if shape and "structured_outputs" in params:
                        continue
                    measure(client, f"{drafter}, {name}", streams, args.repeats if streams == 1 else 1, **params)
            for stream in (True, False):
                measure_abort(client, stream)


if __name__ == "__main__":
    main()

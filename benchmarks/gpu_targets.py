"""Speed on a GPU under every kind of load, in one run: the Llama-3.1-8B shape in bfloat16, with random weights.

The drafters really run, but their acceptance is imposed. Prompts have 512 tokens and answers 256.
"""

import argparse
import gc
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from gpu_floors import Floors, attention_s, prefill_flops
from harness import serving_by_haproxy, serving_by_proxy

from outrider.deploy.cli.bench.clients import Endpoint, Reply, ask_all
from outrider.deploy.cli.bench.server import serving, sum_metrics
from outrider.engine import SamplingParams
from outrider.engine.config.options import parse_options
from outrider.engine.local import LocalEngine
from outrider.engine.requests.factory import RequestFactory
from outrider.engine.startup.resolve import resolve

SHAPES = Path(__file__).parent / "shapes"
TARGET = str(SHAPES / "llama-3.1-8b")
DRAFTERS = {
    "eagle3": "llama-3.1-8b-eagle3",
    "dspark": "llama-3.1-8b-dspark",
    "draft_model": "llama-3.2-1b",
    "ngram": None,
}
PROMPT_TOKENS, OUTPUT_TOKENS, LONG_CONTEXT, LONG_PROMPT = 512, 256, 32_000, 8192
GREEDY = {"temperature": 0, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True}
# For each request in turn, how many may be open when it is sent.
LOADS = {
    "1": [1] * 3,
    "8": [8] * 8,
    "64": [64] * 64,
    "256": [256] * 256,
    "swinging": [1, *[64] * 64, *[4] * 4, *[128] * 128, *[16] * 16, 1],
}
Body = dict[str, Any]


def bodies(count: int, length: int = PROMPT_TOKENS, **fields: Any) -> list[Body]:
    return [{"prompt": random.choices(range(1000, 40_000), k=length), **GREEDY, **fields} for _ in range(count)]


def speculation(method: str, length: float, adapts: bool) -> Body:
    model = {"model": str(SHAPES / shape)} if (shape := DRAFTERS[method]) else {}
    imposed = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": length}
    depth = 7 if method == "dspark" else 4
    return {
        "method": method,
        **model,
        **imposed,
        "num_speculative_tokens": depth,
        "enable_adaptive_verification": adapts,
    }


def rate(replies: Sequence[Reply]) -> float:
    took_s = max(each.last_s for each in replies) - min(each.sent_s for each in replies)
    return sum(len(each.token_ids) for each in replies) / took_s


def first_token_ms(replies: Sequence[Reply], average: Callable[[list[float]], float] = statistics.median) -> float:
    return 1000 * average([each.first_s - each.sent_s for each in replies])


class Engine:
    """In this process."""

    def __init__(self, options: Body) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        config = resolve(parse_options({"model": TARGET, **options}))
        self._factory, self._engine = RequestFactory(config), LocalEngine(config)
        self.run(bodies(2, max_tokens=32), [1, 1])

    def run(self, asked: Sequence[Body], limits: Sequence[int]) -> list[Reply]:
        """Also sets `token_ms`: a request's time for a token while all that may be open are decoding."""
        waiting = [(self._request(body), limit) for body, limit in zip(asked, limits, strict=True)][::-1]
        replies: dict[str, Reply] = {}
        open_ids: set[str] = set()
        decoding_s = decoded = 0.0
        last_s, is_decoding = 0.0, False
        while waiting or self._engine.is_busy:
            while waiting and len(open_ids) < waiting[-1][1]:
                request = waiting.pop()[0]
                replies[request.request_id] = Reply([], time.perf_counter(), 0, 0)
                open_ids.add(request.request_id)
                self._engine.submit(request)
            if outputs := self._engine.advance():
                now_s = time.perf_counter()
                for output in outputs:
                    token_ids, sent_s, first_s, *_ = replies[output.request_id]
                    token_ids += output.token_ids
                    replies[output.request_id] = Reply(token_ids, sent_s, first_s or now_s, now_s)
                    open_ids -= {output.request_id} if output.finish_reason else set()
                if is_decoding and len(open_ids) == limits[0]:
                    decoding_s += now_s - last_s
                    decoded += sum(len(output.token_ids) for output in outputs) / limits[0]
                last_s, is_decoding = now_s, len(open_ids) == limits[0] and all(replies[i].first_s for i in open_ids)
        self.token_ms = 1000 * decoding_s / max(1, decoded)
        return list(replies.values())

    def _request(self, body: Body) -> Any:
        params = SamplingParams(**{name: value for name, value in body.items() if name != "prompt"})
        return self._factory.make(body["prompt"], params, None)[0]

    def count(self, name: str) -> float:
        return sum_metrics(self._engine.metrics())[f"vllm:spec_decode_num_{name}_total"]


class Figures:
    def __init__(self, engine: Engine, load: str) -> None:
        drafts, accepted = engine.count("drafts"), engine.count("accepted_tokens")
        replies = engine.run(bodies(len(LOADS[load])), LOADS[load])
        drafts, accepted = engine.count("drafts") - drafts, engine.count("accepted_tokens") - accepted
        self.rate, self.token_ms, self.first_ms = rate(replies), engine.token_ms, first_token_ms(replies)
        self.mean_first_ms = first_token_ms(replies, statistics.mean)
        self.length = 1 + accepted / max(1, drafts)
        self.drafted = drafts / (len(replies) * (OUTPUT_TOKENS - 1) - accepted)


class Benchmark:
    def __init__(self, args: argparse.Namespace) -> None:
        self._options = {"load_format": "dummy", "tokenizer": args.tokenizer, "max_model_len": LONG_CONTEXT + 768}
        self._plain = cache(self._measure_plain)

    def _measure_plain(self) -> dict[str, Figures]:
        engine = Engine(self._options)
        figures = {load: Figures(engine, load) for load in LOADS}
        for load, each in figures.items():
            step = "" if load == "swinging" else f", step {each.token_ms:.2f} ms, first token {each.first_ms:.0f} ms"
            print(f"plain, {load} clients: {each.rate:.0f} tokens a second{step}")
        prefill_ms = first_token_ms(engine.run(bodies(5, LONG_PROMPT, max_tokens=1), [1] * 5))
        print(f"long prefill: {prefill_ms:.0f} ms, {prefill_flops(LONG_PROMPT) / prefill_ms / 1e9:.0f} TFLOP/s")
        engine.run(bodies(1, LONG_CONTEXT, max_tokens=64), [1])
        print(f"plain, a context of {LONG_CONTEXT}: step {engine.token_ms:.2f} ms")
        return figures

    def _compare(self, name: str, loads: Sequence[str], **options: Any) -> Engine:
        plain = self._plain()
        engine = Engine(self._options | options)
        for load in loads:
            ours, theirs = Figures(engine, load), plain[load]
            decoding = f"; decoding {ours.token_ms:.3f} ms a token, {theirs.token_ms / ours.token_ms:.3f}x"
            print(
                f"{name}, {load} clients: {ours.rate / theirs.rate:.3f}x plain"
                f"{'' if load == 'swinging' else decoding}; "
                f"{ours.drafted:.0%} of steps drafted, acceptance length {ours.length:.2f}"
            )
        return engine

    def floors(self) -> None:
        floors, step_ms = Floors(), self._plain()["64"].token_ms
        min_ms = 1000 * (floors.gemms_s(64) + floors.cache_s(64 * (PROMPT_TOKENS + OUTPUT_TOKENS // 2)))
        print(f"a read: {floors.bytes_per_s / 1e12:.2f} TB/s; products of 1 row: {1000 * floors.gemms_s(1):.2f} ms")
        print(f"batch 64: products and one read of the cache {min_ms:.2f} ms, the step {step_ms / min_ms:.2f}x")
        took_s, read_s = attention_s(LONG_CONTEXT), floors.cache_s(LONG_CONTEXT)
        print(f"attention over {LONG_CONTEXT}: {1000 * took_s:.2f} ms, {read_s / took_s:.0%} of a read's rate")

    def fixed(self) -> None:
        self._compare("eagle3, depth 4", ["1", "64"], speculative_config=speculation("eagle3", 3, False))

    def adaptive(self) -> None:
        self._compare("eagle3, adaptive", list(LOADS), speculative_config=speculation("eagle3", 3, True))

    def dspark(self) -> None:
        self._compare("dspark, adaptive", list(LOADS), speculative_config=speculation("dspark", 4.8, True))

    def _over_http(self, name: str, start: Callable[[str, Body, Path], AbstractContextManager[str]]) -> None:
        plain = self._plain()
        gc.collect()
        torch.cuda.empty_cache()
        with tempfile.TemporaryDirectory() as folder, start(TARGET, self._options, Path(folder, "log")) as url:
            for load in ("1", "64", "256"):
                ask_all(Endpoint(url), bodies(int(load), 16, max_tokens=8), int(load))
                replies, theirs = ask_all(Endpoint(url), bodies(len(LOADS[load])), int(load)), plain[load]
                print(
                    f"{name}, {load} streams: {rate(replies) / theirs.rate:.3f}x; first token, "
                    f"median {first_token_ms(replies) - theirs.first_ms:+.1f} ms, "
                    f"mean {first_token_ms(replies, statistics.mean) - theirs.mean_first_ms:+.1f} ms"
                )

    def served(self) -> None:
        self._over_http("outrider serve", serving)

    def proxied(self) -> None:
        self._over_http("serve run", serving_by_proxy)

    def haproxied(self) -> None:
        self._over_http("serve run with HAProxy", serving_by_haproxy)

    def invariant(self) -> None:
        self._compare("batch_invariant", ["1", "64", "256"], batch_invariant=True)

    def fp8(self) -> None:
        by_block = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
        for name, options in (("by block", {"hf_overrides": by_block}), ("by channel", {"quantization": "fp8"})):
            prompts = bodies(5, LONG_PROMPT, max_tokens=1)
            replies = self._compare(f"fp8 {name}", ["1", "8", "64", "256"], **options).run(prompts, [1] * 5)
            print(f"fp8 {name}, long prefill: {first_token_ms(replies):.0f} ms")

    def parts(self) -> dict[str, Callable[[], None]]:
        named = [self.floors, self.fixed, self.adaptive, self.served, self.proxied, self.haproxied, self.invariant]
        named += [self.fp8, self.dspark]
        return {each.__name__: each for each in named}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="default: all")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any will do")
    args = parser.parse_args()
    parts = Benchmark(args).parts()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no part is named {unknown.pop()}. Choose from: {', '.join(parts)}")
    random.seed(0)
    for name in args.parts or parts:
        began_s = time.monotonic()
        parts[name]()
        print(f"({name} took {time.monotonic() - began_s:.0f} s)", flush=True)


if __name__ == "__main__":
    main()

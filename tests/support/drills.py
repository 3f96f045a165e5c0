"""Traffic for a real server, and checks on how it comes through a fault."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from outrider.engine import SamplingParams
from tests.support.engines import random_prompt
from tests.support.servers import wait_until

LONG_CONTEXT = {"hf_overrides": {"max_position_embeddings": 512}, "max_model_len": 512}
WAVES = [{"temperature": 0}, {"temperature": 0.7, "top_k": 1}]
_COUNTERS = ("rank_", "steps", "generation_tokens", "draft_steps", "time_to_first_token", "kv_tokens_received")


def body_of(prompt, params):
    return {"prompt": prompt, "return_token_ids": True, **params.model_dump()}


def batch_of(count, max_tokens, **fields):
    prompts = [random_prompt(2 + seed, seed) for seed in range(count)]
    return prompts, [
        SamplingParams(seed=seed, max_tokens=max_tokens, ignore_eos=True, **fields) for seed in range(count)
    ]


def complete(server, prompts, params):
    """All at once."""

    def post(prompt, each):
        reply = server.http.post("/v1/completions", json=body_of(prompt, each))
        return reply.raise_for_status().json()["choices"][0]["token_ids"]

    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(post, prompts, params))


def run_wave(server, num_ranks, prompts, params):
    """The tokens, and how far the metrics rose. Every rank must have drafted."""
    before = server.metrics()
    tokens = complete(server, prompts, params)
    risen = server.metrics() - before
    for rank in range(num_ranks):
        assert risen[f"rank_draft_passes_ended/{rank}"] > 0 and risen[f"rank_draft_tokens/{rank}"] > 0
    return tokens, risen


@dataclass
class Stream:
    request_id: str = ""
    token_ids: list = field(default_factory=list)
    num_keep_alives: int = 0
    error: dict | None = None


@contextmanager
def open_streams(server, prompts, params):
    """Enters once each stream has tokens, and leaves once each has ended."""

    def read(stream, prompt, each):
        with server.http.stream("POST", "/v1/completions", json={**body_of(prompt, each), "stream": True}) as response:
            for line in response.raise_for_status().iter_lines():
                stream.num_keep_alives += line == ": keep-alive"
                if line.startswith("data: {"):
                    event = json.loads(line.removeprefix("data: "))
                    stream.error = event.get("error")
                    if not stream.error:
                        stream.request_id = event["id"].removeprefix("cmpl-")
                        stream.token_ids += event["choices"][0]["token_ids"]

    streams = [Stream() for _ in prompts]
    with ThreadPoolExecutor(len(streams)) as pool:
        ends = pool.map(read, streams, prompts, params)
        wait_until(lambda: all(stream.token_ids for stream in streams), 120, "every stream to begin")
        yield streams
        list(ends)


def reports_of(server):
    return server.http.get("/debug/hangs").raise_for_status().json()["reports"]


def inject(server, **fault):
    server.http.post("/debug/faults", json=fault).raise_for_status()


def drill(server, batch, expected, fire):
    """Calls `fire` amid open streams, which must come through whole. Returns the report, its delay, and them."""
    earlier = len(reports_of(server))
    with open_streams(server, *batch) as streams:
        before, struck_s = server.metrics(), time.time()
        fire()
    assert [stream.token_ids for stream in streams] == expected
    wait_until(lambda: len(reports_of(server)) > earlier, 60, "a report")
    if reports_of(server)[-1]["culprits"] != ["the watchdog"]:
        wait_until(lambda: reports_of(server)[-1]["recovery"] and server.is_healthy(), 240, "the recovery")
    [report] = reports_of(server)[earlier:]
    assert report in [json.loads(path.read_text()) for path in Path(server.log.parent, "hangs").iterdir()]
    wait_until(lambda: server.metrics()["kv_cache_usage_perc"] == 0, 30, "the blocks to be free")
    fallen = before - server.metrics()
    assert not [name for name in fallen if name.startswith(_COUNTERS)], fallen
    delay_s = datetime.fromisoformat(report["time"]).timestamp() - struck_s
    print(f"{report['summary']}\nreported after {delay_s:.1f} s, recovery: {report['recovery']}")
    return report, delay_s, streams


def drilled_options(folder, timeout_s, max_restarts=100):
    watchdog = {"timeout": timeout_s, "dump_dir": str(folder / "hangs"), "max_restarts": max_restarts}
    return {"watchdog_config": watchdog, "enable_fault_injection": True, **LONG_CONTEXT}

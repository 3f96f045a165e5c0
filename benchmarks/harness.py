"""What the benchmarks share: a server of their own, and a client that times each token."""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from outrider.deploy.bench import server


@dataclass
class TimedReply:
    token_ids: list[int]
    first_token_s: float
    total_s: float

    @property
    def decode_s(self) -> float:
        return self.total_s - self.first_token_s


@contextmanager
def serving(model: str, **options: Any) -> Iterator[httpx.Client]:
    with (
        server.serving(model, options, Path(tempfile.mkdtemp(), "server.log")) as url,
        httpx.Client(base_url=url, timeout=600, trust_env=False) as client,
    ):
        yield client


def serving_by_proxy(model: str, options: dict[str, Any], log: Path) -> AbstractContextManager[str]:
    """`serve run`, with Serve's default settings."""
    port, config = server.free_port(), log.with_name("serve.yaml")
    application = {"import_path": "outrider.deploy.app:build", "args": {"model": model, **options}}
    config.write_text(json.dumps({"http_options": {"host": "127.0.0.1", "port": port}, "applications": [application]}))
    serve = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()", "run", str(config)]
    return server.running([sys.executable, "-m", "outrider.deploy.loopback", *serve], port, log)


def stream_completion(client: httpx.Client, prompt_ids: list[int], **params: Any) -> TimedReply:
    body = {"prompt": prompt_ids, "stream": True, "return_token_ids": True, **params}
    token_ids: list[int] = []
    arrivals_s = []
    start_s = time.perf_counter()
    with client.stream("POST", "/v1/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                arrivals_s.append(time.perf_counter() - start_s)
                token_ids += json.loads(line.removeprefix("data: "))["choices"][0]["token_ids"]
    return TimedReply(token_ids, arrivals_s[0], arrivals_s[-1])


def read_metrics(client: httpx.Client) -> dict[str, float]:
    return server.sum_metrics(client.get("/metrics").text)


def draft_counts(client: httpx.Client) -> tuple[float, float]:
    """Runs of drafts verified, and draft tokens accepted, since the server started."""
    values = read_metrics(client)
    return values["vllm:spec_decode_num_drafts_total"], values["vllm:spec_decode_num_accepted_tokens_total"]

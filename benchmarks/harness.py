"""What the benchmarks share: a server of their own, and a client that times each token."""

import json
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

_START_TIMEOUT_S = 600


@dataclass
class TimedReply:
    token_ids: list[int]
    first_token_s: float
    total_s: float

    @property
    def decode_s(self) -> float:
        return self.total_s - self.first_token_s


@contextmanager
def serving(model: str, *flags: str) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "outrider.deploy.cli", "serve", model, "--port", str(port), *flags]
    process = subprocess.Popen(command, stdout=sys.stderr)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client:
            deadline = time.monotonic() + _START_TIMEOUT_S
            while not _is_healthy(client):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit("The server did not start.")
                time.sleep(0.5)
            yield client
    finally:
        process.send_signal(signal.SIGINT)
        process.wait(120)


def _is_healthy(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").status_code == 200
    return False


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
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {sample.name: sample.value for family in families for sample in family.samples}


def draft_counts(client: httpx.Client) -> tuple[float, float]:
    """Runs of drafts verified, and draft tokens accepted, since the server started."""
    values = read_metrics(client)
    return values["vllm:spec_decode_num_drafts_total"], values["vllm:spec_decode_num_accepted_tokens_total"]

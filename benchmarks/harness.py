"""What the benchmarks share: a server of their own, and its counters."""

import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import httpx

from outrider.deploy.bench import clients, server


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


def stream_all(client: httpx.Client, bodies: list[dict[str, Any]], streams: int = 1) -> list[clients.Reply]:
    return clients.ask_all(str(client.base_url).rstrip("/"), bodies, streams)


def read_metrics(client: httpx.Client) -> dict[str, float]:
    return server.sum_metrics(client.get("/metrics").text)


def draft_counts(client: httpx.Client) -> tuple[float, float]:
    """Runs of drafts verified, and draft tokens accepted, since the server started."""
    values = read_metrics(client)
    return values["vllm:spec_decode_num_drafts_total"], values["vllm:spec_decode_num_accepted_tokens_total"]

"""What the benchmarks share: a server of their own, and its counters."""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import httpx

from outrider.deploy.cli.bench import clients, server


@contextmanager
def serving(model: str, **options: Any) -> Iterator[httpx.Client]:
    with (
        server.serving(model, options, Path(tempfile.mkdtemp(), "server.log")) as url,
        httpx.Client(base_url=url, timeout=600, trust_env=False) as client,
    ):
        yield client


def serving_by_proxy(model: str, options: dict[str, Any], log: Path, *variables: str) -> AbstractContextManager[str]:
    """`serve run`, with Serve's default settings unless environment variables say otherwise."""
    port, config = server.free_port(), log.with_name("serve.yaml")
    application = {"import_path": "outrider.deploy.app:build", "args": {"model": model, **options}}
    config.write_text(json.dumps({"http_options": {"host": "127.0.0.1", "port": port}, "applications": [application]}))
    serve = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()", "run", str(config)]
    return server.running(["env", *variables, sys.executable, "-m", "outrider.deploy.loopback", *serve], port, log)


@contextmanager
def serving_by_haproxy(model: str, options: dict[str, Any], log: Path) -> Iterator[str]:
    settings = ("ENABLE_HA_PROXY=1", "DIRECT_INGRESS_MIN_DRAINING_PERIOD_S=0", "HAPROXY_LOG_TARGET=stderr")
    settings += ("RUN_USER_CODE_IN_SEPARATE_THREAD=0",)
    with serving_by_proxy(model, options, log, *(f"RAY_SERVE_{each}" for each in settings)) as url:
        # The Python proxy stands in until HAProxy has checked the ingress.
        time.sleep(6)
        yield url


def stream_all(client: httpx.Client, bodies: list[dict[str, Any]], streams: int = 1) -> list[clients.Reply]:
    return clients.ask_all(clients.Endpoint(str(client.base_url).rstrip("/")), bodies, streams)


def read_metrics(client: httpx.Client) -> dict[str, float]:
    return server.sum_metrics(client.get("/metrics").text)


def draft_counts(client: httpx.Client) -> tuple[float, float]:
    """Runs of drafts verified, and draft tokens accepted, since the server started."""
    values = read_metrics(client)
    return values["vllm:spec_decode_num_drafts_total"], values["vllm:spec_decode_num_accepted_tokens_total"]

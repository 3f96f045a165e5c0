"""An `outrider serve` in a child process, on a free port of this machine."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from ....engine.config.api_keys import KEY_VARIABLE
from ....models.errors import StartupError

# The server's watchdog ends a start that hangs. This only bounds one that it misses.
_START_TIMEOUT_S, _STOP_TIMEOUT_S = 4 * 3600, 120
_WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _flags(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        elif isinstance(value, list):
            yield from (f"--{name}", *value)
        elif value is not None:
            yield f"--{name}={value if isinstance(value, str) else json.dumps(value)}"


def get(url: str, headers: Mapping[str, str] | None = None) -> str:
    request = urllib.request.Request(url)
    for name, value in (headers or {}).items():
        request.add_unredirected_header(name, value)
    with _WITHOUT_PROXY.open(request, timeout=60) as reply:
        return reply.read().decode()


def _is_healthy(url: str) -> bool:
    with suppress(OSError):
        get(f"{url}/health")
        return True
    return False


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def serving(model: str, options: Mapping[str, Any], log: Path) -> AbstractContextManager[str]:
    port = free_port()
    command = [sys.executable, "-m", "outrider.deploy.cli", "serve", model, *_flags({**options, "port": port})]
    return running(command, port, log)


@contextmanager
def running(command: list[str], port: int, log: Path) -> Iterator[str]:
    """Gives the server's address, once it is healthy."""
    with log.open("ab") as file:
        keyless = {name: value for name, value in os.environ.items() if name != KEY_VARIABLE}
        process = subprocess.Popen(command, stdout=file, stderr=file, env=keyless)
    try:
        url, deadline_s = f"http://127.0.0.1:{port}", time.monotonic() + _START_TIMEOUT_S
        while not _is_healthy(url):
            if process.poll() is not None or time.monotonic() > deadline_s:
                last_line = log.read_text(errors="replace").strip().rpartition("\n")[2].removeprefix("outrider: ")
                raise StartupError(f"the server did not start: {last_line} Its log is {str(log)!r}.")
            time.sleep(0.5)
        yield url
    finally:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_TIMEOUT_S)
        process.kill()


def sum_metrics(text: str) -> dict[str, float]:
    """Over all groups. A draft position is appended to its series' name."""
    values: dict[str, float] = {}
    for sample in (sample for family in text_string_to_metric_families(text) for sample in family.samples):
        name = sample.name + sample.labels.get("position", "")
        values[name] = values.get(name, 0) + sample.value
    return values

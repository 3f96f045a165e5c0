"""Real servers in processes of their own."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.engines import read_metrics

ROOT = Path(__file__).parents[2]
NAME = 'team/"scripted"'
OUTRIDER = [sys.executable, "-m", "outrider.deploy.cli"]
_separate_servers = set()


def wait_until(condition, timeout_s, what):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what}"
        time.sleep(0.05)


def still_running(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def titles_of(processes):
    for process in still_running(processes):
        with suppress(psutil.NoSuchProcess, IndexError):
            yield process, process.cmdline()[0].removeprefix("ray::").strip()


def actor_names(processes):
    titles = (title.split(".")[0] for _, title in titles_of(processes))
    return sorted(title.removeprefix("Outrider") for title in titles if title.startswith("Outrider"))


class Server:
    def __init__(self, process, port, log):
        self.process, self.port, self.log = process, port, log
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)

    @cached_property
    def openai(self):
        from openai import OpenAI

        return OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key="unused", max_retries=0)

    def wait_until_announced(self):
        wait_until(lambda: "Outrider is serving" in self.log.read_text(), 60, "the start to end")

    def is_healthy(self):
        assert self.process.poll() is None, self.log.read_text()
        with suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200
        return False

    def metrics(self, deployment=None):
        return read_metrics(self.http.get("/metrics").raise_for_status().text, deployment)

    def connection_with(self, body):
        """A socket that has sent a completion request, for the caller to close."""
        connection, text = socket.create_connection(("127.0.0.1", self.port)), json.dumps(body)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text)}\r\n"
        head += f"Authorization: {self.http.headers.get('Authorization', 'none')}\r\n\r\n"
        connection.sendall((head + text).encode())
        return connection

    def by_replica(self, name):
        """A series' sum in each replica that has it."""
        values = {}
        for family in text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text):
            for sample in (each for each in family.samples if each.name == name):
                values[sample.labels["replica"]] = values.get(sample.labels["replica"], 0) + sample.value
        return values

    def soak(self, flags):
        """Returns the report of a soak that passed."""
        command = [*OUTRIDER, "soak", str(self.http.base_url), *flags.split()]
        done = subprocess.run(command, capture_output=True, text=True)
        print(done.stdout)
        assert done.returncode == 0 and done.stdout.endswith("PASSED\n"), done.stdout + done.stderr
        return done.stdout

    def family(self):
        return [self.process, *self.process.children(recursive=True)]

    def process_named(self, title):
        [process] = [each for each, found in titles_of(self.family()) if found.split(".")[0] == title]
        return process

    def actor(self, name):
        return self.process_named(f"Outrider{name}")

    def actors(self, name):
        return [each for each, found in titles_of(self.family()) if found.split(".")[0] == f"Outrider{name}"]

    def actor_names(self):
        return actor_names(self.family())

    def has_actor(self, name):
        return name in self.actor_names()

    def press_ctrl_c(self):
        """Signals the whole process group, as a terminal does. Returns the processes that outlive it."""
        family = self.family()
        for process in family:
            with suppress(ProcessLookupError, psutil.NoSuchProcess):
                if os.getpgid(process.pid) == self.process.pid:
                    process.send_signal(signal.SIGINT)
        with suppress(AssertionError):
            wait_until(lambda: not still_running(family), 60, "the server's processes to end")
        left = still_running(family)
        for process in left:
            process.kill()
        self.process.wait(10)
        return left


class HostedServer(Server):
    """One whose Ray the test process starts. A shared server may still run beside it, under the same parent."""

    def __init__(self, port, log):
        super().__init__(psutil.Process(), port, log)

    def family(self):
        family = super().family()
        others = {process for server in _separate_servers if server.process in family for process in server.family()}
        return [process for process in family if process not in others]


@contextmanager
def running(command, port, folder, timeout_s=240, **popen_options):
    """On leaving, checks that Ctrl-C leaves no process behind."""
    log = folder / "server.log"
    # A shell's background job ignores Ctrl-C, and a server would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with log.open("w") as output:
        process = psutil.Popen(
            command, stdout=output, stderr=subprocess.STDOUT, start_new_session=True, **popen_options
        )
    server = Server(process, port, log)
    _separate_servers.add(server)
    try:
        wait_until(server.is_healthy, timeout_s, f"the server to start; see {log}")
        yield server
    finally:
        _separate_servers.remove(server)
        left = server.press_ctrl_c() if process.poll() is None else []
    assert not left, log.read_text()


def free_port():
    """Outside the ranges from which Ray and the kernel pick, since Ray takes many ports before the server binds."""
    while True:
        port = 20_000 + secrets.randbelow(10_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def serve_run(model, options, folder, module="app"):
    """`serve run` with a YAML file, as a context."""
    port = free_port()
    application = {"name": "outrider", "import_path": f"outrider.deploy.{module}:build"}
    application["args"] = {"model": model, **options}
    config = {"http_options": {"host": "127.0.0.1", "port": port}, "applications": [application]}
    (folder / "serve.yaml").write_text(json.dumps(config))
    command = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()", "run", folder / "serve.yaml"]
    return running(command, port, folder, cwd=ROOT)

"""Real servers in processes of their own."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx
import openai
import psutil

from tests.support.engines import read_metrics

NAME = 'team/"scripted"'
OUTRIDER = [sys.executable, "-m", "outrider.deploy.cli"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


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


class Server:
    def __init__(self, process, port, log):
        self.process, self.port, self.log = process, port, log
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)

    def is_healthy(self):
        assert self.process.poll() is None, self.log.read_text()
        with suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200
        return False

    def metrics(self):
        return read_metrics(self.http.get("/metrics").raise_for_status().text)

    def family(self):
        return [self.process, *self.process.children(recursive=True)]

    def actor(self, role):
        [process] = [each for each in still_running(self.family()) if f"ray::Outrider{role}" in each.cmdline()[0]]
        return process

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
    try:
        wait_until(server.is_healthy, timeout_s, f"the server to start; see {log}")
        yield server
    finally:
        left = server.press_ctrl_c() if process.poll() is None else []
    assert not left, log.read_text()

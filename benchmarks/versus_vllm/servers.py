"""A server's process. Unlike those of `outrider bench`, many start at once, and each ends without a drain."""

import os
import random
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from outrider.deploy.cli.bench.clients import Endpoint
from outrider.deploy.cli.bench.server import get
from outrider.deploy.runtime.reaper import is_alive
from outrider.engine.config.api_keys import KEY_VARIABLE

_TAIL_LINES, _EXIT_TIMEOUT_S = 40, 30
# Below those that the system hands out, which another server's Ray could take before this one listens.
_PORTS = iter(random.sample(range(9000, 10000), 1000))


class ServerFailed(Exception):
    pass


def _unused_port() -> int:
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise ServerFailed("no port from 9000 to 9999 is free")


class Server:
    def __init__(self, name: str, command: list[str], variables: Mapping[str, str], log: Path) -> None:
        port = _unused_port()
        self.name, self._log = name, log
        self.command = [*command, "--host=127.0.0.1", f"--port={port}"]
        self.endpoint = Endpoint(f"http://127.0.0.1:{port}")
        self._stopping, self._is_stopped = threading.Lock(), False
        environment = {name: value for name, value in os.environ.items() if name != KEY_VARIABLE} | dict(variables)
        with log.open("wb") as file:
            # Outside the checkout, whose folders would shadow packages.
            self._process = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env=environment,
                cwd=log.parent,
                process_group=0,
            )

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def is_healthy(self) -> bool:
        with suppress(OSError):
            get(f"{self.endpoint.url}/health")
            return True
        return False

    def wait_until_healthy(self) -> None:
        while not self.is_healthy():
            if not self.is_running:
                raise ServerFailed(f"it ended with code {self._process.returncode} before it was ready")
            time.sleep(0.5)

    @contextmanager
    def deadline(self, timeout_s: float) -> Iterator[None]:
        """Stops a server that takes longer, which ends every wait for it."""
        timer, due_s = threading.Timer(timeout_s, self.stop), time.monotonic() + timeout_s
        timer.daemon = True
        timer.start()
        try:
            yield
        except Exception as error:
            if time.monotonic() < due_s:
                raise
            raise ServerFailed(f"it took more than {timeout_s:g} s") from error
        finally:
            timer.cancel()

    def log_tail(self) -> str:
        """With the first errors, since vLLM's log ends in a long traceback that does not name the cause."""
        lines = self._log.read_text(errors="replace").splitlines()
        errors = [line for line in lines[:-_TAIL_LINES] if "Error: " in line][:5]
        return "\n".join([f"--- {self._log}", *(line[:300] for line in (*errors, *lines[-_TAIL_LINES:]))])

    def stop(self) -> None:
        """Returns once its processes have ended, and so have freed their memory."""
        with self._stopping:
            if self._is_stopped:
                return
            self._is_stopped, family = True, []
            # Ray's workers leave the process group, and orphans leave the tree.
            with suppress(psutil.Error):
                family = psutil.Process(self._process.pid).children(recursive=True) if self.is_running else []
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            for process in family:
                with suppress(psutil.Error):
                    process.kill()
            self._process.wait()
            due_s = time.monotonic() + _EXIT_TIMEOUT_S
            while any(map(is_alive, family)) and time.monotonic() < due_s:
                time.sleep(0.1)

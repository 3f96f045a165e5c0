"""The calls between a `RemoteEngine` and its driver process."""

import os
import signal
import time
from contextlib import suppress
from typing import Literal, NamedTuple

import psutil
from msgspec import Struct

from ..config.options import Options
from ..requests.types import Output, Request

CallName = Literal["start", "advance", "flush", "metrics"]

SIGN_OF_LIFE = -1
STOP_TIMEOUT_S = 10.0


class Launch(NamedTuple):
    """On the driver's standard input. Anything after it asks the driver to stop."""

    options: Options
    folder: str  # of the socket
    caller_pid: int
    ray_address: str | None  # None for a private Ray
    runtime_env: dict[str, object] | None

    @property
    def address(self) -> str:
        return f"ipc://{self.folder}/driver"


class Call(Struct, frozen=True):
    number: int
    name: CallName
    requests: list[Request] = []
    aborted_ids: list[str] = []


class Reply(Struct, frozen=True):
    number: int  # its call's, or SIGN_OF_LIFE
    outputs: list[Output] = []  # whole ones
    text: str = ""
    capture_failure: str | None = None
    failure: str | None = None  # the engine is lost


def end_session(leader_pid: int) -> None:
    """Kills the rest of the driver's session, Ray's orphans included, and waits until their memory is free."""
    deadline_s = time.monotonic() + STOP_TIMEOUT_S
    while time.monotonic() < deadline_s:
        num_alive = 0
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if pid != os.getpid() and os.getsid(pid) == leader_pid and _holds_memory(psutil.Process(pid)):
                    os.kill(pid, signal.SIGKILL)
                    num_alive += 1
        if not num_alive:
            return
        time.sleep(0.02)


def _holds_memory(process: psutil.Process) -> bool:
    """A process is shown as a zombie once its first thread has ended."""
    return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1

"""A process that outlives a command and kills what is left of its Ray. Ray's agents survive a killed parent."""

import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import psutil

RAYLET_DIED = "Ray's raylet died"
_POLL_S = 0.25
# For an ingress to see that its raylet is gone, and to end its streams.
_LAST_WORDS_S = 0.5
# Longer than a command outlives its raylet when it stops in order.
_ORPHANED_S = 10.0
# Shares of a core for looking through all processes. The agents appear while Ray starts.
_START_S, _SHARE_AT_START, _SHARE_LATER = 30.0, 0.05, 0.002


def start_reaper(command_pid: int) -> None:
    """In a session of its own, so that no signal to the command's group reaches it."""
    quiet = subprocess.DEVNULL
    command = [sys.executable, "-P", __file__, str(command_pid)]
    subprocess.run(command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True, check=True)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_command(command: psutil.Process, message: str) -> None:
    """The reaper cleans up. After SIGTERM, Ray prints a stack, and aborts a clean-up that takes more than a moment."""
    with suppress(OSError), open(f"/proc/{command.pid}/fd/2", "a") as errors:
        print(f"outrider: {message}", file=errors)
    with suppress(psutil.Error):
        command.kill()


def first_raylet(processes: Iterable[psutil.Process]) -> psutil.Process | None:
    for process in processes:
        with suppress(psutil.Error):
            if process.name() == "raylet":
                return process
    return None


def _with_descendants(known: set[psutil.Process], command: psutil.Process) -> set[psutil.Process]:
    children, pending = defaultdict(list), list(filter(is_alive, known))
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            children[parent := process.ppid()].append(process)
            # The command can have other children, such as a shell's `tee`.
            if parent == command.pid and any("/ray/" in word for word in process.cmdline()):
                pending.append(process)
    found = set()
    while pending:
        if (process := pending.pop()) not in found and process.pid != os.getpid():
            found.add(process)
            pending += children[process.pid]
    return found


def _reap(command: psutil.Process) -> None:
    family: set[psutil.Process] = set()
    raylet, orphaned_s = None, 0.0
    began_s = due_s = time.monotonic()
    while is_alive(command):
        if (now_s := time.monotonic()) >= due_s:
            used_s = time.process_time()
            family = _with_descendants(family, command)
            raylet = raylet or first_raylet(family)
            share = _SHARE_AT_START if now_s - began_s < _START_S else _SHARE_LATER
            due_s = now_s + (time.process_time() - used_s) / share
        # Ray may end the actors that would notice this.
        if raylet and not is_alive(raylet):
            orphaned_s += _POLL_S
        if orphaned_s > _ORPHANED_S:
            kill_command(command, f"{RAYLET_DIED}. Start the server again.")
        time.sleep(_POLL_S)
    time.sleep(_LAST_WORDS_S)
    for process in _with_descendants(family, command):
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    watched = psutil.Process(int(sys.argv[1]))
    # Ray ends the children of a worker that exits.
    if not os.fork():
        _reap(watched)

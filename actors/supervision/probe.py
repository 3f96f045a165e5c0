"""Reads the status boards of one host's actors from outside, and kills actors that no longer answer."""

import mmap
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from ...engine.supervision.board import BOARD_BYTES, BoardSnapshot, StatusBoard

_EXIT_GRACE_S = 1.0
_CANNOT_EXIT = (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)


class Process(NamedTuple):
    pid: int
    started_s: float  # tells this process from a later one with the same pid
    board_descriptor: int = -1


def this_process(board_descriptor: int = -1) -> Process:
    return Process(os.getpid(), psutil.Process().create_time(), board_descriptor)


def share_board() -> tuple[StatusBoard, Process]:
    """The memory has no name in any folder, so a crash leaves nothing behind."""
    descriptor = os.memfd_create("outrider-board")
    os.ftruncate(descriptor, BOARD_BYTES)
    return StatusBoard(mmap.mmap(descriptor, BOARD_BYTES)), this_process(descriptor)


def _find(process: Process) -> psutil.Process:
    found = psutil.Process(process.pid)
    # Start times are derived from the boot time, which moves with the wall clock.
    if abs(found.create_time() - process.started_s) > 5:
        raise psutil.NoSuchProcess(process.pid)
    return found


class Probe:
    def __init__(self) -> None:
        self._open: dict[Process, tuple[psutil.Process, StatusBoard]] = {}

    def read(self, processes: Sequence[Process]) -> list[BoardSnapshot]:
        """A board that was opened once outlives its process."""
        self._open = {process: self._open[process] for process in processes if process in self._open}
        return [self._read(process) for process in processes]

    def _read(self, process: Process) -> BoardSnapshot:
        status: str = psutil.STATUS_DEAD
        resident_bytes = 0
        with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            if process not in self._open:
                found = _find(process)
                with open(f"/proc/{process.pid}/fd/{process.board_descriptor}", "rb") as file:
                    self._open[process] = found, StatusBoard(mmap.mmap(file.fileno(), BOARD_BYTES, prot=mmap.PROT_READ))
            if (found := self._open[process][0]).is_running():
                status, resident_bytes = found.status(), found.memory_info().rss
        board = self._open[process][1] if process in self._open else StatusBoard()
        is_alive = status not in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)
        return board.read(is_alive, status == psutil.STATUS_STOPPED)._replace(resident_bytes=resident_bytes)

    def kill(self, processes: Sequence[Process]) -> None:
        """Call it after `ray.kill`, which only asks. The signal comes last, since Ray would report it as a crash."""
        deadline_s = time.monotonic() + _EXIT_GRACE_S
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                found = _find(process)
                while found.status() not in _CANNOT_EXIT and time.monotonic() < deadline_s:
                    time.sleep(0.01)
                found.kill()

    def remove(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)

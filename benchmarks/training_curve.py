"""Follows a training server's held-out acceptance length, and plots it."""

import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from matplotlib.figure import Figure

_POLL_S = 2.0
_REPLACED_LENGTH = re.compile(r"held-out acceptance length is [\d.]+, against (\d+\.\d+)")


class Curve:
    def __init__(self, read_length: Callable[[], float], log: Path) -> None:
        self._read_length, self._log, self._began_s = read_length, log, time.monotonic()
        self._points: list[tuple[float, float]] = []
        self._phases: list[tuple[str, float, float]] = []
        self._num_replaced = 0

    @property
    def minute(self) -> float:
        return (time.monotonic() - self._began_s) / 60

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Polls from a thread, so that a promotion is dated by when it happened."""
        first_minute, has_ended = self.minute, threading.Event()

        def poll() -> None:
            while not has_ended.wait(_POLL_S):
                self._add_points()

        (thread := threading.Thread(target=poll)).start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join()
        self._add_points()
        self._phases.append((name, first_minute, self.minute))

    def _add_points(self) -> None:
        """The gauge has only the winner's length. The log has the loser's too, which shows the dip after a shift."""
        length = self._read_length() or 1
        replaced = _REPLACED_LENGTH.findall(self._log.read_text())[self._num_replaced :]
        self._num_replaced += len(replaced)
        self._points += [(self.minute, float(each)) for each in (*replaced, length)]

    def save(self, path: Path) -> None:
        figure = Figure(figsize=(8, 4.5), layout="constrained")
        panel = figure.add_subplot(xlabel="minutes", ylabel="acceptance length at the last judgement")
        for number, (name, first, last) in enumerate(self._phases, 1):
            panel.axvspan(first, last, color=f"C{number}", alpha=0.15, linewidth=0, label=name)
        panel.step(*zip(*self._points, strict=True), where="post")
        panel.set(xlim=(0, self._phases[-1][2]), ylim=0.95)
        panel.legend()
        figure.savefig(path, dpi=120)

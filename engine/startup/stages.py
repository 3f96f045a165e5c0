"""Logs the stages of a start. A progress bar would be lost in a pipe, and on its way through Ray."""

import logging
import threading
import time
from collections.abc import Callable

logger = logging.getLogger("outrider")

PERIOD_S = 5.0


class Stage:
    """Logs one line when it begins, and then one every few seconds while it advances."""

    def __init__(
        self, name: str, total: float = 0, is_shown: bool = True, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.total, self._done = total, 0.0
        self._name, self._is_shown, self._clock = name, is_shown, clock
        self._began_s = self._shown_s = clock()
        self._advancing = threading.Lock()
        if is_shown:
            logger.info("%s.", name)

    def advance(self, amount: float = 1) -> None:
        with self._advancing:
            self._done += amount
            if self._is_shown and self._done < self.total and (now_s := self._clock()) - self._shown_s >= PERIOD_S:
                self._shown_s = now_s
                logger.info("%s: %s after %.0f s.", self._name, self._share(), now_s - self._began_s)

    def _share(self) -> str:
        return f"{int(100 * self._done / self.total)}%"


class Download(Stage):
    """The total grows as files begin, so a percentage could fall."""

    def _share(self) -> str:
        return f"{self._done / 1e6:,.0f} of {self.total / 1e6:,.0f} MB"

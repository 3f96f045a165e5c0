"""Bounds restarts, and bisects the suspect requests to find one that crashes the engine."""

from collections import deque
from collections.abc import Collection
from typing import NamedTuple

WINDOW_S = 600.0
# After this many outputs, a resumed request has survived a whole decode step, draft passes included.
OUTPUTS_TO_CLEAR = 3
_MAX_REMEMBERED_CULPRITS = 256


class BisectionState(NamedTuple):
    """Which requests may run while the suspects of a crash are bisected."""

    under_test: frozenset[str] = frozenset()
    held: frozenset[str] = frozenset()  # suspects that wait for their turn
    holds_all_others: bool = False
    culprits: frozenset[str] = frozenset()

    def lets_run(self, request_id: str) -> bool:
        return request_id in self.under_test or not (self.holds_all_others or request_id in self.held)


class CrashPolicy:
    """A suspect ran in two crashes in a row, with no progress between them. A culprit also crashes when run alone."""

    def __init__(self, max_restarts: int) -> None:
        self._under_test: list[str] = []
        self._is_tested_alone = False
        self._culprits: deque[str] = deque(maxlen=_MAX_REMEMBERED_CULPRITS)
        self._max_restarts = max_restarts
        self._untested: deque[list[str]] = deque()
        self._in_last_crash: frozenset[str] = frozenset()
        self._unexplained_s: deque[float] = deque()
        self._num_pending = 0  # the latest crashes, which stop counting if a culprit is found
        self._has_worked = False

    @property
    def bisection(self) -> BisectionState:
        held = frozenset(request_id for suspects in self._untested for request_id in suspects)
        return BisectionState(frozenset(self._under_test), held, self._is_tested_alone, frozenset(self._culprits))

    def note_crash(
        self, running: Collection[str], has_committed: bool, now_s: float, advancing: Collection[str] = ()
    ) -> bool:
        """Whether the engine may restart.

        `has_committed` says that it ran a step since the last crash. The requests in `advancing` made tokens.
        """
        self._has_worked |= has_committed
        running = frozenset(running)
        stuck = running.difference(advancing)
        if under_test := [request_id for request_id in self._under_test if request_id in stuck]:
            if len(self._under_test) == len(running) == 1:
                self._confirm_culprit()
            else:
                self._test_half(under_test)
        else:
            self._unexplained_s.append(now_s)
            if repeated := sorted(stuck & self._in_last_crash):
                self._num_pending += 2
                # A second culprit could otherwise keep the first suspects from ever running.
                if self._under_test:
                    self._untested.appendleft(self._under_test)
                self._test_half(repeated)
        self._in_last_crash, self._is_tested_alone = running, len(self._under_test) == 1
        while self._unexplained_s and now_s - self._unexplained_s[0] > WINDOW_S:
            self._unexplained_s.popleft()
        return len(self._unexplained_s) <= self._max_restarts

    def clear_suspects(self) -> None:
        """The suspects under test have got past the point of the crash, or have ended."""
        self._is_tested_alone = False
        self._test_half(self._untested.popleft() if self._untested else [])

    def _test_half(self, suspects: list[str]) -> None:
        middle = (len(suspects) + 1) // 2
        self._under_test = suspects[:middle]
        if rest := suspects[middle:]:
            self._untested.appendleft(rest)

    def _confirm_culprit(self) -> None:
        self._culprits.append(self._under_test[0])
        # An engine that never completes a step would otherwise blame each request in turn, for ever.
        if self._has_worked:
            for _ in range(min(self._num_pending, len(self._unexplained_s))):
                self._unexplained_s.pop()
        self._num_pending, self._has_worked = 0, False
        self.clear_suspects()

"""Bounds restarts, and finds a request that brings the engine down by trying the suspects in halves."""

from collections import deque
from collections.abc import Collection
from typing import NamedTuple

WINDOW_S = 600.0
# With so many outputs since it was resumed, a request has come through a whole decode step, draft passes included.
OUTPUTS_TO_CLEAR = 3
_MOST_REMEMBERED_CULPRITS = 256


class Rulings(NamedTuple):
    """On the requests that are suspected of a crash."""

    on_trial: frozenset[str] = frozenset()
    held: frozenset[str] = frozenset()  # until it is their turn
    holds_all_others: bool = False
    culprits: frozenset[str] = frozenset()

    def lets_run(self, request_id: str) -> bool:
        return request_id in self.on_trial or not (self.holds_all_others or request_id in self.held)


class CrashPolicy:
    """Suspects ran in two crashes in a row, and did not advance between them. A culprit then also crashes alone."""

    def __init__(self, max_restarts: int) -> None:
        self._trial: list[str] = []
        self._is_tried_alone = False
        self._culprits: deque[str] = deque(maxlen=_MOST_REMEMBERED_CULPRITS)
        self._max_restarts = max_restarts
        self._untried: deque[list[str]] = deque()
        self._in_last_crash: frozenset[str] = frozenset()
        self._unexplained_s: deque[float] = deque()
        self._num_pending = 0  # the last of those, which a culprit would explain
        self._has_worked = False

    @property
    def rulings(self) -> Rulings:
        held = frozenset(request_id for suspects in self._untried for request_id in suspects)
        return Rulings(frozenset(self._trial), held, self._is_tried_alone, frozenset(self._culprits))

    def note_crash(
        self, running: Collection[str], has_committed: bool, now_s: float, advancing: Collection[str] = ()
    ) -> bool:
        """Whether the engine may restart.

        Since the last crash, it ran a step if `has_committed`, and the requests in `advancing` made tokens.
        """
        self._has_worked |= has_committed
        running = frozenset(running)
        stuck = running.difference(advancing)
        if on_trial := [request_id for request_id in self._trial if request_id in stuck]:
            if len(self._trial) == len(running) == 1:
                self._convict()
            else:
                self._try_half(on_trial)
        else:
            self._unexplained_s.append(now_s)
            if repeated := sorted(stuck & self._in_last_crash):
                self._num_pending += 2
                # A second culprit could otherwise keep the first suspects from ever running.
                if self._trial:
                    self._untried.appendleft(self._trial)
                self._try_half(repeated)
        self._in_last_crash, self._is_tried_alone = running, len(self._trial) == 1
        while self._unexplained_s and now_s - self._unexplained_s[0] > WINDOW_S:
            self._unexplained_s.popleft()
        return len(self._unexplained_s) <= self._max_restarts

    def acquit(self) -> None:
        """The requests on trial have gone on past the place of the crash, or have left."""
        self._is_tried_alone = False
        self._try_half(self._untried.popleft() if self._untried else [])

    def _try_half(self, suspects: list[str]) -> None:
        middle = (len(suspects) + 1) // 2
        self._trial = suspects[:middle]
        if rest := suspects[middle:]:
            self._untried.appendleft(rest)

    def _convict(self) -> None:
        self._culprits.append(self._trial[0])
        # An engine that never completes a step would otherwise blame each request in turn, for ever.
        if self._has_worked:
            for _ in range(min(self._num_pending, len(self._unexplained_s))):
                self._unexplained_s.pop()
        self._num_pending, self._has_worked = 0, False
        self.acquit()

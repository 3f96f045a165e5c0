"""How long a leading rank waits for its drafts or masks before it goes on without them."""

from collections import deque
from collections.abc import Callable

LEAST_PATIENCE_S = 0.1
_TIMES_TYPICAL = 4
# Beyond so many unanswered steps, the other role is not waited for at all until it has caught up.
_MOST_OWED = 2
_LEAST_SILENCE_S = 2.0


class Patience:
    """For a group that others wait for."""

    def __init__(self, clock: Callable[[], float], adapts: bool) -> None:
        """With `adapts`, a role that always takes long is not late. That suits a draft model."""
        self._clock, self._adapts = clock, adapts
        self._owed: deque[tuple[int, float]] = deque()  # each step, and when the wait for it began
        self._typical_s = 0.0

    def has_run_out(self, step: int) -> bool:
        if not self._owed or self._owed[-1][0] != step:
            self._owed.append((step, self._clock()))
        waited_s = self._clock() - self._owed[-1][1]
        return len(self._owed) > _MOST_OWED or waited_s > max(LEAST_PATIENCE_S, _TIMES_TYPICAL * self._typical_s)

    def note_answer(self, step: int) -> None:
        # A role that catches up answers none of the steps that ran without it.
        while self._owed and self._owed[0][0] < step:
            self._owed.popleft()
        if self._owed and self._owed[0][0] == step:
            _, since_s = self._owed.popleft()
            if self._adapts:
                # One long wait must not buy the next.
                waited_s = min(self._clock() - since_s, 2 * max(LEAST_PATIENCE_S, self._typical_s))
                self._typical_s += (waited_s - self._typical_s) / 16


class SilenceTimer:
    """For a group that no other waits for. It waits for a draft role that is slow, and not for one that is frozen."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._limit_s = clock, _LEAST_SILENCE_S
        self._waiting_since_s: float | None = None

    def has_run_out(self, step: int) -> bool:
        if self._waiting_since_s is None:
            self._waiting_since_s = self._clock()
        return self._clock() - self._waiting_since_s > self._limit_s

    def note_answer(self, step: int) -> None:
        """Of any step. A long silence at most doubles the limit, which then falls back slowly."""
        if self._waiting_since_s is not None:
            silent_s, self._waiting_since_s = self._clock() - self._waiting_since_s, None
            self._limit_s = max(_LEAST_SILENCE_S, 0.95 * self._limit_s, 2 * min(silent_s, self._limit_s))

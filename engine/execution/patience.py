"""How long a leading rank waits for its drafts or masks before it goes on without them."""

from collections import deque
from collections.abc import Callable

LEAST_PATIENCE_S = 0.1
# Where no other group waits, only a role that is frozen is worth going on without.
_LEAST_PATIENCE_ALONE_S = 2.0
_TIMES_TYPICAL = 4


class Patience:
    def __init__(self, clock: Callable[[], float], adapts: bool, others_wait: bool) -> None:
        """With `adapts`, a role that always takes long is not late. That suits a draft model."""
        self._clock, self._adapts = clock, adapts
        self._owed: deque[tuple[int, float]] = deque()  # each step, and when the wait for it began
        self._typical_s = 0.0
        # Beyond so many unanswered steps, the other role is not waited for at all until it has caught up.
        self._least_s, self._most_owed = (LEAST_PATIENCE_S, 2) if others_wait else (_LEAST_PATIENCE_ALONE_S, 1)

    def has_run_out(self, step: int) -> bool:
        if not self._owed or self._owed[-1][0] != step:
            self._owed.append((step, self._clock()))
        waited_s = self._clock() - self._owed[-1][1]
        return len(self._owed) > self._most_owed or waited_s > max(self._least_s, _TIMES_TYPICAL * self._typical_s)

    def note_answer(self, step: int) -> None:
        # A role that catches up answers none of the steps that ran without it.
        while self._owed and self._owed[0][0] < step:
            self._owed.popleft()
        if self._owed and self._owed[0][0] == step:
            _, since_s = self._owed.popleft()
            if self._adapts:
                # One long wait must not buy the next.
                waited_s = min(self._clock() - since_s, 2 * max(self._least_s, self._typical_s))
                self._typical_s += (waited_s - self._typical_s) / 16

"""How long TP rank 0 waits for drafts or grammar masks before it goes on without them."""

from collections import deque
from collections.abc import Callable

MIN_WAIT_S = 0.1
_TIMES_TYPICAL = 4
# With more unanswered steps than this, the other role is not waited for until it has caught up.
_MAX_UNANSWERED = 2
_MIN_SILENCE_S = 2.0


class WaitBudget:
    """For a DP group that other groups wait for, so the budget is short."""

    def __init__(self, clock: Callable[[], float], adapts: bool) -> None:
        """With `adapts`, the budget grows to fit a role that is always slow, such as a draft model."""
        self._clock, self._adapts = clock, adapts
        self._unanswered: deque[tuple[int, float]] = deque()  # each step, and when the wait for it began
        self._typical_s = 0.0

    def is_spent(self, step: int) -> bool:
        if not self._unanswered or self._unanswered[-1][0] != step:
            self._unanswered.append((step, self._clock()))
        waited_s = self._clock() - self._unanswered[-1][1]
        return len(self._unanswered) > _MAX_UNANSWERED or waited_s > max(MIN_WAIT_S, _TIMES_TYPICAL * self._typical_s)

    def note_answer(self, step: int) -> None:
        # A role that catches up does not answer the steps that ran without it.
        while self._unanswered and self._unanswered[0][0] < step:
            self._unanswered.popleft()
        if self._unanswered and self._unanswered[0][0] == step:
            _, since_s = self._unanswered.popleft()
            if self._adapts:
                # Capped, so that one long wait does not allow the next.
                waited_s = min(self._clock() - since_s, 2 * max(MIN_WAIT_S, self._typical_s))
                self._typical_s += (waited_s - self._typical_s) / 16


class SilenceTimer:
    """For a DP group that no other waits for. It waits for a slow draft role, but not for a frozen one."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._limit_s = clock, _MIN_SILENCE_S
        self._waiting_since_s: float | None = None

    def is_spent(self, step: int) -> bool:
        if self._waiting_since_s is None:
            self._waiting_since_s = self._clock()
        return self._clock() - self._waiting_since_s > self._limit_s

    def note_answer(self, step: int) -> None:
        """An answer for any step counts. A long silence at most doubles the limit, which then decays slowly."""
        if self._waiting_since_s is not None:
            silent_s, self._waiting_since_s = self._clock() - self._waiting_since_s, None
            self._limit_s = max(_MIN_SILENCE_S, 0.95 * self._limit_s, 2 * min(silent_s, self._limit_s))

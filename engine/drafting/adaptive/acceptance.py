"""Estimates acceptance rates from recent steps."""

from typing import Any, NamedTuple

import numpy as np

# Old evidence halves in this many steps, and also in this many trials of its own level.
_HALF_LIFE_STEPS, _HALF_LIFE_TRIALS = 128, 100
_PRIOR_RATE, _PRIOR_TRIALS = 0.6, 0.5
# A request's own rate starts from a prior of this many drafts at the common rate, and decays faster.
_REQUEST_PRIOR_DRAFTS, _REQUEST_DECAY = 3.0, 0.95
_MAX_RATE = 0.995
_FIRST_TRIALS = 8


class Trial(NamedTuple):
    request_index: int
    first_level: int
    num_tried: int  # the drafts that were checked
    num_accepted: int


class AcceptanceRates:
    """Keeps a conditional acceptance rate for each level, and a factor on those rates for each request.

    A neural draft's level is its position among the drafts. A lookup's levels start at its match length.
    """

    def __init__(self, num_requests: int, num_levels: int) -> None:
        self._accepted, self._tried = np.zeros((2, num_levels))
        self._own_accepted, self._own_expected = np.zeros((2, num_requests))
        self._rates = np.full(num_levels, _PRIOR_RATE)
        self._num_trials = self._new_steps = 0
        self._new_trials: list[Trial] = []

    @property
    def is_untried(self) -> bool:
        return self._num_trials < _FIRST_TRIALS

    def forget(self, request_index: int) -> None:
        self.update()
        self._own_accepted[request_index] = self._own_expected[request_index] = 0

    def _levels(self, first_levels: np.ndarray, depth: int) -> np.ndarray:
        return (first_levels[:, None] + np.arange(depth)).clip(0, len(self._rates) - 1)

    def accept_probs(
        self, request_indices: np.ndarray, first_levels: np.ndarray, counts: np.ndarray, num_certain: Any = 0
    ) -> np.ndarray:
        """[requests, depth]: the probability that a draft and all before it are accepted. Zero past `counts`.

        `first_levels` are those of the first drafts that are not certain.
        """
        depth = max(1, counts.max())
        factors = (self._own_accepted[request_indices] + _REQUEST_PRIOR_DRAFTS) / (
            self._own_expected[request_indices] + _REQUEST_PRIOR_DRAFTS
        )
        each = np.minimum(_MAX_RATE, factors[:, None] * self._rates[self._levels(first_levels - num_certain, depth)])
        each = np.where(np.arange(depth) < np.reshape(num_certain, (-1, 1)), 1, each)
        return each.cumprod(1) * (np.arange(depth) < counts[:, None])

    def note_step(self, trials: list[Trial]) -> None:
        """They count from the next `update`."""
        self._new_trials += trials
        self._new_steps += 1

    def update(self) -> None:
        if not self._new_steps:
            return
        trials, num_steps, self._new_trials, self._new_steps = self._new_trials, self._new_steps, [], 0
        decay = np.full(len(self._rates), 0.5 ** (num_steps / _HALF_LIFE_STEPS))
        accepted = tried = np.zeros(len(self._rates), int)
        self._num_trials += len(trials)
        self._own_accepted *= _REQUEST_DECAY**num_steps
        self._own_expected *= _REQUEST_DECAY**num_steps
        if trials:
            request_indices, first_levels, num_tried, num_accepted = np.array(trials).T
            levels = self._levels(first_levels, num_tried.max())
            was_tried, was_accepted = (np.arange(levels.shape[1]) < each[:, None] for each in (num_tried, num_accepted))
            np.add.at(self._own_accepted, request_indices, num_accepted)
            np.add.at(self._own_expected, request_indices, (self._rates[levels] * was_tried).sum(1))
            tried, accepted = (np.bincount(levels[each], minlength=len(decay)) for each in (was_tried, was_accepted))
            decay *= 0.5 ** (tried / _HALF_LIFE_TRIALS)
        self._accepted, self._tried = decay * self._accepted + accepted, decay * self._tried + tried
        # A level without evidence gets the rate of the one before it, so that the policy tries it.
        rate = _PRIOR_RATE
        for level, (right, total) in enumerate(zip(self._accepted.tolist(), self._tried.tolist(), strict=True)):
            self._rates[level] = rate = (right + _PRIOR_TRIALS * rate) / (total + _PRIOR_TRIALS)

"""The chance that a draft is accepted, from those that were lately."""

import numpy as np

# Evidence halves in so many steps, and a level's also in so many of its own trials.
_HALF_LIFE_STEPS, _HALF_LIFE_TRIALS = 128, 100
_FIRST_GUESS, _GUESS_TRIALS = 0.6, 0.5
# A request counts as this many accepted drafts at the common rate before its own, and forgets sooner.
_REQUEST_GUESS, _REQUEST_KEPT = 3.0, 0.95
_MOST_CHANCE = 0.995
_FIRST_TRIALS = 8


class Acceptance:
    """A draft's level is its place in the run. A lookup's starts at the length of its match.

    Each level has a rate, given that the drafts before were accepted, and each request a factor on all of them.
    """

    def __init__(self, num_slots: int, num_levels: int) -> None:
        self._accepted, self._tried = np.zeros((2, num_levels))
        self._own_accepted, self._own_expected = np.zeros((2, num_slots))
        self._rates = np.full(num_levels, _FIRST_GUESS)
        self._num_trials = 0

    @property
    def is_untried(self) -> bool:
        return self._num_trials < _FIRST_TRIALS

    def forget(self, slot: int) -> None:
        self._own_accepted[slot] = self._own_expected[slot] = 0

    def _levels(self, first_levels: np.ndarray, depth: int) -> np.ndarray:
        return np.minimum(first_levels[:, None] + np.arange(depth), len(self._rates) - 1)

    def chances(self, slots: np.ndarray, first_levels: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """[requests, depth]: that a draft and all before it are accepted. Zero past a request's `counts`."""
        depth = max(1, counts.max())
        factors = (self._own_accepted[slots] + _REQUEST_GUESS) / (self._own_expected[slots] + _REQUEST_GUESS)
        each = np.minimum(_MOST_CHANCE, factors[:, None] * self._rates[self._levels(first_levels, depth)])
        return each.cumprod(1) * (np.arange(depth) < counts[:, None])

    def note_step(self, trials: list[tuple[int, int, int, int]]) -> None:
        """Each has a slot, the first level, the drafts that were judged, and those of them that were right."""
        kept = np.full(len(self._rates), 0.5 ** (1 / _HALF_LIFE_STEPS))
        accepted = tried = np.zeros(len(self._rates), int)
        self._num_trials += len(trials)
        self._own_accepted *= _REQUEST_KEPT
        self._own_expected *= _REQUEST_KEPT
        if trials:
            slots, first_levels, num_tried, num_accepted = np.array(trials).T
            levels = self._levels(first_levels, num_tried.max())
            was_tried, was_accepted = (np.arange(levels.shape[1]) < each[:, None] for each in (num_tried, num_accepted))
            self._own_accepted[slots] += num_accepted
            self._own_expected[slots] += (self._rates[levels] * was_tried).sum(1)
            tried, accepted = (np.bincount(levels[each], minlength=len(kept)) for each in (was_tried, was_accepted))
            kept *= 0.5 ** (tried / _HALF_LIFE_TRIALS)
        self._accepted, self._tried = kept * self._accepted + accepted, kept * self._tried + tried
        # A level without evidence is taken to be as good as the one before, so it gets tried.
        rate = _FIRST_GUESS
        for level, (right, total) in enumerate(zip(self._accepted.tolist(), self._tried.tolist(), strict=True)):
            self._rates[level] = rate = (right + _GUESS_TRIALS * rate) / (total + _GUESS_TRIALS)

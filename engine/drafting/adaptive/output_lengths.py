"""Estimates a request's remaining output length from recently finished requests."""

from collections import deque

import numpy as np

_PRIOR_TOKENS, _NUM_RECENT = 192, 32


class OutputLengths:
    """The estimate is low on purpose: a draft model's prefill is wasted if the output ends early."""

    def __init__(self) -> None:
        self._recent = deque([_PRIOR_TOKENS], _NUM_RECENT)

    def note(self, num_tokens: int) -> None:
        self._recent.append(num_tokens)

    def remaining(self, num_so_far: np.ndarray) -> np.ndarray:
        """The lower quartile of what recent outputs had left at that length, and at least `num_so_far` again."""
        lengths = np.sort(self._recent)
        num_ended = np.searchsorted(lengths, num_so_far, side="right")
        quartile = np.append(lengths, 0)[num_ended + (len(lengths) - num_ended) // 4]
        return np.maximum(quartile - num_so_far, num_so_far)

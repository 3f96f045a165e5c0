"""A guess at how much of an answer is still to come, from those that ended lately."""

from collections import deque

import numpy as np

_FIRST_GUESS_TOKENS, _KEPT_ANSWERS = 192, 32


class AnswerLengths:
    """The guess is low on purpose: what a draft model spends on reading a prompt is lost if the answer ends early."""

    def __init__(self) -> None:
        self._recent = deque([_FIRST_GUESS_TOKENS], _KEPT_ANSWERS)

    def note(self, num_tokens: int) -> None:
        self._recent.append(num_tokens)

    def to_come(self, num_so_far: np.ndarray) -> np.ndarray:
        """What three in four of the answers that got as far had left, or as long again if that is more."""
        lengths = np.sort(self._recent)
        num_ended = np.searchsorted(lengths, num_so_far, side="right")
        quartile = np.append(lengths, 0)[num_ended + (len(lengths) - num_ended) // 4]
        return np.maximum(quartile - num_so_far, num_so_far)

"""Tracks whether a model is thinking, and what a spent thinking budget forces. It does not import torch.

`history.py` has the same rule as a kernel.
"""

from collections.abc import Sequence
from typing import NamedTuple

# In place of a count of thinking tokens.
NOT_THINKING = -1
NOT_FORCED = -1
MAX_MARKER_TOKENS = 63


class Markers(NamedTuple):
    start: list[int]
    end: list[int]  # the model's own
    forced_end: list[int]  # `end`, perhaps inside a longer phrase


def ends_with(tokens: list[int], ending: list[int]) -> bool:
    return tokens[-len(ending) :] == ending


def _begun(tokens: list[int], marker: list[int]) -> int:
    """The length of the longest proper prefix of the marker that `tokens` ends with."""
    return next((count for count in range(len(marker) - 1, 0, -1) if ends_with(tokens, marker[:count])), 0)


def count_thinking(markers: Markers, num_thinking: int, budget: int, tokens: list[int]) -> int:
    """The count of thinking tokens once the last of `tokens` is added. A negative budget is none."""
    if num_thinking == NOT_THINKING:
        return 0 if ends_with(tokens, markers.start) else NOT_THINKING
    amid_phrase = 0 <= budget <= num_thinking and _begun(tokens, markers.forced_end) >= len(markers.end)
    if ends_with(tokens, markers.forced_end) or (ends_with(tokens, markers.end) and not amid_phrase):
        return NOT_THINKING
    return num_thinking + 1


def forced_token(markers: Markers, num_thinking: int, budget: int, tokens: list[int]) -> int:
    """What must follow `tokens`. An end that the model has begun is finished, not repeated."""
    if not 0 <= budget <= num_thinking:
        return NOT_FORCED
    own, forced = _begun(tokens, markers.end), _begun(tokens, markers.forced_end)
    return markers.end[own] if own > forced else markers.forced_end[forced]


def replay_thinking(markers: Markers, num_thinking: int, budget: int, tokens: Sequence[int], start: int) -> int:
    """The count after `tokens[start:]`, from the count before them."""
    for end in range(start + 1, len(tokens) + 1):
        num_thinking = count_thinking(
            markers, num_thinking, budget, list(tokens[max(0, end - MAX_MARKER_TOKENS) : end])
        )
    return num_thinking

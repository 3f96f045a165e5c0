"""When a model is thinking, and what a spent budget forces. Free of torch, for the roles that have no device.

`history.py` holds the same rule as a kernel.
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
    forced_end: list[int]  # holds `end`, perhaps amid a phrase


def ends_with(tokens: list[int], ending: list[int]) -> bool:
    return tokens[-len(ending) :] == ending


def _begun(tokens: list[int], marker: list[int]) -> int:
    """How many of the marker's tokens, short of all, `tokens` ends with."""
    return next((count for count in range(len(marker) - 1, 0, -1) if ends_with(tokens, marker[:count])), 0)


def count_thought(markers: Markers, thought: int, budget: int, tokens: list[int]) -> int:
    """The count of thinking tokens once the last of `tokens` is added. A negative budget is none."""
    if thought == NOT_THINKING:
        return 0 if ends_with(tokens, markers.start) else NOT_THINKING
    amid_phrase = 0 <= budget <= thought and _begun(tokens, markers.forced_end) >= len(markers.end)
    if ends_with(tokens, markers.forced_end) or (ends_with(tokens, markers.end) and not amid_phrase):
        return NOT_THINKING
    return thought + 1


def forced_token(markers: Markers, thought: int, budget: int, tokens: list[int]) -> int:
    """What must follow `tokens`. An end that the model has begun is finished, not repeated."""
    if not 0 <= budget <= thought:
        return NOT_FORCED
    own, forced = _begun(tokens, markers.end), _begun(tokens, markers.forced_end)
    return markers.end[own] if own > forced else markers.forced_end[forced]


def replay_thought(markers: Markers, thought: int, budget: int, tokens: Sequence[int], start: int) -> int:
    """The count after `tokens[start:]`, from the count before them."""
    for end in range(start + 1, len(tokens) + 1):
        thought = count_thought(markers, thought, budget, list(tokens[max(0, end - MAX_MARKER_TOKENS) : end]))
    return thought

"""Drafts what followed the last time that the newest tokens appeared."""

from array import array
from collections.abc import Sequence
from itertools import cycle, islice

from ..config.resolved import EngineConfig
from .drafter import Ask, Drafter


def look_up(token_ids: "array[int]", shortest: int, longest: int, count: int) -> list[int]:
    """Continues the latest match of the longest ending that has one."""
    width, history = token_ids.itemsize, token_ids.tobytes()
    follows = None
    limit = len(history) - width
    # Where a longer ending matches, a shorter one does, so each search starts from the last match.
    for size in range(shortest * width, min(longest * width, limit) + 1, width):
        found = history.rfind(history[-size:], 0, limit)
        while found > 0 and found % width:
            found = history.rfind(history[-size:], 0, found + size - 1)
        if found < 0:
            break
        limit = found + size
        follows = limit // width
    # A continuation that reaches the present is a loop, and goes round again.
    return [] if follows is None else list(islice(cycle(token_ids[follows : follows + count]), count))


class NgramDrafter(Drafter):
    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self._lookup_range = config.speculation.lookup_range

    def propose(self, asks: Sequence[Ask]) -> list[list[int]]:
        return [look_up(ask.token_ids, *self._lookup_range, ask.max_drafts) for ask in asks]

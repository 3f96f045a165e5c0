"""Drafts what followed the last time that the newest tokens appeared."""

from array import array
from itertools import cycle, islice

from ..config.resolved import EngineConfig
from .drafter import Followed, Lookup, Proposal


def look_up(token_ids: "array[int]", shortest: int, longest: int, count: int) -> Proposal:
    """Continues the latest match of the longest ending that has one."""
    width, history = token_ids.itemsize, token_ids.tobytes()
    follows = match_len = 0
    limit = len(history) - width
    # Where a longer ending matches, a shorter one does, so each search starts from the last match.
    for size in range(shortest * width, min(longest * width, limit) + 1, width):
        found = history.rfind(history[-size:], 0, limit)
        while found > 0 and found % width:
            found = history.rfind(history[-size:], 0, found + size - 1)
        if found < 0:
            break
        limit = found + size
        follows, match_len = limit // width, size // width
    if not match_len:
        return Proposal([])
    # A continuation that reaches the present is a loop, and goes round again.
    return Proposal(list(islice(cycle(token_ids[follows : follows + count]), count)), match_len)


class NgramDrafter(Lookup):
    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self._lookup_range = config.speculation.lookup_range

    def propose(self, request: Followed, max_drafts: int) -> Proposal:
        return look_up(request.token_ids, *self._lookup_range, max_drafts)

"""N-gram prompt lookup: drafts what followed the last time that the final tokens appeared."""

from array import array
from itertools import cycle, islice

from ..config.engine_config import EngineConfig
from .lookup import DraftRequest, Lookup, Proposal


def look_up(token_ids: "array[int]", shortest: int, longest: int, count: int) -> Proposal:
    """Continues the latest match of the longest suffix that has one."""
    width, history = token_ids.itemsize, token_ids.tobytes()
    follows = match_len = 0
    limit = len(history) - width
    # A shorter suffix matches wherever a longer one does, so each search starts from the last match.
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
    # A continuation that reaches the end of the text is a loop, so it repeats.
    return Proposal(list(islice(cycle(token_ids[follows : follows + count]), count)), match_len)


class NgramDrafter(Lookup):
    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self._lookup_range = config.speculation.lookup_range

    def propose(self, request: DraftRequest, max_drafts: int) -> Proposal:
        return look_up(request.token_ids, *self._lookup_range, max_drafts)

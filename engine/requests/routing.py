"""Chooses a request's data-parallel group, by load and cached prefix. Each ingress goes by what it has sent itself."""

from collections import OrderedDict
from dataclasses import dataclass

from ..messages import Request

# Load is counted in prompt tokens to compute. A running request weighs this many.
_REQUEST_TOKENS = 256


@dataclass
class Placement:
    group: int
    prefill_tokens: int


class Router:
    def __init__(self, num_groups: int, block_size: int, num_blocks: int) -> None:
        self._block_size, self._num_blocks = block_size, num_blocks
        self._loads = dict.fromkeys(range(num_groups), 0)  # least recently chosen first, which settles a tie
        self._cached: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(num_groups)]

    def _uncached(self, request: Request, hashes: list[int], group: int) -> int:
        hits = next((index for index, each in enumerate(hashes) if each not in self._cached[group]), len(hashes))
        return len(request.prompt_ids) + len(request.resume_output_ids) - hits * self._block_size

    def cost(self, request: Request) -> int:
        """In the best of these groups, for a choice between replicas."""
        hashes = self._hashes(request)
        return min(load + self._uncached(request, hashes, group) for group, load in self._loads.items())

    def place(self, request: Request, group: int | None = None) -> Placement:
        hashes = self._hashes(request)
        if group is None:
            group = min(self._loads, key=lambda each: self._loads[each] + self._uncached(request, hashes, each))
        placement, cached = Placement(group, self._uncached(request, hashes, group)), self._cached[group]
        self._loads[group] = self._loads.pop(group) + _REQUEST_TOKENS + placement.prefill_tokens
        # As in the pool, a prefix's tail goes before its head.
        for each in reversed(hashes):
            cached[each] = None
            cached.move_to_end(each)
        while len(cached) > self._num_blocks:
            cached.popitem(last=False)
        return placement

    def note_output(self, placement: Placement, is_last: bool) -> None:
        self._loads[placement.group] -= placement.prefill_tokens + _REQUEST_TOKENS * is_last
        placement.prefill_tokens = 0

    def _hashes(self, request: Request) -> list[int]:
        tokens = request.prompt_ids + request.resume_output_ids
        hashes, size = [hash(request.cache_salt)], self._block_size
        for end in range(size, len(tokens), size):
            hashes.append(hash((hashes[-1], *tokens[end - size : end])))
        return hashes[1:]

"""The DP router: picks a request's DP group by load and cached prefix. Each ingress knows only its own requests."""

from collections import OrderedDict
from dataclasses import dataclass

from ..messages import Request

# Load is counted in prompt tokens to compute. A running request weighs this many.
_REQUEST_TOKENS = 256


@dataclass
class Placement:
    dp_rank: int
    prefill_tokens: int


class Router:
    def __init__(self, dp_size: int, block_size: int, num_blocks: int) -> None:
        self._block_size, self._num_blocks = block_size, num_blocks
        self._loads = dict.fromkeys(range(dp_size), 0)  # least recently chosen first, which breaks ties
        self._cached: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(dp_size)]

    def _uncached(self, request: Request, hashes: list[int], dp_rank: int) -> int:
        hits = next((index for index, each in enumerate(hashes) if each not in self._cached[dp_rank]), len(hashes))
        return len(request.prompt_ids) + len(request.resume_output_ids) - hits * self._block_size

    def cost(self, request: Request) -> int:
        """In the best of these groups, for a choice between replicas."""
        hashes = self._hashes(request)
        return min(load + self._uncached(request, hashes, dp_rank) for dp_rank, load in self._loads.items())

    def place(self, request: Request, dp_rank: int | None = None) -> Placement:
        hashes = self._hashes(request)
        if dp_rank is None:
            dp_rank = min(self._loads, key=lambda each: self._loads[each] + self._uncached(request, hashes, each))
        placement, cached = Placement(dp_rank, self._uncached(request, hashes, dp_rank)), self._cached[dp_rank]
        self._loads[dp_rank] = self._loads.pop(dp_rank) + _REQUEST_TOKENS + placement.prefill_tokens
        # As in the block pool, a prefix's tail is evicted before its head.
        for each in reversed(hashes):
            cached[each] = None
            cached.move_to_end(each)
        while len(cached) > self._num_blocks:
            cached.popitem(last=False)
        return placement

    def note_output(self, placement: Placement, is_last: bool) -> None:
        self._loads[placement.dp_rank] -= placement.prefill_tokens + (_REQUEST_TOKENS if is_last else 0)
        placement.prefill_tokens = 0

    def _hashes(self, request: Request) -> list[int]:
        tokens = request.prompt_ids + request.resume_output_ids
        hashes, size = [hash(request.cache_salt)], self._block_size
        for end in range(size, len(tokens), size):
            hashes.append(hash((hashes[-1], *tokens[end - size : end])))
        return hashes[1:]

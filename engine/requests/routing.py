"""The DP router: picks a request's DP group by load and cached prefix. Each ingress knows only its own requests."""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import accumulate, count
from operator import xor
from typing import NamedTuple

from .types import Request

# Load is counted in prompt tokens to compute. A running request weighs this many.
_REQUEST_TOKENS = 256


@dataclass
class Placement:
    dp_rank: int
    prefill_tokens: int


class Prefix(NamedTuple):
    """A request's tokens so far, as the router sees them."""

    num_tokens: int
    block_hashes: list[int]

    @classmethod
    def of(cls, request: Request, block_size: int) -> "Prefix":
        tokens = request.prompt_ids + request.resume_output_ids
        # Each block is hashed with its salted position, so a running XOR stands for a prefix and needs no Python loop.
        blocks = zip(count(hash(request.cache_salt)), *[iter(tokens[:-1])] * block_size)
        return cls(len(tokens), list(accumulate(map(hash, blocks), xor)))


class Router:
    def __init__(self, dp_ranks: range, block_size: int, num_blocks: int) -> None:
        self._block_size, self._num_blocks = block_size, num_blocks
        self._loads = dict.fromkeys(dp_ranks, 0)  # least recently chosen first, which breaks ties
        self._cached: dict[int, OrderedDict[int, None]] = {dp_rank: OrderedDict() for dp_rank in dp_ranks}

    def _uncached(self, prefix: Prefix, dp_rank: int) -> int:
        hashes, cached = prefix.block_hashes, self._cached[dp_rank]
        hits = next((index for index, each in enumerate(hashes) if each not in cached), len(hashes))
        return prefix.num_tokens - hits * self._block_size

    def cost(self, prefix: Prefix) -> int:
        """In the best of these DP groups, for a choice between routers."""
        return min(load + self._uncached(prefix, dp_rank) for dp_rank, load in self._loads.items())

    def place(self, prefix: Prefix, dp_rank: int | None = None) -> Placement:
        if dp_rank is None:
            dp_rank = min(self._loads, key=lambda each: self._loads[each] + self._uncached(prefix, each))
        placement, cached = Placement(dp_rank, self._uncached(prefix, dp_rank)), self._cached[dp_rank]
        self._loads[dp_rank] = self._loads.pop(dp_rank) + _REQUEST_TOKENS + placement.prefill_tokens
        # As in the block pool, a prefix's tail is evicted before its head.
        for each in reversed(prefix.block_hashes):
            cached[each] = None
            cached.move_to_end(each)
        while len(cached) > self._num_blocks:
            cached.popitem(last=False)
        return placement

    def note_output(self, placement: Placement, is_last: bool) -> None:
        self._loads[placement.dp_rank] -= placement.prefill_tokens + (_REQUEST_TOKENS if is_last else 0)
        placement.prefill_tokens = 0

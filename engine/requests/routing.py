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

    def place(self, request: Request, group: int | None = None) -> Placement:
        tokens = request.prompt_ids + request.resume_output_ids
        hashes = self._hashes(tokens, request.cache_salt) if len(self._loads) > 1 else []

        def uncached(candidate: int) -> int:
            hits = next(
                (index for index, each in enumerate(hashes) if each not in self._cached[candidate]), len(hashes)
            )
            return len(tokens) - hits * self._block_size

        if group is None:
            group = min(self._loads, key=lambda each: self._loads[each] + uncached(each))
        placement, cached = Placement(group, uncached(group)), self._cached[group]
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

    def _hashes(self, tokens: list[int], salt: str) -> list[int]:
        hashes, size = [hash(salt)], self._block_size
        for end in range(size, len(tokens), size):
            hashes.append(hash((hashes[-1], *tokens[end - size : end])))
        return hashes[1:]

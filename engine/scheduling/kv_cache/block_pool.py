"""The pool of KV blocks, and the prefix cache over it."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, takewhile


class BlockPool:
    """A block is free, referenced by requests or transfers, or cached: unreferenced, but still found by its hash.

    Blocks that are only of use together are linked. The first one then stands for all, in references and in the cache.
    """

    def __init__(self, num_blocks: int, on_evict: Callable[[bytes], None] | None = None) -> None:
        self.num_blocks, self._on_evict = num_blocks, on_evict
        self.num_available = num_blocks  # free or cached
        self._free = list(reversed(range(num_blocks)))
        self._ref_counts: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # the next to evict first
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        self._linked: dict[int, list[int]] = {}

    def find(self, digest: bytes) -> int | None:
        return self._by_hash.get(digest)

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        return list(map(self._by_hash.__getitem__, takewhile(self._by_hash.__contains__, hashes)))

    def with_linked(self, block: int) -> list[int]:
        return [block, *self._linked.get(block, ())]

    def count(self, blocks: Sequence[int]) -> int:
        """With those that are linked to them."""
        return len(blocks) + (sum(map(len, filter(None, map(self._linked.get, blocks)))) if self._linked else 0)

    def count_unreferenced(self, blocks: Iterable[int]) -> int:
        return self.count(list(filter(self._cached.__contains__, blocks)))

    def add_refs(self, blocks: Sequence[int]) -> None:
        self.num_available -= self.count_unreferenced(blocks)
        cached, ref_counts = self._cached, self._ref_counts
        for block in blocks:
            cached.pop(block, None)
            ref_counts[block] = ref_counts.get(block, 0) + 1

    def allocate(self, count: int, size: int = 1) -> list[int]:
        """`count` blocks, each linked to `size` - 1 more."""
        while len(self._free) < count * size:
            self._evict()
        blocks = [self._free.pop() for _ in range(count)]
        if size > 1:
            self._linked.update({block: [self._free.pop() for _ in range(size - 1)] for block in blocks})
        self._ref_counts.update(dict.fromkeys(blocks, 1))
        self.num_available -= count * size
        return blocks

    def _evict(self) -> None:
        block, _ = self._cached.popitem(last=False)
        del self._by_hash[digest := self._hashes.pop(block)]
        self._set_free(block)
        if self._on_evict:
            self._on_evict(digest)

    def _set_free(self, block: int) -> None:
        self._free += (*self._linked.pop(block, ()), block)

    def cache_block(self, block: int, digest: bytes) -> bool:
        """Adds a full, committed block to the prefix cache. False if one with that hash was there."""
        old = self._by_hash.get(digest)
        if old is not None and old in self._cached:
            # It would be evicted before the blocks that follow this one, and they are of no use without it.
            del self._cached[old], self._hashes[old]
            self._set_free(old)
        if old not in self._ref_counts:
            self._by_hash[digest], self._hashes[block] = block, digest
        return old is None

    def release(self, blocks: Sequence[int], evicts_first: bool = False) -> None:
        unreferenced = []
        # Last first: a prefix's tail is evicted before its head.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block] == 0:
                del self._ref_counts[block]
                unreferenced.append(block)
        self.num_available += self.count(unreferenced)
        for block in unreferenced:
            if block in self._hashes:
                self._cached[block] = None
                self._cached.move_to_end(block, last=not evicts_first)
            else:
                self._set_free(block)

    def audit_idle(self, leased: Iterable[list[int]] = (), quarantined: Iterable[list[int]] = ()) -> None:
        """With no request left, only transfers may hold blocks."""
        lent, unsafe = (Counter(chain.from_iterable(lists)) for lists in (leased, quarantined))
        num_lent, num_unsafe = self.count(list(lent)), self.count(list(unsafe))
        num_cached = len(self._cached) + sum(len(each) for first, each in self._linked.items() if first in self._cached)
        adds_up = self.num_available == len(self._free) + num_cached == self.num_blocks - num_lent - num_unsafe
        if self._ref_counts != lent + unsafe or not adds_up:
            raise RuntimeError(
                f"KV blocks leaked: with no request left, {len(self._free)} are free, {num_cached} cached and "
                f"{self.count(list(self._ref_counts))} held ({num_lent} leased, {num_unsafe} quarantined), "
                f"of {self.num_blocks}"
            )

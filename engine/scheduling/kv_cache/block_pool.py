"""The pool of KV blocks, and the prefix cache over it."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain


class BlockPool:
    """A block is free, referenced by requests or transfers, or cached: unreferenced, but still found by its hash."""

    def __init__(self, num_blocks: int, on_evict: Callable[[bytes], None] | None = None) -> None:
        self.num_blocks, self._on_evict = num_blocks, on_evict
        self._free = list(reversed(range(num_blocks)))
        self._ref_counts: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._cached)

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        blocks = []
        for digest in hashes:
            if digest not in self._by_hash:
                break
            blocks.append(self._by_hash[digest])
        return blocks

    def count_unreferenced(self, blocks: Iterable[int]) -> int:
        return sum(map(self._cached.__contains__, blocks))

    def add_refs(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._cached.pop(block, None)
            self._ref_counts[block] = self._ref_counts.get(block, 0) + 1

    def allocate(self, count: int) -> list[int]:
        if not count:
            return []
        blocks = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        self._ref_counts.update(dict.fromkeys(blocks, 1))
        return blocks

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        del self._by_hash[digest := self._hashes.pop(block)]
        if self._on_evict:
            self._on_evict(digest)
        return block

    def cache_block(self, block: int, digest: bytes) -> bool:
        """Adds a full, committed block to the prefix cache. False if one with that hash is there."""
        if is_new := digest not in self._by_hash:
            self._by_hash[digest] = block
            self._hashes[block] = digest
        return is_new

    def release(self, blocks: Sequence[int]) -> None:
        # Last first: a prefix's tail is evicted before its head.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block] == 0:
                del self._ref_counts[block]
                if block in self._hashes:
                    self._cached[block] = None
                else:
                    self._free.append(block)

    def audit_idle(self, leased: Iterable[list[int]] = (), quarantined: Iterable[list[int]] = ()) -> None:
        """With no request left, only transfers may hold blocks."""
        lent, unsafe = (Counter(chain.from_iterable(lists)) for lists in (leased, quarantined))
        if self._ref_counts != lent + unsafe or self.num_available + len(lent) + len(unsafe) != self.num_blocks:
            raise RuntimeError(
                f"KV blocks leaked: with no request left, {len(self._free)} are free, {len(self._cached)} cached and "
                f"{len(self._ref_counts)} held ({len(lent)} leased, {len(unsafe)} quarantined), of {self.num_blocks}"
            )

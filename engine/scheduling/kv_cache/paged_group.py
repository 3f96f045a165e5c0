"""A cache group's blocks: which of them a request needs, and which make a prefix cache hit."""

from ....models.cache_layout import CacheGroup
from ...config.cache import CacheConfig
from ...transfer.protocol import Extent
from .allocation import HeldBlocks
from .block_pool import BlockPool


class PagedGroup:
    """It deals in the blocks of its first table. Those of its other tables are linked to them."""

    def __init__(self, config: CacheConfig, pool: BlockPool, number: int, group: CacheGroup) -> None:
        self._config, self._pool, self._block_size = config, pool, config.block_size
        self.window, self.num_tables = group
        self._tag = bytes([number]) if number else b""

    def first_position(self, position: int) -> int:
        """The earliest that a row at `position` reads."""
        return max(0, position - self.window + 1) if self.window else 0

    def _first_for_hit(self, num_blocks: int) -> int:
        return self.first_position(num_blocks * self._block_size - self._config.num_recomputed) // self._block_size

    def longest_hit(self, hashes: list[bytes], num_blocks: int) -> int:
        """The longest prefix of at most `num_blocks` whose window is cached."""
        index = num_blocks
        while index > self._first_for_hit(num_blocks):
            index -= 1
            if self._pool.find(hashes[index] + self._tag) is None:
                num_blocks = index
        return num_blocks

    def hit(self, hashes: list[bytes], num_blocks: int) -> HeldBlocks:
        first = self._first_for_hit(num_blocks)
        found = self._pool.find_prefix(each + self._tag for each in hashes[first:num_blocks])
        return HeldBlocks(first, found, num_blocks)

    def to_receive(self, position: int) -> HeldBlocks:
        """For a window that a transfer fills. Its first block may be filled only in part, and so is not cached."""
        start = self.first_position(position)
        return HeldBlocks(start // self._block_size, [], self._config.blocks_for(start))

    def count_missing(self, held: HeldBlocks, num_slots: int) -> int:
        return self.num_tables * max(0, self._config.blocks_for(num_slots) - held.end)

    def extend(self, held: HeldBlocks, num_slots: int) -> None:
        held.blocks += self._pool.allocate(self.count_missing(held, num_slots) // self.num_tables, self.num_tables)

    def _tables(self, blocks: list[int]) -> list[list[int]]:
        if self.num_tables == 1:
            return [blocks]
        linked = [self._pool.with_linked(block) for block in blocks]
        return [[each[table] for each in linked] for table in range(self.num_tables)]

    def announce(self, held: HeldBlocks) -> list[list[int]]:
        """What to append to each table. Entries before the window are never read."""
        skipped = [0] * (held.first - held.num_announced)
        tables = self._tables(held.blocks[max(0, held.num_announced - held.first) :])
        held.num_announced = held.end
        return [skipped + each for each in tables]

    def blocks_between(self, held: HeldBlocks, start: int, end: int) -> list[int]:
        return held.blocks[start // self._block_size - held.first : self._config.blocks_for(end) - held.first]

    def extents(self, held: HeldBlocks, start: int, end: int) -> list[Extent]:
        return [Extent(start, each) for each in self._tables(self.blocks_between(held, start, end))]

    def cache(self, held: HeldBlocks, hashes: list[bytes], num_full: int) -> list[int]:
        """Offers the first `num_full` blocks to the prefix cache. Returns the indices of those that it lacked."""
        indices, held.num_cached = range(held.num_cached, num_full), max(held.num_cached, num_full)
        return [n for n in indices if self._pool.cache_block(held.blocks[n - held.first], hashes[n] + self._tag)]

    def slide(self, held: HeldBlocks, position: int, resume_points: list[int]) -> None:
        """Releases the blocks that no row from `position` on reads.

        Most of them will never be hit. They are evicted first, so that they do not push out other requests' windows.
        """
        while held.first < self.first_position(position) // self._block_size:
            ends = (each // self._block_size for each in resume_points)
            is_wanted = any(self._first_for_hit(end) <= held.first < end for end in ends)
            self._pool.release([held.blocks.pop(0)], evicts_first=not is_wanted)
            held.first += 1
        held.num_cached = max(held.num_cached, held.first)

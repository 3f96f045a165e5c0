"""The cache group of recurrent states: copies of a request's state at chosen positions, in blocks of the pool.

A state can be as large as thousands of tokens' KV, so it is saved only at a request's resume points. A prefill chunk
ends there, and the rank copies the state after that step.
"""

from ...config.cache import CacheConfig
from .allocation import Allocation
from .block_pool import BlockPool

_TAG = b"state"


class SavedStates:
    def __init__(self, config: CacheConfig, pool: BlockPool) -> None:
        self._config, self._pool, self.size = config, pool, config.state_blocks

    def find(self, hashes: list[bytes], num_blocks: int) -> int | None:
        """The state from which a hit of that many blocks goes on."""
        return self._pool.find(hashes[num_blocks - 1] + _TAG) if num_blocks else None

    def longest_hit(self, hashes: list[bytes], num_blocks: int) -> int:
        return next((count for count in range(num_blocks, 0, -1) if self.find(hashes, count) is not None), 0)

    def refresh(self, hashes: list[bytes], num_blocks: int) -> None:
        """A state was cached before its request's reply, but should last as long as that request's KV."""
        if (block := self.find(hashes, num_blocks)) is not None:
            self._pool.add_refs([block])
            self._pool.release([block])

    def allocate(self) -> int:
        return self._pool.allocate(1, self.size)[0]

    def plan_saves(self, allocation: Allocation, hashes: list[bytes], start: int) -> None:
        """For a prefill from `start`. A state comes before the positions that a hit recomputes."""
        for length in allocation.resume_points:
            num_blocks, position = length // self._config.block_size, length - self._config.num_recomputed
            if position > start and self.find(hashes, num_blocks) is None:
                allocation.to_save[position] = hashes[num_blocks - 1] + _TAG

    def save(self, allocation: Allocation, position: int, is_handover: bool, num_spare: int) -> list[int]:
        """The blocks for the state at `position`. The prefix cache goes without one if the pool is full."""
        block = allocation.handover if is_handover else None
        if block is None:
            if position not in allocation.to_save or self.size + num_spare > self._pool.num_available:
                return []
            block = self.allocate()
        allocation.saving[position] = block
        return self._pool.with_linked(block)

    def commit(self, allocation: Allocation, end: int) -> None:
        """After a step that ended at `end`."""
        saved, restored, allocation.restored = allocation.saving.pop(end, None), allocation.restored, None
        if saved is not None and end in allocation.to_save:
            self._pool.cache_block(saved, allocation.to_save[end])
        self._pool.release([each for each in (restored, saved) if each is not None and each != allocation.handover])

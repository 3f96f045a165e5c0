"""Puts requests' committed blocks into the pool's prefix cache, and publishes what changes."""

from ...config.engine_config import EngineConfig
from ..sequence import Sequence
from .block_pool import BlockPool
from .cache_resets import CacheResets
from .events import KVEvents
from .publisher import EventPublisher


class PrefixCache:
    """The resets and the publisher outlive an epoch. The blocks do not."""

    def __init__(self, config: EngineConfig, dp_rank: int) -> None:
        self._is_on, self._block_size = config.caches_prefixes, config.options.block_size
        self.resets, options = CacheResets(), config.options.kv_events_config
        self._publisher = EventPublisher(options, dp_rank) if options and options.is_on else None
        self._events: KVEvents | None = None

    def new_pool(self, num_blocks: int) -> BlockPool:
        if self._publisher:
            self._events = KVEvents(self._publisher.publish, self.resets, self._block_size)
        self._pool = BlockPool(num_blocks, self._events.note_evicted if self._events else None)
        return self._pool

    def add(self, sequence: Sequence, num_computed: int) -> None:
        """Caches the full blocks among the request's first `num_computed` tokens."""
        num_full = num_computed // self._block_size
        if self._is_on and num_full > sequence.num_cached_blocks:
            hashes, indices = sequence.hash_blocks(num_full), range(sequence.num_cached_blocks, num_full)
            new = [index for index in indices if self._pool.cache_block(sequence.blocks[index], hashes[index])]
            sequence.num_cached_blocks = num_full
            if self._events:
                self._events.note_cached(sequence, new, hashes)

    def publish_events(self) -> None:
        if self._events:
            self._events.flush()

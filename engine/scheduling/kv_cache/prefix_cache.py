"""The parts of the prefix cache that outlive an epoch: its resets, and the publisher of its events."""

from ...config.engine_config import EngineConfig
from .cache_resets import CacheResets
from .events import KVEvents
from .manager import KVCacheManager
from .publisher import EventPublisher


class PrefixCache:
    def __init__(self, config: EngineConfig, dp_rank: int) -> None:
        self._config, self.resets, options = config, CacheResets(), config.options.kv_events_config
        self._publisher = EventPublisher(options, dp_rank) if options and options.is_on else None
        self._events: KVEvents | None = None

    def new_manager(self, num_blocks: int) -> KVCacheManager:
        if self._publisher:
            self._events = KVEvents(self._publisher.publish, self.resets, self._config.options.block_size)
        return KVCacheManager(self._config, num_blocks, self._events)

    def publish_events(self) -> None:
        if self._events:
            self._events.flush()

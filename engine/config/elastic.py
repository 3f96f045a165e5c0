"""The sizes that an elastic engine can take."""

from ...models.errors import StartupError
from .engine_config import EngineConfig


def _expert_counts(config: EngineConfig) -> list[int]:
    return [each.experts.count for each in config.moe_specs if each.experts]


def _slots_per_group(config: EngineConfig, count: int) -> int:
    """A rank keeps its number of slots, so that no weight and no KV cache changes its size."""
    layout = config.layout
    return len(layout.shard(layout.actor_id_of(0)).slots(count)) * layout.tp_size


def dp_sizes(config: EngineConfig) -> range:
    if not config.options.enable_elastic_ep:
        return range(config.layout.dp_size, config.layout.dp_size + 1)
    least = max(2, *(-(-count // _slots_per_group(config, count)) for count in _expert_counts(config)))
    return range(least, config.options.at_largest.data_parallel_size + 1)


def check_dp_size(config: EngineConfig, dp_size: int) -> None:
    layout, most = config.options.layout, config.options.at_largest.data_parallel_size
    if not 2 <= dp_size <= most:
        raise StartupError(f"must be from 2 to {most}, which is elastic_ep_max_dp_size.")
    for count in _expert_counts(config):
        if (num_slots := _slots_per_group(config, count) * dp_size) < count:
            needed = -(-count // (layout.tp_size * dp_size)) * layout.ep_size - count
            raise StartupError(
                f"{dp_size} DP groups have {num_slots} slots for {count} experts. "
                f"Start with eplb_config.num_redundant_experts at {needed} or more."
            )

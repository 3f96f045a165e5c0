"""Sizes the KV cache from the memory that is left once the models are loaded."""

from typing import NamedTuple

from ...models.errors import StartupError
from ..config.engine_config import EngineConfig
from ..config.options import AUTO_LEN
from ..logs import gib
from ..role import MemoryFootprint

# For each model on a GPU: its CUDA context and its graphs' launches, which torch's allocator does not count.
GPU_RESERVE_BYTES = 2**30
# With max_model_len "auto", the pool may exceed gpu_memory_utilization by this share of the device.
_FORECAST_SLACK = 0.04


class _KVBudget(NamedTuple):
    """The memory left for KV blocks, once every model on the device is loaded."""

    block_bytes: int
    budget_bytes: float  # within `gpu_memory_utilization`
    free_bytes: int

    @classmethod
    def left_by(cls, config: EngineConfig, footprints: list[MemoryFootprint]) -> "_KVBudget":
        share = config.options.gpu_memory_utilization
        block_bytes = sum(each.block_bytes for each in footprints)
        free_bytes = min(each.free_bytes for each in footprints)
        if config.device != "cuda":
            return cls(block_bytes, free_bytes * (share or 0.5), free_bytes)
        reserved = GPU_RESERVE_BYTES * len(footprints)
        unspent = footprints[0].total_bytes * (share or 0.9) - reserved - sum(each.fixed_bytes for each in footprints)
        return cls(block_bytes, min(free_bytes - reserved, unspent), free_bytes - reserved)

    @property
    def affordable(self) -> int:
        return max(0, int(self.budget_bytes // self.block_bytes))


def affordable_blocks(config: EngineConfig, footprints: list[MemoryFootprint]) -> int:
    """For each of the models on one device, within `gpu_memory_utilization`."""
    return _KVBudget.left_by(config, footprints).affordable


def _chosen_blocks(config: EngineConfig, room: _KVBudget) -> int | None:
    options = config.options
    if options.kv_cache_memory_bytes:
        return options.kv_cache_memory_bytes // room.block_bytes
    return options.num_gpu_blocks_override


def longest_fit(config: EngineConfig, footprints: list[MemoryFootprint]) -> int:
    """The longest request that the KV cache can hold, up to the config's limit."""
    room = _KVBudget.left_by(config, footprints)
    chosen = _chosen_blocks(config, room)
    num_blocks = max(1, room.affordable if chosen is None else chosen)
    return min(config.max_model_len, max(2, config.cache.longest_request(num_blocks, config.max_model_len)))


def size_kv_cache(config: EngineConfig, footprints: list[MemoryFootprint]) -> int:
    """The number of KV blocks, from the memory that is free once every model on one device is loaded."""
    options, room = config.options, _KVBudget.left_by(config, footprints)
    needed, affordable = config.cache.request_blocks(config.max_model_len), room.affordable
    if (chosen := _chosen_blocks(config, room)) is not None:
        name = "kv_cache_memory_bytes" if options.kv_cache_memory_bytes else "num_gpu_blocks_override"
        if chosen < needed:
            raise StartupError(
                f"{name} is {getattr(options, name)}, but one request of {config.max_model_len} tokens needs "
                f"{needed} blocks, or {gib(needed * room.block_bytes)}. Raise it, or lower max_model_len."
            )
        if chosen * room.block_bytes > room.free_bytes:
            raise StartupError(
                f"too little memory: {name} asks for {gib(chosen * room.block_bytes)}, and "
                f"{gib(room.free_bytes)} is free. Lower it."
            )
        return chosen
    if options.max_model_len == AUTO_LEN and affordable:
        # That length came from an estimate, and a small error in it must not fail the start.
        max_bytes = min(room.free_bytes, room.budget_bytes + _FORECAST_SLACK * footprints[0].total_bytes)
        affordable = max(affordable, min(needed, int(max_bytes // room.block_bytes)))
    states = ", lower max_num_seqs, which each have a recurrent state" if config.target.spec.recurrent else ""
    if not affordable:
        taken = gib(sum(each.fixed_bytes for each in footprints))
        raise StartupError(
            f"too little memory: the weights and working memory take {taken}, and leave nothing for the KV cache. "
            f"Use more ranks or a smaller model{states}, or raise gpu_memory_utilization."
        )
    if affordable < needed:
        lower = f"Lower max_model_len to {config.cache.longest_request(affordable, config.max_model_len)}"
        if options.max_model_len != AUTO_LEN:
            lower += " or set it to 'auto'"
        raise StartupError(
            f"too little memory: one request of {config.max_model_len} tokens needs "
            f"{gib(needed * room.block_bytes)} of KV cache, and {gib(room.budget_bytes)} is left for it. {lower}"
            f"{states}, or raise gpu_memory_utilization."
        )
    # Half of this is for running requests, and half for cached prefixes.
    return min(affordable, 2 * (needed + config.cache.state_blocks) * config.max_requests)

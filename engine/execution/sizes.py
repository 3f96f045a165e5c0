"""A model's device memory. A start and `outrider check` both count with this."""

from typing import NamedTuple

import torch

from ...models.cache import cache_bytes, state_bytes
from ...models.decoder import weight_bytes
from ...models.errors import StartupError
from ...models.heads.loading import head_bytes
from ...models.parallel.sharding import Shard
from ...models.spec import ModelSpec
from ..balancing.expert_map import MAX_MOVES
from ..config.engine_config import EngineConfig
from ..logs import gib


class ModelSizes(NamedTuple):
    """Of one rank, with its draft head."""

    weight_bytes: int
    state_bytes: int  # of the recurrent layers, for all requests and for a copy on its way to the pool
    own_block_bytes: int
    head_block_bytes: int

    @property
    def block_bytes(self) -> int:
        return self.own_block_bytes + self.head_block_bytes


def size_model(config: EngineConfig, spec: ModelSpec, shard: Shard, query_len: int, keeps_fp8: bool) -> ModelSizes:
    """`query_len` is the most rows of a decoding request. `keeps_fp8` says whether the device has FP8 GEMMs."""
    dtype, held, block_size = getattr(torch, config.dtype), shard.stage_spec(spec), config.options.block_size
    weights, head_block = weight_bytes(spec, dtype, torch.device(config.device), shard, keeps_fp8), 0
    if config.head and shard.is_last_stage:
        weights += head_bytes(config.head.spec, dtype, shard, keeps_fp8, torch.device(config.device))
        cached_as = torch.uint8 if config.has_fp8_head_cache else dtype
        head_block = cache_bytes(shard.local_spec(config.head.spec.cached_blocks), block_size, cached_as)
    if spec is config.target.spec:
        own_block = cache_bytes(
            held, block_size, torch.uint8 if config.has_fp8_cache else dtype, config.cache_layout_of(shard)
        )
    else:
        own_block = cache_bytes(held, block_size, dtype)
    states = state_bytes(held, config.max_requests, query_len, dtype)
    if states and config.saves_states:
        states += own_block * config.cache.state_slots // block_size
    return ModelSizes(weights, states, own_block, head_block)


def staging_bytes(config: EngineConfig, shard: Shard) -> int:
    """For a trained head beside the one in use, and for experts that move, with the copies that loading makes."""
    dtype, spec, size_bytes = getattr(torch, config.dtype), config.target.spec, 0
    if config.training and config.head and shard.is_last_stage:
        size_bytes += 2 * head_bytes(config.head.spec, dtype, shard, False, torch.device(config.device))
    if spec.experts and shard.num_redundant is not None:
        num_values = 3 * spec.experts.width * (spec.experts.latent_width or spec.hidden_size)
        size_bytes += (min(MAX_MOVES, len(shard.slots(spec.experts.count))) + 2) * num_values * dtype.itemsize
    return size_bytes


def check_fit(config: EngineConfig, sizes: ModelSizes, free_bytes: int) -> None:
    if sizes.weight_bytes > free_bytes:
        layout, ways = config.layout, "a smaller model or dtype, or a larger device"
        if config.target.spec.experts and layout.dp_size > 1 and not layout.uses_ep:
            ways = "enable_expert_parallel: without it, each data-parallel group holds all the experts"
        elif config.device == "cuda":
            ways = f"more ranks, {'another pp_layer_partition, ' * (layout.pp_size > 1)}{ways}"
        raise StartupError(
            f"too little memory: the weights need {gib(sizes.weight_bytes)} in {config.dtype}, and "
            f"{gib(free_bytes)} is free on the {'GPU' if config.device == 'cuda' else 'CPU'}. Use {ways}."
        )
    if sizes.weight_bytes + sizes.state_bytes > free_bytes:
        raise StartupError(
            f"too little memory: the recurrent state of {config.max_requests} requests needs "
            f"{gib(sizes.state_bytes)}, and the weights leave {gib(free_bytes - sizes.weight_bytes)}. "
            "Lower max_num_seqs."
        )

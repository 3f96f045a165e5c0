"""What a model takes of a device's memory. A start and `outrider check` both count with this."""

from typing import NamedTuple

import torch

from ...models.cache import cache_bytes, state_bytes
from ...models.decoder import weight_bytes
from ...models.errors import StartupError
from ...models.heads.loading import head_bytes
from ...models.sharding import Shard
from ...models.spec import ModelSpec
from ..assembly import gib
from ..config.resolved import EngineConfig


class ModelSizes(NamedTuple):
    """Of one rank, with its draft head."""

    weight_bytes: int
    state_bytes: int  # of the recurrent layers, for all requests
    own_block_bytes: int
    head_block_bytes: int

    @property
    def block_bytes(self) -> int:
        return self.own_block_bytes + self.head_block_bytes


def size_model(config: EngineConfig, spec: ModelSpec, shard: Shard, run_rows: int, keeps_fp8: bool) -> ModelSizes:
    """`run_rows` is the most rows of a decoding request, and `keeps_fp8` whether the device multiplies in FP8."""
    dtype, held, block_size = getattr(torch, config.dtype), shard.attention_of(spec), config.options.block_size
    weights, head_block = weight_bytes(spec, dtype, torch.device(config.device), shard, keeps_fp8), 0
    if config.head:
        weights += head_bytes(config.head.spec, dtype, shard, keeps_fp8)
        head_block = cache_bytes(shard.attention_of(config.head.spec.blocks), block_size, dtype)
    states = state_bytes(held, config.max_requests, run_rows, dtype)
    return ModelSizes(weights, states, cache_bytes(held, block_size, dtype), head_block)


def check_fit(config: EngineConfig, sizes: ModelSizes, free_bytes: int) -> None:
    if sizes.weight_bytes > free_bytes:
        layout, ways = config.layout, "a smaller model or dtype, or a larger device"
        if config.target.spec.experts and layout.num_groups > 1 and not layout.spreads_experts:
            ways = "enable_expert_parallel: without it, each data-parallel group holds all the experts"
        elif config.device == "cuda":
            ways = f"more ranks, {ways}"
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

"""Reads a target with two KV shapes. Its cache layout depends on the TP size, so each layer is read by itself."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ...models.cache_layout import LayerPlace, grouped_by_window
from ...models.parallel.sharding import Shard
from ...models.spec import ModelSpec
from .chunks import Chunk, Limits, extent_slots, split_into_chunks
from .messages import ReadBlocks
from .protocol import POOLS_BY_KV_SHAPE, TARGET_POOLS, Extent, Extents, Pool


class Side(NamedTuple):
    tp_size: int
    block_size: int
    extents: Extents

    def places(self, spec: ModelSpec) -> tuple[LayerPlace, ...]:
        return grouped_by_window(Shard(tp_size=self.tp_size).local_spec(spec)).places

    def slots(self, place: LayerPlace, positions: range) -> np.ndarray:
        """In the layer's plane."""
        extent = self.extents.tables[place.table]
        blocks = [block * place.num_parts + place.part for block in extent.blocks]
        return extent_slots(Extent(extent.start, blocks), self.block_size, positions)


def read_two_shapes(
    spec: ModelSpec, pools: Mapping[str, Pool], here: Side, command: ReadBlocks, rank: int, limits: Limits
) -> Iterator[Chunk]:
    num_ranks = sum(TARGET_POOLS[0] in agent.pools for agent in command.agents)
    there = Side(num_ranks, command.source_block_size, command.source)
    for layer, theirs, ours in zip(spec.sublayers("attention"), there.places(spec), here.places(spec), strict=True):
        if not layer.shares_kv:
            own = {name: pools[name] for name in POOLS_BY_KV_SHAPE[spec.kv_shape_index(layer)][:2]}
            positions = range(here.extents.tables[ours.table].start, here.extents.end)
            slots = there.slots(theirs, positions), here.slots(ours, positions)
            yield from split_into_chunks(own, rank, command.agents, *slots, limits, (theirs.plane, ours.plane))

"""Reads each layer by itself, where the two engines lay their caches out differently.

A layout depends on the PP partition, and with two KV shapes on the TP size too.
"""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import NamedTuple

import numpy as np

from ...models.cache_layout import LayerPlace, for_stage
from ...models.parallel.sharding import Shard
from ...models.parallel.stages import Partition
from ...models.spec import ModelSpec
from .chunks import Chunk, Limits, extent_slots, split_into_chunks
from .messages import ReadBlocks
from .protocol import POOLS_BY_KV_SHAPE, TARGET_POOLS, Extent, Extents, Pool

_INDEX_KEYS = TARGET_POOLS[2]


class _Held(NamedTuple):
    """Where an engine holds an attention layer."""

    stage: int
    place: LayerPlace
    index_plane: int  # of its index keys, if it has any


class Side(NamedTuple):
    tp_size: int
    pp_partition: Partition
    block_size: int
    extents: Extents

    def layers(self, spec: ModelSpec) -> Iterator[_Held]:
        first = Shard(tp_size=self.tp_size, pp_size=len(self.pp_partition) or 1, pp_partition=self.pp_partition)
        for stage in range(first.pp_size):
            shard, index_planes = first._replace(pp_rank=stage), count()
            places = for_stage(shard.local_spec(spec), held := shard.stage_spec(spec)).places
            for layer, place in zip(held.sublayers("attention"), places, strict=True):
                yield _Held(stage, place, next(index_planes) if layer.has_indexer else -1)

    def slots(self, place: LayerPlace, positions: range) -> np.ndarray:
        """In the layer's plane."""
        extent = self.extents.tables[place.table]
        blocks = [block * place.num_parts + place.part for block in extent.blocks]
        return extent_slots(Extent(extent.start, blocks), self.block_size, positions)


def read_by_layer(
    spec: ModelSpec, pools: Mapping[str, Pool], here: Side, stage: int, command: ReadBlocks, rank: int, limits: Limits
) -> Iterator[Chunk]:
    stages = command.stages
    there = Side(len(stages[0]), command.source_partition, command.source_block_size, command.source)
    for layer, theirs, ours in zip(spec.sublayers("attention"), there.layers(spec), here.layers(spec), strict=True):
        if ours.stage == stage and not layer.shares_kv:
            names = POOLS_BY_KV_SHAPE[spec.kv_shape_index(layer)][:2]
            planes = dict.fromkeys(names, (theirs.place.plane, ours.place.plane))
            if layer.has_indexer:
                planes[_INDEX_KEYS] = (theirs.index_plane, ours.index_plane)
            positions = range(here.extents.tables[ours.place.table].start, here.extents.end)
            slots = there.slots(theirs.place, positions), here.slots(ours.place, positions)
            for name, pair in planes.items():
                yield from split_into_chunks({name: pools[name]}, rank, stages[theirs.stage], *slots, limits, pair)

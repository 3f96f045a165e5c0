"""Which expert each slot holds. It is plain data, so the roles without a model need no torch for it."""

from typing import NamedTuple

# The most experts that a rank takes at one step. It holds them twice until then.
MAX_MOVES = 8

# By MoE layer: the expert in each slot, rank after rank.
Placements = dict[str, list[int]]


class ExpertMap(NamedTuple):
    version: int = 0  # it only rises
    placements: Placements = {}  # noqa: RUF012  # `Shard.placement` fills in what it lacks


class LayerLoad(NamedTuple):
    """A rank's view of one layer."""

    placement: list[int]
    loads: list[int]  # by expert: the rows that it has got from this rank, since the rank was loaded

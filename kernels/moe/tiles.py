"""Shares the local experts' pairs among a kernel's programs. A tile is some pairs of one expert.

The grid is sized for an even routing, and a program loops if there are more tiles. So no size reaches the host, and a
rank's work follows the pairs that it was given.
"""

import triton
import triton.language as tl

from .routing import Routing

# CUDA's limit on a grid's second axis.
_MAX_PROGRAMS = 65535


def expected_tiles(routing: Routing, num_experts: int, tile_pairs: int) -> int:
    """The most tiles if the local experts get their share of the pairs. `num_experts` counts those of all ranks."""
    num_pairs, num_local = routing.weights.numel(), len(routing.counts)
    return min(num_pairs, num_local + num_pairs * num_local // (num_experts * tile_pairs), _MAX_PROGRAMS)


@triton.jit
def count_tiles(routing: Routing, EXPERTS: tl.constexpr, BLOCK_PAIRS: tl.constexpr) -> tl.tensor:
    """For each local expert."""
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    return tl.cdiv(tl.load(routing.counts + experts, mask=experts < EXPERTS, other=0), BLOCK_PAIRS)


@triton.jit
def find_tile(
    routing: Routing, num_rows: tl.tensor, tiles: tl.tensor, tile: tl.tensor, BLOCK_PAIRS: tl.constexpr
) -> tl.tuple:
    """A tile's expert, its pairs, and which of them are real. The others repeat the last, so loads need no mask."""
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32), 0)
    places = (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS)
    count = tl.load(routing.counts + expert)
    pairs = tl.load(routing.pairs + expert * num_rows + tl.minimum(places, count - 1)).to(tl.int64)
    return expert, pairs, places < count

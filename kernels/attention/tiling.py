"""How our attention kernel cuts up a pass. A tile is some consecutive rows of one request."""

import math
from functools import cache
from typing import NamedTuple

import torch
import triton
from torch import Tensor

MIN_DOT_SIZE, WGMMA_ROWS = 16, 64
# Gluon's API still changes. So its kernel runs only with the releases that it was tried on, and is imported late.
HAS_GLUON = triton.__version__.startswith(("3.6.", "3.7."))
# Fixed, since another split would round differently and change the tokens of stored seeds.
INVARIANT_SPLITS = 16
# Under `batch_invariant`, a pass with more programs than this loops over its splits.
_MAX_INVARIANT_PROGRAMS = 170


class Tiling(NamedTuple):
    """The shape of an attention launch. It never depends on a sequence's length. Tuned on Hopper."""

    tile_rows: int  # the most rows in one tile
    group: int = 1  # query heads in one program
    segment: int = 64  # positions that a program reads at a time
    warps: int = 4
    stages: int = 3
    wave: int = 1  # split-KV: the splits that the GPU runs at once
    merge_cost: int = 1  # the time of a merge, in segments
    max_splits: int = 1  # of one tile
    is_invariant: bool = False  # every tile has the same splits; with `max_splits` 1, one program loops over them
    is_gluon: bool = False  # for the kernel in `hopper.py`


class Tiles(NamedTuple):
    """int32, for each tile. Padding tiles are empty."""

    starts: Tensor
    lengths: Tensor
    tiling: Tiling


def _segment(value_dim: int, dtype: torch.dtype) -> int:
    """Wide heads and float32 need shorter segments to fit in shared memory."""
    return 64 if value_dim <= 128 and dtype.itemsize == 2 else 32 if value_dim * dtype.itemsize <= 512 else 16


def _warps(block_m: int, value_dim: int, dtype: torch.dtype) -> int:
    return 8 if block_m > 64 or value_dim * dtype.itemsize > 512 else 4


@cache
def gqa_tiling(
    query_len: int | None,
    heads: int,
    kv_heads: int,
    value_dim: int,
    dtype: torch.dtype,
    is_hopper: bool = False,
    allows_gluon: bool = True,
) -> Tiling:
    """`query_len` is a decoding request's usual number of rows, or None for prefill."""
    group, block_m, merge_cost = heads // kv_heads, 32 if dtype == torch.float32 else 128, 1 if query_len else 10
    if query_len is not None:
        block_m = max(MIN_DOT_SIZE, min(block_m // 2, triton.next_power_of_2(query_len * group)))
    tile_rows, is_tuned = max(1, block_m // group), is_hopper and dtype.itemsize == 2
    if is_tuned and HAS_GLUON and allows_gluon and value_dim == 128 and group <= WGMMA_ROWS and block_m > MIN_DOT_SIZE:
        wave = max(1, 264 // kv_heads)
        return Tiling(WGMMA_ROWS // group, group, wave=wave, merge_cost=merge_cost, max_splits=64, is_gluon=True)
    segment, warps, stages, programs = _segment(value_dim, dtype), _warps(tile_rows * group, value_dim, dtype), 3, 264
    if is_tuned and value_dim <= 256:
        if query_len is None:
            segment, stages, programs = 64, 5 if value_dim <= 128 else 3, 132
        elif value_dim <= 128 and block_m == MIN_DOT_SIZE:
            stages, programs = 2, 528
        else:
            stages = 5
    return Tiling(tile_rows, group, segment, warps, stages, max(1, programs // kv_heads), merge_cost, max_splits=64)


@cache
def mla_tiling(heads: int, rope_dim: int, rank: int, dtype: torch.dtype, is_hopper: bool = False) -> Tiling:
    """An accumulator is as wide as the latent, so few query heads fit in registers."""
    if is_hopper and HAS_GLUON and dtype.itemsize == 2 and (rope_dim, rank) == (64, 512):
        group = max(each for each in range(1, WGMMA_ROWS + 1) if heads % each == 0)
        wave = max(1, 132 * group // heads)
        return Tiling(WGMMA_ROWS // group, group, warps=8, wave=wave, max_splits=64, is_gluon=True)
    block_m, segment, warps = 32, 32, 4
    if dtype == torch.float32 or rank > 512:
        block_m, segment, warps = 64 // dtype.itemsize, 64 // dtype.itemsize, 8
    group = math.gcd(heads, block_m)
    return Tiling(block_m // group, group, segment, warps, 2, max(1, 264 * group // heads), max_splits=64)


def _invariant(tiling: Tiling, num_programs: int) -> Tiling:
    return tiling._replace(
        max_splits=INVARIANT_SPLITS if num_programs <= _MAX_INVARIANT_PROGRAMS else 1, is_invariant=True
    )


def invariant_gqa_tiling(num_tiles: int, heads: int, kv_heads: int, value_dim: int, dtype: torch.dtype) -> Tiling:
    """The tile's shape also decides the order of the sums, so it is the same for every pass."""
    group = heads // kv_heads
    tile_rows = max(1, (MIN_DOT_SIZE if dtype == torch.float32 else 64) // group)
    tiling = Tiling(tile_rows, group, _segment(value_dim, dtype), _warps(tile_rows * group, value_dim, dtype))
    return _invariant(tiling, num_tiles * kv_heads)


def invariant_mla_tiling(num_rows: int, heads: int, dtype: torch.dtype) -> Tiling:
    block_m = 64 // dtype.itemsize
    group = math.gcd(heads, block_m)
    return _invariant(Tiling(block_m // group, group, block_m, warps=8, stages=2), num_rows * heads // group)

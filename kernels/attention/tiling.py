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
# By the head sizes that it takes under GQA: the programs that the GPU runs at once.
_GLUON_PROGRAMS = {64: 396, 128: 264}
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


class _Launch(NamedTuple):
    segment: int
    warps: int
    stages: int
    programs: int  # that the GPU runs at once
    max_splits: int = 64


def _on_hopper(block_m: int, is_prefill: bool, value_dim: int, is_fp8: bool, usual: _Launch) -> _Launch:
    if value_dim > 256:
        return _Launch(32, 4, 2, 264)
    if is_prefill:
        return _Launch(128 if is_fp8 and value_dim <= 128 else 64, usual.warps, 5 if value_dim <= 128 else 3, 132)
    if value_dim > 128:
        return usual._replace(stages=5)
    if block_m > MIN_DOT_SIZE:
        return usual._replace(segment=128 if is_fp8 else 64, stages=5)
    # Widening FP8 takes most of an SM's time, and a lone warp spares the barriers.
    return _Launch(64, 1, 2, 1056, 128) if is_fp8 else _Launch(128 if value_dim <= 64 else 64, 4, 2, 528)


@cache
def gqa_tiling(
    query_len: int | None,
    heads: int,
    kv_heads: int,
    value_dim: int,
    dtype: torch.dtype,
    is_hopper: bool = False,
    is_fp8: bool = False,
) -> Tiling:
    """`query_len` is a decoding request's usual number of rows, or None for prefill. `is_fp8` is of the cache."""
    group, block_m, merge_cost = heads // kv_heads, 32 if dtype == torch.float32 else 128, 1 if query_len else 10
    if value_dim > 256:
        # The accumulators of more rows do not fit in registers.
        block_m = 64 // dtype.itemsize
    if query_len is not None:
        block_m = max(MIN_DOT_SIZE, min(block_m // 2, triton.next_power_of_2(query_len * group)))
    tile_rows, is_tuned = max(1, block_m // group), is_hopper and dtype.itemsize == 2
    suits_gluon = value_dim in _GLUON_PROGRAMS and group <= WGMMA_ROWS and block_m > MIN_DOT_SIZE and not is_fp8
    if is_tuned and HAS_GLUON and suits_gluon:
        wave = max(1, _GLUON_PROGRAMS[value_dim] // kv_heads)
        return Tiling(WGMMA_ROWS // group, group, wave=wave, merge_cost=merge_cost, max_splits=64, is_gluon=True)
    own = _Launch(_segment(value_dim, dtype), _warps(tile_rows * group, value_dim, dtype), 3, 264)
    own = _on_hopper(block_m, query_len is None, value_dim, is_fp8, own) if is_tuned else own
    wave = max(1, own.programs // kv_heads)
    return Tiling(tile_rows, group, own.segment, own.warps, own.stages, wave, merge_cost, own.max_splits)


@cache
def mla_tiling(
    heads: int, rope_dim: int, rank: int, dtype: torch.dtype, is_hopper: bool = False, is_fp8: bool = False
) -> Tiling:
    """An accumulator is as wide as the latent, so few query heads fit in registers."""
    if is_hopper and HAS_GLUON and dtype.itemsize == 2 and (rope_dim, rank) == (64, 512) and not is_fp8:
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
    tile_rows = max(1, (MIN_DOT_SIZE if dtype == torch.float32 else 64 if value_dim <= 256 else 32) // group)
    tiling = Tiling(tile_rows, group, _segment(value_dim, dtype), _warps(tile_rows * group, value_dim, dtype))
    return _invariant(tiling, num_tiles * kv_heads)


def invariant_mla_tiling(num_rows: int, heads: int, dtype: torch.dtype) -> Tiling:
    block_m = 64 // dtype.itemsize
    group = math.gcd(heads, block_m)
    return _invariant(Tiling(block_m // group, group, block_m, warps=8, stages=2), num_rows * heads // group)

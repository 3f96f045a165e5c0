"""Split-KV: cuts each tile's context into splits for separate programs, and merges their results.

The splits are planned on the device, once for a pass, so that a long context among short ones gets more programs. Their
size is the one with the least estimated time: the number of waves, times the longest split, and the merge.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .. import pdl
from ..dispatch import by_device
from .metadata import AttentionMetadata
from .tiling import Tiles, Tiling

# A finite floor keeps a wholly masked segment from making NaN.
FLOOR = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(math.log2(math.e))
SPLIT_FIELDS, MERGE_FIELDS = tl.constexpr(8), tl.constexpr(4)
# The candidates for a split's size: from 4 to 19 eighths of the pass's context, divided by the splits in a wave.
_FIRST_SIZE, _NUM_SIZES, _EIGHTHS = tl.constexpr(4), tl.constexpr(16), tl.constexpr(8)
_MERGE_DIMS, _MERGE_PROGRAMS = tl.constexpr(128), 2048
# What a split costs by itself, in segments.
_SPLIT_COST = tl.constexpr(2)


class WorkList(NamedTuple):
    """A part is one row's result over one split. A row of a tile with a single split needs none."""

    # For each split: its tile's first row, rows, request index, first and last position; then its number, the tile's
    # number of splits, and the tile's first part.
    splits: Tensor
    merges: Tensor  # for each row with parts: the row, its first part, and their number
    counts: Tensor  # of splits and of merges
    max_parts: int
    tiling: Tiling


def _empty_work(tiles: Tiles, num_rows: int) -> WorkList:
    tiling, num_tiles = tiles.tiling, len(tiles.starts)
    num_splits = num_tiles * tiling.max_splits
    in_parts = num_splits if tiling.max_splits > 1 else 0
    if not tiling.is_invariant:
        # A size is at least half a wave's share, and rounding up at most doubles a tile that is cut.
        num_splits = min(num_splits, num_tiles + 2 * tiling.wave)
        in_parts = min(in_parts, num_splits, 4 * tiling.wave)
    merges = min(num_rows, in_parts // 2 * tiling.tile_rows)
    return WorkList(
        tiles.starts.new_empty(num_splits, SPLIT_FIELDS.value),
        tiles.starts.new_empty(merges, MERGE_FIELDS.value),
        tiles.starts.new_empty(2),
        min(merges * tiling.max_splits, in_parts * tiling.tile_rows),
        tiling,
    )


def split_tiles_torch(positions: Tensor, batch: AttentionMetadata, tiles: Tiles) -> WorkList:
    work, tiling = _empty_work(tiles, len(positions)), tiles.tiling
    real = [(start, rows) for start, rows in zip(tiles.starts.tolist(), tiles.lengths.tolist(), strict=True) if rows]
    ends = [positions[[start, start + rows - 1]].tolist() for start, rows in real]
    segments = [last // tiling.segment + 1 for _, last in ends]

    def counts_at(size: int) -> list[int]:
        return [
            tiling.max_splits if tiling.is_invariant else min(-(-own // size), tiling.max_splits) for own in segments
        ]

    def cost(counts: list[int]) -> int:
        longest = max((-(-own // count) for own, count in zip(segments, counts, strict=True)), default=0)
        return -(-sum(counts) // tiling.wave) * (longest + _SPLIT_COST.value) + tiling.merge_cost * (
            sum(counts) > len(counts)
        )

    shares = reversed(range(_FIRST_SIZE.value, _FIRST_SIZE.value + _NUM_SIZES.value))
    sizes = (-(-sum(segments) * share // (_EIGHTHS.value * tiling.wave)) for share in shares)
    counts = min(map(counts_at, sizes), key=cost)
    splits: list[list[int]] = []
    merges: list[list[int]] = []
    part = 0
    for (start, rows), (first, last), count in zip(real, ends, counts, strict=True):
        splits += [[start, rows, int(batch.request_indices[start]), first, last, n, count, part] for n in range(count)]
        if count > 1:
            merges += [[start + row, part + row * count, count, 0] for row in range(rows)]
            part += rows * count
    for table, lines in ((work.splits, splits), (work.merges, merges)):
        table[: len(lines)] = table.new_tensor(lines).view(-1, table.shape[1])
    work.counts.copy_(work.counts.new_tensor([len(splits), len(merges)]))
    return work


@triton.jit
def _load_tiles(
    starts: tl.tensor, lengths: tl.tensor, positions: tl.tensor, tiles: tl.tensor, num_tiles: tl.tensor
) -> tl.tuple:
    """Each tile's first row, its rows, and its last position."""
    rows = tl.load(lengths + tiles, mask=tiles < num_tiles, other=0)
    start = tl.load(starts + tiles, mask=rows > 0, other=0)
    return start, rows, tl.load(positions + start + rows - 1, mask=rows > 0, other=0)


@triton.jit
def _store_fields(lines: tl.tensor, fields: tl.tuple, wanted: tl.tensor) -> None:
    for field in tl.static_range(len(fields)):
        tl.store(lines + field, fields[field], mask=wanted)


@triton.jit
def load_split(splits: tl.tensor, number: tl.tensor) -> tl.tuple:
    """The fields that `WorkList` lists."""
    fields = ()
    for field in tl.static_range(SPLIT_FIELDS):
        fields += (tl.load(splits + number * SPLIT_FIELDS + field),)  # type: ignore[assignment]
    return fields


@triton.jit(do_not_specialize=["num_tiles"])
def _split_tiles(
    starts: tl.tensor,
    lengths: tl.tensor,
    request_indices: tl.tensor,
    positions: tl.tensor,
    splits: tl.tensor,
    merges: tl.tensor,
    counts: tl.tensor,
    num_tiles: tl.tensor,
    SEGMENT: tl.constexpr,
    WAVE: tl.constexpr,
    MERGE_COST: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    IS_INVARIANT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl.wait_and_launch_next()
    total, num_real = tl.zeros([], tl.int64), tl.zeros([], tl.int32)
    for begin in range(0, num_tiles, BLOCK):
        _, rows, last = _load_tiles(starts, lengths, positions, begin + tl.arange(0, BLOCK), num_tiles)
        total += tl.sum(tl.where(rows > 0, last // SEGMENT + 1, 0), 0)
        num_real += tl.sum((rows > 0).to(tl.int32), 0)
    sizes = tl.maximum(tl.cdiv(total * (tl.arange(0, _NUM_SIZES) + _FIRST_SIZE), _EIGHTHS * WAVE), 1).to(tl.int32)
    totals, longest = tl.zeros_like(sizes), tl.zeros_like(sizes)
    for begin in range(0, num_tiles, BLOCK):
        _, rows, last = _load_tiles(starts, lengths, positions, begin + tl.arange(0, BLOCK), num_tiles)
        segments = tl.where(rows > 0, last // SEGMENT + 1, 0)[:, None]
        options = tl.minimum(tl.cdiv(segments, sizes[None, :]), MAX_SPLITS)
        totals += tl.sum(options, 0)
        longest = tl.maximum(longest, tl.max(tl.cdiv(segments, tl.maximum(options, 1)), 0))
    costs = tl.cdiv(totals, WAVE) * (longest + _SPLIT_COST) + tl.where(totals > num_real, MERGE_COST, 0)
    size = tl.max(tl.where(costs == tl.min(costs, 0), sizes, 0), 0)
    num_splits, num_merges, num_parts = tl.zeros([], tl.int32), tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for begin in range(0, num_tiles, BLOCK):
        start, rows, last = _load_tiles(starts, lengths, positions, begin + tl.arange(0, BLOCK), num_tiles)
        request_index, first = tl.load(request_indices + start), tl.load(positions + start)
        count = tl.minimum(tl.cdiv(last // SEGMENT + 1, size), MAX_SPLITS)
        count = tl.where(rows > 0, MAX_SPLITS if IS_INVARIANT else count, 0)
        merged = tl.where(count > 1, rows, 0)
        part = num_parts + tl.cumsum(merged * count, 0) - merged * count
        lines = splits + (num_splits + tl.cumsum(count, 0) - count) * SPLIT_FIELDS
        for split in range(tl.max(count, 0)):
            fields = (start, rows, request_index, first, last, split, count, part)
            _store_fields(lines + split * SPLIT_FIELDS, fields, split < count)
        lines = merges + (num_merges + tl.cumsum(merged, 0) - merged) * MERGE_FIELDS
        for row in range(tl.max(merged, 0)):
            _store_fields(lines + row * MERGE_FIELDS, (start + row, part + row * count, count), row < merged)
        num_splits += tl.sum(count, 0)
        num_merges += tl.sum(merged, 0)
        num_parts += tl.sum(merged * count, 0)
    tl.store(counts, num_splits)
    tl.store(counts + 1, num_merges)


def split_tiles_triton(positions: Tensor, batch: AttentionMetadata, tiles: Tiles) -> WorkList:
    work, tiling = _empty_work(tiles, len(positions)), tiles.tiling
    _split_tiles[(1,)](
        tiles.starts,
        tiles.lengths,
        batch.request_indices,
        positions,
        work.splits,
        work.merges,
        work.counts,
        len(tiles.starts),
        SEGMENT=tiling.segment,
        WAVE=tiling.wave,
        MERGE_COST=tiling.merge_cost,
        MAX_SPLITS=tiling.max_splits,
        IS_INVARIANT=tiling.is_invariant,
        BLOCK=128,
        launch_pdl=pdl.has_pdl(positions.device),
    )
    return work


@triton.jit
def merge_split(row_max: tl.tensor, exp_sum: tl.tensor, acc: tl.tensor, lse: tl.tensor, result: tl.tensor) -> tl.tuple:
    """Merges one split's result by its log-sum-exp. An empty split changes no bit."""
    new_max = tl.maximum(row_max, lse)
    decay, weight = tl.exp2(row_max - new_max), tl.exp2(lse - new_max)
    return new_max, tl.fma(exp_sum, decay, weight), tl.fma(acc, tl.broadcast_to(decay, acc.shape), result * weight)


@triton.jit
def _merge_parts(
    parts: tl.tensor,
    lse_parts: tl.tensor,
    merges: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> None:
    """With one split at a time, it rounds exactly as the attention kernel does when a program loops over the splits."""
    pdl.launch_next()
    head, dims = tl.program_id(0), tl.program_id(1) * _MERGE_DIMS + tl.arange(0, _MERGE_DIMS)
    for merge in range(tl.program_id(2), tl.load(counts + 1), tl.num_programs(2)):
        line = merges + merge * MERGE_FIELDS
        row, first, count = tl.load(line).to(tl.int64), tl.load(line + 1).to(tl.int64), tl.load(line + 2)
        pdl.wait()
        row_max, exp_sum = tl.full([1], FLOOR, tl.float32), tl.zeros([1], tl.float32)
        acc = tl.zeros([_MERGE_DIMS], tl.float32)
        for begin in tl.range(0, count, BLOCK_SPLITS, loop_unroll_factor=4 if BLOCK_SPLITS == 1 else 1):
            splits = begin + tl.arange(0, BLOCK_SPLITS)[:, None]
            own = (first + splits) * HEADS + head
            lse = tl.load(lse_parts + own, mask=splits < count, other=float("-inf"))
            results = tl.load(parts + own * VALUE_DIM + dims, mask=(splits < count) & (dims < VALUE_DIM), other=0.0)
            if BLOCK_SPLITS == 1:
                row_max, exp_sum, acc = merge_split(row_max, exp_sum, acc, lse.reshape(1), results.reshape(_MERGE_DIMS))
            else:
                new_max = tl.maximum(row_max, tl.max(lse, 0))
                decay, weights = tl.exp2(row_max - new_max), tl.exp2(lse - new_max)
                exp_sum, acc = exp_sum * decay + tl.sum(weights, 0), acc * decay + tl.sum(results * weights, 0)
                row_max = new_max
        merged = (acc / exp_sum).to(out.dtype.element_ty)
        tl.store(out + (row * HEADS + head) * VALUE_DIM + dims, merged, mask=dims < VALUE_DIM)
    if tl.program_id(2) == 0:
        pdl.wait()


def merge_parts(parts: Tensor, lse_parts: Tensor, work: WorkList, out: Tensor) -> None:
    (_, heads, value_dim), max_rows = out.shape, len(work.merges)
    slices = triton.cdiv(value_dim, _MERGE_DIMS.value)
    # A few rows have many splits each, and many rows have few.
    block_splits = 32 if max_rows <= 8 else 8
    _merge_parts[(heads, slices, min(max_rows, triton.cdiv(_MERGE_PROGRAMS, heads * slices)))](
        parts,
        lse_parts,
        work.merges,
        work.counts,
        out,
        HEADS=heads,
        VALUE_DIM=value_dim,
        BLOCK_SPLITS=1 if work.tiling.is_invariant else block_splits,
        num_warps=1,
        num_stages=1,
        launch_pdl=pdl.has_pdl(out.device),
    )


split_tiles = by_device(split_tiles_triton, split_tiles_torch)

"""Picks each row's best-scored positions, and lays them out as a cache of its own that attention reads whole."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dispatch import by_device
from .indexer import score_positions
from .paged import PagedBatch

# A long prompt's rows are scored in parts of this many scores, which is 256 MiB.
_MOST_SCORES = 2**26


class Selection(NamedTuple):
    """int32, for each row."""

    cells: Tensor  # [rows, top_k], in the order of their positions
    last_places: Tensor  # the last of them that is filled
    has_any: Tensor
    numbers: Tensor  # the row's own


def select_torch(scores: Tensor, batch: PagedBatch, rows: slice, out: Selection) -> None:
    """Of equal scores, the earliest are taken."""
    first, size, top_k = batch.first_position, batch.block_size, out.cells.shape[1]
    fields = (batch.slots[rows].tolist(), batch.positions[rows].tolist())
    for row, (line, slot, position) in enumerate(zip(scores, *fields, strict=True), rows.start):
        seen = torch.arange(first, max(first, position + 1), device=scores.device)
        if len(seen) > top_k:
            seen = seen[line[seen].argsort(descending=True, stable=True)[:top_k].sort().values]
        out.cells[row, : len(seen)] = batch.block_table[slot, seen // size] * size + seen % size
        out.last_places[row], out.has_any[row], out.numbers[row] = len(seen) - 1, len(seen) > 0, row


@triton.jit
def _load_keys(line: tl.tensor, seen: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Unsigned integers in the order of the scores."""
    scores = tl.load(line + seen, mask=wanted, other=0.0)
    bits = tl.where(scores == 0, 0.0, scores).to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) | -(2**31))).to(tl.uint32, bitcast=True)


@triton.jit
def _find_threshold(
    line: tl.tensor, end: tl.tensor, FIRST: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """The least key that is taken, found a byte at a time, and how many of its equals are."""
    digits = tl.arange(0, 256)
    threshold, room = tl.zeros([], tl.uint32), tl.full([], TOP_K, tl.int32)
    for shift in tl.static_range(24, -1, -8):
        counts = tl.zeros([256], tl.int32)
        for start in range(0, end, BLOCK):
            seen = start + tl.arange(0, BLOCK)
            wanted = (seen >= FIRST) & (seen < end)
            leading = _load_keys(line, seen, wanted) >> shift
            counts += tl.histogram((leading & 255).to(tl.int32), 256, mask=wanted & (leading >> 8 == threshold))
        digit = tl.sum((tl.cumsum(counts, 0, reverse=True) >= room).to(tl.int32), 0) - 1
        room -= tl.sum(tl.where(digits > digit, counts, 0), 0)
        threshold = threshold << 8 | digit.to(tl.uint32)
    return threshold, room


@triton.jit(do_not_specialize=["first_row"])
def _select(
    scores: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    out: Selection,
    first_row: tl.tensor,
    TOP_K: tl.constexpr,
    FIRST: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = first_row + tl.program_id(0)
    end = tl.load(positions + row) + 1
    line = scores + tl.program_id(0).to(tl.int64) * TABLE_WIDTH * BLOCK_SIZE
    table = block_table + tl.load(slots + row).to(tl.int64) * TABLE_WIDTH
    is_scored = end - FIRST > TOP_K
    # Unscored positions count as 0, whose key is above this.
    threshold, room = tl.zeros([], tl.uint32), tl.zeros([], tl.int32)
    if is_scored:
        threshold, room = _find_threshold(line, end, FIRST, TOP_K, BLOCK)
    count = tl.zeros([], tl.int32)
    for start in range(0, end, BLOCK):
        seen = start + tl.arange(0, BLOCK)
        wanted = (seen >= FIRST) & (seen < end)
        keys = _load_keys(line, seen, wanted & is_scored)
        is_tied = wanted & (keys == threshold)
        is_taken = wanted & (keys > threshold) | is_tied & (tl.cumsum(is_tied.to(tl.int32), 0) <= room)
        places = count + tl.cumsum(is_taken.to(tl.int32), 0) - 1
        cells = tl.load(table + seen // BLOCK_SIZE, mask=wanted) * BLOCK_SIZE + seen % BLOCK_SIZE
        tl.store(out.cells + row.to(tl.int64) * TOP_K + places, cells, mask=is_taken)
        room -= tl.sum(is_tied.to(tl.int32), 0)
        count += tl.sum(is_taken.to(tl.int32), 0)
    tl.store(out.last_places + row, count - 1)
    tl.store(out.has_any + row, (count > 0).to(tl.int32))
    tl.store(out.numbers + row, row)


def select_triton(scores: Tensor, batch: PagedBatch, rows: slice, out: Selection) -> None:
    block = min(4096, max(512, triton.next_power_of_2(scores.shape[1])))
    _select[(len(scores),)](
        *(scores, batch.slots, batch.positions, batch.block_table, out, rows.start),
        *(out.cells.shape[1], batch.first_position, batch.block_table.shape[1], batch.block_size, block),
        num_warps=16,
    )


select = by_device(select_triton, select_torch)


def selected_batch(queries: Tensor, weights: Tensor, cache: Tensor, batch: PagedBatch, top_k: int) -> PagedBatch:
    """In it, each row is a request whose blocks are the cells that it chose."""
    count, ints = len(queries), batch.positions.new_empty
    out = Selection(ints(count, top_k), ints(count), ints(count), ints(count))
    rows_each = max(1, _MOST_SCORES // (batch.block_table.shape[1] * batch.block_size))
    for rows in (slice(first, first + rows_each) for first in range(0, count, rows_each)):
        select(score_positions(queries, weights, cache, batch, rows, top_k), batch, rows, out)
    tiling = batch.tiling._replace(tile_rows=1)
    return PagedBatch(out.numbers, out.last_places, batch.cells, out.numbers, out.has_any, out.cells, 1, tiling)

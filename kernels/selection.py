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
_MOST_SPANS = tl.constexpr(32)
_PROGRAMS_TO_FILL_GPU = 512
_BLOCK = 1024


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
def _own_span(end: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """The programs of a row share its positions out in order."""
    size = tl.cdiv(tl.cdiv(end, tl.num_programs(1)), BLOCK) * BLOCK
    return tl.program_id(1) * size, tl.minimum((tl.program_id(1) + 1) * size, end)


@triton.jit
def _threshold_so_far(counts: tl.tensor, num_bytes: tl.tensor, TOP_K: tl.constexpr) -> tl.tuple:
    """The first bytes of the least key that is taken, and how many keys that start so are.

    Then how many keys in the spans before this program's are above those bytes, and how many start with them.
    """
    spans, digits = tl.arange(0, _MOST_SPANS), tl.arange(0, 256)
    threshold, room = tl.zeros([], tl.uint32), tl.full([], TOP_K, tl.int32)
    above, tied = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for byte in range(num_bytes):
        lines = (tl.program_id(0) * 4 + byte) * tl.num_programs(1) + spans
        each = tl.load(counts + lines[:, None] * 256 + digits[None, :], (spans < tl.num_programs(1))[:, None], 0)
        total, before = tl.sum(each, 0), tl.sum(tl.where((spans < tl.program_id(1))[:, None], each, 0), 0)
        digit = tl.sum((tl.cumsum(total, 0, reverse=True) >= room).to(tl.int32), 0) - 1
        room -= tl.sum(tl.where(digits > digit, total, 0), 0)
        above += tl.sum(tl.where(digits > digit, before, 0), 0)
        tied = tl.sum(tl.where(digits == digit, before, 0), 0)
        threshold = threshold << 8 | digit.to(tl.uint32)
    return threshold, room, above, tied


@triton.jit(do_not_specialize=["first_row", "byte"])
def _count_digits(
    scores: tl.tensor,
    positions: tl.tensor,
    counts: tl.tensor,
    first_row: tl.tensor,
    byte: tl.tensor,
    TOP_K: tl.constexpr,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The values of one byte, among the keys that start as the threshold does."""
    end = tl.load(positions + first_row + tl.program_id(0)) + 1
    if end - FIRST <= TOP_K:
        return
    line, threshold = scores + tl.program_id(0).to(tl.int64) * WIDTH, _threshold_so_far(counts, byte, TOP_K)[0]
    begin, stop = _own_span(end, BLOCK)
    total = tl.zeros([256], tl.int32)
    for start in range(begin, stop, BLOCK):
        seen = start + tl.arange(0, BLOCK)
        wanted = (seen >= FIRST) & (seen < end)
        leading = _load_keys(line, seen, wanted) >> (24 - 8 * byte).to(tl.uint32)
        total += tl.histogram((leading & 255).to(tl.int32), 256, mask=wanted & (leading >> 8 == threshold))
    own = (tl.program_id(0) * 4 + byte) * tl.num_programs(1) + tl.program_id(1)
    tl.store(counts + own * 256 + tl.arange(0, 256), total)


@triton.jit(do_not_specialize=["first_row"])
def _select(
    scores: tl.tensor,
    counts: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    out: Selection,
    first_row: tl.tensor,
    TOP_K: tl.constexpr,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    row = first_row + tl.program_id(0)
    end = tl.load(positions + row) + 1
    line = scores + tl.program_id(0).to(tl.int64) * WIDTH
    table = block_table + tl.load(slots + row).to(tl.int64) * (WIDTH // BLOCK_SIZE)
    is_scored = end - FIRST > TOP_K
    # Unscored positions count as 0, whose key is above a threshold of no bytes.
    threshold, room, above, tied = _threshold_so_far(counts, tl.where(is_scored, 4, 0), TOP_K)
    begin, stop = _own_span(end, BLOCK)
    count = tl.where(is_scored, above + tl.minimum(tied, room), tl.maximum(begin - FIRST, 0))
    for start in range(begin, stop, BLOCK):
        seen = start + tl.arange(0, BLOCK)
        wanted = (seen >= FIRST) & (seen < end)
        keys = _load_keys(line, seen, wanted & is_scored)
        is_tied = wanted & (keys == threshold)
        is_taken = wanted & (keys > threshold) | is_tied & (tied + tl.cumsum(is_tied.to(tl.int32), 0) <= room)
        places = count + tl.cumsum(is_taken.to(tl.int32), 0) - 1
        cells = tl.load(table + seen // BLOCK_SIZE, mask=wanted) * BLOCK_SIZE + seen % BLOCK_SIZE
        tl.store(out.cells + row.to(tl.int64) * TOP_K + places, cells, mask=is_taken)
        tied += tl.sum(is_tied.to(tl.int32), 0)
        count += tl.sum(is_taken.to(tl.int32), 0)
    tl.store(out.last_places + row, tl.minimum(tl.maximum(end - FIRST, 0), TOP_K) - 1)
    tl.store(out.has_any + row, (end > FIRST).to(tl.int32))
    tl.store(out.numbers + row, row)


def select_triton(scores: Tensor, batch: PagedBatch, rows: slice, out: Selection) -> None:
    """Finds the threshold a byte at a time, and then takes what is above it."""
    count, width = scores.shape
    spans = min(_MOST_SPANS.value, triton.cdiv(width, _BLOCK), triton.cdiv(_PROGRAMS_TO_FILL_GPU, count))
    counts, sizes = out.cells.new_empty(count, 4, spans, 256), (out.cells.shape[1], batch.first_position, width, _BLOCK)
    for byte in range(4):
        _count_digits[(count, spans)](scores, batch.positions, counts, rows.start, byte, *sizes, num_warps=8)
    _select[(count, spans)](
        scores,
        counts,
        batch.slots,
        batch.positions,
        batch.block_table,
        out,
        rows.start,
        *sizes,
        batch.block_size,
        num_warps=8,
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

"""DSA's top-k: picks each row's best-scored positions, and lists their slots as a block table for attention."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..dispatch import by_device
from .dsa_indexer import score_positions
from .metadata import AttentionMetadata

# A long prefill's rows are scored in parts of this many scores, which is 256 MiB.
_MAX_SCORES = 2**26
_MAX_SPANS = tl.constexpr(32)
_PROGRAMS_TO_FILL_GPU = 512
_BLOCK = 1024


class Selection(NamedTuple):
    """int32, for each row."""

    slots: Tensor  # [rows, top_k], in the order of their positions
    last_indices: Tensor  # the index of the last filled slot
    has_any: Tensor
    numbers: Tensor  # the row's own index


def select_torch(scores: Tensor, batch: AttentionMetadata, rows: slice, out: Selection) -> None:
    """Of equal scores, the earliest are taken."""
    first, size, top_k = batch.first_position, batch.block_size, out.slots.shape[1]
    fields = (batch.request_indices[rows].tolist(), batch.positions[rows].tolist())
    for row, (line, request_index, position) in enumerate(zip(scores, *fields, strict=True), rows.start):
        kv_positions = torch.arange(first, max(first, position + 1), device=scores.device)
        if len(kv_positions) > top_k:
            kv_positions = kv_positions[line[kv_positions].argsort(descending=True, stable=True)[:top_k].sort().values]
        out.slots[row, : len(kv_positions)] = (
            batch.block_table[request_index, kv_positions // size] * size + kv_positions % size
        )
        out.last_indices[row], out.has_any[row], out.numbers[row] = len(kv_positions) - 1, len(kv_positions) > 0, row


@triton.jit
def _load_keys(line: tl.tensor, kv_positions: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The scores as unsigned integers that sort in the same order."""
    scores = tl.load(line + kv_positions, mask=wanted, other=0.0)
    bits = tl.where(scores == 0, 0.0, scores).to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) | -(2**31))).to(tl.uint32, bitcast=True)


@triton.jit
def _own_span(end: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's range of the row's positions."""
    size = tl.cdiv(tl.cdiv(end, tl.num_programs(1)), BLOCK) * BLOCK
    return tl.program_id(1) * size, tl.minimum((tl.program_id(1) + 1) * size, end)


@triton.jit
def _threshold_so_far(counts: tl.tensor, num_bytes: tl.tensor, TOP_K: tl.constexpr) -> tl.tuple:
    """Radix select so far: the leading bytes of the threshold key, and how many keys with those bytes to take.

    Also counts the keys in earlier programs' ranges that are above those bytes, and those that are equal.
    """
    spans, digits = tl.arange(0, _MAX_SPANS), tl.arange(0, 256)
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
    """A histogram of one byte, over the keys whose leading bytes equal the threshold's."""
    end = tl.load(positions + first_row + tl.program_id(0)) + 1
    if end - FIRST <= TOP_K:
        return
    line, threshold = scores + tl.program_id(0).to(tl.int64) * WIDTH, _threshold_so_far(counts, byte, TOP_K)[0]
    begin, stop = _own_span(end, BLOCK)
    total = tl.zeros([256], tl.int32)
    for start in range(begin, stop, BLOCK):
        kv_positions = start + tl.arange(0, BLOCK)
        wanted = (kv_positions >= FIRST) & (kv_positions < end)
        leading = _load_keys(line, kv_positions, wanted) >> (24 - 8 * byte).to(tl.uint32)
        total += tl.histogram((leading & 255).to(tl.int32), 256, mask=wanted & (leading >> 8 == threshold))
    own = (tl.program_id(0) * 4 + byte) * tl.num_programs(1) + tl.program_id(1)
    tl.store(counts + own * 256 + tl.arange(0, 256), total)


@triton.jit(do_not_specialize=["first_row"])
def _select(
    scores: tl.tensor,
    counts: tl.tensor,
    request_indices: tl.tensor,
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
    table = block_table + tl.load(request_indices + row).to(tl.int64) * (WIDTH // BLOCK_SIZE)
    is_scored = end - FIRST > TOP_K
    # Unscored positions count as 0, whose key is above a threshold of no bytes.
    threshold, room, above, tied = _threshold_so_far(counts, tl.where(is_scored, 4, 0), TOP_K)
    begin, stop = _own_span(end, BLOCK)
    count = tl.where(is_scored, above + tl.minimum(tied, room), tl.maximum(begin - FIRST, 0))
    for start in range(begin, stop, BLOCK):
        kv_positions = start + tl.arange(0, BLOCK)
        wanted = (kv_positions >= FIRST) & (kv_positions < end)
        keys = _load_keys(line, kv_positions, wanted & is_scored)
        is_tied = wanted & (keys == threshold)
        is_taken = wanted & (keys > threshold) | is_tied & (tied + tl.cumsum(is_tied.to(tl.int32), 0) <= room)
        places = count + tl.cumsum(is_taken.to(tl.int32), 0) - 1
        slots = tl.load(table + kv_positions // BLOCK_SIZE, mask=wanted) * BLOCK_SIZE + kv_positions % BLOCK_SIZE
        tl.store(out.slots + row.to(tl.int64) * TOP_K + places, slots, mask=is_taken)
        tied += tl.sum(is_tied.to(tl.int32), 0)
        count += tl.sum(is_taken.to(tl.int32), 0)
    tl.store(out.last_indices + row, tl.minimum(tl.maximum(end - FIRST, 0), TOP_K) - 1)
    tl.store(out.has_any + row, (end > FIRST).to(tl.int32))
    tl.store(out.numbers + row, row)


def select_triton(scores: Tensor, batch: AttentionMetadata, rows: slice, out: Selection) -> None:
    """Radix select: finds the threshold one byte at a time, and then takes the positions above it."""
    count, width = scores.shape
    spans = min(_MAX_SPANS.value, triton.cdiv(width, _BLOCK), triton.cdiv(_PROGRAMS_TO_FILL_GPU, count))
    counts, sizes = out.slots.new_empty(count, 4, spans, 256), (out.slots.shape[1], batch.first_position, width, _BLOCK)
    for byte in range(4):
        _count_digits[(count, spans)](scores, batch.positions, counts, rows.start, byte, *sizes, num_warps=8)
    _select[(count, spans)](
        scores,
        counts,
        batch.request_indices,
        batch.positions,
        batch.block_table,
        out,
        rows.start,
        *sizes,
        batch.block_size,
        num_warps=8,
    )


select = by_device(select_triton, select_torch)


def selected_batch(
    queries: Tensor, weights: Tensor, cache: Tensor, batch: AttentionMetadata, top_k: int
) -> AttentionMetadata:
    """Metadata in which each row is a request with a block size of 1, whose blocks are the slots that it picked."""
    count, ints = len(queries), batch.positions.new_empty
    out = Selection(ints(count, top_k), ints(count), ints(count), ints(count))
    rows_each = max(1, _MAX_SCORES // (batch.block_table.shape[1] * batch.block_size))
    for rows in (slice(first, first + rows_each) for first in range(0, count, rows_each)):
        select(score_positions(queries, weights, cache, batch, rows, top_k), batch, rows, out)
    backend = batch.backend.for_single_rows(out.numbers, out.has_any)
    return AttentionMetadata(
        out.numbers, out.last_indices, batch.slot_mapping, out.slots, 1, backend, batch.is_invariant
    )

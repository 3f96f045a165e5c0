"""The rows of a draft head's passes, found on the device from what the target accepted.

The row for (state t, token t+1) stands at position t+1, so a cached block depends only on the tokens in its hash.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dispatch import by_device
from .paged import NO_CELL
from .progress import RECENT_TOKENS, LocatedRows, Progress

_NO_CELL = tl.constexpr(NO_CELL)
_BLOCK = 128


class HeadBounds(NamedTuple):
    block_size: int
    max_positions: int  # the head's
    padding_slot: int


class TargetRows(NamedTuple):
    """What a head follows."""

    slots: Tensor
    offsets: Tensor
    positions: Tensor
    cells: Tensor
    states: Tensor


class FollowedRows(NamedTuple):
    """One entry for each row of the target's pass; int32 unless noted."""

    slots: Tensor
    positions: Tensor
    cells: Tensor
    next_tokens: Tensor  # the prompt's, or ON_DEVICE
    newest_of: Tensor  # written, int64: the slot whose last standing row this is, or the padding slot


class DraftingRows(NamedTuple):
    """One int32 for each request that drafts."""

    slots: Tensor
    depths: Tensor  # how many drafts the plan asks for
    is_live: Tensor  # written: whether the row draws another


def _cells_torch(block_table: Tensor, block_size: int, slots: Tensor, positions: Tensor) -> Tensor:
    return block_table[slots, positions // block_size] * block_size + positions % block_size


def follow_rows_torch(
    block_table: Tensor, bounds: HeadBounds, rows: FollowedRows, progress: Progress, out: LocatedRows
) -> None:
    """Fills `out` with the target's rows, each one position on. Rejected rows write too, since tiles read them."""
    slots, wanted, is_prompt = rows.slots, rows.positions + 1, rows.next_tokens >= 0
    newest, final = progress.next_position[slots], progress.final_position[slots].clamp(max=bounds.max_positions - 1)
    is_live = is_prompt | (rows.cells != NO_CELL)
    accepted = progress.recent[slots, wanted % RECENT_TOKENS.value]
    drawn = torch.where(is_live & (wanted < newest), accepted, progress.last_token[slots])
    positions = torch.minimum(wanted, final).clamp(min=0)
    writes = is_live & (wanted <= final) & (wanted >= progress.first_uncached[slots])
    out.tokens.copy_(torch.where(is_prompt, rows.next_tokens, drawn))
    out.positions.copy_(positions)
    out.cells.copy_(torch.where(writes, _cells_torch(block_table, bounds.block_size, slots, positions), NO_CELL))
    ends_chunk = slots != torch.nn.functional.pad(slots[1:], (0, 1), value=-1)
    is_newest = torch.where(is_prompt, ends_chunk, is_live & (wanted == newest))
    rows.newest_of.copy_(torch.where(is_newest, slots, bounds.padding_slot))


@triton.jit
def _cells(table_line: tl.tensor, positions: tl.tensor, is_live: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    block = tl.load(table_line + positions // BLOCK_SIZE)
    return tl.where(is_live, block * BLOCK_SIZE + positions % BLOCK_SIZE, _NO_CELL)


@triton.jit(do_not_specialize=["num_rows"])
def _follow_rows(
    block_table: tl.tensor,
    rows: FollowedRows,
    progress: Progress,
    out: LocatedRows,
    num_rows: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    MAX_POSITIONS: tl.constexpr,
    PADDING_SLOT: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Spare lanes repeat the last row, which spares every load a mask.
    index = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), num_rows - 1)
    slot = tl.load(rows.slots + index)
    wanted = tl.load(rows.positions + index) + 1
    next_token = tl.load(rows.next_tokens + index)
    newest = tl.load(progress.next_position + slot)
    final = tl.minimum(tl.load(progress.final_position + slot), MAX_POSITIONS - 1)
    is_live = (next_token >= 0) | (tl.load(rows.cells + index) != _NO_CELL)
    accepted = tl.load(progress.recent + slot * RECENT_TOKENS + wanted % RECENT_TOKENS)
    drawn = tl.where(is_live & (wanted < newest), accepted, tl.load(progress.last_token + slot))
    position = tl.maximum(tl.minimum(wanted, final), 0)
    writes = is_live & (wanted <= final) & (wanted >= tl.load(progress.first_uncached + slot))
    tl.store(out.tokens + index, tl.where(next_token >= 0, next_token, drawn))
    tl.store(out.positions + index, position)
    tl.store(out.cells + index, _cells(block_table + slot.to(tl.int64) * TABLE_WIDTH, position, writes, BLOCK_SIZE))
    ends_chunk = slot != tl.load(rows.slots + index + 1, mask=index + 1 < num_rows, other=-1)
    is_newest = tl.where(next_token >= 0, ends_chunk, is_live & (wanted == newest))
    tl.store(rows.newest_of + index, tl.where(is_newest, slot, PADDING_SLOT))


def follow_rows_triton(
    block_table: Tensor, bounds: HeadBounds, rows: FollowedRows, progress: Progress, out: LocatedRows
) -> None:
    count = len(rows.slots)
    sizes = (*bounds, block_table.shape[1], _BLOCK)
    _follow_rows[(triton.cdiv(count, _BLOCK),)](block_table, rows, progress, out, count, *sizes)


def advance_drafts_torch(
    block_table: Tensor,
    bounds: HeadBounds,
    drawn: Tensor | None,
    rows: DraftingRows,
    progress: Progress,
    out: LocatedRows,
) -> None:
    """Adds the tokens in `drawn` to the drafts, or without any, starts anew from each request's newest token.

    Fills `out` with the row that the next draft comes from. A failed draw ends a request's drafts.
    """
    slots = rows.slots
    if drawn is None:
        tokens, going, counts = progress.last_token[slots], rows.depths > 0, torch.zeros_like(slots)
    else:
        tokens, going = drawn, (rows.is_live != 0) & (drawn >= 0)
        counts = progress.drafts[slots, 0] + going
        progress.drafts[slots[going], counts[going]] = tokens[going]
    progress.drafts[slots, 0] = counts
    wanted = progress.next_position[slots] + counts
    progress.recent[slots[going], wanted[going] % RECENT_TOKENS.value] = tokens[going]
    # A draft is of use only where the target can still be fed it.
    is_live = going & (counts < rows.depths) & (wanted < progress.final_position[slots].clamp(max=bounds.max_positions))
    positions = wanted * is_live
    rows.is_live.copy_(is_live)
    out.tokens.copy_(tokens * is_live)
    out.positions.copy_(positions)
    out.cells.copy_(torch.where(is_live, _cells_torch(block_table, bounds.block_size, slots, positions), NO_CELL))


@triton.jit
def _advance_drafts(
    block_table: tl.tensor,
    drawn: tl.tensor,
    rows: DraftingRows,
    progress: Progress,
    out: LocatedRows,
    BLOCK_SIZE: tl.constexpr,
    MAX_POSITIONS: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    DRAFTS_WIDTH: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    slot = tl.load(rows.slots + index)
    depth = tl.load(rows.depths + index)
    drafts = progress.drafts + slot * DRAFTS_WIDTH
    if drawn is None:
        token = tl.load(progress.last_token + slot)
        going = depth > 0
        count = tl.zeros([], tl.int32)
    else:
        token = tl.load(drawn + index)
        going = (tl.load(rows.is_live + index) != 0) & (token >= 0)
        count = tl.load(drafts) + going.to(tl.int32)
        tl.store(drafts + count, token, mask=going)
    tl.store(drafts, count)
    wanted = tl.load(progress.next_position + slot) + count
    tl.store(progress.recent + slot * RECENT_TOKENS + wanted % RECENT_TOKENS, token, mask=going)
    is_live = going & (count < depth) & (wanted < tl.minimum(tl.load(progress.final_position + slot), MAX_POSITIONS))
    position = tl.where(is_live, wanted, 0)
    tl.store(rows.is_live + index, is_live.to(tl.int32))
    tl.store(out.tokens + index, tl.where(is_live, token, 0))
    tl.store(out.positions + index, position)
    tl.store(out.cells + index, _cells(block_table + slot.to(tl.int64) * TABLE_WIDTH, position, is_live, BLOCK_SIZE))


def advance_drafts_triton(
    block_table: Tensor,
    bounds: HeadBounds,
    drawn: Tensor | None,
    rows: DraftingRows,
    progress: Progress,
    out: LocatedRows,
) -> None:
    sizes = (bounds.block_size, bounds.max_positions, block_table.shape[1], progress.drafts.shape[1])
    _advance_drafts[(len(rows.slots),)](block_table, drawn, rows, progress, out, *sizes, num_warps=1)


follow_rows = by_device(follow_rows_triton, follow_rows_torch)
advance_drafts = by_device(advance_drafts_triton, advance_drafts_torch)

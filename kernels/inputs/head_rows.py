"""Prepares a draft head's inputs on the device, from what the target accepted.

The row for (state t, token t+1) has position t+1, so a cached block depends only on the tokens in its hash.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import pdl
from ..attention.metadata import PAD_SLOT_ID
from ..dispatch import by_device
from .progress import RECENT_TOKENS, ModelInputs, Progress

_PAD_SLOT_ID = tl.constexpr(PAD_SLOT_ID)
_BLOCK = 128


class HeadBounds(NamedTuple):
    block_size: int
    max_positions: int  # the head's
    padding_index: int


class TargetRows(NamedTuple):
    """The target's pass, as the head's extend pass reads it."""

    request_indices: Tensor
    offsets: Tensor
    positions: Tensor
    slot_mapping: Tensor
    is_live: Tensor
    states: Tensor


class ExtendRows(NamedTuple):
    """One entry for each row of the target's pass; int32 unless noted."""

    request_indices: Tensor
    positions: Tensor
    slot_mapping: Tensor
    next_tokens: Tensor  # the prompt's, or ON_DEVICE
    last_accepted_of: Tensor  # output, int64: the request whose last accepted token this is, or padding


class DraftingRows(NamedTuple):
    """One int32 for each request that drafts."""

    request_indices: Tensor
    depths: Tensor  # how many drafts the plan asks for
    is_live: Tensor  # output: whether the request makes another draft


def find_slots_torch(block_table: Tensor, block_size: int, request_indices: Tensor, positions: Tensor) -> Tensor:
    return block_table[request_indices, positions // block_size] * block_size + positions % block_size


def prepare_extend_torch(
    block_table: Tensor, bounds: HeadBounds, rows: ExtendRows, progress: Progress, out: ModelInputs
) -> None:
    """Fills `out` with the target's rows, shifted by one position. Rejected rows write KV too, since tiles read it."""
    request_indices, wanted, is_prompt = rows.request_indices, rows.positions + 1, rows.next_tokens >= 0
    newest, final = (
        progress.next_position[request_indices],
        progress.final_position[request_indices].clamp(max=bounds.max_positions - 1),
    )
    is_live = is_prompt | (rows.slot_mapping != PAD_SLOT_ID)
    accepted = progress.recent[request_indices, wanted % RECENT_TOKENS.value]
    sampled = torch.where(is_live & (wanted < newest), accepted, progress.last_token[request_indices])
    positions = torch.minimum(wanted, final).clamp(min=0)
    writes = is_live & (wanted <= final) & (wanted >= progress.first_uncached[request_indices])
    out.tokens.copy_(torch.where(is_prompt, rows.next_tokens, sampled))
    out.positions.copy_(positions)
    out.slot_mapping.copy_(
        torch.where(writes, find_slots_torch(block_table, bounds.block_size, request_indices, positions), PAD_SLOT_ID)
    )
    ends_chunk = request_indices != torch.nn.functional.pad(request_indices[1:], (0, 1), value=-1)
    is_newest = torch.where(is_prompt, ends_chunk, is_live & (wanted == newest))
    rows.last_accepted_of.copy_(torch.where(is_newest, request_indices, bounds.padding_index))


@triton.jit
def find_slots(table_line: tl.tensor, positions: tl.tensor, is_live: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    block = tl.load(table_line + positions // BLOCK_SIZE)
    return tl.where(is_live, block * BLOCK_SIZE + positions % BLOCK_SIZE, _PAD_SLOT_ID)


@triton.jit(do_not_specialize=["num_rows"])
def _prepare_extend(
    block_table: tl.tensor,
    rows: ExtendRows,
    progress: Progress,
    out: ModelInputs,
    num_rows: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    MAX_POSITIONS: tl.constexpr,
    PADDING_INDEX: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Out-of-range lanes repeat the last row, so the loads need no mask.
    index = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), num_rows - 1)
    request_index = tl.load(rows.request_indices + index)
    wanted = tl.load(rows.positions + index) + 1
    next_token = tl.load(rows.next_tokens + index)
    newest = tl.load(progress.next_position + request_index)
    final = tl.minimum(tl.load(progress.final_position + request_index), MAX_POSITIONS - 1)
    is_live = (next_token >= 0) | (tl.load(rows.slot_mapping + index) != _PAD_SLOT_ID)
    accepted = tl.load(progress.recent + request_index * RECENT_TOKENS + wanted % RECENT_TOKENS)
    sampled = tl.where(is_live & (wanted < newest), accepted, tl.load(progress.last_token + request_index))
    position = tl.maximum(tl.minimum(wanted, final), 0)
    writes = is_live & (wanted <= final) & (wanted >= tl.load(progress.first_uncached + request_index))
    tl.store(out.tokens + index, tl.where(next_token >= 0, next_token, sampled))
    tl.store(out.positions + index, position)
    tl.store(
        out.slot_mapping + index,
        find_slots(block_table + request_index.to(tl.int64) * TABLE_WIDTH, position, writes, BLOCK_SIZE),
    )
    ends_chunk = request_index != tl.load(rows.request_indices + index + 1, mask=index + 1 < num_rows, other=-1)
    is_newest = tl.where(next_token >= 0, ends_chunk, is_live & (wanted == newest))
    tl.store(rows.last_accepted_of + index, tl.where(is_newest, request_index, PADDING_INDEX))


def prepare_extend_triton(
    block_table: Tensor, bounds: HeadBounds, rows: ExtendRows, progress: Progress, out: ModelInputs
) -> None:
    count = len(rows.request_indices)
    sizes = (*bounds, block_table.shape[1], _BLOCK)
    _prepare_extend[(triton.cdiv(count, _BLOCK),)](block_table, rows, progress, out, count, *sizes)


def advance_drafts_torch(
    block_table: Tensor,
    bounds: HeadBounds,
    sampled: Tensor | None,
    rows: DraftingRows,
    progress: Progress,
    out: ModelInputs,
) -> None:
    """Appends the `sampled` tokens to the drafts. Without any, it starts again from each request's last token.

    Fills `out` with the input row for the next draft. Failed sampling ends a request's drafts.
    """
    request_indices = rows.request_indices
    if sampled is None:
        tokens, continues, counts = (
            progress.last_token[request_indices],
            rows.depths > 0,
            torch.zeros_like(request_indices),
        )
    else:
        tokens, continues = sampled, (rows.is_live != 0) & (sampled >= 0)
        counts = progress.drafts[request_indices, 0] + continues
        progress.drafts[request_indices[continues], counts[continues]] = tokens[continues]
    progress.drafts[request_indices, 0] = counts
    wanted = progress.next_position[request_indices] + counts
    progress.recent[request_indices[continues], wanted[continues] % RECENT_TOKENS.value] = tokens[continues]
    # A draft is useful only at a position that the target can still run.
    is_live = (
        continues
        & (counts < rows.depths)
        & (wanted < progress.final_position[request_indices].clamp(max=bounds.max_positions))
    )
    positions = wanted * is_live
    rows.is_live.copy_(is_live)
    out.tokens.copy_(tokens * is_live)
    out.positions.copy_(positions)
    out.slot_mapping.copy_(
        torch.where(is_live, find_slots_torch(block_table, bounds.block_size, request_indices, positions), PAD_SLOT_ID)
    )


@triton.jit
def _advance_drafts(
    block_table: tl.tensor,
    sampled: tl.tensor,
    rows: DraftingRows,
    progress: Progress,
    out: ModelInputs,
    BLOCK_SIZE: tl.constexpr,
    MAX_POSITIONS: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    DRAFTS_WIDTH: tl.constexpr,
) -> None:
    pdl.wait_and_launch_next()
    index = tl.program_id(0)
    request_index = tl.load(rows.request_indices + index)
    depth = tl.load(rows.depths + index)
    drafts = progress.drafts + request_index * DRAFTS_WIDTH
    if sampled is None:
        token = tl.load(progress.last_token + request_index)
        continues = depth > 0
        count = tl.zeros([], tl.int32)
    else:
        token = tl.load(sampled + index)
        continues = (tl.load(rows.is_live + index) != 0) & (token >= 0)
        count = tl.load(drafts) + continues.to(tl.int32)
        tl.store(drafts + count, token, mask=continues)
    tl.store(drafts, count)
    wanted = tl.load(progress.next_position + request_index) + count
    tl.store(progress.recent + request_index * RECENT_TOKENS + wanted % RECENT_TOKENS, token, mask=continues)
    is_live = (
        continues
        & (count < depth)
        & (wanted < tl.minimum(tl.load(progress.final_position + request_index), MAX_POSITIONS))
    )
    position = tl.where(is_live, wanted, 0)
    tl.store(rows.is_live + index, is_live.to(tl.int32))
    tl.store(out.tokens + index, tl.where(is_live, token, 0))
    tl.store(out.positions + index, position)
    tl.store(
        out.slot_mapping + index,
        find_slots(block_table + request_index.to(tl.int64) * TABLE_WIDTH, position, is_live, BLOCK_SIZE),
    )


def advance_drafts_triton(
    block_table: Tensor,
    bounds: HeadBounds,
    sampled: Tensor | None,
    rows: DraftingRows,
    progress: Progress,
    out: ModelInputs,
) -> None:
    sizes = (bounds.block_size, bounds.max_positions, block_table.shape[1], progress.drafts.shape[1])
    options = {"num_warps": 1, "launch_pdl": pdl.has_pdl(block_table.device)}
    _advance_drafts[(len(rows.request_indices),)](block_table, sampled, rows, progress, out, *sizes, **options)


prepare_extend = by_device(prepare_extend_triton, prepare_extend_torch)
advance_drafts = by_device(advance_drafts_triton, advance_drafts_torch)

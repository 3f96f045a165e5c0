"""Prepares a block drafter's rows on the device: each request's anchor, which is its last token, and mask tokens."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention.metadata import PAD_SLOT_ID
from ..dispatch import by_device
from .head_rows import DraftingRows, HeadBounds, find_slots, find_slots_torch
from .progress import Progress


class BlockRows(NamedTuple):
    """One int32 for each row. Every request has equally many rows."""

    request_indices: Tensor
    tokens: Tensor
    positions: Tensor
    slot_mapping: Tensor
    block_ends: Tensor  # the position of the block's last live row
    context_ends: Tensor  # the position before the anchor


def prepare_block_torch(
    block_table: Tensor, bounds: HeadBounds, mask_token: int, drafting: DraftingRows, progress: Progress, out: BlockRows
) -> None:
    """A block is cut where its request must end. The rows of a request that does not draft are dead, at position 0."""
    request_indices, is_live = drafting.request_indices[:, None], drafting.is_live[:, None]
    offsets = torch.arange(len(out.tokens) // len(is_live), device=is_live.device)
    anchors = progress.next_position[request_indices] * is_live
    final = progress.final_position[request_indices].clamp(max=bounds.max_positions - 1) * is_live
    positions = torch.minimum(anchors + offsets, final)
    slots = find_slots_torch(block_table, bounds.block_size, request_indices, positions)
    found = BlockRows(
        request_indices,
        torch.where(offsets == 0, progress.last_token[request_indices] * is_live, mask_token),
        positions,
        torch.where((is_live != 0) & (anchors + offsets <= final), slots, PAD_SLOT_ID),
        positions[:, -1:],
        anchors - 1,
    )
    for field, values in zip(out, found, strict=True):
        field.view_as(positions).copy_(values)


@triton.jit
def _prepare_block(
    block_table: tl.tensor,
    drafting: DraftingRows,
    progress: Progress,
    out: BlockRows,
    BLOCK_SIZE: tl.constexpr,
    MAX_POSITIONS: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    MASK_TOKEN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Out-of-range lanes repeat the last row, so the stores need no mask.
    index, offsets = tl.program_id(0), tl.minimum(tl.arange(0, BLOCK), ROWS - 1)
    request_index, is_live = tl.load(drafting.request_indices + index), tl.load(drafting.is_live + index)
    anchor = tl.load(progress.next_position + request_index) * is_live
    final = tl.minimum(tl.load(progress.final_position + request_index), MAX_POSITIONS - 1) * is_live
    positions, rows = tl.minimum(anchor + offsets, final), index * ROWS + offsets
    table_line, writes = block_table + request_index.to(tl.int64) * TABLE_WIDTH, anchor + offsets <= final
    tl.store(out.request_indices + rows, request_index)
    tl.store(
        out.tokens + rows, tl.where(offsets == 0, tl.load(progress.last_token + request_index) * is_live, MASK_TOKEN)
    )
    tl.store(out.positions + rows, positions)
    tl.store(out.slot_mapping + rows, find_slots(table_line, positions, writes & (is_live != 0), BLOCK_SIZE))
    tl.store(out.block_ends + rows, tl.minimum(anchor + ROWS - 1, final))
    tl.store(out.context_ends + rows, anchor - 1)


def prepare_block_triton(
    block_table: Tensor, bounds: HeadBounds, mask_token: int, drafting: DraftingRows, progress: Progress, out: BlockRows
) -> None:
    rows = len(out.tokens) // (count := len(drafting.is_live))
    sizes = (bounds.block_size, bounds.max_positions, block_table.shape[1], mask_token, rows)
    _prepare_block[(count,)](block_table, drafting, progress, out, *sizes, triton.next_power_of_2(rows), num_warps=1)


prepare_block = by_device(prepare_block_triton, prepare_block_torch)

"""Each request's progress, kept on the device so that the host can plan a step before the last one ends."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dispatch import by_device
from .draw import FAILED
from .paged import NO_CELL

# In place of a row's token or start: take it from the request's progress.
ON_DEVICE = -1
# In place of a forced count: accept the drafts that equal the draws.
BY_MATCH = -1
# Reported for a row after the end of its request's accepted run.
REJECTED = -1
_FAILED = tl.constexpr(FAILED)
_NO_CELL = tl.constexpr(NO_CELL)
_REJECTED = tl.constexpr(REJECTED)


class Progress(NamedTuple):
    """One int32 for each request slot."""

    last_token: Tensor  # the newest token, whose key and value are not cached yet
    next_position: Tensor  # that token's position
    final_position: Tensor  # rows beyond it are dead: they write nothing and yield nothing


class PlannedRows(NamedTuple):
    """The host's description of a pass: one int32 for each row."""

    slots: Tensor
    starts: Tensor  # the position of the request's first row, or ON_DEVICE
    offsets: Tensor  # the row's place among its request's rows
    tokens: Tensor  # or ON_DEVICE


class LocatedRows(NamedTuple):
    tokens: Tensor
    positions: Tensor
    cells: Tensor  # NO_CELL marks a dead row


class Runs(NamedTuple):
    """One int32 for each row of logits. A run is a request's newest token followed by its drafts."""

    rows: Tensor  # the row of the pass that the logits come from
    lengths: Tensor  # at a run's first row, its length; elsewhere 0
    forced_accepts: Tensor  # at a run's first row: BY_MATCH, or how many drafts to accept regardless


def locate_rows_torch(
    block_table: Tensor, block_size: int, planned: PlannedRows, progress: Progress, out: LocatedRows
) -> None:
    """Fills `out` with each planned row's token, position and cache cell."""
    slots = planned.slots
    wanted = torch.where(planned.starts < 0, progress.next_position[slots], planned.starts) + planned.offsets
    final = progress.final_position[slots]
    positions = torch.minimum(wanted, final).clamp(min=0)
    cells = block_table[slots, positions // block_size] * block_size + positions % block_size
    out.tokens.copy_(torch.where(planned.tokens < 0, progress.last_token[slots], planned.tokens))
    out.positions.copy_(positions)
    out.cells.copy_(torch.where(wanted <= final, cells, NO_CELL))


@triton.jit(do_not_specialize=["num_rows"])
def _locate_rows(
    block_table: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    planned_tokens: tl.tensor,
    last_token: tl.tensor,
    next_position: tl.tensor,
    final_position: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    cells: tl.tensor,
    num_rows: tl.tensor,
    TABLE_WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Spare lanes repeat the last row, which spares every load a mask.
    rows = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), num_rows - 1)
    slot = tl.load(slots + rows)
    start = tl.load(starts + rows)
    token = tl.load(planned_tokens + rows)
    wanted = tl.where(start < 0, tl.load(next_position + slot), start) + tl.load(offsets + rows)
    final = tl.load(final_position + slot)
    position = tl.maximum(tl.minimum(wanted, final), 0)
    block = tl.load(block_table + slot.to(tl.int64) * TABLE_WIDTH + position // BLOCK_SIZE)
    tl.store(tokens + rows, tl.where(token < 0, tl.load(last_token + slot), token))
    tl.store(positions + rows, position)
    tl.store(cells + rows, tl.where(wanted <= final, block * BLOCK_SIZE + position % BLOCK_SIZE, _NO_CELL))


def locate_rows_triton(
    block_table: Tensor, block_size: int, planned: PlannedRows, progress: Progress, out: LocatedRows
) -> None:
    rows, block = len(planned.slots), 128
    _locate_rows[(triton.cdiv(rows, block),)](
        block_table,
        *planned,
        *progress,
        *out,
        rows,
        TABLE_WIDTH=block_table.shape[1],
        BLOCK_SIZE=block_size,
        BLOCK=block,
    )


def accept_torch(drawn: Tensor, runs: Runs, slots: Tensor, located: LocatedRows, progress: Progress) -> None:
    """Turns `drawn` into each run's new tokens followed by REJECTED, and advances `progress`.

    A draft is accepted when it equals the draw of the row before it. A failed draw stays, and makes its slot dead:
    a pass that is already launched would otherwise write wherever the slot's stale progress points.
    """
    draws = drawn.tolist()
    tokens, positions, cells = (field[runs.rows].tolist() for field in located)
    fields = zip(slots[runs.rows].tolist(), runs.lengths.tolist(), runs.forced_accepts.tolist(), strict=True)
    for first, (slot, length, forced) in enumerate(fields):
        going = True
        for offset in range(length):
            index = first + offset
            if not going or cells[index] == NO_CELL:
                draws[index] = REJECTED
            if draws[index] == FAILED:
                progress.final_position[slot] = -1
            going = draws[index] >= 0
            if going:
                draft = tokens[index + 1] if offset + 1 < length else -1
                going = draft >= 0 and (draws[index] == draft if forced == BY_MATCH else offset < forced)
                if going:
                    draws[index] = draft
                progress.last_token[slot] = draws[index]
                progress.next_position[slot] = positions[index] + 1
    drawn.copy_(torch.tensor(draws))


@triton.jit
def _accept(
    drawn: tl.tensor,
    run_rows: tl.tensor,
    run_lengths: tl.tensor,
    forced_accepts: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    cells: tl.tensor,
    last_token: tl.tensor,
    next_position: tl.tensor,
    final_position: tl.tensor,
) -> None:
    first = tl.program_id(0)
    length = tl.load(run_lengths + first)
    forced = tl.load(forced_accepts + first)
    first_row = tl.load(run_rows + first)
    slot = tl.load(slots + first_row)
    going = length > 0
    for offset in range(length):
        row = first_row + offset
        token = tl.where(going & (tl.load(cells + row) != _NO_CELL), tl.load(drawn + first + offset), _REJECTED)
        draft = tl.load(tokens + row + 1, mask=offset + 1 < length, other=-1)
        going = (token >= 0) & (draft >= 0) & tl.where(forced < 0, token == draft, offset < forced)
        token = tl.where(going, draft, token)
        tl.store(drawn + first + offset, token)
        tl.store(last_token + slot, token, mask=token >= 0)
        tl.store(next_position + slot, tl.load(positions + row) + 1, mask=token >= 0)
        tl.store(final_position + slot, -1, mask=token == _FAILED)


def accept_triton(drawn: Tensor, runs: Runs, slots: Tensor, located: LocatedRows, progress: Progress) -> None:
    _accept[(len(drawn),)](drawn, *runs, slots, *located, *progress, num_warps=1)


locate_rows = by_device(locate_rows_triton, locate_rows_torch)
accept = by_device(accept_triton, accept_torch)

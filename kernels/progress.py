"""Each request's progress, kept on the device so that the host can plan a step before the last one ends."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dispatch import by_device
from .limits import FAILED
from .paged import NO_CELL

# In place of a forced count: accept the drafts that equal the draws.
BY_MATCH = -1
# Reported for a row after the end of its request's accepted run.
REJECTED = -1
# In place of a run's length, for a row of logits that belongs to none.
PADDING = -1
# Room for the deepest run, the run before it, and the longest marker or bad word before that.
RECENT_TOKENS = tl.constexpr(256)
_FAILED = tl.constexpr(FAILED)
_NO_CELL = tl.constexpr(NO_CELL)
_REJECTED = tl.constexpr(REJECTED)


class Progress(NamedTuple):
    """One int32, or a line of them, for each request slot."""

    last_token: Tensor  # the newest token, whose key and value are not cached yet
    next_position: Tensor  # that token's position
    final_position: Tensor  # rows beyond it are dead: they write nothing and yield nothing
    counted: Tensor  # the tokens before this position are in the slot's sampling state
    first_uncached: Tensor  # a row before it is computed again for a head, and must not write to a shared block
    drafts: Tensor  # a head's: their number, then each of them
    recent: Tensor  # the token at position p is at p mod RECENT_TOKENS; a rejected draft is overwritten, like its KV


class PlannedRows(NamedTuple):
    """The host's description of a pass: one int32 for each row."""

    slots: Tensor
    starts: Tensor  # the position of the request's first row, or ON_DEVICE
    offsets: Tensor  # the row's place among its request's rows
    tokens: Tensor  # or ON_DEVICE: the newest token, and after it a head's drafts


class LocatedRows(NamedTuple):
    tokens: Tensor
    positions: Tensor
    cells: Tensor  # NO_CELL marks a dead row


class Runs(NamedTuple):
    """One int32 for each row of logits. A run is a request's newest token followed by its drafts."""

    rows: Tensor  # the row of the pass that the logits come from
    lengths: Tensor  # at a run's first row, its length; elsewhere 0, or PADDING
    forced_accepts: Tensor  # at a run's first row: BY_MATCH, or how many drafts to accept regardless
    is_committed: Tensor  # at a run's first row: 0 if its token is itself a draft, as in a drafter's later passes


@triton.jit
def recent_token(line: tl.tensor, position: tl.tensor) -> tl.tensor:
    return tl.load(line + (tl.cast(position, tl.int32) & (RECENT_TOKENS - 1)))


def locate_rows_torch(
    block_table: Tensor, block_size: int, planned: PlannedRows, progress: Progress, out: LocatedRows
) -> None:
    """Fills `out` with each planned row's token, position and cache cell."""
    slots = planned.slots
    starts = torch.where(planned.starts < 0, progress.next_position[slots], planned.starts)
    wanted, final, num_drafts = starts + planned.offsets, progress.final_position[slots], progress.drafts[slots, 0]
    # The plan has rows for all the drafts that it asked a head for. Those of missing drafts are dead.
    final = torch.where(planned.tokens < 0, torch.minimum(final, starts + num_drafts), final)
    places = torch.minimum(planned.offsets, num_drafts)
    on_device = torch.where(places > 0, progress.drafts[slots, places], progress.last_token[slots])
    positions = torch.minimum(wanted, final).clamp(min=0)
    cells = block_table[slots, positions // block_size] * block_size + positions % block_size
    out.tokens.copy_(torch.where(planned.tokens < 0, on_device, planned.tokens))
    out.positions.copy_(positions)
    out.cells.copy_(torch.where((wanted <= final) & (positions >= progress.first_uncached[slots]), cells, NO_CELL))
    is_new = (wanted <= final) & (positions >= progress.counted[slots])
    progress.recent[slots[is_new], positions[is_new] % RECENT_TOKENS.value] = out.tokens[is_new]


@triton.jit(do_not_specialize=["num_rows"])
def _locate_rows(
    block_table: tl.tensor,
    planned: PlannedRows,
    progress: Progress,
    out: LocatedRows,
    num_rows: tl.tensor,
    TABLE_WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DRAFTS_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Spare lanes repeat the last row, which spares every load a mask.
    rows = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), num_rows - 1)
    slot = tl.load(planned.slots + rows)
    start = tl.load(planned.starts + rows)
    token = tl.load(planned.tokens + rows)
    offset = tl.load(planned.offsets + rows)
    start = tl.where(start < 0, tl.load(progress.next_position + slot), start)
    wanted = start + offset
    final = tl.load(progress.final_position + slot)
    drafts = progress.drafts + slot * DRAFTS_WIDTH
    num_drafts = tl.load(drafts)
    final = tl.where(token < 0, tl.minimum(final, start + num_drafts), final)
    place = tl.minimum(offset, num_drafts)
    token = tl.where(
        token < 0, tl.where(place > 0, tl.load(drafts + place), tl.load(progress.last_token + slot)), token
    )
    position = tl.maximum(tl.minimum(wanted, final), 0)
    block = tl.load(block_table + slot.to(tl.int64) * TABLE_WIDTH + position // BLOCK_SIZE)
    tl.store(out.tokens + rows, token)
    tl.store(out.positions + rows, position)
    writes = (wanted <= final) & (position >= tl.load(progress.first_uncached + slot))
    tl.store(out.cells + rows, tl.where(writes, block * BLOCK_SIZE + position % BLOCK_SIZE, _NO_CELL))
    is_new = (wanted <= final) & (position >= tl.load(progress.counted + slot))
    tl.store(progress.recent + slot * RECENT_TOKENS + position % RECENT_TOKENS, token, mask=is_new)


def locate_rows_triton(
    block_table: Tensor, block_size: int, planned: PlannedRows, progress: Progress, out: LocatedRows
) -> None:
    rows, block = len(planned.slots), 128
    sizes = (block_table.shape[1], block_size, progress.drafts.shape[1], block)
    _locate_rows[(triton.cdiv(rows, block),)](block_table, planned, progress, out, rows, *sizes)


def accept_torch(drawn: Tensor, runs: Runs, slots: Tensor, located: LocatedRows, progress: Progress) -> None:
    """Turns `drawn` into each run's new tokens followed by REJECTED, and advances `progress`.

    A draft is accepted when it equals the draw of the row before it. A failed draw stays, and makes its slot dead:
    a pass that is already launched would otherwise write wherever the slot's stale progress points.
    A run whose first draw is REJECTED stays at its first row, which the next step then feeds again.
    """
    draws = drawn.tolist()
    tokens, positions, cells = (field[runs.rows].tolist() for field in located)
    fields = zip(slots[runs.rows].tolist(), runs.lengths.tolist(), runs.forced_accepts.tolist(), strict=True)
    for first, (slot, length, forced) in enumerate(fields):
        going = length > 0
        for offset in range(abs(length)):
            index = first + offset
            if not going or cells[index] == NO_CELL:
                draws[index] = REJECTED
            elif offset == 0:
                progress.last_token[slot], progress.next_position[slot] = tokens[index], positions[index]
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
def _accept(drawn: tl.tensor, runs: Runs, slots: tl.tensor, located: LocatedRows, progress: Progress) -> None:
    first = tl.program_id(0)
    length = tl.load(runs.lengths + first)
    forced = tl.load(runs.forced_accepts + first)
    first_row = tl.load(runs.rows + first)
    slot = tl.load(slots + first_row)
    going = length > 0
    is_live = going & (tl.load(located.cells + first_row) != _NO_CELL)
    tl.store(progress.last_token + slot, tl.load(located.tokens + first_row), mask=is_live)
    tl.store(progress.next_position + slot, tl.load(located.positions + first_row), mask=is_live)
    for offset in range(tl.abs(length)):
        row = first_row + offset
        token = tl.where(going & (tl.load(located.cells + row) != _NO_CELL), tl.load(drawn + first + offset), _REJECTED)
        draft = tl.load(located.tokens + row + 1, mask=offset + 1 < length, other=-1)
        going = (token >= 0) & (draft >= 0) & tl.where(forced < 0, token == draft, offset < forced)
        token = tl.where(going, draft, token)
        tl.store(drawn + first + offset, token)
        tl.store(progress.last_token + slot, token, mask=token >= 0)
        tl.store(progress.next_position + slot, tl.load(located.positions + row) + 1, mask=token >= 0)
        tl.store(progress.final_position + slot, -1, mask=token == _FAILED)


def accept_triton(drawn: Tensor, runs: Runs, slots: Tensor, located: LocatedRows, progress: Progress) -> None:
    _accept[(len(drawn),)](drawn, runs, slots, located, progress, num_warps=1)


locate_rows = by_device(locate_rows_triton, locate_rows_torch)
accept = by_device(accept_triton, accept_torch)

"""Which positions a pass folds into its requests' recurrent state.

A state cannot forget a token, so it stays behind the last rows of a pass, which may be rejected. Their inputs are
kept, and the next pass goes through those that were accepted once more, before its own rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dispatch import by_device
from .paged import NO_CELL, StateRuns
from .progress import LocatedRows, PlannedRows

_NO_CELL = tl.constexpr(NO_CELL)


def _empty_runs(first_rows: Tensor, planned: PlannedRows) -> StateRuns:
    lengths, bases, next_bases = (torch.empty_like(first_rows) for _ in range(3))
    return StateRuns(first_rows, lengths, bases, next_bases, torch.full_like(planned.offsets, -1), planned.offsets)


def find_runs_torch(
    first_rows: Tensor, counts: Tensor, planned: PlannedRows, located: LocatedRows, bases: Tensor, lag: int
) -> StateRuns:
    """Takes each request's planned rows. Advances `bases`, by slot, to at most `lag` rows before their end."""
    runs = _empty_runs(first_rows, planned)
    for run, (first, count) in enumerate(zip(first_rows.tolist(), counts.tolist(), strict=True)):
        runs.lengths[run] = length = int((located.cells[first : first + count] != NO_CELL).sum())
        if length:
            slot, start = int(planned.slots[first]), int(located.positions[first])
            runs.bases[run] = min(int(bases[slot]), start)
            runs.next_bases[run] = bases[slot] = start + max(0, length - lag)
            runs.distances[first : first + length] = torch.arange(length - 1, -1, -1)
    return runs


@triton.jit
def _find_runs(
    counts: tl.tensor, slots: tl.tensor, located: LocatedRows, bases: tl.tensor, runs: StateRuns, LAG: tl.constexpr
) -> None:
    run, lanes = tl.program_id(0), tl.arange(0, 256)
    first, count = tl.load(runs.first_rows + run), tl.load(counts + run)
    length = tl.zeros([], tl.int32)
    for offset in range(0, count, 256):
        cells = tl.load(located.cells + first + offset + lanes, mask=offset + lanes < count, other=_NO_CELL)
        length += tl.sum((cells != _NO_CELL).to(tl.int32), 0)
    tl.store(runs.lengths + run, length)
    if length > 0:
        base, start = bases + tl.load(slots + first), tl.load(located.positions + first)
        # A request starts at position 0, whatever the slot's last one left.
        tl.store(runs.bases + run, tl.minimum(tl.load(base), start))
        tl.store(runs.next_bases + run, start + tl.maximum(length - LAG, 0))
        tl.store(base, start + tl.maximum(length - LAG, 0))
        for offset in range(0, length, 256):
            tl.store(runs.distances + first + offset + lanes, length - 1 - offset - lanes, mask=offset + lanes < length)


def find_runs_triton(
    first_rows: Tensor, counts: Tensor, planned: PlannedRows, located: LocatedRows, bases: Tensor, lag: int
) -> StateRuns:
    runs = _empty_runs(first_rows, planned)
    _find_runs[(len(first_rows),)](counts, planned.slots, located, bases, runs, lag, num_warps=1)
    return runs


find_runs = by_device(find_runs_triton, find_runs_torch)

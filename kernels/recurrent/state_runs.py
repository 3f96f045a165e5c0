"""Decides which positions a pass adds to each request's recurrent state.

A state cannot be rolled back, so it stays behind a pass's last rows, which may be rejected. Their inputs are saved, and
the next pass replays the accepted ones before its own rows. A chunk that does not sample has no such rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention.metadata import PAD_SLOT_ID, StateRuns
from ..dispatch import by_device
from ..inputs.progress import ModelInputs, PlannedRows

_PAD_SLOT_ID = tl.constexpr(PAD_SLOT_ID)


class PlannedRuns(NamedTuple):
    """One int32 for each request in a pass."""

    first_rows: Tensor
    counts: Tensor  # of its rows
    lags: Tensor  # how many of its last rows the state stays behind


def _empty_runs(first_rows: Tensor, planned: PlannedRows) -> StateRuns:
    lengths, bases, next_bases = (torch.empty_like(first_rows) for _ in range(3))
    return StateRuns(first_rows, lengths, bases, next_bases, torch.full_like(planned.offsets, -1), planned.offsets)


def find_runs_torch(
    bases: Tensor, asked: PlannedRuns, planned: PlannedRows, model_inputs: ModelInputs, first_uncached: Tensor
) -> StateRuns:
    """Advances each request's entry in `bases`. Rows before `first_uncached` write no KV, but are live."""
    runs = _empty_runs(asked.first_rows, planned)
    for run, (first, count, lag) in enumerate(zip(*(field.tolist() for field in asked), strict=True)):
        request_index, start = int(planned.request_indices[first]), int(model_inputs.positions[first])
        length = min(count, max(0, int(first_uncached[request_index]) - start))
        length += int((model_inputs.slot_mapping[first : first + count] != PAD_SLOT_ID).sum())
        runs.lengths[run] = length
        if length:
            runs.bases[run] = min(int(bases[request_index]), start)
            runs.next_bases[run] = bases[request_index] = start + max(0, length - lag)
            runs.distances[first : first + length] = torch.arange(length - 1, -1, -1)
    return runs


@triton.jit
def _find_runs(
    asked: PlannedRuns,
    request_indices: tl.tensor,
    model_inputs: ModelInputs,
    first_uncached: tl.tensor,
    bases: tl.tensor,
    runs: StateRuns,
) -> None:
    run, lanes = tl.program_id(0), tl.arange(0, 256)
    first, count, lag = tl.load(asked.first_rows + run), tl.load(asked.counts + run), tl.load(asked.lags + run)
    request_index, start = tl.load(request_indices + first), tl.load(model_inputs.positions + first)
    length = tl.minimum(count, tl.maximum(tl.load(first_uncached + request_index) - start, 0))
    for offset in range(0, count, 256):
        slot_mapping = tl.load(
            model_inputs.slot_mapping + first + offset + lanes, mask=offset + lanes < count, other=_PAD_SLOT_ID
        )
        length += tl.sum((slot_mapping != _PAD_SLOT_ID).to(tl.int32), 0)
    tl.store(runs.lengths + run, length)
    if length > 0:
        # A new request starts at position 0, whatever the previous one at this index left.
        tl.store(runs.bases + run, tl.minimum(tl.load(bases + request_index), start))
        tl.store(runs.next_bases + run, start + tl.maximum(length - lag, 0))
        tl.store(bases + request_index, start + tl.maximum(length - lag, 0))
        for offset in range(0, length, 256):
            tl.store(runs.distances + first + offset + lanes, length - 1 - offset - lanes, mask=offset + lanes < length)


def find_runs_triton(
    bases: Tensor, asked: PlannedRuns, planned: PlannedRows, model_inputs: ModelInputs, first_uncached: Tensor
) -> StateRuns:
    runs, grid = _empty_runs(asked.first_rows, planned), (len(asked.counts),)
    _find_runs[grid](asked, planned.request_indices, model_inputs, first_uncached, bases, runs, num_warps=1)
    return runs


find_runs = by_device(find_runs_triton, find_runs_torch)

"""Decides which positions a pass adds to each request's recurrent state.

A state cannot be rolled back, so it stays behind a pass's last rows, which may be rejected. Their inputs are saved, and
the next pass replays the accepted ones before its own rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention.metadata import PAD_SLOT_ID, StateRuns
from ..dispatch import by_device
from ..inputs.progress import ModelInputs, PlannedRows

_PAD_SLOT_ID = tl.constexpr(PAD_SLOT_ID)


def _empty_runs(first_rows: Tensor, planned: PlannedRows) -> StateRuns:
    lengths, bases, next_bases = (torch.empty_like(first_rows) for _ in range(3))
    return StateRuns(first_rows, lengths, bases, next_bases, torch.full_like(planned.offsets, -1), planned.offsets)


def find_runs_torch(
    first_rows: Tensor, counts: Tensor, planned: PlannedRows, model_inputs: ModelInputs, bases: Tensor, lag: int
) -> StateRuns:
    """Takes each request's planned rows. Advances its entry in `bases` to at most `lag` rows before their end."""
    runs = _empty_runs(first_rows, planned)
    for run, (first, count) in enumerate(zip(first_rows.tolist(), counts.tolist(), strict=True)):
        runs.lengths[run] = length = int((model_inputs.slot_mapping[first : first + count] != PAD_SLOT_ID).sum())
        if length:
            request_index, start = int(planned.request_indices[first]), int(model_inputs.positions[first])
            runs.bases[run] = min(int(bases[request_index]), start)
            runs.next_bases[run] = bases[request_index] = start + max(0, length - lag)
            runs.distances[first : first + length] = torch.arange(length - 1, -1, -1)
    return runs


@triton.jit
def _find_runs(
    counts: tl.tensor,
    request_indices: tl.tensor,
    model_inputs: ModelInputs,
    bases: tl.tensor,
    runs: StateRuns,
    LAG: tl.constexpr,
) -> None:
    run, lanes = tl.program_id(0), tl.arange(0, 256)
    first, count = tl.load(runs.first_rows + run), tl.load(counts + run)
    length = tl.zeros([], tl.int32)
    for offset in range(0, count, 256):
        slot_mapping = tl.load(
            model_inputs.slot_mapping + first + offset + lanes, mask=offset + lanes < count, other=_PAD_SLOT_ID
        )
        length += tl.sum((slot_mapping != _PAD_SLOT_ID).to(tl.int32), 0)
    tl.store(runs.lengths + run, length)
    if length > 0:
        base, start = bases + tl.load(request_indices + first), tl.load(model_inputs.positions + first)
        # A new request starts at position 0, whatever the previous one at this index left.
        tl.store(runs.bases + run, tl.minimum(tl.load(base), start))
        tl.store(runs.next_bases + run, start + tl.maximum(length - LAG, 0))
        tl.store(base, start + tl.maximum(length - LAG, 0))
        for offset in range(0, length, 256):
            tl.store(runs.distances + first + offset + lanes, length - 1 - offset - lanes, mask=offset + lanes < length)


def find_runs_triton(
    first_rows: Tensor, counts: Tensor, planned: PlannedRows, model_inputs: ModelInputs, bases: Tensor, lag: int
) -> StateRuns:
    runs = _empty_runs(first_rows, planned)
    _find_runs[(len(first_rows),)](counts, planned.request_indices, model_inputs, bases, runs, lag, num_warps=1)
    return runs


find_runs = by_device(find_runs_triton, find_runs_torch)

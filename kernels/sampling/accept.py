"""Accepts or rejects each request's drafts, on the target's device. `Sampler.verify` launches it.

Under standard rejection sampling, `rejection_sample.py` first replaces a sample with its draft if it accepts that.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention.metadata import PAD_SLOT_ID
from ..dispatch import by_device
from ..inputs.progress import BY_MATCH, PADDING, REJECTED, ModelInputs, Progress, Runs
from .limits import FAILED

_FAILED = tl.constexpr(FAILED)
_PAD_SLOT_ID = tl.constexpr(PAD_SLOT_ID)
_REJECTED = tl.constexpr(REJECTED)


def accept_drafts_torch(
    sampled: Tensor, runs: Runs, request_indices: Tensor, model_inputs: ModelInputs, progress: Progress
) -> None:
    """Turns `sampled` into each run's new tokens followed by REJECTED, and advances `progress`.

    A draft is accepted when it equals the token sampled at the row before it. For the drafts [a, b, c], the samples
    [a, b, x, y] become [a, b, x, REJECTED].

    A FAILED token stays, and marks its request dead. Otherwise a pass that is already launched would write KV wherever
    the stale progress points. If a run's first token is REJECTED, the next step runs that row again.
    """
    out = sampled.tolist()
    tokens, positions, slot_mapping = (field[runs.rows].tolist() for field in model_inputs)
    fields = zip(request_indices[runs.rows].tolist(), runs.lengths.tolist(), runs.forced_accepts.tolist(), strict=True)
    for first, (request_index, length, forced) in enumerate(fields):
        if length == PADDING:
            out[first] = REJECTED
        is_accepted = True  # the token that the row takes as its input
        for row in range(first, first + length):
            if not is_accepted or slot_mapping[row] == PAD_SLOT_ID:
                out[row] = REJECTED
            elif row == first:
                progress.last_token[request_index] = tokens[row]
                progress.next_position[request_index] = positions[row]
            if out[row] == FAILED:
                progress.final_position[request_index] = -1
            if out[row] < 0:
                is_accepted = False
                continue
            draft = tokens[row + 1] if row + 1 < first + length else -1
            is_accepted = draft >= 0 and (out[row] == draft if forced == BY_MATCH else row - first < forced)
            if is_accepted:
                out[row] = draft  # a change only under synthetic acceptance
            progress.last_token[request_index] = out[row]
            progress.next_position[request_index] = positions[row] + 1
    sampled.copy_(torch.tensor(out))


@triton.jit
def _accept_drafts(
    sampled: tl.tensor, runs: Runs, request_indices: tl.tensor, model_inputs: ModelInputs, progress: Progress
) -> None:
    first = tl.program_id(0)
    length = tl.load(runs.lengths + first)
    forced = tl.load(runs.forced_accepts + first)
    first_row = tl.load(runs.rows + first)
    request_index = tl.load(request_indices + first_row)
    is_accepted = length > 0
    is_live = is_accepted & (tl.load(model_inputs.slot_mapping + first_row) != _PAD_SLOT_ID)
    tl.store(progress.last_token + request_index, tl.load(model_inputs.tokens + first_row), mask=is_live)
    tl.store(progress.next_position + request_index, tl.load(model_inputs.positions + first_row), mask=is_live)
    # A length of PADDING is -1, so such a row is visited once, and rejected.
    for offset in range(tl.abs(length)):
        row = first_row + offset
        token = tl.where(
            is_accepted & (tl.load(model_inputs.slot_mapping + row) != _PAD_SLOT_ID),
            tl.load(sampled + first + offset),
            _REJECTED,
        )
        draft = tl.load(model_inputs.tokens + row + 1, mask=offset + 1 < length, other=-1)
        is_accepted = (token >= 0) & (draft >= 0) & tl.where(forced < 0, token == draft, offset < forced)
        token = tl.where(is_accepted, draft, token)
        tl.store(sampled + first + offset, token)
        tl.store(progress.last_token + request_index, token, mask=token >= 0)
        tl.store(progress.next_position + request_index, tl.load(model_inputs.positions + row) + 1, mask=token >= 0)
        tl.store(progress.final_position + request_index, -1, mask=token == _FAILED)


def accept_drafts_triton(
    sampled: Tensor, runs: Runs, request_indices: Tensor, model_inputs: ModelInputs, progress: Progress
) -> None:
    _accept_drafts[(len(sampled),)](sampled, runs, request_indices, model_inputs, progress, num_warps=1)


accept_drafts = by_device(accept_drafts_triton, accept_drafts_torch)

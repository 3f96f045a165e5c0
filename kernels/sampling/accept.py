"""Accepts or rejects each request's drafts. Every drafter's drafts are decided here, on the target's device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention.metadata import PAD_SLOT_ID
from ..dispatch import by_device
from ..inputs.progress import BY_MATCH, REJECTED, ModelInputs, Progress, Runs
from .limits import FAILED

_FAILED = tl.constexpr(FAILED)
_PAD_SLOT_ID = tl.constexpr(PAD_SLOT_ID)
_REJECTED = tl.constexpr(REJECTED)


def accept_drafts_torch(
    sampled: Tensor, runs: Runs, request_indices: Tensor, model_inputs: ModelInputs, progress: Progress
) -> None:
    """Turns `sampled` into each run's new tokens followed by REJECTED, and advances `progress`.

    A draft is accepted when it equals the token sampled at the row before it.

    A FAILED token stays, and marks its request dead. Otherwise a pass that is already launched would write KV wherever
    the stale progress points. If a run's first token is REJECTED, the next step runs that row again.
    """
    draws = sampled.tolist()
    tokens, positions, slot_mapping = (field[runs.rows].tolist() for field in model_inputs)
    fields = zip(request_indices[runs.rows].tolist(), runs.lengths.tolist(), runs.forced_accepts.tolist(), strict=True)
    for first, (request_index, length, forced) in enumerate(fields):
        going = length > 0
        for offset in range(abs(length)):
            index = first + offset
            if not going or slot_mapping[index] == PAD_SLOT_ID:
                draws[index] = REJECTED
            elif offset == 0:
                progress.last_token[request_index], progress.next_position[request_index] = (
                    tokens[index],
                    positions[index],
                )
            if draws[index] == FAILED:
                progress.final_position[request_index] = -1
            going = draws[index] >= 0
            if going:
                draft = tokens[index + 1] if offset + 1 < length else -1
                going = draft >= 0 and (draws[index] == draft if forced == BY_MATCH else offset < forced)
                if going:
                    draws[index] = draft
                progress.last_token[request_index] = draws[index]
                progress.next_position[request_index] = positions[index] + 1
    sampled.copy_(torch.tensor(draws))


@triton.jit
def _accept_drafts(
    sampled: tl.tensor, runs: Runs, request_indices: tl.tensor, model_inputs: ModelInputs, progress: Progress
) -> None:
    first = tl.program_id(0)
    length = tl.load(runs.lengths + first)
    forced = tl.load(runs.forced_accepts + first)
    first_row = tl.load(runs.rows + first)
    request_index = tl.load(request_indices + first_row)
    going = length > 0
    is_live = going & (tl.load(model_inputs.slot_mapping + first_row) != _PAD_SLOT_ID)
    tl.store(progress.last_token + request_index, tl.load(model_inputs.tokens + first_row), mask=is_live)
    tl.store(progress.next_position + request_index, tl.load(model_inputs.positions + first_row), mask=is_live)
    for offset in range(tl.abs(length)):
        row = first_row + offset
        token = tl.where(
            going & (tl.load(model_inputs.slot_mapping + row) != _PAD_SLOT_ID),
            tl.load(sampled + first + offset),
            _REJECTED,
        )
        draft = tl.load(model_inputs.tokens + row + 1, mask=offset + 1 < length, other=-1)
        going = (token >= 0) & (draft >= 0) & tl.where(forced < 0, token == draft, offset < forced)
        token = tl.where(going, draft, token)
        tl.store(sampled + first + offset, token)
        tl.store(progress.last_token + request_index, token, mask=token >= 0)
        tl.store(progress.next_position + request_index, tl.load(model_inputs.positions + row) + 1, mask=token >= 0)
        tl.store(progress.final_position + request_index, -1, mask=token == _FAILED)


def accept_drafts_triton(
    sampled: Tensor, runs: Runs, request_indices: Tensor, model_inputs: ModelInputs, progress: Progress
) -> None:
    _accept_drafts[(len(sampled),)](sampled, runs, request_indices, model_inputs, progress, num_warps=1)


accept_drafts = by_device(accept_drafts_triton, accept_drafts_torch)

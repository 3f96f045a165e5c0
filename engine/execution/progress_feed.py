"""Brings the last stage's tokens and drafts to the earlier stages of a pipeline.

They go through the hosts, so no collective runs backwards, and no stage can wait in one for a later stage. The first
stage's device can be idle meanwhile, so this makes few calls into torch.
"""

import numpy as np
import torch

from ..messages import RequestProgress, StepPlan
from .batch.inputs import pinned_for
from .batch.request_state import RequestState
from .sampling.pending import HostCopy


class PendingProgress:
    """Make it once the step's draft passes are launched."""

    def __init__(self, plan: StepPlan, state: RequestState) -> None:
        self._plan, self._copy = plan, HostCopy(torch.cat([state.positions, state.progress.drafts], 1))
        self._indices = [entry.request_index for entry in plan.entries if entry.samples]

    def is_ready(self) -> bool:
        return self._copy.is_ready()

    def read(self) -> RequestProgress:
        rows = self._copy.read().numpy()[self._indices].tolist()
        return RequestProgress(self._plan.epoch, self._plan.header.step, self._indices, rows)


def apply_progress(state: RequestState, message: RequestProgress) -> None:
    if message.request_indices:
        positions, drafts = state.positions, state.progress.drafts
        table = np.column_stack([message.request_indices, message.rows]).astype(np.int32)
        uploaded = pinned_for(drafts.device, torch.from_numpy(table)).to(drafts.device, non_blocking=True)
        indices, new_positions, new_drafts = uploaded.split_with_sizes([1, positions.shape[1], drafts.shape[1]], 1)
        indices = indices.squeeze(1).long()
        positions.index_copy_(0, indices, new_positions)
        drafts.index_copy_(0, indices, new_drafts)

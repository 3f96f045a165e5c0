"""Brings the last stage's tokens and drafts to the earlier stages of a pipeline.

They go through the hosts, so no collective runs backwards, and no stage can wait in one for a later stage.
"""

import torch

from ...kernels.inputs.progress import Progress
from ..messages import RequestProgress, StepPlan
from .batch.inputs import to_device
from .sampling.pending import HostCopy


def _table(progress: Progress) -> torch.Tensor:
    """A row for each request, of all that a stage's next pass reads."""
    columns = (progress.last_token, progress.next_position, progress.final_position)
    return torch.cat([torch.stack(columns, 1)[: len(progress.drafts)], progress.drafts], 1)


class PendingProgress:
    """Make it once the step's draft passes are launched."""

    def __init__(self, plan: StepPlan, progress: Progress) -> None:
        self._plan, self._copy = plan, HostCopy(_table(progress))

    def is_ready(self) -> bool:
        return self._copy.is_ready()

    def read(self) -> RequestProgress:
        indices = [entry.request_index for entry in self._plan.entries if entry.samples]
        return RequestProgress(self._plan.epoch, self._plan.header.step, indices, self._copy.read()[indices].tolist())


def apply_progress(progress: Progress, message: RequestProgress) -> None:
    if message.request_indices:
        indices = to_device(message.request_indices, torch.int64, progress.drafts.device)
        rows = to_device(message.rows, torch.int32, indices.device)
        for place, column in enumerate((progress.last_token, progress.next_position, progress.final_position)):
            column.index_copy_(0, indices, rows[:, place])
        progress.drafts.index_copy_(0, indices, rows[:, -progress.drafts.shape[1] :])

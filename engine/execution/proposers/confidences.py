"""A step's new blocks of drafts and their confidences, on their way from the device to the adaptive policy."""

from torch import Tensor

from ...messages import Confidences, StepPlan
from ..sampling.pending import HostCopy


class PendingConfidences:
    def __init__(self, plan: StepPlan, drafts: Tensor, confidences: Tensor) -> None:
        self._plan, self._drafts, self._confidences = plan, HostCopy(drafts), HostCopy(confidences)

    def is_ready(self) -> bool:
        return self._confidences.is_ready()

    def read(self) -> Confidences:
        indices = [entry.request_index for entry in self._plan.entries if entry.next_drafts]
        drafts, values = (copy.read().numpy()[indices].tolist() for copy in (self._drafts, self._confidences))
        return Confidences(self._plan.epoch, indices, [tokens[:count] for count, *tokens in drafts], values)

"""Collects the target's rows of steps without drafts, so that a block drafter writes their KV at once.

That takes several large matrices, whose read would cost each such step about 3%.
"""

from collections.abc import Sequence

import torch

from ....kernels.attention.metadata import PAD_SLOT_ID
from ....kernels.inputs.head_rows import TargetRows
from ....kernels.sampling.limits import ON_DEVICE
from ..batch.inputs import RequestInput

# Up to this many rows cost little more than one.
CAPACITY = 128


class DeferredRows:
    """It holds rows of one set of requests, so none of their blocks can have gone to another request."""

    def __init__(self, width: int, dtype: torch.dtype, device: torch.device) -> None:
        unused, positions, slots = (torch.zeros(CAPACITY, dtype=torch.int32, device=device) for _ in range(3))
        states = torch.zeros(CAPACITY, width, dtype=dtype, device=device)
        self.rows = TargetRows(unused, unused, positions, slots, unused, states)
        self._request_indices: list[int] = []
        self.clear()

    def clear(self) -> None:
        self.count = 0
        self.rows.slot_mapping.fill_(PAD_SLOT_ID)

    @staticmethod
    def may_wait(inputs: Sequence[RequestInput], num_rows: int) -> bool:
        """Whether no request drafts next, and no row writes a slot that a later row writes again."""
        is_plain = (each.token_ids == [ON_DEVICE] and not each.next_drafts for each in inputs)
        return 2 * num_rows <= CAPACITY and all(is_plain)

    def has_room_for(self, inputs: Sequence[RequestInput], num_rows: int) -> bool:
        is_same = [each.request_index for each in inputs] == self._request_indices
        return is_same and self.count + num_rows <= CAPACITY

    def add(self, inputs: Sequence[RequestInput], target: TargetRows) -> None:
        places = slice(self.count, end := self.count + len(target.states))
        self.rows.states[places].copy_(target.states)
        self.rows.positions[places].copy_(target.positions)
        self.rows.slot_mapping[places].copy_(target.slot_mapping)
        self.count, self._request_indices = end, [each.request_index for each in inputs]

"""Requests' rows one after another in host memory. New ones overwrite the oldest."""

import random
from collections.abc import Sequence

import torch

from ....kernels.host_memory import pin_in_place
from ....models.heads.trainable.head import Windows
from ...config.training import BatchShape
from .ring import IN_PROMPT


class RowBuffer:
    def __init__(self, capacity: int, widths: tuple[int, int], shape: BatchShape, device: torch.device) -> None:
        self.capacity, self._shape, self._device = capacity, shape, device
        states = [torch.empty(capacity, width, dtype=torch.bfloat16) for width in widths]
        if device.type == "cuda":
            # torch's own pinned memory is rounded up to a power of two.
            for each in states:
                pin_in_place(each, self)
        others = (torch.empty(capacity, dtype=each) for each in (torch.int64, torch.float32, torch.int64))
        self._rows = Windows._make((*states, *others))
        # The first window is read before it is full.
        for each in self._rows:
            each[: shape.window_rows] = 0
        self._rows.temperatures[: shape.window_rows] = IN_PROMPT
        self._num_added = self._num_pieces = 0
        self._chance = random.Random(0)

    @property
    def num_rows(self) -> int:
        return min(self._num_added, self.capacity)

    def add(self, rows: Windows) -> None:
        self._num_pieces += 1
        rows = rows._replace(runs=torch.full_like(rows.runs, self._num_pieces))
        # Less than all, or its end could meet its own start.
        count = min(len(rows.runs), self.capacity - 1)
        start = self._num_added % self.capacity
        num_first = min(count, self.capacity - start)
        for own, new in zip(self._rows, rows, strict=True):
            own[start : start + num_first], own[: count - num_first] = new[:num_first], new[num_first:count]
        self._num_added += count

    def sample(self, prefers_new: bool) -> Windows:
        """Windows may begin in the middle of a request."""
        rows, starts = self._shape.window_rows, []
        for _ in range(self._shape.num_windows):
            age = int(self.num_rows * self._chance.random() ** (2 if prefers_new else 1))
            middle = (self._num_added - 1 - age) % self.capacity
            starts.append(max(0, min(middle - rows // 2, self.num_rows - rows)))
        return self._windows(starts)

    def whole(self) -> Windows:
        """Without the rows after the last full window."""
        rows = self._shape.window_rows
        return self._windows(range(0, max(1, self.num_rows - rows + 1), rows))

    def _windows(self, starts: Sequence[int]) -> Windows:
        size = self._shape.window_rows
        windows = Windows._make(
            each.new_empty(len(starts), size, *each.shape[1:], device=self._device) for each in self._rows
        )
        for own, taken in zip(self._rows, windows, strict=True):
            for window, start in zip(taken, starts, strict=True):
                window.copy_(own[start : start + size], non_blocking=True)
        return windows

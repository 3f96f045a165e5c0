"""Per-request state on the device."""

import math
from collections.abc import Sequence

import torch
from msgspec.structs import astuple
from torch import Tensor

from ...kernels.draw import SamplerState
from ...kernels.progress import Progress
from ..messages import Entry, Join
from .staging import pinned_for


class SlotState:
    def __init__(self, num_slots: int, max_blocks: int, max_positions: int, device: torch.device) -> None:
        def filled(value: float, dtype: torch.dtype) -> Tensor:
            return torch.full((num_slots + 1,), value, dtype=dtype, device=device)

        # Padding rows belong to one more slot, whose every position is dead.
        self.padding_slot = num_slots
        self.block_table = torch.zeros((num_slots + 1, max_blocks), dtype=torch.int32, device=device)
        self.progress = Progress(filled(0, torch.int32), filled(0, torch.int32), filled(-1, torch.int32))
        self.sampler = SamplerState(
            seed=filled(0, torch.int64),
            temperature=filled(0, torch.float32),
            log_min_p=filled(-math.inf, torch.float32),
            top_k=filled(0, torch.int32),
            top_p=filled(1, torch.float32),
        )
        self._num_blocks = [0] * num_slots
        self._max_positions = max_positions
        self._device = device

    def apply(self, joins: Sequence[Join], entries: Sequence[Entry]) -> None:
        """Takes in a plan's new requests and new blocks."""
        if joins:
            slots = self._upload([join.slot for join in joins], torch.int64)
            # A request's last token is drawn but never fed.
            finals = [min(join.max_len - 1, self._max_positions) - 1 for join in joins]
            settings = zip(*(astuple(join.sampling) for join in joins), strict=True)
            for field, values in ((self.progress.final_position, finals), *zip(self.sampler, settings, strict=True)):
                field.index_copy_(0, slots, self._upload(values, field.dtype))
            for join in joins:
                self._num_blocks[join.slot] = 0

        places: list[int] = []
        blocks: list[int] = []
        for entry in entries:
            if entry.new_blocks:
                first = entry.slot * self.block_table.shape[1] + self._num_blocks[entry.slot]
                places += range(first, first + len(entry.new_blocks))
                blocks += entry.new_blocks
                self._num_blocks[entry.slot] += len(entry.new_blocks)
        if blocks:
            self.block_table.view(-1).index_copy_(
                0, self._upload(places, torch.int64), self._upload(blocks, torch.int32)
            )

    def _upload(self, values: Sequence[float], dtype: torch.dtype) -> Tensor:
        return pinned_for(self._device, torch.tensor(values, dtype=dtype)).to(self._device, non_blocking=True)

"""Each request's blocks and progress on the device."""

from collections.abc import Sequence

import numpy as np
import torch

from ...kernels.progress import RECENT_TOKENS, Progress
from ..messages import Entry, Join
from .staging import SlotColumns, pinned_for, to_device


class SlotState:
    def __init__(
        self, num_slots: int, max_blocks: int, max_positions: int, device: torch.device, head_depth: int = 0
    ) -> None:
        # Padding rows belong to one more slot, whose every position is dead.
        self.padding_slot = num_slots
        self.block_table = torch.zeros((num_slots + 1, max_blocks), dtype=torch.int32, device=device)
        self._columns = SlotColumns((0, 0, -1, 0, 0), num_slots + 1, torch.int32, device)
        recent = torch.zeros((num_slots + 1, RECENT_TOKENS.value), dtype=torch.int32, device=device)
        drafts = torch.zeros((num_slots + 1, 1 + head_depth), dtype=torch.int32, device=device)
        self.progress = Progress._make((*self._columns.columns, drafts, recent))
        self._num_blocks = [0] * num_slots
        self._max_positions = max_positions
        self._device = device

    def apply(self, joins: Sequence[Join], entries: Sequence[Entry]) -> None:
        if joins:
            self._join(joins)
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
                0, to_device(places, torch.int64, self._device), to_device(blocks, torch.int32, self._device)
            )

    def _join(self, joins: Sequence[Join]) -> None:
        slots = to_device([join.slot for join in joins], torch.int64, self._device)
        # A request's last token is drawn but never fed.
        finals = [min(join.max_len - 1, self._max_positions) - 1 for join in joins]
        pairs = zip(joins, finals, strict=True)
        self._columns.set(slots, [(0, 0, final, len(join.token_ids), join.num_cached) for join, final in pairs])
        size = RECENT_TOKENS.value
        recent = np.full((len(joins), size), -2, dtype=np.int32)  # neither a token nor a marker's padding
        for line, join in zip(recent, joins, strict=True):
            length = len(join.token_ids)
            line[np.arange(max(0, length - size), length) % size] = join.token_ids[-size:]
            self._num_blocks[join.slot] = 0
        staged = pinned_for(self._device, torch.from_numpy(recent))
        self.progress.recent.index_copy_(0, slots, staged.to(self._device, non_blocking=True))

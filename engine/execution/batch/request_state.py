"""The persistent batch: each running request's block table and progress, on the device."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch

from ....kernels.inputs.progress import RECENT_TOKENS, Progress
from ....kernels.sampling.limits import ON_DEVICE
from ....models.cache_layout import TableView
from ...messages import NewRequest, PlanEntry
from .inputs import RequestColumns, aligned, pinned_for, to_device


class RequestState:
    def __init__(
        self,
        num_requests: int,
        max_blocks: int,
        max_positions: int,
        device: torch.device,
        head_depth: int = 0,
        views: Sequence[TableView] = (TableView(0, 1),),
    ) -> None:
        # Padding rows belong to one extra request index, whose rows are all dead.
        self.padding_index, num_tables = num_requests, len(views)
        self._views = views
        self._tables = torch.zeros(
            (num_tables, aligned(num_requests + 1), max_blocks), dtype=torch.int32, device=device
        )
        self.block_table, self.other_tables = self._tables[0], self._tables[1:]
        self._columns = RequestColumns((0, 0, -1, 0, 0), num_requests + 1, torch.int32, device)
        recent = torch.zeros((num_requests + 1, RECENT_TOKENS.value), dtype=torch.int32, device=device)
        drafts = torch.zeros((num_requests + 1, 1 + head_depth), dtype=torch.int32, device=device)
        self.progress = Progress._make((*self._columns.columns, drafts, recent))
        # A row for each request: its last token, that token's position and the final position.
        self.positions = self._columns.table[:3, : len(drafts)].T
        self._num_blocks = [[0] * num_tables for _ in range(num_requests)]
        self._max_positions = max_positions
        self._device = device

    def apply(self, new_requests: Sequence[NewRequest], entries: Sequence[PlanEntry]) -> None:
        if new_requests:
            self._add_requests(new_requests)
        places: list[int] = []
        blocks: list[int] = []
        _, num_lines, width = self._tables.shape
        for entry in entries:
            for table, (source, factor) in enumerate(self._views) if entry.new_blocks else ():
                new_blocks = entry.new_blocks[source]
                new_blocks = new_blocks if factor == 1 else [block * factor for block in new_blocks]
                counts = self._num_blocks[entry.request_index]
                first = (table * num_lines + entry.request_index) * width + counts[table]
                places += range(first, first + len(new_blocks))
                blocks += new_blocks
                counts[table] += len(new_blocks)
        if blocks:
            # torch converts a long list several times more slowly than `array` does.
            staged = pinned_for(self._device, torch.frombuffer(array("L", places + blocks), dtype=torch.int64))
            indices, values = staged.to(self._device, non_blocking=True).view(2, -1)
            self._tables.view(-1).index_copy_(0, indices, values.int())

    def overwrite_first_drafts(self, entries: Sequence[PlanEntry], drafts: list[list[int]]) -> list[list[int]]:
        """Puts tokens that come before ON_DEVICE among a head's own drafts. Returns `drafts` with ON_DEVICE for them.

        A pass needs a request's dead rows to come last, and the head may have made fewer drafts than these.
        """
        places: list[int] = []
        values: list[int] = []
        table, planned = self.progress.drafts, []
        for entry, tokens in zip(entries, drafts, strict=True):
            count = tokens.index(ON_DEVICE) if ON_DEVICE in tokens else 0
            first = entry.request_index * table.shape[1]
            places += range(first, first + 1 + count) if count else ()
            values += [count, *tokens[:count]] if count else ()
            planned.append([ON_DEVICE] * len(tokens) if count else tokens)
        if places:
            (indices, new), counts = to_device([places, values], torch.int64, self._device), table[:, 0].clone()
            table.view(-1).index_copy_(0, indices, new.int())
            table[:, 0].clamp_(min=counts)
        return planned

    def _add_requests(self, new_requests: Sequence[NewRequest]) -> None:
        request_indices = to_device(
            [new_request.request_index for new_request in new_requests], torch.int64, self._device
        )
        # A request's final token is sampled, but is never an input.
        finals = [min(new_request.max_len - 1, self._max_positions) - 1 for new_request in new_requests]
        pairs = zip(new_requests, finals, strict=True)
        self._columns.set(
            request_indices,
            [(0, 0, final, len(new_request.token_ids), new_request.num_cached) for new_request, final in pairs],
        )
        size = RECENT_TOKENS.value
        recent = np.full((len(new_requests), size), -2, dtype=np.int32)  # neither a token nor a marker's padding
        for line, new_request in zip(recent, new_requests, strict=True):
            length = len(new_request.token_ids)
            line[np.arange(max(0, length - size), length) % size] = new_request.token_ids[-size:]
            self._num_blocks[new_request.request_index] = [0] * len(self._tables)
        staged = pinned_for(self._device, torch.from_numpy(recent))
        self.progress.recent.index_copy_(0, request_indices, staged.to(self._device, non_blocking=True))

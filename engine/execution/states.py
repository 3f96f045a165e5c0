"""The recurrent layers' state for each request slot."""

from collections.abc import Sequence

import torch

from ...kernels.paged import StateRuns
from ...kernels.progress import LocatedRows, PlannedRows
from ...kernels.state_runs import find_runs
from ...models.cache import new_states
from ...models.spec import ModelSpec
from .staging import DeviceTable, Feed, stage_requests


class RecurrentStates:
    def __init__(self, spec: ModelSpec, num_slots: int, lag: int, dtype: torch.dtype, device: torch.device) -> None:
        """`lag` is the most rows that a decoding request has."""
        self.layers, self._lag = new_states(spec, num_slots, lag, dtype, device), lag
        self._bases = torch.zeros(num_slots, dtype=torch.int32, device=device)
        self._table = DeviceTable(2, num_slots, device)

    def stage(self, feeds: Sequence[Feed], num_rows: int, is_graph: bool) -> None:
        """A graph has room for as many requests as could be in it."""
        self.has_prompts = not is_graph and any(len(feed.token_ids) > self._lag for feed in feeds)
        self._size = min(len(self._bases), num_rows if is_graph else max(1, len(feeds)))
        self._table.upload(stage_requests(feeds[: self._size], self._size))

    def find_runs(self, planned: PlannedRows, located: LocatedRows) -> StateRuns:
        first_rows, counts = self._table.fields(self._size)
        return find_runs(first_rows, counts, planned, located, self._bases, self._lag)

"""The recurrent layers' state for each request."""

from collections.abc import Sequence

import torch

from ....kernels.attention.metadata import StateRuns
from ....kernels.inputs.progress import ModelInputs, PlannedRows
from ....kernels.recurrent.state_runs import find_runs
from ....models.cache import new_states
from ....models.spec import ModelSpec
from .inputs import DeviceTable, RequestInput, stage_requests


class RecurrentStates:
    def __init__(self, spec: ModelSpec, num_requests: int, lag: int, dtype: torch.dtype, device: torch.device) -> None:
        """`lag` is the most rows that a decoding request has."""
        self.layers, self._lag = new_states(spec, num_requests, lag, dtype, device), lag
        self._bases = torch.zeros(num_requests, dtype=torch.int32, device=device)
        self._table = DeviceTable(2, num_requests, device)

    def stage(self, inputs: Sequence[RequestInput], num_rows: int, is_graph: bool) -> None:
        """A graph's table is sized for the most requests that it could hold."""
        self._size = min(len(self._bases), num_rows if is_graph else max(1, len(inputs)))
        self._table.upload(stage_requests(inputs[: self._size], self._size))

    def find_runs(self, planned: PlannedRows, model_inputs: ModelInputs) -> StateRuns:
        first_rows, counts = self._table.fields(self._size)
        return find_runs(first_rows, counts, planned, model_inputs, self._bases, self._lag)

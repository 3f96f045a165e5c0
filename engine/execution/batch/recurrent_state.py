"""The recurrent layers' state for each request, and its copies in blocks of the KV pool."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ....kernels.attention.metadata import LayerState, StateRuns
from ....kernels.inputs.progress import ModelInputs, PlannedRows
from ....kernels.recurrent.state_runs import PlannedRuns, find_runs
from ....models.cache import Cache, new_states
from ....models.spec import ModelSpec
from ...config.cache import CacheConfig
from .inputs import DeviceTable, RequestInput, stage_requests, to_device


class RecurrentStates:
    def __init__(self, spec: ModelSpec, num_requests: int, lag: int, dtype: torch.dtype, device: torch.device) -> None:
        """`lag` is the most rows that a decoding request has."""
        self.whole, self._lag = new_states(spec, num_requests, lag, dtype, device), lag
        self.layers = list(map(LayerState, *self.whole))
        self.bases = torch.zeros(num_requests, dtype=torch.int32, device=device)
        self._table = DeviceTable(len(PlannedRuns._fields), num_requests, device)

    def stage(self, inputs: Sequence[RequestInput], num_rows: int, is_graph: bool) -> None:
        """A graph's table is sized for the most requests that it could hold."""
        self._size = min(len(self.bases), num_rows if is_graph else max(1, len(inputs)))
        self._table.upload(stage_requests(inputs[: self._size], self._size, self._lag))

    def find_runs(self, planned: PlannedRows, model_inputs: ModelInputs, first_uncached: Tensor) -> StateRuns:
        runs = PlannedRuns(*self._table.fields(self._size))
        return find_runs(self.bases, runs, planned, model_inputs, first_uncached)


class StateCopier:
    """A saved state is the matrices and then the convolution's last inputs, as raw bytes in keys' and values' slots.

    That does not depend on the draft depth or the block size, so it can go to another engine.
    """

    def __init__(self, config: CacheConfig, spec: ModelSpec, states: RecurrentStates, cache: Cache) -> None:
        assert spec.recurrent is not None
        self._config, self._states, self._num_inputs = config, states, spec.recurrent.num_taps - 1
        matrices, ring, _ = states.whole
        self._offsets = torch.arange(config.block_size, device=ring.device)
        # As integers, so that every bit pattern survives.
        shapes = [each[:, :1].view(torch.int32).expand(-1, config.state_slots, -1, -1) for each in cache.tensors[:2]]
        packed = torch.zeros(sum(each.numel() for each in shapes), dtype=torch.int32, device=ring.device)
        self._for_pools = list(map(Tensor.view_as, packed.split([each.numel() for each in shapes]), shapes))
        own_matrices, own_inputs = matrices[:, 0], ring[:, 0, : self._num_inputs]
        self._matrices = packed[: own_matrices.numel()].view(torch.float32).view_as(own_matrices)
        self._inputs = packed[own_matrices.numel() :].view(ring.dtype)[: own_inputs.numel()].view_as(own_inputs)

    def _places(self, position: int, blocks: list[int]) -> tuple[Tensor, Tensor]:
        """The pool's slots, and the ring buffer's lines for the inputs before `position`."""
        kept = self._states.whole.conv_inputs.shape[2]
        lines = [each % kept for each in range(position - self._num_inputs, position)]
        on_device = to_device([*blocks, *lines], torch.int64, self._offsets.device)
        slots = on_device[: len(blocks), None] * self._config.block_size + self._offsets
        return slots.flatten()[: self._config.state_slots], on_device[len(blocks) :]

    def save(self, request_index: int, position: int, blocks: list[int], cache: Cache) -> None:
        """After a chunk that ended at `position`, and did not sample."""
        (slots, lines), (matrices, ring, _) = self._places(position, blocks), self._states.whole
        self._matrices.copy_(matrices[:, request_index])
        self._inputs.copy_(ring[:, request_index, lines])
        for pool, packed in zip(cache.tensors, self._for_pools, strict=False):
            pool.view(torch.int32).index_copy_(1, slots, packed)

    def restore(self, request_index: int, position: int, blocks: list[int], cache: Cache) -> None:
        (slots, lines), (matrices, ring, _) = self._places(position, blocks), self._states.whole
        for pool, packed in zip(cache.tensors, self._for_pools, strict=False):
            torch.index_select(pool.view(torch.int32), 1, slots, out=packed)
        matrices[:, request_index].copy_(self._matrices)
        ring[:, request_index].index_copy_(1, lines, self._inputs)
        self._states.bases[request_index].fill_(position)

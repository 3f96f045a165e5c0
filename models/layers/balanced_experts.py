"""Routed experts under EPLB. A rank has slots, and a table on the device says which expert each one holds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.moe.expert_gemv import SharedExpert
from ...kernels.moe.expert_slots import SlotTable, to_slots
from ...kernels.moe.routing import Routing, list_pairs
from ..errors import StartupError
from ..spec import ExpertSpec
from ..weights.checkpoint import Weights
from .experts import LoadedExperts, RoutedExperts


class StagedExperts(NamedTuple):
    placement: list[int]
    table: tuple[Tensor, Tensor]  # its `slots` and `starts`
    by_slot: dict[int, LoadedExperts]  # this rank's new ones


def _forms(loaded: LoadedExperts) -> list[Any]:
    return [(each.dtype, each.shape[1:]) for each in loaded.tensors]


class BalancedExperts(RoutedExperts):
    """A moved expert is read from the checkpoint, so a move needs no collective, and no rank that may be gone."""

    def __init__(self, weights: Weights, prefix: str, spec: ExpertSpec, width: int) -> None:
        super().__init__(weights, prefix, spec, width)
        shard, self._weights, self._count = weights.parallel.shard, weights, spec.count
        self.placement = shard.placement(spec.count)
        self.table = SlotTable(*self._table_of(self.placement), torch.zeros(spec.count, device=weights.device).long())
        # A DP group's TP ranks hold the same rows, and must send each to the same copy.
        self._first_turn = shard.ep_rank // shard.tp_size
        layers = weights.parallel.balanced_layers
        layers[f"{shard.pp_rank}/{len(layers)}"] = self

    def _table_of(self, placement: list[int]) -> tuple[Tensor, Tensor]:
        slots, counts = np.argsort(placement, kind="stable"), np.bincount(placement, minlength=self._count)
        assert len(counts) == self._count and counts.all()
        ints = {"dtype": torch.int32, "device": self._weights.device}
        return torch.tensor(slots, **ints), torch.tensor([0, *counts.cumsum()], **ints)  # type: ignore[arg-type]

    def listed(self, num_rows: int) -> range:
        return range(0)

    def __call__(self, hidden: Tensor, routing: Routing, ep_rows: int, shared: SharedExpert | None = None) -> Tensor:
        slots, listed = to_slots(routing.topk_ids, self.table, self._first_turn), super().listed(len(hidden))
        routing = list_pairs(slots, routing.weights, listed) if listed else routing._replace(topk_ids=slots)
        return super().__call__(hidden, routing, ep_rows, shared)

    def _new_slots(self, placement: list[int]) -> list[int]:
        return [slot for slot in self._local if placement[slot] != self.placement[slot]]

    def _read(self, expert: int) -> LoadedExperts:
        # The context closes the files again.
        with self._weights.reading_ahead(()):
            loaded = self._load(self._weights, [expert])
        if _forms(loaded) != _forms(self._loaded):
            raise StartupError(f"expert {expert} is quantized unlike this rank's, so it cannot take the place of one.")
        return loaded

    def stage(self, placement: list[int]) -> StagedExperts:
        """It may run in another thread, beside the steps."""
        by_slot = {slot: self._read(placement[slot]) for slot in self._new_slots(placement)}
        return StagedExperts(placement, self._table_of(placement), by_slot)

    def install(self, staged: StagedExperts) -> None:
        """Call it between two steps. Every tensor keeps the address that the CUDA graphs have captured."""
        for slot, loaded in staged.by_slot.items():
            self._loaded.put(slot - self._local.start, loaded)
        for live, new in zip(self.table, staged.table, strict=False):
            live.copy_(new)
        self.placement = staged.placement

    def move_now(self, wanted: Sequence[int]) -> None:
        """Between two epochs, which may differ in their EP size. It holds only one expert twice, however many move."""
        shard = self._parallel.shard
        placement = shard.placement(self._count, wanted)
        self._by_rank = tuple(shard.slots(self._count, rank) for rank in range(shard.ep_size))
        for slot in self._new_slots(placement):
            self._loaded.put(slot - self._local.start, self._read(placement[slot]))
        self.table, self.placement = SlotTable(*self._table_of(placement), self.table.loads), placement

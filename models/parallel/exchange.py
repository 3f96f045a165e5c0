"""The interface of DP+EP's dispatch and combine, and its default back end."""

from typing import Protocol

import torch
from torch import Tensor

from ...kernels.collectives.packed_rows import PackedRows, RowFormat
from ...kernels.linear.batch_invariant import invariant_sum
from ...kernels.moe.pair_sums import ExpertOutputs, sum_pairs
from .communicator import Communicator

# The most rows of all ranks together in one exchange. A larger pass takes several, which bounds the experts' memory.
MAX_EXCHANGED_ROWS = 8192


class ExpertExchange(Protocol):
    """All ranks send the same number of rows, which the plan sets. No size depends on the routing, or reaches the host.

    `experts` has each rank's range of experts.
    """

    def send_buffer(self, num_rows: int, form: RowFormat, device: torch.device) -> PackedRows: ...

    def dispatch(self, sent: PackedRows, experts: tuple[range, ...]) -> PackedRows:
        """Every rank's rows in turn. A row that has no expert on this rank may lack its values."""

    def combine(self, outputs: ExpertOutputs, sent: PackedRows, experts: tuple[range, ...], out: Tensor) -> None:
        """Fills `out` with the sum of all ranks' outputs, for each row that this rank sent."""


class AllGatherReduceScatter:
    """Every rank gets every row. It needs only a process group's usual collectives, so it works between hosts too."""

    def __init__(self, group: Communicator, is_invariant: bool) -> None:
        self._group, self._is_invariant = group, is_invariant

    def send_buffer(self, num_rows: int, form: RowFormat, device: torch.device) -> PackedRows:
        return PackedRows(torch.empty(num_rows, form.row_words, dtype=torch.int32, device=device), form)

    def dispatch(self, sent: PackedRows, experts: tuple[range, ...]) -> PackedRows:
        words = sent.words.new_empty(len(experts) * len(sent.words), sent.format.row_words)
        self._group.all_gather(words, sent.words)
        return sent._replace(words=words)

    def combine(self, outputs: ExpertOutputs, sent: PackedRows, experts: tuple[range, ...], out: Tensor) -> None:
        sums = sum_pairs(out.new_empty(len(outputs.pairs), out.shape[1]), outputs)
        # A ring starts each chunk at another rank, so with more than two ranks the order of a sum varies.
        if self._is_invariant and len(experts) > 2:
            parts = torch.empty_like(sums)
            self._group.all_to_all(parts, sums)
            out.copy_(invariant_sum(parts.view(1, len(experts), -1)).view_as(out))
        else:
            self._group.reduce_scatter(out, sums)

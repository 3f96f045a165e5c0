"""EP's all-to-all: dispatches rows to the ranks that hold their experts, and combines the results.

No row is dropped.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ...kernels.device_trace import TAG_WIDTH
from ...kernels.linear.batch_invariant import invariant_sum
from ...kernels.moe.routing import Routing, list_pairs
from ...kernels.trace import Operation
from ..errors import PeerLost
from ..parallel.state import ParallelState

# A rank may receive every rank's rows. Running them in parts bounds the experts' activations.
_MAX_ROWS_AT_ONCE = 8192


class ExpertAllToAll:
    def __init__(
        self, parallel: ParallelState, num_experts: int, experts: Callable[[Tensor, Routing], Tensor], like: Tensor
    ) -> None:
        """`experts` runs this rank's experts. `like` is any tensor on their device."""
        self._parallel, self._experts, self._size = parallel, experts, parallel.shard.ep_size
        self._own = parallel.shard.experts(num_experts)
        parts = [parallel.shard.experts(num_experts, rank) for rank in range(self._size)]
        owners = [rank for rank, part in enumerate(parts) for _ in range(part.start, part.stop)]
        # An id past the last expert belongs to no rank.
        self._owners = torch.tensor([*owners, self._size], device=like.device)

    def __call__(self, hidden: Tensor, routing: Routing, is_padded: bool) -> Tensor:
        # Packed as int32 words, so that one collective carries the states, the expert ids and the weights.
        fields = [hidden.view(torch.int32), routing.topk_ids, routing.weights.view(torch.int32)]
        return self._padded(hidden, fields) if is_padded else self._counted(hidden, fields)

    def _padded(self, hidden: Tensor, fields: list[Tensor]) -> Tensor:
        """Sends every row to every rank, so that no size depends on the routing."""
        parallel, rows = self._parallel, len(hidden)
        sent = torch.cat([field.expand(self._size, rows, -1) for field in (parallel.trace.tag, *fields)], dim=2)
        received = parallel.exchange(Operation.DISPATCH, sent.flatten(0, 1))
        parallel.trace.check_tags(received[::rows])
        mixed = self._run_experts(received[:, TAG_WIDTH:], fields, hidden.dtype)
        return invariant_sum(parallel.exchange(Operation.COMBINE, mixed).view(1, self._size, -1)).view_as(hidden)

    def _counted(self, hidden: Tensor, fields: list[Tensor]) -> Tensor:
        """Sends a row only to the ranks that it needs, once to each. The host waits for the counts."""
        parallel = self._parallel
        # A rank that is not connected is profiling its memory, so it assumes the worst routing.
        is_needed = hidden.new_full((self._size + 1, len(hidden)), parallel.is_alone, dtype=torch.bool)
        is_needed = is_needed.scatter_(0, self._owners[fields[1].clamp(max=len(self._owners) - 1)].T, True)[:-1]
        own_counts = is_needed.sum(1, keepdim=True, dtype=torch.int32)
        counts = parallel.exchange(
            Operation.COUNTS, torch.cat([parallel.trace.tag.expand(self._size, -1), own_counts], 1)
        )
        parallel.trace.check_tags(counts)
        num_sent, num_received = torch.stack([own_counts[:, 0], counts[:, -1]]).tolist()
        if parallel.trace.saw_mismatch:
            raise PeerLost("an exchange paired with that of another step or pass, so its counts mean nothing")
        rows = is_needed.nonzero()[:, 1]
        received = parallel.exchange(Operation.DISPATCH, torch.cat(fields, dim=1)[rows], num_received, num_sent)
        mixed = self._run_experts(received, fields, hidden.dtype) if len(received) else hidden[:0]
        returned = parallel.exchange(Operation.COMBINE, mixed, num_sent, num_received)
        # Rank by rank, so that the order of a row's sum is fixed.
        total = torch.zeros_like(hidden, dtype=torch.float32)
        for part_rows, part in zip(rows.split(num_sent), returned.split(num_sent), strict=True):
            total.index_add_(0, part_rows, part.float())
        return total.to(hidden.dtype)

    def _run_experts(self, received: Tensor, fields: list[Tensor], dtype: torch.dtype) -> Tensor:
        parts = []
        for lines in received.split(_MAX_ROWS_AT_ONCE):
            columns = lines.split([field.shape[1] for field in fields], dim=1)
            # Copies, since a view of one row would keep an address that the kernels are not compiled for.
            hidden, topk_ids, weights = (each.clone(memory_format=torch.contiguous_format) for each in columns)
            routing = list_pairs(
                topk_ids, weights.view(torch.float32), self._own.start, self._own.stop - self._own.start
            )
            parts.append(self._experts(hidden.view(dtype), routing))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

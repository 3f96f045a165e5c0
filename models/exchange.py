"""Takes rows to the ranks that hold their experts, and the results back. No row is dropped."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels.device_trace import TAG_WIDTH
from ..kernels.ordered import ordered_sum
from ..kernels.routing import Routes, list_pairs
from ..kernels.trace import Operation
from .errors import PeerLost
from .peers import Peers

# A rank can be sent every rank's rows. Taking them in parts bounds the experts' activations.
_MOST_ROWS_AT_ONCE = 8192


class ExpertExchange:
    def __init__(self, peers: Peers, num_experts: int, mix: Callable[[Tensor, Routes], Tensor], like: Tensor) -> None:
        """`mix` runs this rank's experts, and `like` is on their device."""
        self._peers, self._mix, self._size = peers, mix, peers.shard.expert_size
        self._own = peers.shard.experts(num_experts)
        parts = [peers.shard.experts(num_experts, rank) for rank in range(self._size)]
        owners = [rank for rank, part in enumerate(parts) for _ in range(part.start, part.stop)]
        # An expert beyond the last needs no rank, and marks a spare line.
        self._owners = torch.tensor([*owners, self._size], device=like.device)

    def __call__(self, hidden: Tensor, routes: Routes) -> Tensor:
        # One line of 32-bit words for each row, so that a single collective carries all of it.
        fields = [hidden.view(torch.int32), routes.chosen, routes.weights.view(torch.int32)]
        return self._padded(hidden, fields) if self._peers.is_padded else self._counted(hidden, fields)

    def _padded(self, hidden: Tensor, fields: list[Tensor]) -> Tensor:
        """Each rank has room for all rows of each other, so no size depends on the routing."""
        peers, rows = self._peers, len(hidden)
        sent = torch.cat([field.expand(self._size, rows, -1) for field in (peers.trace.tag, *fields)], dim=2)
        received = peers.exchange(Operation.DISPATCH, sent.flatten(0, 1))
        peers.trace.check_tags(received[::rows])
        mixed = self._run_experts(received[:, TAG_WIDTH:], fields, hidden.dtype)
        return ordered_sum(peers.exchange(Operation.COMBINE, mixed).view(1, self._size, -1)).view_as(hidden)

    def _counted(self, hidden: Tensor, fields: list[Tensor]) -> Tensor:
        """A row goes only to the ranks that it needs, once to each. The host waits for the counts."""
        peers = self._peers
        # Alone, a rank is measuring its memory, and must meet the worst routing.
        is_needed = hidden.new_full((self._size + 1, len(hidden)), peers.is_alone, dtype=torch.bool)
        is_needed = is_needed.scatter_(0, self._owners[fields[1].clamp(max=len(self._owners) - 1)].T, True)[:-1]
        own_counts = is_needed.sum(1, keepdim=True, dtype=torch.int32)
        counts = peers.exchange(Operation.COUNTS, torch.cat([peers.trace.tag.expand(self._size, -1), own_counts], 1))
        peers.trace.check_tags(counts)
        num_sent, num_received = torch.stack([own_counts[:, 0], counts[:, -1]]).tolist()
        if peers.trace.saw_mismatch:
            raise PeerLost("an exchange paired with that of another step or pass, so its counts mean nothing")
        rows = is_needed.nonzero()[:, 1]
        received = peers.exchange(Operation.DISPATCH, torch.cat(fields, dim=1)[rows], num_received, num_sent)
        mixed = self._run_experts(received, fields, hidden.dtype) if len(received) else hidden[:0]
        returned = peers.exchange(Operation.COMBINE, mixed, num_sent, num_received)
        # Rank by rank, so that the order of a row's sum is fixed.
        total = torch.zeros_like(hidden, dtype=torch.float32)
        for part_rows, part in zip(rows.split(num_sent), returned.split(num_sent), strict=True):
            total.index_add_(0, part_rows, part.float())
        return total.to(hidden.dtype)

    def _run_experts(self, received: Tensor, fields: list[Tensor], dtype: torch.dtype) -> Tensor:
        parts = []
        for lines in received.split(_MOST_ROWS_AT_ONCE):
            columns = lines.split([field.shape[1] for field in fields], dim=1)
            # Copies, since a view of one row would keep an address that the kernels are not compiled for.
            hidden, chosen, weights = (each.clone(memory_format=torch.contiguous_format) for each in columns)
            routes = list_pairs(chosen, weights.view(torch.float32), self._own.start, self._own.stop - self._own.start)
            parts.append(self._mix(hidden.view(dtype), routes))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

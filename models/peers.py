"""A rank's share of a model, and its collectives with the ranks that hold the rest."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..kernels.device_trace import TAG_WIDTH, DeviceTrace
from ..kernels.ordered import ordered_sum
from ..kernels.trace import Operation
from .sharding import WHOLE, Shard
from .side_stream import SideStream


class Link(Protocol):
    """A set of ranks. Outputs hold each rank's part in turn, along the first axis."""

    def all_reduce(self, x: Tensor) -> None: ...

    def all_gather(self, out: Tensor, x: Tensor) -> None: ...

    def all_to_all(self, out: Tensor, x: Tensor, out_rows: Sequence[int], rows: Sequence[int]) -> None: ...


class _Echo:
    """Answers as if every rank had sent what this one did. So a rank can compile and measure its steps alone."""

    def all_reduce(self, x: Tensor) -> None:
        pass

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        out.view(-1, *x.shape).copy_(x)

    def all_to_all(self, out: Tensor, x: Tensor, out_rows: Sequence[int], rows: Sequence[int]) -> None:
        out.copy_(x)


class Peers:
    trace: DeviceTrace  # a target rank's

    def __init__(
        self, shard: Shard = WHOLE, pulse: Callable[[], None] = lambda: None, is_invariant: bool = False
    ) -> None:
        """`pulse` is called for each layer, to show that a long pass is alive.

        `is_invariant` asks that no sum, within this rank or among the ranks, has an order that depends on the batch.
        """
        self.shard, self.pulse, self.is_invariant = shard, pulse, is_invariant
        self.is_leader = shard.tensor_rank == 0
        self.side_stream = SideStream()
        # Set for each pass, from the plan: all ranks have the same number of rows, or else they exchange counts.
        self.is_padded = True
        self.disconnect()

    def connect(self, tensor_link: Link, expert_link: Link) -> None:
        self._tensor_link, self._expert_link = tensor_link, expert_link

    def disconnect(self) -> None:
        self.connect(_Echo(), _Echo())

    @property
    def is_alone(self) -> bool:
        return isinstance(self._expert_link, _Echo)

    def sum(self, x: Tensor) -> Tensor:
        """Over the tensor-parallel ranks. It may overwrite `x`."""
        # An all-reduce starts each part of a message at another rank. Only two terms add up alike in any order.
        if self.shard.tensor_size > 2 and self.is_invariant:
            return ordered_sum(self.gather(x).flatten(1)[None]).view_as(x)
        if self.shard.tensor_size > 1:
            self.trace.collective(Operation.ALL_REDUCE, x.nbytes)
            self._tensor_link.all_reduce(x)
        return x

    def gather(self, x: Tensor, operation: Operation = Operation.ALL_GATHER) -> Tensor:
        """Each tensor-parallel rank's `x`, along a new first axis."""
        out = x.new_empty(self.shard.tensor_size * len(x), *x.shape[1:])
        self.trace.collective(operation, x.nbytes)
        self._tensor_link.all_gather(out, x)
        return out.view(-1, *x.shape)

    def adopt_leaders(self, tokens: Tensor) -> None:
        """One rank decides, so that a tie cannot split its group. The others answer with their tags."""
        if self.shard.tensor_size > 1:
            lines = self.gather(torch.cat([self.trace.tag, tokens]), Operation.TOKENS)
            self.trace.check_tags(lines)
            if not self.is_leader:
                tokens.copy_(lines[0, TAG_WIDTH:])

    def exchange(
        self, operation: Operation, x: Tensor, out_rows: Sequence[int] = (), rows: Sequence[int] = ()
    ) -> Tensor:
        """An all-to-all among the ranks that share the experts. Without row counts, the parts are equal."""
        out = x.new_empty(sum(out_rows) if out_rows else len(x), *x.shape[1:])
        self.trace.collective(operation, x.nbytes)
        self._expert_link.all_to_all(out, x, out_rows, rows)
        return out

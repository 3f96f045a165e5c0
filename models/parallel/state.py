"""A rank's parallel state: its shard of the model, and its TP, EP and PP collectives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.device_trace import TAG_WIDTH, DeviceTrace
from ...kernels.linear.batch_invariant import invariant_sum
from ...kernels.trace import Operation
from .communicator import Communicator, EchoCommunicator, StageLink
from .exchange import AllGatherReduceScatter, ExpertExchange
from .sharding import UNSHARDED, Shard
from .side_stream import SideStream


class Backends(NamedTuple):
    tp_group: Communicator
    all_reduce: Callable[[Tensor], None]  # over the TP ranks, in place
    exchange: ExpertExchange
    previous_stage: StageLink | None = None
    next_stage: StageLink | None = None


class ParallelState:
    trace: DeviceTrace  # set on target ranks

    def __init__(
        self, shard: Shard = UNSHARDED, heartbeat: Callable[[], None] = lambda: None, is_invariant: bool = False
    ) -> None:
        """`heartbeat` is called for each layer, to show that a long pass is alive.

        With `is_invariant`, no sum within or across ranks has an order that depends on the batch.
        """
        self.shard, self.heartbeat, self.is_invariant = shard, heartbeat, is_invariant
        self.is_leader = shard.tp_rank == 0
        self.side_stream = SideStream()
        self.balanced_layers: dict[str, Any] = {}  # under EPLB, each `BalancedExperts` of the target and its head
        self.disconnect()

    def connect(self, backends: Backends) -> None:
        self._tp_group, self._all_reduce, self.exchange, self._previous_stage, self._next_stage = backends

    def disconnect(self) -> None:
        echo = EchoCommunicator()
        self.connect(Backends(echo, echo.all_reduce, AllGatherReduceScatter(echo, self.is_invariant)))

    def sum(self, x: Tensor) -> Tensor:
        """Sums over the TP ranks. It may overwrite `x`."""
        # A ring all-reduce starts each chunk at another rank, so with more than two ranks the order varies.
        if self.shard.tp_size > 2 and self.is_invariant:
            return invariant_sum(self.gather(x).flatten(1)[None]).view_as(x)
        if self.shard.tp_size > 1:
            self.trace.collective(Operation.ALL_REDUCE, x.nbytes)
            self._all_reduce(x)
        return x

    def gather(self, x: Tensor, operation: Operation = Operation.ALL_GATHER) -> Tensor:
        """Each TP rank's `x`, along a new first axis."""
        out = x.new_empty(self.shard.tp_size * len(x), *x.shape[1:])
        self.trace.collective(operation, x.nbytes)
        self._tp_group.all_gather(out, x)
        return out.view(-1, *x.shape)

    def broadcast_tokens(self, tokens: Tensor) -> None:
        """Gives every TP rank the tokens of rank 0, so that a tie cannot split them. It also checks their tags."""
        if self.shard.tp_size > 1:
            lines = self.gather(torch.cat([self.trace.tag, tokens]), Operation.TOKENS)
            self.trace.check_tags(lines)
            if not self.is_leader:
                tokens.copy_(lines[0, TAG_WIDTH:])

    def send_states(self, packet: Tensor) -> None:
        """To the next stage. `packet` is bytes, and begins with room for a tag."""
        if self._next_stage:
            self.trace.write_tag(_tag_of(packet))
            self.trace.collective(Operation.SEND, packet.nbytes)
            self._next_stage.send(packet)

    def receive_states(self, packet: Tensor) -> None:
        if self._previous_stage:
            self.trace.collective(Operation.RECEIVE, packet.nbytes)
            self._previous_stage.receive(packet)
            self.trace.check_tags(_tag_of(packet)[None])


def _tag_of(packet: Tensor) -> Tensor:
    return packet[: 4 * TAG_WIDTH].view(torch.int32)

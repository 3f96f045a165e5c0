"""The part in transfers of a role that holds a KV cache. Nothing here waits, so no step does."""

import time
from collections.abc import Mapping

import torch
from torch import Tensor

from ..config.timeouts import ready_timeout_s
from ..layout import TRANSFER
from ..messages import Message
from ..role import Role
from .agent import Agent
from .chunks import cells_of, cut
from .orders import Abandon, Fence, Fenced, Read, ReadEnded, ReadFrom
from .protocol import DRAFTER_POOLS

_BUSY_TICK_S = 0.001


class Holder:
    def __init__(self, role: Role, tensors: Mapping[str, tuple[Tensor, int]]) -> None:
        """For one epoch. Takes each pool's tensor, and its first head."""
        self._role, self._tensors, self._idle_tick_s = role, tensors, role.idle_tick_s
        self._agent = Agent(role.config.transfer, tensors)
        self._patience_s = ready_timeout_s()
        self._early: list[tuple[int, Fence | Read]] = []  # each with the steps that must end first
        self._on_device: list[tuple[torch.cuda.Event | None, Fence | Read]] = []
        self._reading: set[str] = set()

    def receive(self, message: Message) -> None:
        if isinstance(message, Fence):
            self._early.append((message.after_steps, message))
        elif isinstance(message, Read):
            self._reading.add(message.pull.request_id)
            self._early.append((message.pull.after_steps, message))
        elif isinstance(message, Abandon) and message.request_id in self._reading:
            self._agent.abandon(message.request_id)
            self._reading.remove(message.request_id)
        elif isinstance(message, ReadFrom):
            self._agent.expect_readers(message.is_read_from)

    def tick(self, num_steps: int) -> None:
        """Takes the number of steps that the role has launched whole."""
        if self._agent.ended.done() or time.monotonic() - self._agent.last_turn_s > self._patience_s:
            cause = self._agent.ended.exception() if self._agent.ended.done() else "it is stuck"
            raise RuntimeError(f"the KV agent has failed: {cause!r}")
        if due := [order for after_steps, order in self._early if after_steps <= num_steps]:
            self._early = [each for each in self._early if each[0] > num_steps]
            event = torch.cuda.current_stream().record_event() if self._role.config.device == "cuda" else None
            self._on_device += [(event, order) for order in due]
        while self._on_device and ((event := self._on_device[0][0]) is None or event.query()):
            self._obey(self._on_device.pop(0)[1])
        while self._agent.outcomes:
            self._report(*self._agent.outcomes.popleft())
        self._role.idle_tick_s = _BUSY_TICK_S if self._on_device or self._reading else self._idle_tick_s

    def _obey(self, order: Fence | Read) -> None:
        role = self._role
        if isinstance(order, Fence):
            role.send(role.colleague(TRANSFER), Fenced(role.epoch, order.lease_id, role.seat, self._agent.card))
        elif order.pull.request_id in self._reading:
            self._read(order)
        else:
            self._report(order.pull.request_id, 0, "it was abandoned")

    def _read(self, order: Read) -> None:
        config, positions = self._role.config, range(order.pull.start, order.pull.end)
        source_cells = cells_of(order.source_blocks, order.source_block_size, positions)
        cells = cells_of(order.pull.blocks, config.options.block_size, positions)
        pools = dict(self._agent.pools)
        for name in [] if order.moves_drafter else pools.keys() & DRAFTER_POOLS:
            # The drafter then knows nothing of the prompt, which costs only acceptance.
            tensor = self._tensors[name][0]
            tensor.index_fill_(1, torch.from_numpy(cells).to(tensor.device, non_blocking=True), 0)
            del pools[name]
        rank = config.layout.rank(self._role.seat)
        self._agent.begin(order.pull.request_id, cut(pools, rank, order.cards, source_cells, cells, self._agent.limits))

    def _report(self, request_id: str, size_bytes: int, failure: str) -> None:
        role = self._role
        self._reading.discard(request_id)
        role.send(role.colleague(TRANSFER), ReadEnded(role.epoch, request_id, role.seat, size_bytes, failure))

    def close(self) -> None:
        self._agent.close()
        self._role.idle_tick_s = self._idle_tick_s

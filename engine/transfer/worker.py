"""The worker side of KV transfer, in each role that has a KV cache. It never blocks, so no step waits for it."""

import time
from collections.abc import Mapping
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ..config.parallel import TRANSFER
from ..config.timeouts import ready_timeout_s
from ..messages import Message
from ..role import Role
from .agent import TransferAgent
from .by_layer import Side, read_by_layer
from .chunks import extent_slots, split_into_chunks
from .messages import AbandonFetch, Fence, Fenced, ReadBlocks, ReadEnded, ReadersActive
from .protocol import DRAFTER_POOLS, AgentMetadata, Extent, Pool

_BUSY_TICK_S = 0.001


class TransferWorker:
    def __init__(self, role: Role, tensors: Mapping[str, tuple[Tensor, int]]) -> None:
        """For one epoch. Takes each pool's tensor and its first KV head."""
        self._role, self._tensors, self._idle_tick_s = role, tensors, role.idle_tick_s
        self._agent = TransferAgent(role.config.transfer, tensors)
        self._wait_budget_s = ready_timeout_s()
        self._early: list[tuple[int, Fence | ReadBlocks]] = []  # each with the steps that must end first
        self._on_device: list[tuple[torch.cuda.Event | None, Fence | ReadBlocks]] = []
        self._reading: set[str] = set()

    def receive(self, message: Message) -> None:
        if isinstance(message, Fence):
            self._early.append((message.after_steps, message))
        elif isinstance(message, ReadBlocks):
            self._reading.add(message.pull.request_id)
            self._early.append((message.pull.after_steps, message))
        elif isinstance(message, AbandonFetch) and message.request_id in self._reading:
            self._agent.abandon(message.request_id)
            self._reading.remove(message.request_id)
        elif isinstance(message, ReadersActive):
            self._agent.expect_readers(message.is_read_from)

    def tick(self, num_steps: int) -> None:
        """`num_steps` is the number of steps that the role has fully launched."""
        if self._agent.ended.done() or time.monotonic() - self._agent.last_turn_s > self._wait_budget_s:
            cause = self._agent.ended.exception() if self._agent.ended.done() else "it is stuck"
            raise RuntimeError(f"the KV agent has failed: {cause!r}")
        if due := [command for after_steps, command in self._early if after_steps <= num_steps]:
            self._early = [each for each in self._early if each[0] > num_steps]
            event = torch.cuda.current_stream().record_event() if self._role.config.device == "cuda" else None
            self._on_device += [(event, command) for command in due]
        while self._on_device and ((event := self._on_device[0][0]) is None or event.query()):
            self._execute(self._on_device.pop(0)[1])
        while self._agent.outcomes:
            self._report(*self._agent.outcomes.popleft())
        self._role.idle_tick_s = _BUSY_TICK_S if self._on_device or self._reading else self._idle_tick_s

    def _execute(self, command: Fence | ReadBlocks) -> None:
        role = self._role
        if isinstance(command, Fence):
            role.send(
                role.group_peer(TRANSFER), Fenced(role.epoch, command.lease_id, role.actor_id, self._agent.metadata)
            )
        elif command.pull.request_id in self._reading:
            self._read(command)
        else:
            self._report(command.pull.request_id, 0, "it was abandoned")

    def _read(self, command: ReadBlocks) -> None:
        config, source, own = self._role.config, command.source, command.pull.extents
        target_pools = {name: pool for name, pool in self._agent.pools.items() if name not in DRAFTER_POOLS}
        layout, actor_id, reads = config.layout, self._role.actor_id, []
        # For the choice among the copies of a head, so without the stage.
        rank, stage = actor_id.dp_rank * layout.tp_size + actor_id.tp_rank, layout.pp_rank(actor_id)

        def read(
            pools: Mapping[str, Pool], agents: list[AgentMetadata], theirs: Extent, ours: Extent, end: int
        ) -> None:
            source_slots = extent_slots(theirs, command.source_block_size, range(ours.start, end))
            slots = extent_slots(ours, config.options.block_size, range(ours.start, end))
            reads.append(split_into_chunks(pools, rank, agents, source_slots, slots, self._agent.limits))

        if not config.target.spec.full_kv and command.source_partition == layout.pp_partition:
            for pair in zip(source.tables, own.tables, strict=True):
                read(target_pools, command.stages[stage], *pair, own.end)
        elif target_pools:
            here, limits = Side(layout.tp_size, layout.pp_partition, config.options.block_size, own), self._agent.limits
            reads.append(read_by_layer(config.target.spec, target_pools, here, stage, command, rank, limits))
        drafter_pools = {name: pool for name, pool in self._agent.pools.items() if name in DRAFTER_POOLS}
        if command.moves_drafter:
            read(drafter_pools, command.agents, source.tables[0], own.tables[0], own.end)
        elif drafter_pools:
            self._clear_drafter(
                extent_slots(own.tables[0], config.options.block_size, range(own.tables[0].start, own.end))
            )
        if own.state:
            # Ranks with the same KV head still have different parts of a state.
            peer = command.stages[stage][actor_id.tp_rank]
            read(target_pools, [peer], Extent(0, source.state), Extent(0, own.state), config.cache.state_slots)
        self._agent.begin(command.pull.request_id, chain.from_iterable(reads))

    def _clear_drafter(self, slots: np.ndarray) -> None:
        """The drafter then knows nothing of the prompt, which only lowers acceptance."""
        for name in self._tensors.keys() & DRAFTER_POOLS:
            tensor = self._tensors[name][0]
            tensor.index_fill_(1, torch.from_numpy(slots).to(tensor.device, non_blocking=True), 0)

    def _report(self, request_id: str, size_bytes: int, failure: str) -> None:
        role = self._role
        self._reading.discard(request_id)
        role.send(role.group_peer(TRANSFER), ReadEnded(role.epoch, request_id, role.actor_id, size_bytes, failure))

    def close(self) -> None:
        self._agent.close()
        self._role.idle_tick_s = self._idle_tick_s

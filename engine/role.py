"""The base class of the roles. A role is hosted by a Ray actor, or by `LocalEngine`."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from prometheus_client import CollectorRegistry

from .balancing.expert_map import ExpertMap
from .config.engine_config import EngineConfig
from .config.parallel import ActorId
from .messages import Message
from .supervision.board import StatusBoard

# How long a host waits between ticks while a role waits for its device.
DEVICE_POLL_S = 50e-6


class RoleContext(NamedTuple):
    """What a role gets from its host."""

    actor_id: ActorId
    send: Callable[[ActorId | str, Message], None]  # to another role, or to a client's address
    board: StatusBoard
    clock: Callable[[], float] = time.monotonic


class Epoch(NamedTuple):
    """The time from a lockstep group's start or rebuild to its next rebuild."""

    number: int
    num_blocks: int
    rendezvous_folder: str = ""  # where the ranks of one host find each other
    rendezvous_address: tuple[str, int] | None = None  # the same for ranks on several hosts
    head_version: int = 0  # of the trained head, which every rank has staged
    expert_map: ExpertMap = ExpertMap()  # under EPLB
    dp_size: int = 0  # if given, it replaces that of the roles' configs


class MemoryFootprint(NamedTuple):
    """The device memory that a role needs."""

    fixed_bytes: int  # weights, the activations of the largest step, CUDA graphs and the collectives' buffers
    block_bytes: int
    free_bytes: int  # on the device, with this role loaded
    total_bytes: int
    device: str  # equal for roles on one host that use the same memory

    def with_more(self, size_bytes: int) -> "MemoryFootprint":
        return self._replace(fixed_bytes=self.fixed_bytes + size_bytes, free_bytes=self.free_bytes - size_bytes)


class Role(ABC):
    """A host calls `load` once. Each epoch is `start`, then `deliver` and `tick`, then `stop`, all from one thread."""

    # A role is ticked this often without messages too, so that it notices deadlines and shows that it is alive.
    idle_tick_s = 0.2

    def __init__(self, config: EngineConfig, context: RoleContext) -> None:
        self.config = config
        self.actor_id, self.send, self.board, self.clock = context
        self.registry = CollectorRegistry()
        self.epoch = -1

    def group_peer(self, role: str) -> ActorId:
        """That role in the same DP group. For the target, it is TP rank 0."""
        return ActorId(role, self.actor_id.dp_rank)

    def load(self) -> MemoryFootprint | None:
        return None

    def connect(self, epoch: Epoch) -> int:
        """Joins the epoch's other ranks, if `start` is not to do it. Returns the device memory that this took."""
        return 0

    def start(self, epoch: Epoch) -> None:
        """Forgets every request, and keeps what was loaded."""
        self.epoch, self.config = epoch.number, self.config.with_dp_size(epoch.dp_size or self.config.layout.dp_size)

    def interrupt(self) -> None:  # noqa: B027
        """Called from another thread before `stop`, to end a wait for other ranks."""

    def stop(self) -> None:  # noqa: B027
        pass

    def deliver(self, message: Message) -> None:
        if message.epoch == self.epoch:
            self.receive(message)

    @abstractmethod
    def receive(self, message: Message) -> None: ...

    @abstractmethod
    def tick(self) -> bool:
        """Does the work that is ready. True asks for another tick soon, even if no message comes."""

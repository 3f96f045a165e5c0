"""What a host needs from a role. Only ranks wait for each other, so one thread can host an engine of one rank."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from prometheus_client import CollectorRegistry

from .config.resolved import EngineConfig
from .layout import Seat
from .messages import Message
from .supervision.board import Board

# How long a host waits between ticks while a role waits for its device.
DEVICE_POLL_S = 50e-6


class Post(NamedTuple):
    """What a host gives a role."""

    seat: Seat
    send: Callable[[Seat | str, Message], None]  # to another role, or to a client's address
    board: Board
    clock: Callable[[], float] = time.monotonic


class Epoch(NamedTuple):
    """One life of an engine, from a start or a rebuild to the next."""

    number: int
    num_blocks: int
    meeting_folder: str = ""  # where the ranks of one host find each other
    meeting_address: tuple[str, int] | None = None  # and those of several hosts


class Footprint(NamedTuple):
    """The device memory that a role needs."""

    fixed_bytes: int  # weights, and the activations of the largest step
    block_bytes: int
    free_bytes: int  # on the device, with this role loaded
    total_bytes: int
    device: str  # equal for the roles of a host that draw on the same memory


class Role(ABC):
    """A host calls `load` once. Each epoch is `start`, then `deliver` and `tick`, then `stop`, all from one thread."""

    # A role is ticked this often even without mail, to notice its deadlines and to show that it lives.
    idle_tick_s = 0.2

    def __init__(self, config: EngineConfig, post: Post) -> None:
        self.config = config
        self.seat, self.send, self.board, self.clock = post
        self.registry = CollectorRegistry()
        self.epoch = -1

    def colleague(self, role: str) -> Seat:
        """In the same group. For the target, its leader."""
        return Seat(role, self.seat.group)

    def load(self) -> Footprint | None:
        return None

    def start(self, epoch: Epoch) -> None:
        """Forgets every request, and keeps what was loaded."""
        self.epoch = epoch.number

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

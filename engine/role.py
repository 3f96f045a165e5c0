"""What a host needs from a role. Roles never block on each other, so one thread can host them all."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from prometheus_client import CollectorRegistry

from .config.resolved import EngineConfig
from .messages import Message

SCHEDULER, TARGET, DRAFT, VERIFIER = "scheduler", "target", "draft", "verifier"

# How long a host waits between ticks while a role waits for its device.
DEVICE_POLL_S = 50e-6

# Takes a role's name or a client's address.
Send = Callable[[str, Message], None]


class Footprint(NamedTuple):
    """The device memory that a role needs."""

    fixed_bytes: int  # weights, and the activations of the largest step
    block_bytes: int
    free_bytes: int  # on the device, with this role loaded
    total_bytes: int


class Role(ABC):
    """Start-up is `load`, then `allocate`. After that the host calls `deliver` and `tick` from one thread."""

    def __init__(self, config: EngineConfig, epoch: int, send: Send) -> None:
        self.config = config
        self.epoch = epoch
        self.send = send
        self.registry = CollectorRegistry()

    def load(self) -> Footprint | None:
        return None

    def allocate(self, num_blocks: int) -> None:  # noqa: B027
        pass

    def deliver(self, message: Message) -> None:
        if message.epoch == self.epoch:
            self.receive(message)

    @abstractmethod
    def receive(self, message: Message) -> None: ...

    @abstractmethod
    def tick(self) -> bool:
        """Does the work that is ready. True asks for another tick soon, even if no message comes."""

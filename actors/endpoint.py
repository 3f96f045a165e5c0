"""What an ingress learns of the engine from its owner."""

from collections.abc import Sequence
from typing import NamedTuple

from ..engine.messages import Source
from ..engine.supervision.crashes import Rulings
from .channel import Address


class Endpoint(NamedTuple):
    version: int
    replica: str = ""
    is_ready: bool = False  # false while the engine is being rebuilt
    epoch: int = -1
    schedulers: Sequence[Address] = ()  # of each data-parallel group
    num_blocks: int = 0
    rulings: Rulings = Rulings()
    side_channels: Sequence[Source] = ()  # of each group, if it gives leases


class EngineDown(RuntimeError):
    pass

"""What an ingress learns of the engine from its owner."""

from collections.abc import Sequence
from typing import NamedTuple

from ..engine.supervision.crashes import Rulings
from .channel import Address


class Endpoint(NamedTuple):
    version: int
    is_ready: bool = False  # false while the engine is being rebuilt
    epoch: int = -1
    schedulers: Sequence[Address] = ()  # of each data-parallel group
    num_blocks: int = 0
    rulings: Rulings = Rulings()


class EngineDown(RuntimeError):
    pass

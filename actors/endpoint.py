"""What an ingress learns of the engine from its owner."""

from collections.abc import Sequence
from typing import NamedTuple

from .channel import Address


class Endpoint(NamedTuple):
    version: int
    is_ready: bool = False  # false while the engine is being rebuilt
    epoch: int = -1
    schedulers: Sequence[Address] = ()  # of each data-parallel group
    num_blocks: int = 0
    # Requests that are suspected of a crash: those that run, those that wait their turn, and those found guilty.
    trial: frozenset[str] = frozenset()
    held: frozenset[str] = frozenset()
    culprits: frozenset[str] = frozenset()


class EngineDown(RuntimeError):
    pass

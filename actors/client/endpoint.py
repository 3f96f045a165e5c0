"""What an ingress needs to know to reach an engine."""

from collections.abc import Sequence
from typing import NamedTuple

from ...engine.messages import KVSource
from ...engine.supervision.crashes import BisectionState
from ..channel import Address


class Endpoint(NamedTuple):
    version: int
    replica: str = ""
    is_ready: bool = False  # false while the engine is being rebuilt
    epoch: int = -1
    schedulers: Sequence[Address] = ()  # of each DP group
    num_blocks: int = 0
    bisection: BisectionState = BisectionState()
    side_channels: Sequence[KVSource] = ()  # of each DP group, in a prefill engine


class EngineDown(RuntimeError):
    pass

"""What an ingress needs to know to reach an engine."""

from collections.abc import Sequence
from typing import NamedTuple

from ...engine.requests.types import KVSource
from ...engine.supervision.crashes import BisectionState
from ..channel import Address


class Endpoint(NamedTuple):
    """One lockstep group of a replica: all its DP groups under EP, and otherwise a single one."""

    version: int
    replica: str = ""
    is_ready: bool = False  # false while it is being rebuilt
    epoch: int = -1
    schedulers: Sequence[Address] = ()  # of each DP group
    num_blocks: int = 0
    bisection: BisectionState = BisectionState()
    side_channels: Sequence[KVSource] = ()  # of each DP group, in a prefill engine
    first_dp_rank: int = 0
    is_draining: bool = False  # one of its hosts is about to leave
    is_resizing: bool = False  # it is not ready, but new requests wait for it

    @property
    def name(self) -> str:
        return f"{self.replica}/{self.first_dp_rank}"

    @property
    def dp_ranks(self) -> range:
        return range(self.first_dp_rank, self.first_dp_rank + len(self.schedulers))

    def scheduler(self, dp_rank: int) -> Address:
        return self.schedulers[dp_rank - self.first_dp_rank]

    def side_channel(self, dp_rank: int) -> KVSource:
        return self.side_channels[dp_rank - self.first_dp_rank]


class EngineDown(RuntimeError):
    pass

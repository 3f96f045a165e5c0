"""What an ingress keeps of each endpoint, and of each open request."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import replace

from ...engine.requests.merging import OutputMerger
from ...engine.requests.routing import Placement, Router
from ...engine.requests.types import KVSource, Output, Request
from .endpoint import Endpoint


@dataclass(eq=False)
class LockstepGroup:
    endpoint: Endpoint
    router: Router
    answers: bool = True
    heard_s: float = 0.0  # when it last sent an output
    last_turn: int = 0  # when it was last chosen for a request, which breaks ties
    unanswered: Counter[int] = field(default_factory=Counter)  # heartbeats in a row, by DP rank

    @property
    def is_ready(self) -> bool:
        return self.answers and self.endpoint.is_ready


@dataclass(slots=True)
class Stream:
    request: Request
    wake: asyncio.Event
    wanted_dp_rank: int | None
    is_held: bool
    is_paced: bool
    group: LockstepGroup | None = None  # kept through a rebuild, so that a request that crashes it spares the others
    placement: Placement | None = None  # set once it is sent to the group's current epoch
    num_cancels: int = 0
    received_ids: list[int] = field(default_factory=list)
    num_cached_tokens: int = 0
    # Merged as they come. Kept whole, they would reach the garbage collector's oldest generation, and stall streams.
    unread: Output | OutputMerger | None = None
    has_source: bool = False  # as it was last sent
    lease: KVSource | None = None
    awaits_lease: bool = False  # it has all its tokens, and waits only for the lease
    num_lease_heartbeats: int = 0
    num_outputs: int = 0  # since it was last sent
    num_failed_resumes: int = 0
    is_quiet: bool = False
    failure: str | None = None

    @property
    def engine_id(self) -> str:
        """New after each withdrawal, since the engine may still have steps in flight under the old one."""
        return f"{self.request.request_id}~{self.num_cancels}" if self.num_cancels else self.request.request_id

    def add(self, output: Output) -> None:
        if not self.received_ids:
            self.num_cached_tokens = output.num_cached_tokens
        self.received_ids += output.token_ids
        if self.unread is None:
            self.unread = output
        else:
            if isinstance(self.unread, Output):
                self.unread = OutputMerger(self.unread)
            self.unread.add(output)
        self.num_outputs += 1
        self.is_quiet = False

    def read(self) -> Output:
        assert self.unread is not None
        output, self.unread = self.unread if isinstance(self.unread, Output) else self.unread.merged(), None
        if not (self.num_cancels or output.finish_reason) and output.num_cached_tokens == self.num_cached_tokens:
            return output
        lease = self.lease if output.finish_reason else None
        return replace(
            output, request_id=self.request.request_id, num_cached_tokens=self.num_cached_tokens, source=lease
        )


def request_id_of(engine_id: str) -> str:
    return engine_id.partition("~")[0]

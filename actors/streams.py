"""What an ingress keeps of each replica, and of each open request."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import replace

from ..engine.messages import Output, Request, Source, merge_outputs
from ..engine.requests.routing import Placement, Router
from .endpoint import Endpoint


@dataclass(eq=False)
class Replica:
    endpoint: Endpoint
    router: Router
    answers: bool = True
    heard_s: float = 0.0  # when it last sent an output
    unanswered: Counter[int] = field(default_factory=Counter)  # heartbeats in a row, by group

    @property
    def is_ready(self) -> bool:
        return self.answers and self.endpoint.is_ready


@dataclass
class Stream:
    request: Request
    wake: asyncio.Event
    wanted_group: int | None
    is_held: bool
    is_paced: bool
    home: Replica | None = None  # it stays through a rebuild, so that one replica's trials can find a culprit
    placement: Placement | None = None  # once it is sent to its home's present epoch
    num_withdrawals: int = 0
    received_ids: list[int] = field(default_factory=list)
    num_cached_tokens: int = 0
    unread: list[Output] = field(default_factory=list)
    has_source: bool = False  # as it was last sent
    lease: Source | None = None
    awaits_lease: bool = False  # and has all its tokens
    num_beats_for_lease: int = 0
    num_outputs: int = 0  # since it was last sent
    num_fruitless: int = 0
    is_quiet: bool = False
    failure: str | None = None

    @property
    def engine_id(self) -> str:
        """New after each withdrawal, since the engine may still have steps in flight under the old one."""
        return f"{self.request.request_id}~{self.num_withdrawals}" if self.num_withdrawals else self.request.request_id

    def add(self, output: Output) -> None:
        if not self.received_ids:
            self.num_cached_tokens = output.num_cached_tokens
        self.received_ids += output.token_ids
        self.unread.append(output)
        self.num_outputs += 1
        self.is_quiet = False

    def read(self) -> Output:
        """All that is unread. It is merged only now, so that a stalled reader costs linear time."""
        output = merge_outputs(self.unread) if self.unread[1:] else self.unread[0]
        self.unread = []
        lease = self.lease if output.finish_reason else None
        return replace(
            output, request_id=self.request.request_id, num_cached_tokens=self.num_cached_tokens, source=lease
        )


def request_id_of(engine_id: str) -> str:
    return engine_id.partition("~")[0]

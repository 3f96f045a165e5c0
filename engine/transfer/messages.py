"""The messages that a DP group's roles send each other about KV transfers."""

from ..config.parallel import ActorId
from ..messages import Message
from ..requests.types import KVSource
from .protocol import TARGET_POOLS, AgentMetadata, Extents, LeaseReply, LeaseRequest


class PeerMessage(Message, frozen=True):
    """From or to another engine. Only its body crosses the side channel."""

    body: LeaseRequest | LeaseReply
    sender: str = ""


class PeerGone(Message, frozen=True):
    """The side channel's connection to this peer was refused or lost."""

    peer: str


class Lease(Message, frozen=True):
    """Scheduler to transfer role: these blocks stay unchanged until `LeaseEnded`."""

    request_id: str
    reply_to: str
    digest: bytes
    extents: Extents
    has_drafter_cache: bool
    after_steps: int


class Leased(Message, frozen=True):
    """Transfer role to client."""

    request_id: str
    lease_id: str
    blocks: list[int]


class LeaseEnded(Message, frozen=True):
    request_id: str


class Fence(Message, frozen=True):
    """To each worker: confirm that the KV is written.

    A step commits before a head or draft model has written its part.
    """

    lease_id: str
    after_steps: int


class Fenced(Message, frozen=True):
    lease_id: str
    actor_id: ActorId
    agent: AgentMetadata


class ReadersActive(Message, frozen=True):
    """To each worker: whether any other engine is reading now."""

    is_read_from: bool


class KeepLease(Message, frozen=True):
    """Scheduler to transfer role: keep renewing this lease while the request waits."""

    request_id: str
    source: KVSource
    digest: bytes


class PullBlocks(Message, frozen=True):
    """Scheduler to transfer role: read these positions. `BlocksSettled` always follows."""

    request_id: str
    extents: Extents
    after_steps: int  # earlier steps may still write to the blocks, for their previous owners


class AbandonFetch(Message, frozen=True):
    """Scheduler to transfer role to workers."""

    request_id: str


class ReadBlocks(Message, frozen=True):
    """Transfer role to each worker."""

    pull: PullBlocks
    agents: list[AgentMetadata]
    source: Extents
    source_block_size: int
    moves_drafter: bool
    source_partition: tuple[int, ...] = ()

    @property
    def stages(self) -> list[list[AgentMetadata]]:
        """The other engine's ranks."""
        ranks = [agent for agent in self.agents if TARGET_POOLS[0] in agent.pools]
        size = len(ranks) // (len(self.source_partition) or 1)
        return [ranks[first : first + size] for first in range(0, len(ranks), size)]


class ReadEnded(Message, frozen=True):
    request_id: str
    actor_id: ActorId
    size_bytes: int
    failure: str


class FetchEnded(Message, frozen=True):
    """Transfer role to scheduler. Without a failure, the blocks are complete, and their lease held throughout."""

    request_id: str
    failure: str


class BlocksSettled(Message, frozen=True):
    """Transfer role to scheduler: nothing more will be written to the blocks of this `PullBlocks`."""

    request_id: str


LeaseMessage = Lease | Leased | LeaseEnded | Fence | Fenced | ReadersActive
FetchMessage = KeepLease | PullBlocks | AbandonFetch | ReadBlocks | ReadEnded | FetchEnded | BlocksSettled

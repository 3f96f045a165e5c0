"""What a group's roles say to each other about transfers."""

from ..layout import Seat
from ..messages import Message, Source
from .protocol import Answer, Ask, Card


class Letter(Message, frozen=True):
    """From or to another engine. Only its body crosses the side channel."""

    body: Ask | Answer
    sender: str = ""


class PeerGone(Message, frozen=True):
    """The side channel's connection to this peer was refused or lost."""

    peer: str


class Lease(Message, frozen=True):
    """Scheduler to transfer role: these blocks stay as they are until `LeaseEnded`."""

    request_id: str
    reply_to: str
    digest: bytes
    blocks: list[int]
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
    """To each holder of a cache. A step is committed before a head or a draft model has written its part."""

    lease_id: str
    after_steps: int


class Fenced(Message, frozen=True):
    lease_id: str
    seat: Seat
    card: Card


class ReadFrom(Message, frozen=True):
    """To each holder: whether any other engine is reading now."""

    is_read_from: bool


class Want(Message, frozen=True):
    """Scheduler to transfer role: keep this lease alive while the request waits."""

    request_id: str
    source: Source
    digest: bytes


class Pull(Message, frozen=True):
    """Scheduler to transfer role: fill these positions. `Settled` always follows."""

    request_id: str
    blocks: list[int]
    start: int
    end: int
    after_steps: int  # earlier ones may still write to the blocks, for their last owners


class Abandon(Message, frozen=True):
    """Scheduler to transfer role to holders."""

    request_id: str


class Read(Message, frozen=True):
    """Transfer role to each holder."""

    pull: Pull
    cards: list[Card]
    source_blocks: list[int]
    source_block_size: int
    moves_drafter: bool


class ReadEnded(Message, frozen=True):
    request_id: str
    seat: Seat
    size_bytes: int
    failure: str


class Fetched(Message, frozen=True):
    """Transfer role to scheduler. Without a failure, the blocks are whole, and their lease stood throughout."""

    request_id: str
    failure: str


class Settled(Message, frozen=True):
    """Transfer role to scheduler: nothing more will be written to the blocks of this `Pull`."""

    request_id: str


LeaseOrder = Lease | Leased | LeaseEnded | Fence | Fenced | ReadFrom
FetchOrder = Want | Pull | Abandon | Read | ReadEnded | Fetched | Settled

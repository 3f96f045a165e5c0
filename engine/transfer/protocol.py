"""The side channel's protocol between two engines. Fields are named, so any version can read `version`."""

import hashlib
from array import array
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from ..config.transfer import CompatibilityProfile

VERSION = 4
Verb = Literal["renew", "read", "release"]
TARGET_POOLS = ("keys", "values", "index keys")
POOLS_BY_KV_SHAPE = (TARGET_POOLS, ("full-attention keys", "full-attention values"))
DRAFTER = "drafter "
DRAFTER_POOLS = tuple(DRAFTER + name for names in POOLS_BY_KV_SHAPE for name in names)


class TransferFailed(RuntimeError):
    pass


def prompt_digest(prompt_ids: Sequence[int], cache_salt: str) -> bytes:
    """A lease is valid only for the prompt and salt that it was made for."""
    return hashlib.sha256(hashlib.sha256(cache_salt.encode()).digest() + array("i", prompt_ids).tobytes()).digest()


class Pool(Struct, frozen=True):
    """One tensor of a cache, such as the target's keys, as one process holds it."""

    address: int
    shape: tuple[int, int, int, int]  # layers, slots, heads, width
    item_bytes: int
    first_head: int  # among the model's KV heads
    gpu: int | None


class AgentMetadata(Struct, frozen=True):
    """How to reach one process's pools."""

    contact: bytes
    pools: dict[str, Pool]

    @property
    def has_drafter_cache(self) -> bool:
        return DRAFTER_POOLS[0] in self.pools


class Extent(Struct, frozen=True):
    """One block table's part of a transfer."""

    start: int  # the first position, which is in the first of these blocks
    blocks: list[int]


class Extents(Struct, frozen=True):
    """Where a prompt lies in a pool."""

    tables: list[Extent]  # a drafter's cache goes by the first
    end: int
    state: list[int] = []  # the blocks of a saved recurrent state


class Grant(Struct, frozen=True):
    profile: CompatibilityProfile
    agents: list[AgentMetadata]  # the ranks in order, and then any draft model
    extents: Extents
    block_size: int
    has_drafter_cache: bool
    pp_partition: tuple[int, ...] = ()


class LeaseRequest(Struct, frozen=True, tag="Ask"):
    """To the engine that granted a lease. Every verb but `release` also renews it."""

    version: int
    ticket: str
    verb: Verb
    lease_id: str = ""
    digest: bytes = b""


class LeaseReply(Struct, frozen=True, tag="Answer"):
    """Without a refusal, the lease has held from its start until now."""

    version: int
    ticket: str
    verb: Verb
    refusal: str = ""
    duration_s: float = 0.0
    grant: Grant | None = None  # for `read`

"""What two engines say to each other on the side channel. Keys have names, so any version can read `version`."""

import hashlib
from array import array
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

VERSION = 1
Verb = Literal["renew", "read", "release"]
TARGET_POOLS = ("keys", "values", "index keys")
DRAFTER_POOLS = tuple(f"drafter {name}" for name in TARGET_POOLS)


class TransferFailed(RuntimeError):
    pass


def prompt_digest(prompt_ids: Sequence[int], cache_salt: str) -> bytes:
    """A lease answers only to the prompt and salt that it was made for."""
    return hashlib.sha256(hashlib.sha256(cache_salt.encode()).digest() + array("i", prompt_ids).tobytes()).digest()


class Pool(Struct, frozen=True):
    """One tensor of a cache, such as the target's keys, as one process holds it."""

    address: int
    shape: tuple[int, int, int, int]  # layers, cells, heads, width
    item_bytes: int
    first_head: int  # among the model's KV heads
    gpu: int | None


class Card(Struct, frozen=True):
    """How to reach one process's pools."""

    contact: bytes
    pools: dict[str, Pool]

    @property
    def has_drafter_cache(self) -> bool:
        return DRAFTER_POOLS[0] in self.pools


class Profile(Struct, frozen=True):
    """What two engines must share for one's cache to mean the same to the other, by the name to report."""

    essential: dict[str, str]
    model_name: str
    drafter: str

    def differences(self, other: "Profile", is_strict: bool) -> list[str]:
        """A name is only a label, and a drafter has no say in the text. So only these two can be let pass."""
        ours, theirs = (
            each.essential | ({"model name": each.model_name, "drafter": each.drafter} if is_strict else {})
            for each in (self, other)
        )
        differing = [name for name, value in ours.items() if theirs.get(name) != value]
        return [f"{name} is {ours[name]!r} here and {theirs.get(name)!r:.200} there" for name in differing]


class Grant(Struct, frozen=True):
    profile: Profile
    cards: list[Card]
    blocks: list[int]
    block_size: int
    has_drafter_cache: bool


class Ask(Struct, frozen=True, tag=True):
    """To the engine that holds a lease. Each verb but `release` also renews it."""

    version: int
    ticket: str
    verb: Verb
    lease_id: str = ""
    digest: bytes = b""


class Answer(Struct, frozen=True, tag=True):
    """Without a refusal, the lease has stood from its start until now."""

    version: int
    ticket: str
    verb: Verb
    refusal: str = ""
    duration_s: float = 0.0
    grant: Grant | None = None  # for `read`

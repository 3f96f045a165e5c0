"""What one admitted request holds in the KV pool."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class HeldBlocks:
    """Of one cache group. The indices count a request's blocks from its first token."""

    first: int  # the index of `blocks[0]`; earlier ones have left the window
    blocks: list[int]
    num_cached: int  # those before this index are not to be offered to the prefix cache again
    num_announced: int = 0  # already sent in a plan

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)


@dataclass(slots=True)
class Allocation:
    groups: list[HeldBlocks] = field(default_factory=list)
    num_slots: int = 0  # positions before this have a slot in every group, and a plan has named it
    num_full: int = 0  # every group has offered its blocks before this index to the prefix cache
    # Lengths at which later requests are likely to hit, in ascending order.
    resume_points: list[int] = field(default_factory=list)
    # Saved recurrent states, each by its first block.
    restored: int | None = None  # the first step starts from it
    handover: int | None = None  # the one that a KV transfer brings or takes
    saving: dict[int, int] = field(default_factory=dict)  # by position, until the step that saves it is committed
    to_save: dict[int, bytes] = field(default_factory=dict)  # the hashes, by position

    @property
    def states(self) -> list[int]:
        """Each has one reference, though it may serve twice."""
        return sorted({each for each in (self.restored, self.handover, *self.saving.values()) if each is not None})

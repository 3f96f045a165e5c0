"""Who sits where: an engine's processes, and which of them must move together."""

from typing import NamedTuple

from ..models.sharding import Shard

SCHEDULER, TARGET, DRAFT, VERIFIER = "scheduler", "target", "draft", "verifier"
COORDINATOR, WATCHDOG, TRANSFER = "coordinator", "watchdog", "transfer"
_SPOKEN = {DRAFT: "draft actor", TRANSFER: "KV-transfer actor"}


class Seat(NamedTuple):
    role: str
    group: int = 0  # its data-parallel group
    tensor_rank: int = 0  # a target's; 0 leads its group


class Layout(NamedTuple):
    tensor_size: int = 1
    num_groups: int = 1
    wants_spread_experts: bool = False

    @property
    def num_ranks(self) -> int:
        return self.tensor_size * self.num_groups

    @property
    def spreads_experts(self) -> bool:
        return self.wants_spread_experts and self.num_ranks > 1

    @property
    def is_coordinated(self) -> bool:
        """Whether all groups take each step together."""
        return self.spreads_experts and self.num_groups > 1

    @property
    def has_collectives(self) -> bool:
        return self.spreads_experts or self.tensor_size > 1

    def ranks_of(self, group: int) -> list[Seat]:
        return [Seat(TARGET, group, rank) for rank in range(self.tensor_size)]

    def seats(self, has_draft_role: bool, has_transfer_role: bool = False) -> list[Seat]:
        """In the order in which one thread should give them their turns."""
        seats = []
        for group in range(self.num_groups):
            seats += [Seat(VERIFIER, group), Seat(SCHEDULER, group), *[Seat(DRAFT, group)] * has_draft_role]
            seats += self.ranks_of(group) + [Seat(TRANSFER, group)] * has_transfer_role
        return seats + [Seat(COORDINATOR)] * self.is_coordinated

    def lockstep_groups(self) -> list[range]:
        if self.is_coordinated:
            return [range(self.num_groups)]
        return [range(group, group + 1) for group in range(self.num_groups)]

    def rank(self, seat: Seat) -> int:
        return seat.group * self.tensor_size + seat.tensor_rank

    def seat_of(self, rank: int) -> Seat:
        return Seat(TARGET, *divmod(rank, self.tensor_size))

    def shard(self, seat: Seat) -> Shard:
        experts = (self.rank(seat), self.num_ranks) if self.spreads_experts else (0, 1)
        return Shard(seat.tensor_rank, self.tensor_size, *experts)

    def name(self, seat: Seat) -> str:
        if seat.role == TARGET:
            return f"rank {self.rank(seat)}"
        has_siblings = self.num_groups > 1 and seat.role not in (COORDINATOR, WATCHDOG)
        return f"the {_SPOKEN.get(seat.role, seat.role)}" + f" of group {seat.group}" * has_siblings

"""The parallel layout: an engine's actors, and which of them step together."""

from typing import NamedTuple

from ...models.parallel.sharding import Shard
from ...models.parallel.stages import Partition

SCHEDULER, TARGET, DRAFT, VERIFIER = "scheduler", "target", "draft", "verifier"
COORDINATOR, WATCHDOG, TRANSFER = "coordinator", "watchdog", "transfer"
USUAL_GPUS_PER_HOST = 8
_DISPLAY_NAMES = {DRAFT: "draft actor", TRANSFER: "KV-transfer actor"}


class ActorId(NamedTuple):
    role: str
    dp_rank: int = 0  # its DP group
    tp_rank: int = 0  # of a target rank; 0 leads its stage
    later_stages: int = 0  # of its pipeline. The last stage samples, so its leader is the one that other roles know


class ParallelLayout(NamedTuple):
    tp_size: int = 1
    dp_size: int = 1
    enable_ep: bool = False
    pp_size: int = 1
    num_redundant_experts: int | None = None  # None without EPLB
    gpus_per_host: int = USUAL_GPUS_PER_HOST
    first_dp_size: int = 0  # only of an elastic engine
    pp_partition: Partition = ()  # only once the model is known

    @property
    def num_ranks(self) -> int:
        return self.tp_size * self.dp_size * self.pp_size

    @property
    def ep_size(self) -> int:
        """Each stage has an EP group of its own."""
        return self.tp_size * self.dp_size if self.enable_ep else 1

    @property
    def uses_ep(self) -> bool:
        return self.ep_size > 1

    @property
    def uses_eplb(self) -> bool:
        return self.uses_ep and self.num_redundant_experts is not None

    @property
    def tp_spans_hosts(self) -> bool:
        """Whether it may: Ray can still put all parts of a TP group on one large host."""
        return self.tp_size > self.gpus_per_host

    @property
    def size_options(self) -> str:
        """For messages: the options whose product is the number of ranks."""
        kinds = ("tensor", *["pipeline"] * (self.pp_size > 1), "data")
        names = " times ".join(f"{kind}_parallel_size" for kind in kinds)
        return f"{names} (or elastic_ep_max_dp_size)" if self.first_dp_size else names

    @property
    def is_dp_ep(self) -> bool:
        """Whether all DP groups take each step together, as they must under EP."""
        return self.uses_ep and self.dp_size > 1

    @property
    def has_collectives(self) -> bool:
        return self.uses_ep or self.tp_size > 1 or self.pp_size > 1

    def ranks_of(self, dp_rank: int) -> list[ActorId]:
        """In order, so the first is the leader of the first stage."""
        size = self.tp_size * self.pp_size
        return [self.actor_id_of(rank) for rank in range(dp_rank * size, (dp_rank + 1) * size)]

    def actor_ids(self, has_draft_role: bool, has_transfer_role: bool = False) -> list[ActorId]:
        """In the order in which `LocalEngine` ticks them."""
        actor_ids = []
        for dp_rank in range(self.dp_size):
            actor_ids += [ActorId(VERIFIER, dp_rank), ActorId(SCHEDULER, dp_rank)]
            if has_draft_role:
                actor_ids.append(ActorId(DRAFT, dp_rank))
            actor_ids += self.ranks_of(dp_rank)
            if has_transfer_role:
                actor_ids.append(ActorId(TRANSFER, dp_rank))
        if self.is_dp_ep:
            actor_ids.append(ActorId(COORDINATOR))
        return actor_ids

    def lockstep_groups(self) -> list[range]:
        if self.is_dp_ep:
            return [range(self.dp_size)]
        return [range(dp_rank, dp_rank + 1) for dp_rank in range(self.dp_size)]

    def planner_of(self, dp_rank: int) -> ActorId:
        """The role that makes that group's step headers."""
        return ActorId(COORDINATOR) if self.is_dp_ep else ActorId(SCHEDULER, dp_rank)

    def pp_rank(self, actor_id: ActorId) -> int:
        return self.pp_size - 1 - actor_id.later_stages

    def rank(self, actor_id: ActorId) -> int:
        return (actor_id.dp_rank * self.pp_size + self.pp_rank(actor_id)) * self.tp_size + actor_id.tp_rank

    def actor_id_of(self, rank: int) -> ActorId:
        dp_rank, pp_rank = divmod(rank // self.tp_size, self.pp_size)
        return ActorId(TARGET, dp_rank, rank % self.tp_size, self.pp_size - 1 - pp_rank)

    def shard(self, actor_id: ActorId) -> Shard:
        ep_rank = actor_id.dp_rank * self.tp_size + actor_id.tp_rank if self.uses_ep else 0
        places = (actor_id.tp_rank, self.tp_size, ep_rank, self.ep_size, self.pp_rank(actor_id), self.pp_size)
        num_redundant = self.num_redundant_experts if self.uses_eplb else None
        return Shard(*places, num_redundant, self.first_dp_size * self.tp_size, self.pp_partition)

    def name(self, actor_id: ActorId) -> str:
        if actor_id.role == TARGET:
            return f"rank {self.rank(actor_id)}"
        has_siblings = self.dp_size > 1 and actor_id.role not in (COORDINATOR, WATCHDOG)
        name = f"the {_DISPLAY_NAMES.get(actor_id.role, actor_id.role)}"
        return f"{name} of group {actor_id.dp_rank}" if has_siblings else name

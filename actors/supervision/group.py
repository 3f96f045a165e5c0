"""Supervises one lockstep group: rebuilds it after the watchdog's alarms, within a bound on restarts.

Under DP+EP that is the whole engine. Otherwise each DP group is one, and fails without disturbing the others.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...engine.balancing.expert_map import ExpertMap
from ...engine.config.options import WatchdogOptions
from ...engine.config.parallel import DRAFT, SCHEDULER, TARGET, TRANSFER, ActorId
from ...engine.messages import DepthLimit, DrafterLost
from ...engine.supervision.crashes import WINDOW_S, CrashPolicy
from ...engine.supervision.faults import Fault
from ...engine.supervision.report import Report
from ..client.endpoint import Endpoint, EngineDown
from .expert_balancer import ExpertBalancer
from .head_swaps import HeadSwaps
from .launcher import Launcher
from .pool.actor_pool import ActorPool
from .telemetry import Telemetry
from .trainer_keeper import TrainerKeeper
from .watchdog import Alarm
from .watchdog_handle import WatchdogHandle

logger = logging.getLogger("ray.serve")

_BISECTION_POLL_S = 0.25
# Longer than an ingress takes between two polls.
_SUSPECT_QUIET_S = 2.5


@dataclass
class ReplicaState:
    """What the groups of a replica share."""

    name: str
    settings: WatchdogOptions
    pool: ActorPool
    watchdog: WatchdogHandle
    telemetry: Telemetry
    report: Callable[[Alarm], None]
    note_recovery: Callable[[Report, float, list[str]], None]
    announce: Callable[[], None]  # that an endpoint has changed
    trainer: TrainerKeeper | None
    balancer: ExpertBalancer | None  # under EP a replica has one lockstep group
    # The operator's, which survive rebuilds.
    depth_limit: int | None = None
    lasting_faults: list[Fault] = field(default_factory=list)


class GroupSupervisor:
    def __init__(self, replica: ReplicaState, dp_ranks: range) -> None:
        self._replica, self._pool, self._dp_ranks = replica, replica.pool, dp_ranks
        self._launcher = Launcher(replica.pool, replica.watchdog, dp_ranks)
        self._crashes = CrashPolicy(replica.settings.max_restarts)
        self._clock, self._suspect_seen_s = asyncio.get_running_loop().time, 0.0
        trainer = replica.trainer
        self.swaps = HeadSwaps(replica.pool, dp_ranks, lambda: trainer.head) if trainer else None
        self.endpoint = Endpoint(0, replica.name, first_dp_rank=dp_ranks[0])

    @property
    def schedulers(self) -> list[Any]:
        members = self._pool.members_of(self._dp_ranks)
        return [member.actor for actor_id, member in members.items() if actor_id.role == SCHEDULER]

    async def start_epoch(self) -> Alarm | None:
        """Its actors must all be loaded."""
        return await self._launcher.run_watched(self._start_epoch())

    async def _start_epoch(self) -> None:
        pool, dp_ranks = self._pool, self._dp_ranks
        await pool.arm(dp_ranks, self._replica.lasting_faults, is_only=True)
        head_version, balancer = await self.swaps.stage_for_epoch() if self.swaps else 0, self._replica.balancer
        epoch = await pool.start(dp_ranks, head_version, balancer.map if balancer else ExpertMap())
        self._publish(
            is_ready=True,
            is_resizing=False,
            is_draining=bool(pool.on_draining_nodes(dp_ranks)),
            epoch=epoch,
            num_blocks=pool.num_blocks,
            schedulers=[pool.members[ActorId(SCHEDULER, dp_rank)].identity.address for dp_rank in dp_ranks],
            side_channels=[
                each for actor_id, each in sorted(pool.side_channels.items()) if actor_id.dp_rank in dp_ranks
            ],
        )
        self.apply_depth_limit()

    async def supervise(self) -> None:
        """Ends only by raising, once the group is beyond repair."""
        self._launcher.has_served = True
        while True:
            await self._after_epoch(await self._launcher.run_watched(self._run_epoch()))

    async def _after_epoch(self, alarm: Alarm | None) -> None:
        assert alarm is not None
        await self._recover(alarm)

    async def _run_epoch(self) -> None:
        """Never returns."""
        followers = (each.follow(self.endpoint.epoch) for each in (self.swaps, self._replica.balancer) if each)
        await asyncio.gather(self._run_bisection(), *followers)

    async def _recover(self, first: Alarm) -> None:
        began_s, before, is_drain = self._clock(), self._pool.members_of(self._dp_ranks), bool(self._drained(first))
        self._replica.telemetry.note_crash(self.endpoint, first.report)
        alarm: Alarm | None = first
        if not is_drain and all(actor_id.role == DRAFT for actor_id in first.culprits):
            self._count(first)
            alarm = await self._replace_drafts(first.culprits)
        await self._rebuild(alarm)
        members = self._pool.members_of(self._dp_ranks)
        replaced = [self._pool.layout.name(each) for each, member in members.items() if member != before.get(each)]
        if is_drain:
            logger.info("The engine is back after %.1f s. Moved: %s.", self._clock() - began_s, ", ".join(replaced))
        else:
            self._replica.note_recovery(first.report, self._clock() - began_s, replaced)

    async def _rebuild(self, alarm: Alarm | None) -> None:
        while True:
            self._publish(is_ready=False)
            if alarm:
                await self._remove_culprits(alarm)
            await self._pool.halt(self._dp_ranks)
            if (alarm := await self._load_missing() or await self.start_epoch()) is None:
                return

    async def _load_missing(self) -> Alarm | None:
        return await self._launcher.load_missing()

    def _drained(self, alarm: Alarm) -> list[ActorId]:
        """The actors that went with a drained node, if that is what the alarm is about."""
        return self._pool.on_draining_nodes(self._dp_ranks) if alarm.report["kind"] in ("died", "disconnected") else []

    async def _remove_culprits(self, alarm: Alarm) -> None:
        if drained := self._drained(alarm):
            logger.warning(
                "A drained host has left. Its actors will start on another, and the rest keep their weights."
            )
        else:
            self._count(alarm)
        await self._pool.kill(drained or alarm.culprits)

    async def _replace_drafts(self, actor_ids: list[ActorId]) -> Alarm | None:
        """The group goes on without drafts meanwhile. The new actors join at the next epoch."""
        pool, run_watched = self._pool, self._launcher.run_watched
        await pool.kill(actor_ids)
        for actor_id in actor_ids:
            for peer, member in pool.members_of(range(actor_id.dp_rank, actor_id.dp_rank + 1)).items():
                if peer.role in (SCHEDULER, TARGET, TRANSFER):
                    member.actor.enqueue.remote(DrafterLost(self.endpoint.epoch))
        # The second watch includes the new actors.
        return await run_watched(pool.create_missing(self._dp_ranks)) or await run_watched(pool.load(self._dp_ranks))

    def _count(self, alarm: Alarm) -> None:
        """Counts a crash towards `max_restarts`, and against the requests that were running."""
        self._replica.report(alarm)
        running = alarm.report["request_ids"]
        if not self._crashes.note_crash(running, alarm.has_committed, self._clock(), alarm.advancing_ids):
            raise EngineDown(
                f"more than {self._replica.settings.max_restarts} failures in {WINDOW_S:g} s, with no request to "
                f"blame. The last: {alarm.report['summary']}"
            )

    async def _run_bisection(self) -> None:
        """Never returns. Suspects are cleared once no ingress has reported for a while that one is yet to advance."""
        while True:
            await asyncio.sleep(_BISECTION_POLL_S)
            if self.endpoint.bisection.under_test and self._clock() - self._suspect_seen_s > _SUSPECT_QUIET_S:
                self._crashes.clear_suspects()
                self._publish()

    def note_waiting_suspect(self) -> None:
        self._suspect_seen_s = self._clock()

    def note_draining_nodes(self) -> None:
        if not self.endpoint.is_draining and self._pool.on_draining_nodes(self._dp_ranks):
            logger.warning("A host of the engine is draining. New requests go elsewhere, if they can.")
            self._publish(is_draining=True)

    def _publish(self, **changes: Any) -> None:
        version = self.endpoint.version + 1
        self.endpoint = self.endpoint._replace(version=version, bisection=self._crashes.bisection, **changes)
        self._suspect_seen_s = self._clock()
        self._replica.announce()

    def apply_depth_limit(self) -> None:
        limit = self._replica.depth_limit
        message = DepthLimit(self.endpoint.epoch, self._pool.config.num_speculative_tokens if limit is None else limit)
        for scheduler in self.schedulers if self.endpoint.is_ready else ():
            scheduler.enqueue.remote(message)

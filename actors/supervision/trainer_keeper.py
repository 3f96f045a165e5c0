"""Keeps a replica's trainer running, and holds its newest head, which so outlives any trainer or rank."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from ray.exceptions import RayError, RayTaskError

from ...engine.config.parallel import TARGET, ActorId
from ...engine.config.timeouts import ready_timeout_s
from ...engine.role import MemoryFootprint
from ...engine.supervision.faults import TrainerFault
from ...engine.training.status import TrainingRecord
from ...engine.training.versions import NO_HEAD
from ...models.errors import first_line
from ..client.endpoint import EngineDown
from .pool.actor_pool import ActorPool
from .probe import Process
from .watchdog import CALL_TIMEOUT_S, answer_within, within

logger = logging.getLogger("ray.serve")

POLL_S = 0.25
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 300.0
# In watchdog timeouts. A judgement on a busy CPU takes far longer than a serving step.
_PATIENCE = 4


class HeldHead(NamedTuple):
    version: int = NO_HEAD
    reference: Any = None  # to a `PromotedHead` in Ray's object store, which this process owns


class TrainerKeeper:
    def __init__(self, pool: ActorPool, watchdog_timeout_s: float) -> None:
        self.record, self.head = TrainingRecord(), HeldHead()
        self._pool, self._timeout_s = pool, _PATIENCE * watchdog_timeout_s
        self._clock: Callable[[], float] = asyncio.get_running_loop().time
        self._actor: Any = None
        self._rings: dict[Process, str] = {}

    async def start(self) -> MemoryFootprint:
        async with asyncio.timeout(ready_timeout_s()):
            saved_version = int(self.record.status.gauges.get("saved_version", NO_HEAD))
            actor, footprint = await self._pool.start_trainer(self.head.reference, saved_version)
            await self._fetch_head(actor)
        self._actor = actor
        return footprint

    async def _fetch_head(self, actor: Any) -> None:
        reference = actor.head.remote()
        if (head := await within(self._timeout_s, reference)) and head.version > self.head.version:
            self.head = HeldHead(head.version, reference)

    async def supervise(self) -> None:
        """Never returns. A trainer that keeps failing is replaced ever more slowly."""
        pause_s = _FIRST_PAUSE_S
        while True:
            try:
                if self._actor is None:
                    await self.start()
                await self._watch()
            except (RayError, TimeoutError) as error:
                cause = error.cause if isinstance(error, RayTaskError) else error
                what = (
                    "hangs"
                    if isinstance(cause, TimeoutError)
                    else "died"
                    if cause is error
                    else f"failed ({first_line(cause)})"
                )
            # It has worked for a while, so this is no loop of crashes.
            if self.record.status.counts.get("promotions") or self.record.status.counts.get("steps", 0) > 1:
                pause_s = _FIRST_PAUSE_S
            logger.warning("The trainer %s. Serving goes on, and another trainer starts in %g s.", what, pause_s)
            self._actor = None
            self.record.note_restart()
            await self._pool.kill_trainer()
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    async def _watch(self) -> None:
        last_ticks, ticked_s = -1, self._clock()
        while self._clock() - ticked_s < self._timeout_s:
            num_ticks, status = await within(self._timeout_s, self._actor.poll.remote(await self._ring_paths()))
            self.record.update(status)
            if num_ticks != last_ticks:
                last_ticks, ticked_s = num_ticks, self._clock()
            if self.record.status.gauges["promoted_version"] > self.head.version:
                await self._fetch_head(self._actor)
            await asyncio.sleep(POLL_S)
        raise TimeoutError

    async def _ring_paths(self) -> list[str]:
        """Of the DP groups on the trainer's host, which is that of the first."""
        members = self._pool.members
        first = members.get(ActorId(TARGET))
        leaders = {
            each.identity.process: each.actor
            for actor_id, each in members.items()
            if actor_id == ActorId(TARGET, actor_id.dp_rank)
            and first
            and each.identity.address.node_id == first.identity.address.node_id
        }
        self._rings = {process: path for process, path in self._rings.items() if process in leaders}
        for process, actor in leaders.items():
            if process not in self._rings and (path := await answer_within(CALL_TIMEOUT_S, actor.ring_path.remote())):
                self._rings[process] = path
        return list(self._rings.values())

    async def inject(self, fault: TrainerFault) -> None:
        if self._actor is None:
            raise EngineDown("the trainer is being replaced. Try again shortly.")
        await answer_within(CALL_TIMEOUT_S, self._actor.arm.remote(fault))

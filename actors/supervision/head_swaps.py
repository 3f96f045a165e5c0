"""Brings a lockstep group to the newest trained head. Every rank stages it before any plan or epoch names it."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from ray.exceptions import RayError

from ...engine.config.parallel import TARGET, ActorId
from ...engine.config.timeouts import ready_timeout_s
from ...engine.messages import UseHead
from ...models.errors import first_line
from .pool.actor_pool import ActorPool
from .trainer_keeper import POLL_S, HeldHead
from .watchdog import CALL_TIMEOUT_S, answer_within, within

logger = logging.getLogger("ray.serve")

_RETRY_S = 10.0


class HeadSwaps:
    def __init__(self, pool: ActorPool, dp_ranks: range, newest: Callable[[], HeldHead]) -> None:
        self._pool, self._dp_ranks, self._newest = pool, dp_ranks, newest
        self._named = 0  # by the epoch, or to the role that makes the headers
        self.versions: dict[ActorId, int] = {}  # that the ranks draft with

    @property
    def _ranks(self) -> dict[ActorId, Any]:
        members = self._pool.members_of(self._dp_ranks).items()
        return {own: each.actor for own, each in members if own.role == TARGET and not own.later_stages}

    async def _stage(self, head: HeldHead) -> None:
        calls = (actor.stage_head.remote(head.reference) for actor in self._ranks.values())
        await within(ready_timeout_s(), asyncio.gather(*calls))

    async def stage_for_epoch(self) -> int:
        """Returns the version that all ranks are to start with, whatever each had."""
        if (head := self._newest()).version:
            await self._stage(head)
        self._named, self.versions = head.version, dict.fromkeys(self._ranks, head.version)
        return head.version

    async def follow(self, epoch: int) -> None:
        """Never returns. Cancel it when the epoch ends."""
        while True:
            await asyncio.sleep(POLL_S)
            # A rank has room for one staged head, and an idle one has had no plan that names the last.
            if set(self.versions.values()) != {self._named}:
                await self._ask_versions()
            elif (head := self._newest()).version > self._named:
                await self._swap(head, epoch)

    async def _ask_versions(self) -> None:
        ranks = self._ranks
        answers = await asyncio.gather(
            *(answer_within(CALL_TIMEOUT_S, each.head_version.remote()) for each in ranks.values())
        )
        self.versions |= {actor_id: each for actor_id, each in zip(ranks, answers, strict=True) if each is not None}

    async def _swap(self, head: HeldHead, epoch: int) -> None:
        try:
            await self._stage(head)
        except (RayError, TimeoutError) as error:
            # If a rank has died, the watchdog ends the epoch.
            logger.warning(
                "A rank could not take head %d (%s). All keep the one that they have.", head.version, first_line(error)
            )
            return await asyncio.sleep(_RETRY_S)
        planner = self._pool.layout.planner_of(self._dp_ranks[0])
        self._named = head.version
        self._pool.members[planner].actor.enqueue.remote(UseHead(epoch, head.version))

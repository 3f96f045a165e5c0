"""EPLB: follows the experts' loads, and moves them. Every rank stages a new map before any plan names it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from itertools import count
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from ray.exceptions import RayError

from ...engine.balancing.expert_map import MAX_MOVES, ExpertMap, Placements
from ...engine.balancing.policy import imbalance, rebalanced
from ...engine.config.parallel import TARGET
from ...engine.config.parallel_options import EplbOptions
from ...engine.config.timeouts import ready_timeout_s
from ...engine.messages import UseExperts
from ...models.errors import first_line
from .pool.actor_pool import ActorPool
from .watchdog import within

logger = logging.getLogger("ray.serve")

T = TypeVar("T")
POLL_S = 0.25
Loads = dict[str, np.ndarray]  # by layer, and then by expert


class ExpertBalancer:
    """Its map outlives any rank, and each epoch starts with it."""

    def __init__(self, pool: ActorPool, options: EplbOptions) -> None:
        self.map, self._pool, self._options = ExpertMap(), pool, options
        self._versions, self._num_moves, self._imbalance = count(1), 0, 1.0
        self._placements: Placements = {}  # of all layers, as the ranks have them

    async def _ask(self, call: Callable[[Any], Awaitable[T]]) -> list[T]:
        members = self._pool.members_of(range(self._pool.layout.dp_size)).items()
        calls = (call(each.actor) for actor_id, each in members if actor_id.role == TARGET)
        return await within(ready_timeout_s(), asyncio.gather(*calls))

    async def _progress(self) -> tuple[int, int]:
        """The fewest steps that a rank has launched, and the oldest map in use."""
        steps, versions = zip(*await self._ask(lambda rank: rank.expert_progress.remote()), strict=True)
        return min(steps), min(versions)

    async def _loads_after(self, num_steps: int) -> Loads:
        end = (await self._progress())[0] + num_steps
        while (await self._progress())[0] < end:
            await asyncio.sleep(POLL_S)
        totals: Loads = {}
        for layers in await self._ask(lambda rank: rank.expert_loads.remote()):
            for name, (self._placements[name], loads) in layers.items():
                totals[name] = totals.get(name, 0) + np.array(loads)
        return totals

    async def follow(self, epoch: int) -> None:
        """Never returns. Cancel it when the epoch ends."""
        window = min(self._options.window_size, self._options.step_interval)
        while True:
            try:
                before = await self._loads_after(self._options.step_interval - window)
                after = await self._loads_after(window)
                await self._balance({name: after[name] - before[name] for name in after}, epoch)
            except (RayError, TimeoutError) as error:
                # If a rank has died, the watchdog ends the epoch.
                logger.warning("The experts stay where they are for now: %s", first_line(error))
                await asyncio.sleep(POLL_S)

    def _mean_imbalance(self, loads: Loads) -> float:
        size = self._pool.layout.ep_size
        return fmean(
            [imbalance(self._placements[name], each, size) for name, each in loads.items() if each.any()] or [1]
        )

    async def _balance(self, loads: Loads, epoch: int) -> None:
        self._imbalance, moved_before = self._mean_imbalance(loads), self._num_moves
        for name, own in loads.items() if self._options.rebalance else ():
            while True:
                arguments = (self._placements[name], own, self._pool.layout.ep_size, MAX_MOVES)
                if (wanted := await asyncio.to_thread(rebalanced, *arguments)) == self._placements[name]:
                    break
                await self._move(name, wanted, epoch)
        if self._options.log_balancedness:
            text = "The busiest EP rank had %.2f times the mean load. After %d moves, it would have had %.2f."
            logger.info(text, self._imbalance, self._num_moves - moved_before, self._mean_imbalance(loads))

    async def _move(self, name: str, placement: list[int], epoch: int) -> None:
        change = ExpertMap(next(self._versions), {name: placement})
        await self._ask(lambda rank: rank.stage_experts.remote(change))
        self._num_moves += sum(old != new for old, new in zip(self._placements[name], placement, strict=True))
        self._placements[name], self.map = placement, ExpertMap(change.version, self.map.placements | {name: placement})
        self._pool.members[self._pool.layout.planner_of(0)].actor.enqueue.remote(UseExperts(epoch, change.version))
        # A rank has room for one staged map, and an idle one has had no plan that names this one.
        while not await self._is_in_use():
            await asyncio.sleep(POLL_S)

    async def _is_in_use(self) -> bool:
        try:
            return (await self._progress())[1] == self.map.version
        except (RayError, TimeoutError):
            return False

    def series(self) -> list[Metric]:
        ratio = "The busiest EP rank's load over the mean, in the last window. It is the mean over the MoE layers."
        return [
            GaugeMetricFamily("outrider:expert_imbalance", ratio, self._imbalance),
            CounterMetricFamily("outrider:expert_moves", "Slots that have got another expert.", self._num_moves),
        ]

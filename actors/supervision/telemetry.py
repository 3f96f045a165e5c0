"""Gathers the metrics of one replica of the model. No scrape waits long for an actor, and no counter falls."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from prometheus_client import Metric

from ...engine.config.parallel import TARGET, ActorId, ParallelLayout
from ...engine.supervision.ledger import ActorLedger, RankLedger
from ...engine.supervision.report import Report
from ...engine.supervision.series import memory_series, rank_counts, rank_series
from ..client.endpoint import Endpoint
from .pool.actor_pool import ActorPool
from .watchdog import CALL_TIMEOUT_S, Member, answer_within


class Telemetry:
    def __init__(self, layout: ParallelLayout, pool: ActorPool, endpoints: Callable[[], list[Endpoint]]) -> None:
        """`layout` is the largest that the engine may have."""
        self._layout, self._pool, self._endpoints = layout, pool, endpoints
        self._actor_ids: defaultdict[ActorId, ActorLedger] = defaultdict(ActorLedger)
        self._ranks = RankLedger(layout)

    async def collect(self, watchdog: Any) -> list[Metric]:
        """An actor that does not answer has no gauges, and its counters keep their last values."""
        calls = [
            self._ask(actor_id, member) for actor_id, member in self._pool.members.items() if actor_id.role != TARGET
        ]
        gauges = [family for families in await asyncio.gather(*calls, self._read(watchdog)) for family in families]
        totals = [family for ledger in self._actor_ids.values() for family in ledger.totals()]
        counts = {rank: each for rank, each in self._ranks.totals().items() if rank < self._pool.layout.num_ranks}
        return gauges + totals + rank_series(self._layout, counts)

    async def _ask(self, actor_id: ActorId, member: Member) -> list[Metric]:
        families: list[Metric] | None = await answer_within(CALL_TIMEOUT_S, member.actor.metrics.remote())
        if families is None or self._pool.members.get(actor_id) is not member:
            return []
        self._actor_ids[actor_id].note(member.identity.process, families)
        return [family for family in families if family.type == "gauge"]

    async def _read(self, watchdog: Any) -> list[Metric]:
        """The ranks are not called. Their status boards are read from outside."""
        endpoints = self._endpoints()
        snapshots = await answer_within(CALL_TIMEOUT_S, watchdog.read.remote()) or {}
        counts = rank_counts(self._layout, snapshots)
        for before, after in zip(endpoints, self._endpoints(), strict=True):
            # During a rebuild, a board may belong to either epoch.
            if before.is_ready and after.is_ready and before.epoch == after.epoch:
                self._ranks.note(before.dp_ranks, before.epoch, counts)
        return memory_series(self._layout, snapshots)

    def note_crash(self, endpoint: Endpoint, report: Report) -> None:
        """A hang report holds the final counts of its epoch."""
        by_name = {process["name"]: process.get("counters", {}) for process in report["processes"]}
        names = {rank: self._layout.name(self._layout.actor_id_of(rank)) for rank in range(self._layout.num_ranks)}
        counts = {rank: by_name.get(name, {}) for rank, name in names.items()}
        self._ranks.note(endpoint.dp_ranks, endpoint.epoch, counts)

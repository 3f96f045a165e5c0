"""Gathers the metrics of one replica of the model. No scrape waits long for an actor, and no counter falls."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from prometheus_client import Metric

from ..engine.layout import TARGET, Layout, Seat
from ..engine.supervision.ledger import RankLedger, SeatLedger
from ..engine.supervision.report import Report
from ..engine.supervision.series import memory_series, rank_counts, rank_series
from .endpoint import Endpoint
from .fleet import Fleet
from .watchdog import CALL_TIMEOUT_S, Member, answer_within


class Telemetry:
    def __init__(self, layout: Layout, fleet: Fleet, endpoint: Callable[[], Endpoint]) -> None:
        self._layout, self._fleet, self._endpoint = layout, fleet, endpoint
        self._seats: defaultdict[Seat, SeatLedger] = defaultdict(SeatLedger)
        self._ranks = RankLedger(layout)

    async def collect(self, watchdog: Any) -> list[Metric]:
        """An actor that does not answer has no gauges, and its counters stand still."""
        calls = [self._ask(seat, member) for seat, member in self._fleet.members.items() if seat.role != TARGET]
        gauges = [family for families in await asyncio.gather(*calls, self._read(watchdog)) for family in families]
        totals = [family for ledger in self._seats.values() for family in ledger.totals()]
        return gauges + totals + rank_series(self._layout, self._ranks.totals())

    async def _ask(self, seat: Seat, member: Member) -> list[Metric]:
        families: list[Metric] | None = await answer_within(CALL_TIMEOUT_S, member.actor.metrics.remote())
        if families is None or self._fleet.members.get(seat) is not member:
            return []
        self._seats[seat].note(member.identity.process, families)
        return [family for family in families if family.type == "gauge"]

    async def _read(self, watchdog: Any) -> list[Metric]:
        """The ranks are asked nothing: their boards are read from outside."""
        before = self._endpoint()
        readings = await answer_within(CALL_TIMEOUT_S, watchdog.read.remote()) or {}
        # During a rebuild, a board may belong to either epoch.
        if before.is_ready and self._endpoint().is_ready and before.epoch == self._endpoint().epoch:
            self._ranks.note(before.epoch, rank_counts(self._layout, readings))
        return memory_series(self._layout, readings)

    def note_crash(self, report: Report) -> None:
        """The report holds the last counts of the epoch that it ends."""
        by_name = {process["name"]: process.get("counters", {}) for process in report["processes"]}
        names = {rank: self._layout.name(self._layout.seat_of(rank)) for rank in range(self._layout.num_ranks)}
        self._ranks.note(self._endpoint().epoch, {rank: by_name.get(name, {}) for rank, name in names.items()})

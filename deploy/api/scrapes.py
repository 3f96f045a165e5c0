"""Shares one collection of metrics among scrapes. llm-d scrapes every 50 ms, and a collection calls every actor."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

_MIN_REUSE_S, _MAX_REUSE_S = 0.25, 2.0
# A large engine's collection is reused for longer, so that collecting takes this share of the time.
_BUSY_SHARE = 0.1
# A client that scrapes after a reply expects to find it counted. That forces a collection, within this budget.
_MAX_FORCED, _FORCED_PER_S = 50, 1.0


class _Collection(NamedTuple):
    text: str
    expires_s: float
    num_changes: int


class ScrapeCache:
    def __init__(
        self,
        collect: Callable[[], Awaitable[str]],
        count_changes: Callable[[], int],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`count_changes` rises whenever a client has done something that the metrics should show."""
        self._collect, self._count_changes, self._clock = collect, count_changes, clock
        self._last: _Collection | None = None
        self._collecting: asyncio.Task[_Collection] | None = None
        self._budget, self._budget_s = float(_MAX_FORCED), clock()

    async def text(self) -> str:
        arrival_s, num_changes, collection = self._clock(), self._count_changes(), self._last
        if collection is None or collection.expires_s <= arrival_s:
            collection = await self._next()
        if collection.num_changes < num_changes and self._may_force():
            # One that is under way may have begun before the change.
            while collection.num_changes < num_changes:
                collection = await self._next()
        return collection.text

    def _may_force(self) -> bool:
        now_s = self._clock()
        self._budget, self._budget_s = min(_MAX_FORCED, self._budget + (now_s - self._budget_s) * _FORCED_PER_S), now_s
        if is_allowed := self._budget >= 1:
            self._budget -= 1
        return is_allowed

    async def _next(self) -> _Collection:
        if self._collecting is None or self._collecting.done():
            self._collecting = asyncio.create_task(self._collect_once())
        # A scraper that gives up must not cancel it for the others.
        return await asyncio.shield(self._collecting)

    async def _collect_once(self) -> _Collection:
        began_s, num_changes = self._clock(), self._count_changes()
        text = await self._collect()
        reuse_s = min(_MAX_REUSE_S, max(_MIN_REUSE_S, (self._clock() - began_s) / _BUSY_SHARE))
        self._last = _Collection(text, self._clock() + reuse_s, num_changes)
        return self._last

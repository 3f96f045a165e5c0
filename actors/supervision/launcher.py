"""Creates and loads the missing actors of some DP groups, under the watchdog."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from ray.exceptions import RayError, RayTaskError

from ...engine.config.timeouts import ready_timeout_s
from ...engine.supervision.findings import Finding
from ...engine.supervision.report import make_report
from ...models.errors import StartupError, first_line
from .pool.actor_pool import ActorPool
from .watchdog import CALL_TIMEOUT_S, Alarm, answer_within
from .watchdog_handle import WatchdogHandle


class Launcher:
    """Each method returns None if its work succeeds before any alarm."""

    def __init__(self, pool: ActorPool, watchdog: WatchdogHandle, dp_ranks: range) -> None:
        self._pool, self._watchdog, self._dp_ranks = pool, watchdog, dp_ranks
        # Until then, a `StartupError` means bad options, and is raised as it is.
        self.has_served = False

    async def load_missing(self) -> Alarm | None:
        pool, dp_ranks = self._pool, self._dp_ranks
        try:
            await pool.create_missing(dp_ranks)
            if alarm := await self.run_watched(pool.resolve(dp_ranks)):
                return alarm
            await pool.create_missing(dp_ranks)
        except (RayError, TimeoutError) as error:
            return self._alarm_for(error)
        return await self.run_watched(pool.load(dp_ranks))

    async def run_watched(self, work: Coroutine[Any, Any, None]) -> Alarm | None:
        pool, members = self._pool, self._pool.members_of(self._dp_ranks)
        watching = asyncio.create_task(
            self._watchdog.next_alarm(pool.layout, self._dp_ranks, members, pool.remote_probes)
        )
        working = asyncio.create_task(work)
        try:
            await asyncio.wait((watching, working), return_when=asyncio.FIRST_COMPLETED)
            if watching.done():
                return watching.result()
            if (error := working.exception()) is None:
                return None
            fallback = self._alarm_for(error)
            # Prefer the watchdog's report, which names the culprit.
            return await answer_within(CALL_TIMEOUT_S, watching) or fallback
        finally:
            watching.cancel()
            working.cancel()

    def _alarm_for(self, error: BaseException) -> Alarm:
        cause = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, StartupError) and not self.has_served:
            raise type(cause)(str(cause)) from None
        layout, absent = self._pool.layout, self._pool.unloaded(self._dp_ranks)
        names = ", ".join(map(layout.name, absent)) or "an actor"
        if isinstance(cause, TimeoutError):
            finding = Finding("stalled", f"{names} did not start within {ready_timeout_s():g} s", absent)
        else:
            kind = "raised" if isinstance(error, RayTaskError) else "died"
            finding = Finding(kind, f"{names} did not start ({first_line(cause)})", absent)
        return Alarm(absent, make_report(layout, finding._replace(phase="starting"), {}, {}))

"""Supervises one model replica: rebuilds it after the watchdog's alarms, within a bound on restarts."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from prometheus_client import Metric
from ray.exceptions import RayError, RayTaskError

from ...engine.config.options import Options, WatchdogOptions
from ...engine.config.parallel import DRAFT, SCHEDULER, TARGET, TRANSFER, ActorId
from ...engine.config.timeouts import ready_timeout_s
from ...engine.messages import DepthLimit, DrafterLost
from ...engine.scheduling.backlog import Backlog
from ...engine.supervision.crashes import WINDOW_S, CrashPolicy
from ...engine.supervision.faults import Fault
from ...engine.supervision.findings import Finding
from ...engine.supervision.hang_log import HangLog
from ...engine.supervision.report import make_report
from ...engine.supervision.series import info_series, recovery_series
from ...models.errors import StartupError, TransientStartupError, first_line
from ..client.endpoint import Endpoint, EngineDown
from .actor_pool import ActorPool
from .telemetry import Telemetry
from .watchdog import CALL_TIMEOUT_S, Alarm, answer_within, within
from .watchdog_handle import WatchdogHandle

logger = logging.getLogger("ray.serve")

_LONG_POLL_S = 1.0
# Longer than an ingress takes between two polls.
_SUSPECT_QUIET_S = 2.5


class EngineSupervisor:
    def __init__(self, options: Options, use_gpu: bool, launch_id: str, labels: dict[str, str]) -> None:
        """`labels` are added to its hang reports. `labels["replica"]` is its name."""
        self._layout, self._clock = options.layout, asyncio.get_running_loop().time
        self._settings = options.watchdog_config or WatchdogOptions()
        self.hangs = HangLog(self._settings, logger)
        self._labels = labels
        self.failure: str | None = None  # once set, only Serve can replace this replica
        self._crashes = CrashPolicy(self._settings.max_restarts)
        self._lasting_faults: list[Fault] = []
        self._endpoint = Endpoint(0, labels["replica"])
        self._depth_limit: int | None = None
        self._changed = asyncio.Event()
        self._suspect_seen_s = 0.0
        self._supervisor: asyncio.Task[None] | None = None
        self._watchdog = WatchdogHandle(self._layout, self._settings.timeout, self._report)
        self.pool = ActorPool(options, use_gpu, launch_id)
        self._telemetry = Telemetry(self._layout, self.pool, lambda: self._endpoint)

    async def start(self) -> None:
        logger.info("Starting the engine's processes.")
        try:
            if alarm := await self._bring_up():
                self.hangs.add(alarm.report, self._labels)
                kind = StartupError if alarm.report["kind"] == "raised" else TransientStartupError
                raise kind(f"the engine did not start: {alarm.report['summary']}.")
        except BaseException:
            self.stop()
            raise
        self._supervisor = asyncio.create_task(self._supervise())

    async def _supervise(self) -> None:
        try:
            while True:
                alarm = await self._run_watched(self._run_bisection())
                assert alarm is not None
                await self._recover(alarm)
        except Exception as error:  # whatever it is, only Serve can help now
            self.failure = str(error) if isinstance(error, EngineDown) else f"recovery failed: {error!r}"
            logger.error("This replica gives up: %s", self.failure, exc_info=not isinstance(error, EngineDown))
            self.stop()

    async def _recover(self, first: Alarm) -> None:
        began_s, before = self._clock(), dict(self.pool.members)
        self._telemetry.note_crash(first.report)
        alarm: Alarm | None = first
        if all(actor_id.role == DRAFT for actor_id in first.culprits):
            self._count(first)
            alarm = await self._replace_drafts(first.culprits)
        while True:
            self._publish(is_ready=False)
            if alarm:
                self._count(alarm)
                await self.pool.kill(alarm.culprits)
            await self.pool.halt()
            if (alarm := await self._bring_up()) is None:
                break
        replaced = [
            self._layout.name(actor_id)
            for actor_id, member in self.pool.members.items()
            if member != before.get(actor_id)
        ]
        self.hangs.note_recovery(first.report, self._clock() - began_s, replaced)

    async def _replace_drafts(self, actor_ids: list[ActorId]) -> Alarm | None:
        """The engine goes on without drafts meanwhile. The new actors join at the next epoch."""
        await self.pool.kill(actor_ids)
        for actor_id in actor_ids:
            for role in (SCHEDULER, TARGET, TRANSFER):
                if member := self.pool.members.get(ActorId(role, actor_id.dp_rank)):
                    member.actor.enqueue.remote(DrafterLost(self._endpoint.epoch))
        # The second watch includes the new actors.
        return await self._run_watched(self.pool.create_missing()) or await self._run_watched(self.pool.load())

    async def _bring_up(self) -> Alarm | None:
        async def start() -> None:
            await self.pool.load()
            await self.pool.arm(self._lasting_faults, is_only=True)
            epoch = await self.pool.start()
            actor_ids = (ActorId(SCHEDULER, group) for group in range(self._layout.dp_size))
            schedulers = [self.pool.members[actor_id].identity.address for actor_id in actor_ids]
            side_channels = [source for _, source in sorted(self.pool.side_channels.items())]
            places = {"schedulers": schedulers, "side_channels": side_channels}
            self._publish(is_ready=True, epoch=epoch, num_blocks=self.pool.num_blocks, **places)
            self.limit_drafts(self._depth_limit)

        try:
            await self.pool.create_missing()
            if alarm := await self._run_watched(self.pool.resolve()):
                return alarm
            await self.pool.create_missing()
        except (RayError, TimeoutError) as error:
            return self._alarm_for(error)
        return await self._run_watched(start())

    async def _run_watched(self, work: Coroutine[Any, Any, None]) -> Alarm | None:
        """Runs `work` under the watchdog. None if it succeeds before any alarm."""
        watching = asyncio.create_task(self._watchdog.next_alarm(dict(self.pool.members), self.pool.remote_probes))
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
        if isinstance(cause, StartupError) and self._supervisor is None:
            raise type(cause)(str(cause)) from None
        absent = self.pool.unloaded()
        names = ", ".join(map(self._layout.name, absent)) or "an actor"
        if isinstance(cause, TimeoutError):
            finding = Finding("stalled", f"{names} did not start within {ready_timeout_s():g} s", absent)
        else:
            kind = "raised" if isinstance(error, RayTaskError) else "died"
            finding = Finding(kind, f"{names} did not start ({first_line(cause)})", absent)
        return Alarm(absent, make_report(self._layout, finding._replace(phase="starting"), {}, {}))

    def _report(self, alarm: Alarm) -> None:
        # `stop` can come from another thread, and the deaths that it causes must not be reported.
        if self.failure:
            raise asyncio.CancelledError
        self.hangs.add(alarm.report, self._labels)

    def _count(self, alarm: Alarm) -> None:
        """Counts a crash towards `max_restarts`, and against the requests that were running."""
        self._report(alarm)
        running = alarm.report["request_ids"]
        if not self._crashes.note_crash(running, alarm.has_committed, self._clock(), alarm.advancing_ids):
            raise EngineDown(
                f"more than {self._settings.max_restarts} failures in {WINDOW_S:g} s, with no request to blame. "
                f"The last: {alarm.report['summary']}"
            )

    async def _run_bisection(self) -> None:
        """Never returns. Suspects are cleared once no ingress has reported for a while that one is yet to advance."""
        while True:
            await asyncio.sleep(_LONG_POLL_S / 4)
            if self._endpoint.bisection.under_test and self._clock() - self._suspect_seen_s > _SUSPECT_QUIET_S:
                self._crashes.clear_suspects()
                self._publish()

    def _publish(self, **changes: Any) -> None:
        version = self._endpoint.version + 1
        self._endpoint = self._endpoint._replace(version=version, bisection=self._crashes.bisection, **changes)
        self._suspect_seen_s = self._clock()
        self._changed.set()
        self._changed = asyncio.Event()

    async def endpoint(self, known_version: int, awaits_bisection: bool) -> Endpoint:
        """A long poll: if the caller's version is current, it waits a moment for a change."""
        if awaits_bisection:
            self._suspect_seen_s = self._clock()
        if known_version == self._endpoint.version and not self.failure:
            with suppress(TimeoutError):
                await within(_LONG_POLL_S, self._changed.wait())
        if self.failure:
            raise EngineDown(self.failure)
        return self._endpoint

    async def metrics(self) -> list[Metric]:
        families = await self._telemetry.collect(self._watchdog.actor)
        return [*families, *recovery_series(self.hangs, self._endpoint.is_ready), info_series(self.pool.config)]

    def _schedulers(self) -> list[Any]:
        return [member.actor for actor_id, member in self.pool.members.items() if actor_id.role == SCHEDULER]

    async def backlogs(self) -> list[Backlog]:
        """One for each DP group, or none if the engine is down."""
        if self.failure or not self._endpoint.is_ready:
            return []
        calls = (answer_within(CALL_TIMEOUT_S, each.backlog.remote()) for each in self._schedulers())
        answers: list[Backlog | None] = await asyncio.gather(*calls)
        return [each for each in answers if each] if all(answers) else []

    async def reset_prefix_cache(self, tenant_id: str = "") -> bool:
        """Whether every DP group has done so. A scheduler that does not exist yet has an empty cache."""
        calls = (each.reset_prefix_cache.remote(tenant_id) for each in self._schedulers())
        return all(await asyncio.gather(*(answer_within(CALL_TIMEOUT_S, each) for each in calls)))

    def limit_drafts(self, depth: int | None) -> None:
        """None restores the configured depth. The limit survives rebuilds."""
        self._depth_limit = depth
        for scheduler in self._schedulers() if self._endpoint.is_ready else ():
            scheduler.enqueue.remote(
                DepthLimit(self._endpoint.epoch, self.pool.config.num_speculative_tokens if depth is None else depth)
            )

    async def inject(self, fault: Fault | None) -> None:
        """None withdraws all faults."""
        if not self._endpoint.is_ready:
            raise EngineDown("the engine is being rebuilt. Try again shortly.")
        if fault is None:
            self._lasting_faults = []
        elif fault.token_id is not None:
            self._lasting_faults.append(fault)
        await self.pool.arm([fault] if fault else [], is_only=fault is None)

    async def flush_records(self, timeout_s: float) -> None:
        """Publishes the hidden states of the requests that have ended."""
        leaders = [
            each.actor for actor_id, each in self.pool.members.items() if actor_id == ActorId(TARGET, actor_id.dp_rank)
        ]
        await asyncio.gather(*(answer_within(timeout_s, each.flush_records.remote(timeout_s)) for each in leaders))

    def stop(self) -> None:
        self.failure = self.failure or "the engine was stopped"
        if self._supervisor and not self._supervisor.get_loop().is_closed():
            self._supervisor.get_loop().call_soon_threadsafe(self._supervisor.cancel)
        self._watchdog.kill()
        self.pool.stop()

"""Supervises one model replica: starts its actors, and answers for all its lockstep groups."""

import asyncio
import logging
from contextlib import suppress

from prometheus_client import Metric

from ...engine.config.options import Options, WatchdogOptions
from ...engine.config.parallel import TARGET, ActorId
from ...engine.scheduling.backlog import Backlog
from ...engine.supervision.faults import Fault, TrainerFault
from ...engine.supervision.hang_log import HangLog
from ...engine.supervision.series import cache_series, info_series, recovery_series
from ...models.errors import StartupError, TransientStartupError
from ..client.endpoint import Endpoint, EngineDown
from .elastic import ElasticSupervisor
from .expert_balancer import ExpertBalancer
from .group import GroupSupervisor, ReplicaState
from .launcher import Launcher
from .pool.actor_pool import ActorPool
from .telemetry import Telemetry
from .trainer_keeper import TrainerKeeper
from .watchdog import CALL_TIMEOUT_S, Alarm, answer_within, within
from .watchdog_handle import WatchdogHandle

logger = logging.getLogger("ray.serve")

_LONG_POLL_S = 1.0
_DRAIN_POLL_S = 1.0


class EngineSupervisor:
    def __init__(self, options: Options, use_gpu: bool, launch_id: str, labels: dict[str, str]) -> None:
        """`labels` are added to its hang reports. `labels["replica"]` is its name."""
        layout, settings = options.layout, options.watchdog_config or WatchdogOptions()
        self.hangs = HangLog(settings, logger)
        self._labels = labels
        self.failure: str | None = None  # once set, only Serve can replace this replica
        self._changed = asyncio.Event()
        self._supervising: asyncio.Task[None] | None = None
        self._watchdog = WatchdogHandle(settings.timeout, self._report)
        self.pool = ActorPool(options, use_gpu, launch_id)
        self._trainer = TrainerKeeper(self.pool, settings.timeout) if options.training else None
        self.pool.load_trainer = self._trainer.start if self._trainer else None
        self._state = ReplicaState(
            name=labels["replica"],
            settings=settings,
            pool=self.pool,
            watchdog=self._watchdog,
            telemetry=Telemetry(options.at_largest.layout, self.pool, self._endpoints),
            report=self._report,
            note_recovery=self.hangs.note_recovery,
            announce=self._announce,
            trainer=self._trainer,
            balancer=ExpertBalancer(self.pool, options.eplb_config) if layout.uses_eplb else None,
        )
        self.elastic = ElasticSupervisor(self._state, self._dp_ranks) if options.enable_elastic_ep else None
        self._groups: list[GroupSupervisor] = (
            [self.elastic]
            if self.elastic
            else [GroupSupervisor(self._state, each) for each in layout.lockstep_groups()]
        )

    @property
    def _dp_ranks(self) -> range:
        return range(self.pool.layout.dp_size)

    async def start(self) -> None:
        logger.info("Starting the engine's processes.")
        starts: list[asyncio.Task[Alarm | None]] = []
        try:
            # All groups load together, since the smallest KV cache that any can afford is the size for all.
            self._require_success(await Launcher(self.pool, self._watchdog, self._dp_ranks).load_missing())
            starts = [asyncio.create_task(group.start_epoch()) for group in self._groups]
            for start in asyncio.as_completed(starts):
                self._require_success(await start)
        except BaseException:
            for task in starts:
                task.cancel()
            self.stop()
            raise
        self._supervising = asyncio.create_task(self._supervise())

    def _require_success(self, alarm: Alarm | None) -> None:
        if alarm:
            self.hangs.add(alarm.report, self._labels)
            kind = StartupError if alarm.report["kind"] == "raised" else TransientStartupError
            raise kind(f"the engine did not start: {alarm.report['summary']}.")

    async def _supervise(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for group in self._groups:
                    tasks.create_task(group.supervise())
                tasks.create_task(self._follow_drains())
                if self.elastic:
                    tasks.create_task(self.elastic.regrow())
                if self._trainer:
                    tasks.create_task(self._trainer.supervise())
        except ExceptionGroup as errors:  # whatever they are, only Serve can help now
            error = errors.exceptions[0]
            self.failure = str(error) if isinstance(error, EngineDown) else f"recovery failed: {error!r}"
            trace = None if isinstance(error, EngineDown) else error
            logger.error("This replica gives up: %s", self.failure, exc_info=trace)
            self.stop()

    async def _follow_drains(self) -> None:
        """Serve moves a replica whose own node drains, and does not look at the replica's other nodes."""
        while True:
            await asyncio.sleep(_DRAIN_POLL_S)
            await self.pool.find_draining_nodes()
            for group in self._groups:
                group.note_draining_nodes()

    def _report(self, alarm: Alarm) -> None:
        # `stop` can come from another thread, and the deaths that it causes must not be reported.
        if self.failure:
            raise asyncio.CancelledError
        self.hangs.add(alarm.report, self._labels)

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _endpoints(self) -> list[Endpoint]:
        return [group.endpoint for group in self._groups]

    @property
    def is_ready(self) -> bool:
        """Whether all its groups are."""
        return all(group.endpoint.is_ready for group in self._groups)

    async def endpoints(self, known_versions: dict[str, int], trials: set[str]) -> list[Endpoint]:
        """A long poll: if the caller's versions are current, it waits a moment for a change.

        `trials` names the endpoints at which the caller has a suspect that is yet to advance.
        """
        for group in self._groups:
            if group.endpoint.name in trials:
                group.note_waiting_suspect()
        if all(known_versions.get(each.name) == each.version for each in self._endpoints()) and not self.failure:
            with suppress(TimeoutError):
                await within(_LONG_POLL_S, self._changed.wait())
        if self.failure:
            raise EngineDown(self.failure)
        return self._endpoints()

    async def metrics(self) -> list[Metric]:
        families, config = await self._state.telemetry.collect(self._watchdog.actor), self.pool.config
        facts = [info_series(config), cache_series(config, self.pool.num_blocks)]
        if self._trainer:
            versions = {
                rank: each for group in self._groups if group.swaps for rank, each in group.swaps.versions.items()
            }
            facts += self._trainer.record.series(self.pool.layout, versions)
        facts += self._state.balancer.series() if self._state.balancer else []
        num_ready = sum(len(each.dp_ranks) for each in self._endpoints() if each.is_ready)
        return [*families, *recovery_series(self.hangs, num_ready), *facts]

    async def backlogs(self) -> list[Backlog]:
        """One for each DP group that is ready, or none if one of those does not answer."""
        if self.failure:
            return []
        schedulers = [each for group in self._groups if group.endpoint.is_ready for each in group.schedulers]
        calls = (answer_within(CALL_TIMEOUT_S, each.backlog.remote()) for each in schedulers)
        answers: list[Backlog | None] = await asyncio.gather(*calls)
        return [each for each in answers if each] if all(answers) else []

    async def reset_prefix_cache(self, tenant_id: str = "") -> bool:
        """Whether every DP group has done so. A scheduler that does not exist yet has an empty cache."""
        calls = (each.reset_prefix_cache.remote(tenant_id) for group in self._groups for each in group.schedulers)
        return all(await asyncio.gather(*(answer_within(CALL_TIMEOUT_S, each) for each in calls)))

    def limit_drafts(self, depth: int | None) -> None:
        """None restores the configured depth."""
        self._state.depth_limit = depth
        for group in self._groups:
            group.apply_depth_limit()

    async def inject(self, fault: Fault | TrainerFault | None) -> None:
        """None withdraws all of the ranks' faults."""
        if isinstance(fault, TrainerFault):
            assert self._trainer is not None
            return await self._trainer.inject(fault)
        if not self.is_ready:
            raise EngineDown("the engine is being rebuilt. Try again shortly.")
        if fault is None:
            self._state.lasting_faults = []
        elif fault.token_id is not None:
            self._state.lasting_faults.append(fault)
        await self.pool.arm(self._dp_ranks, [fault] if fault else [], is_only=fault is None)

    async def flush_records(self, timeout_s: float) -> None:
        """Publishes the hidden states of the requests that have ended."""
        leaders = [
            each.actor for actor_id, each in self.pool.members.items() if actor_id == ActorId(TARGET, actor_id.dp_rank)
        ]
        await asyncio.gather(*(answer_within(timeout_s, each.flush_records.remote(timeout_s)) for each in leaders))

    def stop(self) -> None:
        self.failure = self.failure or "the engine was stopped"
        if self._supervising and not self._supervising.get_loop().is_closed():
            self._supervising.get_loop().call_soon_threadsafe(self._supervising.cancel)
        self._watchdog.kill()
        self.pool.stop()

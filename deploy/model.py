"""The Serve deployment that owns an engine's actors."""

import asyncio
import logging
import time
import uuid
from typing import Any

import psutil
import ray
from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from ray import serve

from ..actors.client.endpoint import Endpoint, EngineDown
from ..actors.placement import PROCESS_CPUS, resource_bundles
from ..actors.supervision.elastic import ScaleFailed, ScaleState
from ..actors.supervision.supervisor import EngineSupervisor
from ..engine.config.engine_config import EngineConfig
from ..engine.config.options import Options
from ..engine.config.speculation import UNUSED_HEAD
from ..engine.logs import configure_logs
from ..engine.metrics import relabel
from ..engine.supervision.faults import Fault, TrainerFault
from ..engine.supervision.report import Report
from ..engine.supervision.series import resident_series
from ..engine.text.tokenizer_files import TokenizerFiles
from ..models.errors import StartupError
from .runtime.announcement import describe_engine
from .runtime.starting import LONGEST_RETRY_DELAY_S, own_deployments, retry_transient, startup_error_in
from .runtime.status_line import log_status
from .runtime.tuning import check_autoscaling, parse_tuning

logger = logging.getLogger("ray.serve")

# Beyond it, Serve queues requests in its proxy.
MAX_OPEN_REQUESTS = 4096
# The end of `shutdown_timeout` that goes to stopping the processes.
_TEARDOWN_S = 5.0
# The part of that time that saving the last captured records may not use.
_KILL_S = 2.0
# An ingress needs this long to learn that a replica is leaving, and to hand it the requests that it held back.
_NOTICE_S = 4.0
# A replica can be evicted while it starts. Serve also allows only RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT (3) for each.
MAX_STARTS = 1_000_000


def drain_time_s(options: Options) -> float:
    return options.shutdown_timeout - min(_TEARDOWN_S, options.shutdown_timeout / 2)


def stop_time_s(options: Options) -> float:
    return max(options.shutdown_timeout, _TEARDOWN_S)


def common_settings(options: Options) -> dict[str, Any]:
    return {
        "ray_actor_options": {"num_cpus": PROCESS_CPUS},
        "logging_config": {
            "enable_access_log": False,
            "log_level": options.log_level.upper(),
            "encoding": options.log_format.upper(),
        },
        "max_constructor_retry_count": MAX_STARTS,
        "max_ongoing_requests": MAX_OPEN_REQUESTS,
        "graceful_shutdown_timeout_s": stop_time_s(options),
        "graceful_shutdown_wait_loop_s": 0.2,
    }


async def _raise_last_failure(deployment: str, launch_id: str) -> None:
    """Serve starts another replica at once after any error, and each would load the weights again."""
    status = (await own_deployments()).get(deployment)
    if status and launch_id in status.message and (cause := startup_error_in(status.message)):
        # Serve counts its tries until a replica has run. After that, the options are known to be good.
        if "more time(s)" in status.message:
            raise StartupError(cause)
        await asyncio.sleep(LONGEST_RETRY_DELAY_S)


class Model:
    """Owns one engine's actors. It carries no request and no token."""

    async def __init__(self, options: Options, use_gpu: bool, launch_id: str) -> None:  # type: ignore[misc]
        configure_logs(options)
        context = serve.get_replica_context()
        # Serve would show these only after the weights are loaded.
        settings = context._deployment_config
        check_autoscaling(settings.autoscaling_config)
        self._tuning, self._is_tuning_refused = parse_tuning(settings.user_config, options), False
        self._name, self._has_drained = context.replica_id.unique_id, False
        self._labels = {"deployment": context.deployment.lower(), "replica": self._name}

        async def start_engine() -> EngineSupervisor:
            engine = EngineSupervisor(options, use_gpu, launch_id, self._labels)
            await engine.start()
            return engine

        try:
            await _raise_last_failure(context.deployment, launch_id)
            engine = await retry_transient(start_engine)
        except StartupError as error:
            error.add_note(f"In launch {launch_id}.")
            raise
        self._engine, self._config = engine, engine.pool.config
        logger.info("Outrider loaded %s.", describe_engine(self._config, engine.pool.num_blocks))
        if self._config.has_unused_head:
            logger.info(UNUSED_HEAD)
        if not options.disable_log_stats and logger.isEnabledFor(logging.INFO):
            self._status_line = asyncio.create_task(log_status(self._name, engine.metrics))

    async def reconfigure(self, user_config: Any, rank: Any) -> None:
        """Only with `rank` does Serve also call it when `user_config` is removed."""
        try:
            self._tuning = parse_tuning(user_config, self._config.options, self._config.num_speculative_tokens)
            self._is_tuning_refused = False
        except StartupError as error:
            # If this raised, Serve would stop a working replica over a typo.
            logger.error("The new user_config is refused, and the last good one stays: %r", str(error))
            self._is_tuning_refused = True
        self._engine.limit_drafts(self._tuning.num_speculative_tokens)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        if not (backlogs := await self._engine.backlogs()):
            return {}
        return {
            "queue": sum(each.queued_tokens for each in backlogs) / self._tuning.target_queued_tokens,
            "utilisation": sum(each.utilisation for each in backlogs) / len(backlogs),
        }

    async def config(self) -> EngineConfig:
        return self._config

    async def tokenizer_files(self, options: Options) -> TokenizerFiles | None:
        """None from a replica that an update is yet to replace."""
        return await asyncio.to_thread(TokenizerFiles.read, self._config) if options == self._config.options else None

    async def endpoints(self, options: Options, known_versions: dict[str, int], trials: set[str]) -> list[Endpoint]:
        # During an update, an old ingress must not send its token ids to a new model.
        if options != self._config.options:
            raise EngineDown("the engine runs with other options.")
        return await self._engine.endpoints(known_versions, trials)

    async def metrics(self) -> list[Metric]:
        meaning = "1 if the newest user_config is invalid, and an older one is in force."
        own = [
            GaugeMetricFamily("outrider:user_config_refused", meaning, self._is_tuning_refused),
            resident_series({"replica": psutil.Process().memory_info().rss}),
        ]
        return relabel([*await self._engine.metrics(), *own], {"model_name": self._config.model_name, **self._labels})

    async def reset_prefix_cache(self, tenant_id: str) -> bool:
        return await self._engine.reset_prefix_cache(tenant_id)

    async def scale(self, dp_size: int, patience_s: float) -> ScaleFailed | None:
        """It goes on if the caller leaves."""
        assert self._engine.elastic is not None
        try:
            await asyncio.shield(self._engine.elastic.scale(dp_size, patience_s))
        except ScaleFailed as error:
            return error
        return None

    async def scale_state(self) -> ScaleState:
        return self._engine.elastic.state if self._engine.elastic else ScaleState()

    async def hang_reports(self) -> list[Report]:
        return list(self._engine.hangs.recent)

    async def inject(self, fault: Fault | TrainerFault | None, replica: str | None) -> bool:
        """Whether this replica was meant."""
        if is_meant := replica in (None, self._name):
            await self._engine.inject(fault)
        return is_meant

    async def check_health(self) -> None:
        """A replica that is rebuilding is healthy: Serve would only replace it, and load every weight again."""
        if self._engine.failure:
            raise EngineDown(self._engine.failure)

    async def drain(self, timeout_s: float, notice_s: float = 0.0) -> None:
        """Waits until the engine holds no request and no lease."""
        self._has_drained, began_s = True, time.monotonic()
        try:
            async with asyncio.timeout(timeout_s):
                while backlogs := await self._engine.backlogs():
                    if time.monotonic() - began_s >= notice_s and all(each.is_idle for each in backlogs):
                        return
                    await asyncio.sleep(0.1)
        except TimeoutError:
            pass

    async def __del__(self) -> None:
        if hasattr(self, "_status_line"):
            self._status_line.cancel()
        if hasattr(self, "_engine"):
            options = self._config.options
            deadline_s = time.monotonic() + stop_time_s(options) - _KILL_S
            if not self._has_drained:
                await self.drain(drain_time_s(options), _NOTICE_S)
            if options.save_hidden_states_config:
                await self._engine.flush_records(deadline_s - time.monotonic())
            self._engine.stop()


def new_launch_id() -> str:
    """The replicas of one launch load the same commits, even those that start after a push upstream."""
    return uuid.uuid4().hex


def bind_model(options: Options, launch_id: str, name: str = Model.__name__) -> serve.Application:
    use_gpu = options.device == "cuda" or (options.device == "auto" and "GPU" in ray.cluster_resources())
    bundles, common = resource_bundles(options, use_gpu), common_settings(options)
    deployment = serve.deployment(Model, name=name, placement_group_bundles=bundles, health_check_period_s=2, **common)
    return deployment.bind(options, use_gpu, launch_id)

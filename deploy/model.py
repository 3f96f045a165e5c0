"""The deployment that owns an engine, and an ingress's way to its replicas."""

import asyncio
import logging
from typing import Any

import ray
from prometheus_client import Metric
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from ..actors.endpoint import Endpoint, EngineDown
from ..actors.group import EngineGroup
from ..actors.placement import PROCESS_CPUS, resource_bundles
from ..engine.config.options import Options
from ..engine.config.resolved import EngineConfig
from ..engine.supervision.faults import Fault
from ..engine.supervision.report import Report
from ..models.errors import StartupError

logger = logging.getLogger("ray.serve")

# Beyond it, Serve queues requests in its proxy.
MAX_OPEN_REQUESTS = 4096
COMMON_SETTINGS: dict[str, Any] = {
    "ray_actor_options": {"num_cpus": PROCESS_CPUS},
    "logging_config": {"enable_access_log": False},
    "max_constructor_retry_count": 1,
    "max_ongoing_requests": MAX_OPEN_REQUESTS,
}
_ANSWER_TIMEOUT_S = 10.0


class Model:
    """Owns one engine's actors. It carries no request and no token."""

    async def __init__(self, options: Options, use_gpu: bool) -> None:  # type: ignore[misc]
        context = serve.get_replica_context()
        is_alone = context.deployment == Model.__name__
        if is_alone and context.world_size > 1:
            raise StartupError("several replicas of Model are not supported yet. Set its num_replicas to 1.")
        self._name = context.replica_id.unique_id
        labels = {} if is_alone else {"deployment": context.deployment.lower(), "replica": self._name}
        self._group = EngineGroup(options, use_gpu, self._name, labels)
        await self._group.start()
        config = self._config = self._group.fleet.config
        pool_tokens = self._group.fleet.num_blocks * options.block_size * options.data_parallel_size
        logger.info(
            "Outrider loaded %r on %s in %s, with KV cache for %d tokens.",
            *(config.model_name, config.device, config.dtype, pool_tokens),
        )

    async def config(self) -> EngineConfig:
        return self._config

    async def endpoint(self, options: Options, known_versions: dict[str, int], trials: set[str]) -> Endpoint:
        # During an update, an old ingress must not send its token ids to a new model.
        if options != self._config.options:
            raise EngineDown("the engine runs with other options.")
        return await self._group.endpoint(known_versions.get(self._name, -1), self._name in trials)

    async def metrics(self) -> list[Metric]:
        return await self._group.metrics()

    async def hang_reports(self) -> list[Report]:
        return list(self._group.hangs.recent)

    async def inject(self, fault: Fault | None) -> None:
        await self._group.inject(fault)

    async def check_health(self) -> None:
        """A replica that is rebuilding is healthy: Serve would only replace it, and load every weight again."""
        if self._group.failure:
            raise EngineDown(self._group.failure)

    def __del__(self) -> None:
        if hasattr(self, "_group"):
            self._group.stop()


def bind_model(options: Options, name: str = Model.__name__) -> serve.Application:
    use_gpu = options.device == "cuda" or (options.device == "auto" and "GPU" in ray.cluster_resources())
    bundles = resource_bundles(options, use_gpu)
    settings = {"name": name, "placement_group_bundles": bundles, "health_check_period_s": 2, **COMMON_SETTINGS}
    return serve.deployment(Model, **settings).bind(options, use_gpu)


class Replicas:
    def __init__(self, handle: DeploymentHandle, options: Options) -> None:
        self._handle, self.options = handle, options

    async def config(self) -> EngineConfig:
        # During an update, an old replica answers until Serve has stopped it.
        while (config := await self._handle.config.remote()).options != self.options:
            await asyncio.sleep(1)
        return config

    async def _call_all(self, method: str, *args: Any) -> list[Any]:
        """Leaves out the replicas that fail, unless all do."""
        call = self._handle.broadcast(method, *args)
        results = await call.results_async(timeout_s=_ANSWER_TIMEOUT_S, return_exceptions=True)
        if answers := [each for each in results if not isinstance(each, BaseException)]:
            return answers
        raise EngineDown("no replica answers.") from results[0]

    async def locate(self, known_versions: dict[str, int], trials: set[str]) -> list[Endpoint]:
        return await self._call_all("endpoint", self.options, known_versions, trials)

    async def ask_all(self, method: str, *args: Any) -> list[Any]:
        try:
            return await self._call_all(method, *args)
        except (RayError, RayServeException, TimeoutError, EngineDown):
            raise EngineDown("the engine cannot answer now. Try again shortly.") from None

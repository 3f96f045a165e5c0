"""The Serve application. A `serve run` YAML names it as `import_path: outrider.deploy.app:build`."""

import asyncio
import logging
from functools import partial
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette

from ..actors.client import EngineClient
from ..actors.endpoint import Endpoint, EngineDown
from ..actors.group import EngineGroup
from ..actors.placement import PROCESS_CPUS, resource_bundles
from ..engine.config.options import Options, parse_options
from ..engine.config.resolved import EngineConfig
from ..engine.supervision.faults import Fault
from ..engine.supervision.report import Report
from ..models.errors import StartupError

logger = logging.getLogger("ray.serve")

_ANSWER_TIMEOUT_S = 10.0
# Beyond these, Serve queues requests in its proxy, and then answers 503.
_MAX_OPEN_REQUESTS = 4096
_MAX_QUEUED_REQUESTS = 4096


class Model:
    """Owns one engine's actors. It carries no request and no token."""

    async def __init__(self, options: Options, use_gpu: bool) -> None:  # type: ignore[misc]
        if serve.get_replica_context().world_size > 1:
            raise StartupError("several replicas of Model are not supported yet. Set its num_replicas to 1.")
        self._group = EngineGroup(options, use_gpu)
        await self._group.start()
        config = self._config = self._group.fleet.config
        pool_tokens = self._group.fleet.num_blocks * options.block_size * options.data_parallel_size
        logger.info(
            "Outrider loaded %r on %s in %s, with KV cache for %d tokens.",
            *(config.model_name, config.device, config.dtype, pool_tokens),
        )

    async def config(self) -> EngineConfig:
        return self._config

    async def endpoint(self, options: Options, known_version: int, awaits_trial: bool) -> Endpoint:
        # During an update, an old ingress must not send its token ids to a new model.
        if options != self._config.options:
            raise EngineDown("the engine runs with other options.")
        return await self._group.endpoint(known_version, awaits_trial)

    async def metrics(self) -> str:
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


class Ingress:
    """HTTP, chat templates and tokenising."""

    async def __init__(self, options: Options, model: DeploymentHandle) -> None:  # type: ignore[misc]
        # Imported here, so that only this deployment loads transformers.
        from ..engine.text.prompts import PromptEncoder
        from .routes import Api

        self._model = model
        # During an update, the old Model answers until Serve has stopped it.
        while (config := await model.config.remote()).options != options:
            await asyncio.sleep(1)
        node_id, locate = ray.get_runtime_context().get_node_id(), partial(self._ask, "endpoint", options)
        self._client = EngineClient(locate, options.block_size, node_id, ray.util.get_node_ip_address())
        self._api = Api(config, PromptEncoder(options), self._client, self._ask_briefly)
        await self._client.start()

    async def _ask(self, method: str, *args: Any) -> Any:
        response = getattr(self._model, method).remote(*args)
        try:
            return await response
        except asyncio.CancelledError:
            # Otherwise the call would wait in Serve's queue until a replica is back.
            response.cancel()
            raise

    async def _ask_briefly(self, method: str, *args: Any) -> Any:
        try:
            return await asyncio.wait_for(self._ask(method, *args), _ANSWER_TIMEOUT_S)
        except (RayError, TimeoutError):
            raise EngineDown("the engine cannot answer now. Try again shortly.") from None

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._api.application()

    def __del__(self) -> None:
        if hasattr(self, "_client"):
            self._client.close()


def resources_needed(options: Options, use_gpu: bool) -> dict[str, float]:
    bundles = [*resource_bundles(options, use_gpu), {"CPU": PROCESS_CPUS}]
    return {name: round(sum(bundle.get(name, 0) for bundle in bundles), 2) for name in ("CPU", "GPU")}


def build(args: dict[str, Any]) -> serve.Application:
    """`args` holds the options of `outrider serve`, in snake case."""
    options = parse_options(args)
    use_gpu = options.device == "cuda" or (options.device == "auto" and "GPU" in ray.cluster_resources())
    common: dict[str, Any] = {
        "ray_actor_options": {"num_cpus": PROCESS_CPUS},
        "logging_config": {"enable_access_log": False},
        "max_constructor_retry_count": 1,
    }
    model = serve.deployment(
        Model,
        placement_group_bundles=resource_bundles(options, use_gpu),
        health_check_period_s=2,
        max_ongoing_requests=_MAX_OPEN_REQUESTS,
        **common,
    )
    ingress = serve.deployment(
        serve.ingress()(Ingress),
        name="Ingress",
        max_ongoing_requests=_MAX_OPEN_REQUESTS,
        max_queued_requests=_MAX_QUEUED_REQUESTS,
        **common,
    )
    return ingress.bind(options, model.bind(options, use_gpu))

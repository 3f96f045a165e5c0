"""The Serve application. A `serve run` YAML names it as `import_path: outrider.deploy.app:build`."""

import asyncio
import logging
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette

from ..actors.client import EngineClient
from ..actors.group import PROCESS_CPUS, Endpoint, EngineDown, EngineGroup, resource_bundle
from ..engine.config.options import Options, parse_options
from ..engine.config.resolved import EngineConfig
from ..models.errors import StartupError

logger = logging.getLogger("ray.serve")

_METRICS_TIMEOUT_S = 30.0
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
        config = self._group.config
        pool_tokens = self._group.num_blocks * options.block_size
        logger.info(
            "Outrider loaded %r on %s in %s, with KV cache for %d tokens.",
            *(config.model_name, config.device, config.dtype, pool_tokens),
        )

    async def config(self) -> EngineConfig:
        return self._group.config

    async def endpoint(self, options: Options) -> Endpoint:
        # During an update, an old ingress must not send its token ids to a new model.
        if options != self._group.config.options:
            raise EngineDown("the engine runs with other options.")
        return self._group.endpoint()

    async def metrics(self) -> str:
        return await self._group.metrics()

    async def check_health(self) -> None:
        self._group.endpoint()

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
        node_id = ray.get_runtime_context().get_node_id()
        self._client = EngineClient(lambda: self._ask("endpoint", options), node_id, ray.util.get_node_ip_address())
        self._api = Api(config, PromptEncoder(options), self._client, self._metrics)
        await self._client.start()

    async def _ask(self, method: str, *args: Any) -> Any:
        response = getattr(self._model, method).remote(*args)
        try:
            return await response
        except asyncio.CancelledError:
            # Otherwise the call would wait in Serve's queue until a replica is back.
            response.cancel()
            raise

    async def _metrics(self) -> str:
        try:
            return await asyncio.wait_for(self._ask("metrics"), _METRICS_TIMEOUT_S)
        except (RayError, TimeoutError):
            raise EngineDown("the engine did not report its metrics.") from None

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._api.application()

    def __del__(self) -> None:
        if hasattr(self, "_client"):
            self._client.close()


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
        Model, placement_group_bundles=[resource_bundle(options, use_gpu)], health_check_period_s=2, **common
    )
    ingress = serve.deployment(
        serve.ingress()(Ingress),
        name="Ingress",
        max_ongoing_requests=_MAX_OPEN_REQUESTS,
        max_queued_requests=_MAX_QUEUED_REQUESTS,
        **common,
    )
    return ingress.bind(options, model.bind(options, use_gpu))

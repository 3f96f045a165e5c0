"""The Serve application. A `serve run` YAML names it as `import_path: outrider.deploy.app:build`."""

from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette

from ..actors.client import EngineClient
from ..actors.placement import PROCESS_CPUS, resource_bundles
from ..actors.relay import Relay
from ..engine.config.options import Options, parse_options
from .model import COMMON_SETTINGS, MAX_OPEN_REQUESTS, Replicas, bind_model
from .status import StatusApi
from .transfer_params import TransferGate


def _node_addresses() -> list[str]:
    return [node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]]


class Ingress:
    """HTTP, chat templates and tokenising. It takes the deployment that decodes, and any that prefills for it."""

    async def __init__(self, *models: tuple[DeploymentHandle, Options]) -> None:  # type: ignore[misc]
        # Imported here, so that only this deployment loads transformers.
        from ..engine.text.prompts import PromptEncoder
        from .routes import Api

        deployments = {handle.deployment_name.lower(): Replicas(handle, options) for handle, options in models}
        config, *_ = [await each.config() for each in deployments.values()]
        place = (ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address())
        self._clients = [EngineClient(each.locate, each.options.block_size, *place) for each in deployments.values()]
        decode, *prefill = self._clients
        client = Relay(prefill[0], decode, config.transfer.recomputes) if prefill else decode
        gate = TransferGate(None if prefill else config.options.kv_transfer_config, _node_addresses)
        status = StatusApi(config, client, deployments)
        self._api = Api(config, PromptEncoder(config.options), client, gate, status)
        for each in self._clients:
            await each.start()

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._api.application()

    def __del__(self) -> None:
        for client in getattr(self, "_clients", ()):
            client.close()


def bind_ingress(*models: tuple[serve.Application, Options]) -> serve.Application:
    # With as many again in its queue, Serve answers 503.
    settings = {"name": "Ingress", "max_queued_requests": MAX_OPEN_REQUESTS, **COMMON_SETTINGS}
    return serve.deployment(serve.ingress()(Ingress), **settings).bind(*models)


def resources_needed(options: Options, use_gpu: bool) -> dict[str, float]:
    bundles = [*resource_bundles(options, use_gpu), {"CPU": PROCESS_CPUS}]
    return {name: round(sum(bundle.get(name, 0) for bundle in bundles), 2) for name in ("CPU", "GPU")}


def build(args: dict[str, Any]) -> serve.Application:
    """`args` holds the options of `outrider serve`, in snake case."""
    options = parse_options(args)
    return bind_ingress((bind_model(options), options))

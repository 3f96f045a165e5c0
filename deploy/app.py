"""The Serve application. A `serve run` YAML names it as `import_path: outrider.deploy.app:build`."""

import asyncio
import gc
import time
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette

from ..actors.client import EngineClient
from ..actors.placement import PROCESS_CPUS, resource_bundles
from ..actors.relay import Relay
from ..engine.config.options import Options, parse_options
from ..engine.logs import configure_logs
from .door import SHUTTING_DOWN, Door
from .listener import HttpAddress, Listener
from .model import MAX_OPEN_REQUESTS, bind_model, common_settings, new_launch_id
from .replicas import Replicas
from .status import StatusApi
from .tracing import echo_request_id
from .transfer_params import TransferGate

# For the last error events to be sent, and for the replicas to answer.
_LAST_WORDS_S = 1.0


def _node_addresses() -> list[str]:
    return [node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]]


class Ingress:
    """HTTP, chat templates and tokenising. It takes the deployment that decodes, and any that prefills for it."""

    async def __init__(  # type: ignore[misc]
        self, *models: tuple[DeploymentHandle, Options], address: HttpAddress | None
    ) -> None:
        # Imported here, so that only this deployment loads transformers.
        from ..engine.text.prompts import PromptEncoder
        from .generation import Generation
        from .prompter import Prompter
        from .routes import Api

        configure_logs(models[0][1])
        deployments = {handle.deployment_name.lower(): Replicas(handle, options) for handle, options in models}
        config, *_ = [await each.config() for each in deployments.values()]
        place = (ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address())
        self._clients = [EngineClient(each.locate, each.options.block_size, *place) for each in deployments.values()]
        decode, *prefill = self._clients
        client = Relay(prefill[0], decode, config.transfer.recomputes) if prefill else decode
        gate = TransferGate(None if prefill else config.options.kv_transfer_config, _node_addresses)
        self._deployments, self._door = deployments, Door(config.options)
        status = StatusApi(config, client, deployments, self._door)
        generation = Generation(config, Prompter(config, PromptEncoder(config.pinned_options)), client, gate)
        self._application = Api(generation, status, self._door).application()
        for each in self._clients:
            await each.start()
        self._listener = address and Listener(echo_request_id(self._application), address)
        # A full collection would otherwise walk all of transformers' objects while streams wait.
        gc.collect()
        gc.freeze()

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._application

    async def drain(self, timeout_s: float) -> None:
        """Before the whole application ends. Open requests and leases have this long, and new requests get a 503."""
        deadline_s = time.monotonic() + timeout_s
        await self._door.close(timeout_s)
        for client in self._clients:
            client.abort_all(SHUTTING_DOWN)
        await self._door.close(_LAST_WORDS_S)
        left_s = max(0.0, deadline_s - time.monotonic())
        calls = (each.ask_all("drain", left_s, timeout_s=left_s + _LAST_WORDS_S) for each in self._deployments.values())
        await asyncio.gather(*calls, return_exceptions=True)

    def __del__(self) -> None:
        for client in getattr(self, "_clients", ()):
            client.close()
        if listener := getattr(self, "_listener", None):
            listener.close()


def bind_ingress(*models: tuple[serve.Application, Options], address: HttpAddress | None = None) -> serve.Application:
    # With as many again in its queue, Serve answers 503.
    settings = {"name": "Ingress", "max_queued_requests": MAX_OPEN_REQUESTS, **common_settings(models[0][1])}
    return serve.deployment(serve.ingress()(Ingress), **settings).bind(*models, address=address)


def resources_needed(options: Options, use_gpu: bool) -> dict[str, float]:
    bundles = [*resource_bundles(options, use_gpu), {"CPU": PROCESS_CPUS}]
    return {name: round(sum(bundle.get(name, 0) for bundle in bundles), 2) for name in ("CPU", "GPU")}


def build(args: dict[str, Any]) -> serve.Application:
    """`args` holds the options of `outrider serve`, in snake case."""
    options = parse_options(args)
    return bind_ingress((bind_model(options, new_launch_id()), options))

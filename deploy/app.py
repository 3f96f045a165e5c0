"""The Serve application. A `serve run` YAML names it as `import_path: outrider.deploy.app:build`."""

import asyncio
import logging
import os
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import ray
from prometheus_client import Metric
from ray import serve
from ray.exceptions import RayError
from ray.serve._private import constants as serve_settings
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from ..actors.client.endpoint import EngineDown
from ..actors.client.engine_client import EngineClient
from ..actors.client.pacing import PROXY_EVENTS_PER_S
from ..actors.client.prefill_decode import PrefillDecodeProxy
from ..actors.collector import collect_less_often, freeze_heap
from ..actors.placement import PROCESS_CPUS, resource_bundles
from ..engine.config.api_keys import keys_in_force
from ..engine.config.engine_config import EngineConfig
from ..engine.config.options import Options, parse_options
from ..engine.logs import configure_logs
from ..engine.text.tokenizer_files import TokenizerFiles
from .api.openai.transfer_params import TransferGate
from .api.server.admission import SHUTTING_DOWN, AdmissionGate
from .api.server.listener import Listener
from .api.server.settings import ListenSettings
from .api.status import StatusApi, own_metrics, own_name
from .api.tracing import echo_request_id
from .model import MAX_OPEN_REQUESTS, bind_model, common_settings, new_launch_id
from .runtime.announcement import describe_engine
from .runtime.exposure import exposure_warning
from .runtime.frozen import INGRESS
from .runtime.ray_watch import RayWatch, silence_limit_s
from .runtime.replicas import Replicas
from .runtime.serve_run import building, find_command, has_replicas, serve_client
from .runtime.starting import StartingApi, failure_of, finish_unless_deleted, own_deployments
from .supervisor import bind_supervisor

logger = logging.getLogger("ray.serve")

T = TypeVar("T")

# For the last error events to be sent, and for the replicas to answer.
_LAST_WORDS_S = 1.0
_POLL_S = 0.5
# How long requests wait in Serve's queue for an update, once the old replicas have drained. Then they get a 503.
_UPDATE_WAIT_S = 60.0


class StartState(NamedTuple):
    is_ready: bool
    failure: str | None  # the ingress's own
    engine: str  # in words, once it is ready


class OwnPort(NamedTuple):
    """The HTTP port of `outrider serve`, which has no Serve proxy."""

    lender_address: bytes
    settings: ListenSettings


def _node_addresses() -> list[str]:
    return [node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]]


def _writes_to_haproxy() -> bool:
    """Whether events go straight to its sockets. By default, Serve queues them for a loop on another thread."""
    return serve_settings.RAY_SERVE_ENABLE_HA_PROXY and not serve_settings.RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD


async def _connect(client: EngineClient) -> None:
    """A replica can be lost while the ingress starts."""
    while True:
        with suppress(RayError, RayServeException, TimeoutError, EngineDown):
            return await client.start()
        await asyncio.sleep(_POLL_S)


class Ingress:
    """HTTP, chat templates and tokenization. It takes the decode deployment, and a prefill one if disaggregated."""

    async def __init__(  # type: ignore[misc]
        self,
        *models: tuple[DeploymentHandle, Options],
        port: OwnPort | None = None,
        supervisor: DeploymentHandle | None = None,
        is_update: bool = False,
    ) -> None:
        """It serves either a `ReservedPort` or Serve's proxy.

        The supervisor is an argument only so that Serve deploys it.
        """
        self._options = options = models[0][1]
        configure_logs(options)
        self._deployments = {handle.deployment_name.lower(): Replicas(handle, each) for handle, each in models}
        self._clients: list[EngineClient] = []
        self._is_alone, self._engine = port is not None, ""
        self._gate, self._front = AdmissionGate(options), StartingApi(options)
        loop, is_local = asyncio.get_running_loop(), bool(port or find_command())

        def on_loss(cause: str) -> None:
            asyncio.run_coroutine_threadsafe(self._exit(cause), loop)

        self._watch = RayWatch(silence_limit_s(options), is_local, on_loss)
        self._starting = asyncio.create_task(self._start())
        if not port and (warning := exposure_warning(serve_client().http_config.host or "", options)):
            logger.warning(warning)
        patience_s = _UPDATE_WAIT_S if is_update else 0
        opening = self._take_port(port) if port else self._wait_until_needed(patience_s)
        self._opening = asyncio.create_task(opening)
        await finish_unless_deleted(self._opening)

    async def _take_port(self, port: OwnPort) -> None:
        await self._starting
        self._listener = Listener(echo_request_id(self._front.application), port.settings.ssl_context())
        await self._listener.start(port.lender_address)

    async def _wait_until_needed(self, patience_s: float) -> None:
        """Serve sends requests once the constructor ends. They get a 503 only if no other ingress could take them."""
        deadline_s = time.monotonic() + patience_s
        while True:
            await asyncio.wait([self._starting], timeout=_POLL_S)
            if self._starting.done() and not self._starting.exception():
                return
            deployments = await own_deployments()
            running = {name.lower() for name, each in deployments.items() if "RUNNING" in each.replica_states}
            if patience_s and any("STOPPING" in each.replica_states for each in deployments.values()):
                deadline_s = time.monotonic() + patience_s
            is_far_off = not running >= self._deployments.keys()
            if INGRESS.lower() in running:
                if self._starting.done():
                    await self._starting
            elif self._front.failure or (is_far_off and time.monotonic() >= deadline_s):
                return

    async def _start(self) -> None:
        try:
            # Imported here so that only this deployment loads transformers, and on a thread so that it answers
            # meanwhile.
            await asyncio.to_thread(import_module, ".api.routes", __package__)
            config, *_ = [await self._await_answer(each.config) for each in self._deployments.values()]
            self._front.application = await self._assemble(config)
        except Exception as error:  # whatever it is, clients are told
            self._front.failure = str(error) or repr(error)
            raise
        freeze_heap()
        collect_less_often()

    async def _await_answer(self, ask: Callable[[], Awaitable[T | None]]) -> T:
        """Keeps waiting after a failed start, which an update of only the model's deployment may fix."""
        while not (answer := await ask()):
            causes = (failure_of(name, each) for name, each in (await own_deployments()).items())
            self._front.failure = next(filter(None, causes), None)
            await asyncio.sleep(_POLL_S)
        self._front.failure = None
        return answer

    async def _assemble(self, config: EngineConfig) -> ASGIApp:
        from ..engine.text.prompts import PromptEncoder
        from .api.generation import Generation
        from .api.prompter import Prompter
        from .api.routes import Api
        from .api.scaling import ScalingApi

        def load_tokenizer(files: TokenizerFiles) -> PromptEncoder:
            with tempfile.TemporaryDirectory() as folder:
                return PromptEncoder(files.unpack(config.options, Path(folder, "tokenizer")))

        files = await self._await_answer(next(iter(self._deployments.values())).tokenizer_files)
        prompter = Prompter(config, await asyncio.to_thread(load_tokenizer, files))
        place = (ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address())
        max_events_per_s = None if self._is_alone or _writes_to_haproxy() else PROXY_EVENTS_PER_S
        for each in self._deployments.values():
            self._clients.append(EngineClient(each.locate, each.options.block_size, *place, max_events_per_s))
            await _connect(self._clients[-1])
        decode, *prefill = self._clients
        client = PrefillDecodeProxy(prefill[0], decode, config.transfer.recomputes) if prefill else decode
        gate = TransferGate(None if prefill else config.options.kv_transfer_config, _node_addresses)
        self._engine = describe_engine(config, decode.num_blocks)
        status = StatusApi(config, client, self._deployments, self._gate, await self._find_ingresses())
        scaling = ScalingApi(config, next(iter(self._deployments.values())))
        return Api(Generation(config, prompter, client, gate), status, scaling, self._gate).application()

    async def _find_ingresses(self) -> Replicas | None:
        if self._is_alone:
            return None
        application = serve.get_replica_context().app_name
        return Replicas(await asyncio.to_thread(serve.get_app_handle, application), self._options)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._front.application if self._starting.done() else self._front

    async def start_state(self, options: Options) -> StartState | None:
        """None from an ingress that an update is yet to replace."""
        if options != self._options or self._starting.cancelled():
            return None
        has_failed = self._starting.done() and self._starting.exception() is not None
        failure = self._front.failure if has_failed else None
        return StartState(self._starting.done() and not has_failed, failure, self._engine)

    async def metrics_for(self, asking: str) -> list[Metric]:
        """The ingress that asks has its own."""
        return [] if asking == own_name() else own_metrics(self._options.served_model_name[0])

    async def check_health(self) -> None:
        """Serve runs this on the event loop that answers requests. Without it, a blocked loop would pass."""

    async def _end_streams(self, timeout_s: float, reason: str) -> None:
        await self._gate.close(timeout_s)
        for client in self._clients:
            client.abort_all(reason)
        await self._gate.close(_LAST_WORDS_S)

    async def _exit(self, cause: str) -> None:
        logger.error("%s, so this ingress ends.", cause)
        try:
            await self._end_streams(0, f"{cause}. Send the request again.")
            await asyncio.sleep(_LAST_WORDS_S)
            self._close()
        finally:
            os._exit(1)

    async def drain(self, timeout_s: float) -> None:
        """Before the whole application ends. Open requests and leases have this long, and new requests get a 503."""
        deadline_s = time.monotonic() + timeout_s
        await self._end_streams(timeout_s, SHUTTING_DOWN)
        left_s = max(0.0, deadline_s - time.monotonic())
        calls = (each.ask_all("drain", left_s, timeout_s=left_s + _LAST_WORDS_S) for each in self._deployments.values())
        await asyncio.gather(*calls, return_exceptions=True)

    def __del__(self) -> None:
        self._close()

    def _close(self) -> None:
        if hasattr(self, "_opening"):
            self._opening.cancel()
            self._starting.cancel()
        for client in getattr(self, "_clients", ()):
            client.close()
        if listener := getattr(self, "_listener", None):
            listener.close()


def bind_ingress(*models: tuple[serve.Application, Options], port: OwnPort | None = None) -> serve.Application:
    options = models[0][1]
    # Serve queues as many again, and then answers 503.
    settings = {"name": INGRESS, "max_queued_requests": MAX_OPEN_REQUESTS, **common_settings(options)}
    deployment = serve.deployment(serve.ingress()(Ingress), **settings)
    if port:
        return deployment.bind(*models, port=port)
    return deployment.bind(*models, supervisor=bind_supervisor(options), is_update=has_replicas(INGRESS))


def resources_needed(options: Options, use_gpu: bool) -> dict[str, float]:
    bundles = [*resource_bundles(options.at_largest, use_gpu), {"CPU": PROCESS_CPUS}]
    return {name: round(sum(bundle.get(name, 0) for bundle in bundles), 2) for name in ("CPU", "GPU")}


def build(args: dict[str, Any]) -> serve.Application:
    """`args` holds the options of `outrider serve`, in snake case."""
    with building():
        options = parse_options(args)
        keys_in_force(options.api_key)  # a blank variable must not cost a load first
    return bind_ingress((bind_model(options, new_launch_id()), options))

"""The deployment that does behind Serve's proxy what the `outrider serve` command does for its own server."""

import asyncio
import logging
from contextlib import suppress
from functools import partial

from ray import serve

from ..actors.client.endpoint import EngineDown
from ..engine.config.options import Options
from ..engine.logs import configure_logs, log_always
from ..models.errors import StartupError
from .model import common_settings
from .runtime.announcement import announcement
from .runtime.frozen import INGRESS, FrozenActors
from .runtime.ray_watch import RayWatch, silence_limit_s
from .runtime.reaper import start_reaper
from .runtime.replicas import Replicas
from .runtime.serve_run import end_after_failed_start, end_without_ray, find_command, proxy_url
from .runtime.starting import failure_of, finish_unless_deleted, own_deployments

logger = logging.getLogger("ray.serve")

_POLL_S = 0.5


class Supervisor:
    """An ingress runs before it can answer, so this constructor waits in its place.

    Until it ends, Serve does not call the application RUNNING, and KubeRay keeps the old cluster.
    """

    async def __init__(self, options: Options) -> None:  # type: ignore[misc]
        configure_logs(options)
        application, limit_s = serve.get_replica_context().app_name, silence_limit_s(options)
        self._frozen = FrozenActors(application, limit_s)
        if command := find_command():
            start_reaper(command.pid)
            self._watch = RayWatch(limit_s, True, partial(end_without_ray, command))
        ingresses = Replicas(await asyncio.to_thread(serve.get_app_handle, application), options)
        self._waiting = asyncio.create_task(self._wait_for(ingresses))
        await finish_unless_deleted(self._waiting)

    async def _wait_for(self, ingresses: Replicas) -> None:
        while not await self._has_started(ingresses):
            await asyncio.sleep(_POLL_S)

    async def _has_started(self, ingresses: Replicas) -> bool:
        for name, deployment in (await own_deployments()).items():
            if name == INGRESS and deployment.status == "HEALTHY" and not any(deployment.replica_states.values()):
                return True  # scaled to zero
            if deployment.status_trigger.value == "REPLICA_STARTUP_FAILED" and (cause := failure_of(name, deployment)):
                await asyncio.to_thread(end_after_failed_start, cause)
        with suppress(EngineDown):
            states = await ingresses.ask_all("start_state", ingresses.options, timeout_s=2)
            states = [each for each in states if each]
            for cause in filter(None, (each.failure for each in states)):
                await asyncio.to_thread(end_after_failed_start, cause)
                raise StartupError(cause)
            if states and all(each.is_ready for each in states):
                log_always(logger, announcement(await asyncio.to_thread(proxy_url), states[0].engine))
                return True
        return False

    def __del__(self) -> None:
        if hasattr(self, "_waiting"):
            self._waiting.get_loop().call_soon_threadsafe(self._waiting.cancel)


def bind_supervisor(options: Options) -> serve.Application:
    """On the head node, which is where `serve run` is."""
    settings = common_settings(options)
    settings["ray_actor_options"] = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}
    return serve.deployment(Supervisor, **settings).bind(options)

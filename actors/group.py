"""Starts, watches and stops the actors of one replica of the model."""

import asyncio
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Awaitable
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import ray
from ray.exceptions import RayError, RayTaskError

from ..engine.assembly import role_names, size_pool
from ..engine.config.options import Options
from ..engine.role import DRAFT, SCHEDULER, TARGET
from ..models.errors import StartupError
from .shell import RoleShell

logger = logging.getLogger(__name__)

# Control processes mostly sleep, and the model's threads take the host's cores whatever Ray books.
PROCESS_CPUS = 0.1
_PING_PERIOD_S = 2.0
_PING_TIMEOUT_S = 30.0
_READY_TIMEOUT_VARIABLE = "VLLM_ENGINE_READY_TIMEOUT_S"


class Endpoint(NamedTuple):
    """How to reach a running engine's scheduler."""

    epoch: int
    node_id: str
    local_address: str
    network_address: str


class EngineDown(RuntimeError):
    pass


def resource_bundle(options: Options, use_gpu: bool) -> dict[str, float]:
    """For the group's owner and all its actors. One bundle keeps them on one host."""
    num_processes = 1 + len(role_names(options.speculative_config is not None))
    return {"CPU": round(num_processes * PROCESS_CPUS, 2), **({"GPU": 1} if use_gpu else {})}


def _node_cores() -> int:
    node_id = ray.get_runtime_context().get_node_id()
    booked = next(node["Resources"].get("CPU", 1) for node in ray.nodes() if node["NodeID"] == node_id)
    return max(1, min(int(booked), psutil.cpu_count(logical=False) or int(booked)))


class EngineGroup:
    """The actors belong to the process that makes this, and Ray ends them when it ends."""

    def __init__(self, options: Options, use_gpu: bool) -> None:
        self._options = options
        self._folder = Path(tempfile.mkdtemp(prefix="outrider-"))
        self._failure: str | None = None
        speculation = options.speculative_config
        on_device = [TARGET, DRAFT] if speculation and speculation.model else [TARGET]
        self._gpus = dict.fromkeys(on_device, 1 / len(on_device) if use_gpu else 0)
        self._num_threads = 1 if use_gpu else _node_cores()
        # Whether there is a draft role too can depend on the drafter's files.
        self._actors = {name: self._create_actor(name) for name in role_names(has_draft_role=False)}

    def _create_actor(self, name: str) -> Any:
        # A class for each role, so that `ps` and Ray's dashboard tell them apart.
        shell: Any = ray.remote(type(f"Outrider{name.title()}", (RoleShell,), {}))
        placed = shell.options(num_cpus=PROCESS_CPUS, num_gpus=self._gpus.get(name, 0))
        return placed.remote(name, self._folder, self._num_threads)

    async def start(self) -> None:
        try:
            await self._start()
        except BaseException as error:
            self.stop()
            if isinstance(error, RayTaskError) and isinstance(error.cause, StartupError):
                raise StartupError(str(error.cause)) from None
            raise

    async def _start(self) -> None:
        # Downloads have the hub client's own deadlines.
        self.config = await self._actors[TARGET].resolve.remote(self._options)
        if self.config.has_draft_role:
            self._actors[DRAFT] = self._create_actor(DRAFT)
        epoch = time.time_ns()
        timeout_s = float(os.environ.get(_READY_TIMEOUT_VARIABLE, 600))
        try:
            async with asyncio.timeout(timeout_s):
                footprints = await self._call_all("load", self.config, epoch)
                self.num_blocks = size_pool(self.config, [each for each in footprints if each])
                peers = dict(zip(self._actors, await self._call_all("allocate", self.num_blocks), strict=True))
                remote = await self._actors[SCHEDULER].open_to_network.remote(ray.util.get_node_ip_address())
        except TimeoutError:
            raise StartupError(f"the model did not load in {timeout_s:g} s. Raise {_READY_TIMEOUT_VARIABLE}.") from None
        self._endpoint = Endpoint(epoch, ray.get_runtime_context().get_node_id(), peers[SCHEDULER], remote)
        self._watchers = [
            asyncio.create_task(self._fail_on_error(name, waited))
            for name, actor in self._actors.items()
            for waited in (actor.run.remote(peers), self._keep_pinging(actor))
        ]

    async def _call_all(self, method: str, *args: Any) -> list[Any]:
        return await asyncio.gather(*(getattr(actor, method).remote(*args) for actor in self._actors.values()))

    @staticmethod
    async def _keep_pinging(actor: Any) -> None:
        while True:
            await asyncio.sleep(_PING_PERIOD_S)
            try:
                await asyncio.wait_for(actor.ping.remote(), _PING_TIMEOUT_S)
            except TimeoutError:
                raise TimeoutError(f"it did not answer for {_PING_TIMEOUT_S:g} s") from None

    async def _fail_on_error(self, name: str, waited: Awaitable[None]) -> None:
        try:
            await waited
        except (RayError, TimeoutError) as error:
            if self._failure is None:
                self._failure = f"the {name} actor failed: {error}"
                logger.error("%s", self._failure)
                self.stop()

    def endpoint(self) -> Endpoint:
        if self._failure:
            raise EngineDown(self._failure)
        return self._endpoint

    async def metrics(self) -> str:
        return "".join(await asyncio.wait_for(self._call_all("metrics"), _PING_TIMEOUT_S))

    def stop(self) -> None:
        self._failure = self._failure or "the engine was stopped"
        for actor in self._actors.values():
            ray.kill(actor)
        shutil.rmtree(self._folder, ignore_errors=True)

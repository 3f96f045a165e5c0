"""Owns the actors of an offline engine, as Serve's `Model` deployment does for a server."""

import asyncio
import logging
import uuid

from ...engine.config.options import Options
from ...engine.config.parallel import TARGET, ActorId
from ...engine.config.timeouts import ready_timeout_s
from ...engine.logs import configure_logs
from ...engine.metrics import relabel, render
from ..client.endpoint import Endpoint, EngineDown
from .supervisor import EngineSupervisor
from .watchdog import CALL_TIMEOUT_S, answer_within


class OutriderOwner:
    async def create(self, options: Options) -> None:
        configure_logs(options)
        # The supervisor logs to Serve's logger, which nothing has set up here.
        serves = logging.getLogger("ray.serve")
        serves.handlers, serves.propagate = logging.getLogger("outrider").handlers, False
        serves.setLevel(options.log_level.upper())
        self._options = options
        self._engine = EngineSupervisor(options, options.device == "cuda", uuid.uuid4().hex, {"replica": "offline"})

    async def start(self) -> None:
        await self._engine.start()

    async def endpoints(self, known_versions: dict[str, int], trials: set[str]) -> list[Endpoint]:
        return await self._engine.endpoints(known_versions, trials)

    async def ping(self) -> None:
        pass

    async def check(self) -> str | None:
        """Raises if the engine is beyond repair. Returns why capture has stopped, if it has."""
        if self._engine.failure:
            raise EngineDown(self._engine.failure)
        if not self._options.save_hidden_states_config:
            return None
        leaders = [
            each.actor
            for actor_id, each in self._engine.pool.members.items()
            if actor_id == ActorId(TARGET, actor_id.dp_rank)
        ]
        calls = (answer_within(CALL_TIMEOUT_S, each.capture_failure.remote()) for each in leaders)
        return next(filter(None, await asyncio.gather(*calls)), None)

    async def flush(self) -> str | None:
        # A rank that is being replaced publishes what its predecessor left.
        await self._until_ready()
        await self._engine.flush_records(ready_timeout_s())
        return await self.check()

    async def _until_ready(self) -> None:
        endpoints = await self._engine.endpoints({}, set())
        while not self._engine.is_ready:
            endpoints = await self._engine.endpoints({each.name: each.version for each in endpoints}, set())

    async def metrics(self) -> str:
        return render(relabel(await self._engine.metrics(), {"model_name": self._options.served_model_name[0]}))

    async def stop(self) -> None:
        self._engine.stop()

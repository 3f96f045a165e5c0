"""vLLM's routes for elastic expert parallelism."""

from collections.abc import Awaitable, Callable

from pydantic import Field
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ...actors.supervision.elastic import NoRoom, ScaleState
from ...engine.config.elastic import check_dp_size
from ...engine.config.engine_config import EngineConfig
from ...engine.config.validation.schema import Schema
from ...engine.requests.errors import RequestError
from ...models.errors import StartupError
from ..runtime.replicas import Replicas
from .server.bodies import json_response, parse_body, read_body
from .server.keys import is_admin

_BUSY = ("preparing", "committing")
_DAY_S = 86400


class ScaleBody(Schema):
    new_data_parallel_size: int = Field(gt=0, strict=True)
    drain_timeout: int = Field(120, gt=0, le=_DAY_S, strict=True)


class ScalingApi:
    def __init__(self, config: EngineConfig, replicas: Replicas) -> None:
        self._config, self._replicas = config, replicas

    def handlers(self) -> dict[str, Callable[[HttpRequest], Awaitable[Response]]]:
        return {"/scale_elastic_ep": self._scale, "/is_scaling_elastic_ep": self._state}

    async def _scale(self, http: HttpRequest) -> Response:
        if not self._config.options.enable_elastic_ep:
            raise RequestError("the parallel sizes are fixed. Start the server with enable_elastic_ep.")
        if not is_admin(http):
            raise HTTPException(403, "the server has several API keys, and only one in admin_api_key may scale it.")
        body = parse_body(ScaleBody, await read_body(http))
        try:
            check_dp_size(self._config, size := body.new_data_parallel_size)
        except StartupError as error:
            raise RequestError(f"new_data_parallel_size: {error}", "new_data_parallel_size") from None
        # A load has no limit of its own: the watchdog ends one that makes no progress.
        for failure in filter(None, await self._replicas.ask_each("scale", size, body.drain_timeout, timeout_s=_DAY_S)):
            raise HTTPException(408 if isinstance(failure, NoRoom) else 500, f"scaling failed: {failure}.")
        return json_response({"message": f"Scaled to {size} data parallel engines"})

    async def _state(self, _: HttpRequest) -> Response:
        """Of a replica that is still busy, or else of one that has failed."""
        states: list[ScaleState] = await self._replicas.ask_all("scale_state")
        state = max(states, key=lambda each: (each.phase in _BUSY, each.phase == "failed", each.epoch))
        return json_response({"is_scaling_elastic_ep": state.phase in _BUSY, **state._asdict()})

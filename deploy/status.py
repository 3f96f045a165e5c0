"""The routes for probes, scrapers and drills."""

from collections.abc import Awaitable, Callable
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from ..actors.client import EngineClient
from ..engine.config.resolved import EngineConfig
from ..engine.requests.errors import RequestError
from ..engine.supervision.faults import Fault
from .transport import json_response, parse_body, read_body


class StatusApi:
    """`ask_model` calls a method of the `Model` deployment."""

    def __init__(self, config: EngineConfig, client: EngineClient, ask_model: Callable[..., Awaitable[Any]]) -> None:
        self._config, self._client, self._ask_model = config, client, ask_model

    def routes(self) -> list[Route]:
        routes = [
            Route("/health", self._health),
            Route("/live", self._live),
            Route("/metrics", self._metrics),
            Route("/debug/hangs", self._hangs),
        ]
        if self._config.options.enable_fault_injection:
            routes.append(Route("/debug/faults", self._faults, methods=["POST", "DELETE"]))
        return routes

    async def _health(self, _: HttpRequest) -> Response:
        self._client.require_engine()
        return Response()

    async def _live(self, _: HttpRequest) -> Response:
        """An engine that is down is replaced from within, which a restart of this pod would only cut short."""
        return Response()

    async def _metrics(self, _: HttpRequest) -> Response:
        return Response(await self._ask_model("metrics"), media_type=CONTENT_TYPE_LATEST)

    async def _hangs(self, _: HttpRequest) -> Response:
        return json_response({"reports": await self._ask_model("hang_reports")})

    async def _faults(self, http: HttpRequest) -> Response:
        fault = self._checked(parse_body(Fault, await read_body(http))) if http.method == "POST" else None
        await self._ask_model("inject", fault)
        return Response(status_code=204)

    def _checked(self, fault: Fault) -> Fault:
        """A drill that can never strike would pass for one that was survived."""
        config = self._config
        num_passes = config.depth if config.head else 0
        if fault.rank >= config.layout.num_ranks:
            raise RequestError(f"rank: the last is {config.layout.num_ranks - 1}.", "rank")
        if fault.phase == "draft" and fault.draft_pass > num_passes:
            raise RequestError(f"draft_pass: a step has at most {num_passes} passes of a draft head.", "draft_pass")
        if (fault.token_id or 0) >= config.target.spec.vocab_size:
            raise RequestError(f"token_id: the last is {config.target.spec.vocab_size - 1}.", "token_id")
        return fault

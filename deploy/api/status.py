"""The routes for probes, scrapers, operators and drills."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, Metric
from ray import serve
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from ...actors.client.endpoint import EngineDown
from ...actors.client.engine_client import EngineClient
from ...actors.client.prefill_decode import PrefillDecodeProxy
from ...engine.config.engine_config import EngineConfig
from ...engine.config.parallel import ParallelLayout
from ...engine.metrics import relabel, render
from ...engine.requests.errors import RequestError
from ...engine.supervision.faults import Fault, TrainerFault
from ..runtime.ingress_faults import IngressFault
from ..runtime.replicas import Replicas
from .metrics import collect_ingress_metrics, num_changes
from .scrapes import ScrapeCache
from .server.admission import AdmissionGate
from .server.bodies import json_response, parse_body, read_body
from .server.tenants import tenant_of

_PEER_TIMEOUT_S = 2.0


def own_name() -> str:
    return serve.get_replica_context().replica_id.unique_id


def own_metrics(model_name: str) -> list[Metric]:
    """Of this ingress."""
    labels = {"model_name": model_name, "deployment": "ingress", "replica": own_name()}
    return relabel(collect_ingress_metrics(), labels)


class StatusApi:
    def __init__(
        self,
        config: EngineConfig,
        client: EngineClient | PrefillDecodeProxy,
        deployments: Mapping[str, Replicas],
        gate: AdmissionGate,
        ingresses: Replicas | None,
    ) -> None:
        """`ingresses` is None where there can be only this one."""
        self._config, self._client, self._deployments, self._gate = config, client, deployments, gate
        self._ingresses, self._scrapes = ingresses, ScrapeCache(self._collect_metrics, num_changes)

    def open_routes(self) -> list[Route]:
        """Probes and scrapers bring no API key."""
        return [
            Route("/health", self._health),
            Route("/ping", self._health, methods=["GET", "POST"]),
            Route("/live", self._live),
            Route("/metrics", self._metrics),
        ]

    def debug_routes(self) -> list[tuple[str, Callable[[HttpRequest], Awaitable[Response]], list[str]]]:
        faults = [("/debug/faults", self._faults, ["POST", "DELETE"])] * self._config.options.enable_fault_injection
        return [
            ("/debug/hangs", self._hangs, ["GET"]),
            ("/reset_prefix_cache", self._reset_prefix_cache, ["POST"]),
            *faults,
        ]

    async def _health(self, _: HttpRequest) -> Response:
        self._gate.require_open()
        self._client.require_engine()
        return Response()

    async def _live(self, _: HttpRequest) -> Response:
        """An engine that is down is rebuilt by its supervisor. A restart of this pod would only interrupt that."""
        return Response()

    async def _collect(self, method: str) -> list[Any]:
        """From every replica that answers."""
        calls = (each.ask_all(method) for each in self._deployments.values())
        results = await asyncio.gather(*calls, return_exceptions=True)
        if not (answers := [answer for each in results if isinstance(each, list) for answer in each]):
            raise EngineDown(str(results[0]))
        return [item for answer in answers for item in answer]

    async def _metrics(self, _: HttpRequest) -> Response:
        return Response(await self._scrapes.text(), media_type=CONTENT_TYPE_LATEST)

    async def _collect_metrics(self) -> str:
        engines, peers = await asyncio.gather(self._collect("metrics"), self._peers_metrics())
        return await asyncio.to_thread(render, engines + peers + own_metrics(self._config.model_name))

    async def _peers_metrics(self) -> list[Metric]:
        """A scrape reaches any one ingress, and each counts its own HTTP requests."""
        with suppress(EngineDown):
            if self._ingresses:
                answers = await self._ingresses.ask_all("metrics_for", own_name(), timeout_s=_PEER_TIMEOUT_S)
                return [family for answer in answers for family in answer]
        return []

    async def _reset_prefix_cache(self, http: HttpRequest) -> Response:
        """Only the caller's tenant.

        vLLM's two parameters have no effect, since running requests never block a reset.
        """
        calls = (each.all_confirm("reset_prefix_cache", tenant_of(http).id) for each in self._deployments.values())
        return json_response({"success": all(await asyncio.gather(*calls))})

    async def _hangs(self, http: HttpRequest) -> Response:
        reports = sorted(await self._collect("hang_reports"), key=lambda each: each["time"])
        return json_response({"reports": list(map(tenant_of(http).view_of, reports))})

    async def _faults(self, http: HttpRequest) -> Response:
        name = http.query_params.get("deployment", next(iter(self._deployments)))
        if name == "ingress" and http.method == "POST":
            if "replica" in http.query_params:
                raise RequestError("replica: a fault strikes the ingress that takes the call. Remove it.", "replica")
            parse_body(IngressFault, await read_body(http)).fire_soon()
            return json_response({"replica": own_name()})
        if (replicas := self._deployments.get(name)) is None:
            raise RequestError(
                f"deployment: must be {', '.join(self._deployments)} or, in a POST, ingress.", "deployment"
            )
        fault: Fault | TrainerFault | None = None
        if "actor" in http.query_params:
            if http.query_params["actor"] != "trainer" or http.method != "POST" or not self._config.training:
                raise RequestError("actor: must be trainer, in a POST to a server with online_training.", "actor")
            fault = parse_body(TrainerFault, await read_body(http))
        elif http.method == "POST":
            layout = replicas.options.layout
            if replicas.options.enable_elastic_ep:
                layout = layout._replace(dp_size=self._client.dp_size)
            fault = self._checked(parse_body(Fault, await read_body(http)), layout)
        if not any(await replicas.ask_all("inject", fault, http.query_params.get("replica"))):
            raise RequestError("replica: none of that name is ready. /metrics has their names.", "replica")
        return Response(status_code=204)

    def _checked(self, fault: Fault, layout: ParallelLayout) -> Fault:
        """Refuses a fault that could never fire, which would look like one that was survived."""
        config = self._config
        num_passes = config.num_draft_passes(config.num_speculative_tokens)
        if fault.rank >= layout.num_ranks:
            raise RequestError(f"rank: the last is {layout.num_ranks - 1}.", "rank")
        is_on_every_stage = fault.phase == "forward" or (fault.phase == "swap" and layout.uses_eplb)
        if not is_on_every_stage and layout.actor_id_of(fault.rank).later_stages:
            raise RequestError(f"phase: rank {fault.rank} is not on the last stage, which alone has it.", "phase")
        if fault.phase == "draft" and fault.draft_pass > num_passes:
            raise RequestError(f"draft_pass: a step has at most {num_passes} passes of a draft head.", "draft_pass")
        if fault.phase == "swap" and not (config.training or layout.uses_eplb):
            raise RequestError("phase: only online_training swaps heads, and only enable_eplb experts.", "phase")
        if (fault.token_id or 0) >= config.target.spec.vocab_size:
            raise RequestError(f"token_id: the last is {config.target.spec.vocab_size - 1}.", "token_id")
        return fault

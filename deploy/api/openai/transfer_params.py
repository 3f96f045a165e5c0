"""`kv_transfer_params`, with which a proxy hands a request from a prefill server to a decode server."""

import asyncio
import time
from collections.abc import Callable
from ipaddress import IPv4Address, IPv6Address
from typing import Annotated, Any, Self

from msgspec.structs import replace
from pydantic import BeforeValidator, Field, IPvAnyAddress, model_validator

from ....engine.config.transfer import TransferOptions
from ....engine.config.validation.schema import FieldError
from ....engine.requests.errors import RequestError
from ....engine.requests.types import KVSource, Request
from ....engine.requests.unknown_fields import RequestSchema

_PARAM = "kv_transfer_params"
_NODES_KEPT_S = 1.0
_LONGEST_ADDRESS = 45


def _plain_address(host: Any) -> Any:
    if not isinstance(host, str) or len(host) > _LONGEST_ADDRESS or "%" in host:
        raise ValueError("must be an IP address, as the prefill server gave it.")
    return "127.0.0.1" if host == "localhost" else host


class TransferParams(RequestSchema):
    do_remote_decode: bool = False
    do_remote_prefill: bool = False
    remote_engine_id: str | None = Field(None, pattern="^[0-9a-f]{64}$")
    remote_request_id: str | None = Field(None, max_length=256)
    remote_host: Annotated[IPvAnyAddress, BeforeValidator(_plain_address)] | None = None
    remote_port: int | None = Field(None, ge=1, le=65535)
    # A client could put anything in these, so decode asks the prefill engine instead.
    remote_block_ids: list[Any] | None = None
    tp_size: int | None = None

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        for name in ("remote_engine_id", "remote_request_id", "remote_host", "remote_port"):
            if self.do_remote_prefill and getattr(self, name) is None:
                raise FieldError(name, "is required with do_remote_prefill. Pass on what the prefill server gave.")
        return self


def is_prefill_leg(given: dict[str, Any]) -> bool:
    """Of a body that is not yet validated: whether a proxy sent it only for the prompt's KV cache."""
    params = given.get(_PARAM)
    return isinstance(params, dict) and params.get("do_remote_decode") is True


def without(given: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name not in names}


def params_of(source: KVSource | None) -> dict[str, Any] | None:
    if source is None:
        return None
    return {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_engine_id": source.engine_id,
        "remote_request_id": source.lease_id,
        "remote_block_ids": source.blocks,
        "remote_host": source.host,
        "remote_port": source.port,
        "tp_size": source.tp_size,
    }


class TransferGate:
    """Checks a client's parameters against what this server allows. Without `options`, it allows nothing."""

    def __init__(self, options: TransferOptions | None, list_nodes: Callable[[], list[str]]) -> None:
        self._options, self._list_nodes = options, list_nodes
        self._nodes: list[str] = []
        self._listed_s = -_NODES_KEPT_S

    async def apply(self, params: TransferParams | None, requests: list[Request]) -> list[Request]:
        if params is None or not (params.do_remote_decode or params.do_remote_prefill):
            return requests
        options, (first, *others) = self._options, requests
        if options is None:
            raise RequestError(
                f"{_PARAM} is only for a server with kv_transfer_config behind a proxy. Remove it.", _PARAM
            )
        for name, is_able in (("do_remote_decode", options.produces), ("do_remote_prefill", options.consumes)):
            if getattr(params, name) and not is_able:
                raise RequestError(f"{_PARAM}.{name} is set, but this server's kv_role is {options.kv_role}.", _PARAM)
        if not all(each.follows for each in others):
            raise RequestError(f"{_PARAM} is for one prompt. Send each in a request of its own.", _PARAM)
        source = None
        if params.do_remote_prefill and (host := params.remote_host):
            if not await self._is_peer(options, host):
                advice = "Add it to kv_connector_extra_config.peers."
                raise RequestError(f"{_PARAM}.remote_host, {host}, is not one of this server's peers. {advice}", _PARAM)
            assert params.remote_engine_id and params.remote_port
            source = KVSource(params.remote_engine_id, str(host), params.remote_port, params.remote_request_id or "")
        return [replace(first, wants_lease=params.do_remote_decode, source=source), *others]

    async def _is_peer(self, options: TransferOptions, host: IPv4Address | IPv6Address) -> bool:
        if networks := options.kv_connector_extra_config.peers:
            return any(host in network for network in networks)
        if not host.is_loopback and time.monotonic() - self._listed_s > _NODES_KEPT_S:
            self._nodes, self._listed_s = await asyncio.to_thread(self._list_nodes), time.monotonic()
        return host.is_loopback or str(host) in self._nodes

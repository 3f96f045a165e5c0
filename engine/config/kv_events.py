"""The schema of `kv_events_config`."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from .validation.schema import FieldError, OptionSchema

_MAX_PORT = 65535


def _checked_endpoint(endpoint: str) -> str:
    match = re.fullmatch(r"tcp://\S+:([0-9]{1,5})|ipc://\S+", endpoint)
    if not match or not 0 < int(match[1] or 1) <= _MAX_PORT:
        raise ValueError("must be tcp://HOST:PORT or ipc://PATH.")
    return endpoint


ZmqEndpoint = Annotated[str, AfterValidator(_checked_endpoint)]


def endpoint_of(endpoint: str, dp_rank: int) -> str:
    """Each DP group has its own: the next port, as in vLLM."""
    if endpoint.startswith("ipc://"):
        return f"{endpoint}_dp{dp_rank}" if dp_rank else endpoint
    host, _, port = endpoint.rpartition(":")
    return f"{host}:{int(port) + dp_rank}"


class KVEventsOptions(OptionSchema):
    enable_kv_cache_events: bool = False
    publisher: Literal["null", "zmq"] = "zmq"
    endpoint: ZmqEndpoint = "tcp://*:5557"
    replay_endpoint: ZmqEndpoint | None = None
    buffer_steps: int = Field(default=10_000, ge=1, le=10**6)
    hwm: int = Field(default=100_000, ge=1, le=10**7)
    topic: str = Field(default="", max_length=1024)

    @model_validator(mode="after")
    def _check_switch(self) -> Self:
        if self.model_fields_set and "enable_kv_cache_events" not in self.model_fields_set:
            raise FieldError("enable_kv_cache_events", "is missing, so nothing would be published. Set it.")
        return self

    @property
    def is_on(self) -> bool:
        return self.enable_kv_cache_events and self.publisher == "zmq"

"""The flags of `outrider soak`."""

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from ....engine.config.api_keys import ApiKeys
from ....engine.config.validation.schema import OptionSchema
from ..addresses import ServerUrl


class SoakSettings(OptionSchema):
    url: ServerUrl = Field(description="the server, such as http://127.0.0.1:8000")
    api_key: ApiKeys = Field([], description="the server's key, or keys of several tenants (default: VLLM_API_KEY)")
    duration: PositiveFloat = Field(600, description="seconds after which no new round begins")
    max_requests: PositiveInt = Field(1_000_000, description="the most requests, without those that check them")
    concurrency: int = Field(16, ge=1, le=1024, description="requests at a time; a burst has three times as many")
    max_tokens: int = Field(128, ge=4, description="the longest output")
    round_seconds: PositiveFloat = Field(30, description="steady traffic between two bursts")
    faults: bool = Field(True, description="inject a fault in each round, if the server allows it")
    timeout: PositiveFloat = Field(600, description="seconds for a request, a recovery, or the server's start")
    margin: float | None = Field(
        None, gt=0, le=10, description="logits this close count as tied (0.001 in float32, otherwise 0.5)"
    )
    memory_growth: NonNegativeFloat = Field(0.05, description="the share by which a process may grow late in the run")
    seed: int = Field(0, description="decides the requests and the faults")

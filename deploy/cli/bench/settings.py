"""The flags of `outrider bench`, beside the engine's."""

from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import Field, PositiveInt, model_validator

from ....engine.config.validation.paths import AbsolutePath
from ....engine.config.validation.ranges import Temperature
from ....engine.config.validation.schema import FieldError, FromJson, OptionSchema
from ..addresses import ServerUrl


class BenchSettings(OptionSchema):
    prompts: str = Field(description="conversations or prompts, as JSON lines or a JSON array; or a .txt file")
    drafters: list[Annotated[dict[str, Any], FromJson]] = Field(
        [], description="more drafters to compare, each as the JSON of a speculative_config"
    )
    urls: list[ServerUrl] = Field([], description="measure these running servers instead; the first is the baseline")
    repeats: int = Field(3, ge=1, le=1000, description="rounds in which the servers take turns")
    concurrency: list[PositiveInt] = Field([1, 8, 64], min_length=1, description="clients at a time; one run for each")
    num_requests: PositiveInt | None = Field(
        None, description="in each round of a run (default: two a client, and at least 16)"
    )
    max_tokens: int = Field(256, ge=2, description="the longest answer")
    temperature: Temperature = Field(0, description="0, the default, is greedy")
    ignore_eos: bool = Field(False, description="make every answer as long as it may be")
    output_directory: AbsolutePath = Field(
        "bench", validate_default=True, description="gets results.json, plot.png and the servers' log"
    )

    @model_validator(mode="after")
    def _check_urls(self) -> Self:
        if any(urlsplit(url).username is not None for url in self.urls):
            raise FieldError("urls", "an address holds a user name, which the results would keep. Use api_key.")
        return self

    def requests_for(self, concurrency: int) -> int:
        return max(concurrency, self.num_requests or max(16, 2 * concurrency))

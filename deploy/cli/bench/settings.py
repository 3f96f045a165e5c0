"""The flags of `outrider bench`, beside the engine's."""

from pydantic import Field, PositiveInt

from ....engine.config.validation.paths import AbsolutePath
from ....engine.config.validation.ranges import Temperature
from ....engine.config.validation.schema import OptionSchema


class BenchSettings(OptionSchema):
    prompts: str = Field(description="conversations or prompts, as JSON lines or a JSON array; or a .txt file")
    concurrency: list[PositiveInt] = Field([1, 8, 64], min_length=1, description="clients at a time; one run for each")
    num_requests: PositiveInt | None = Field(None, description="in a run (default: two a client, and at least 16)")
    max_tokens: int = Field(256, ge=2, description="the longest answer")
    temperature: Temperature = Field(0, description="0, the default, is greedy")
    ignore_eos: bool = Field(False, description="make every answer as long as it may be")
    output_directory: AbsolutePath = Field(
        "bench", validate_default=True, description="gets results.json, plot.png and the servers' log"
    )

    def requests_for(self, concurrency: int) -> int:
        return max(concurrency, self.num_requests or max(16, 2 * concurrency))

"""The flags of `outrider train`, beside the engine's."""

from pydantic import Field, PositiveFloat, PositiveInt

from ....engine.config.validation.ranges import Temperature
from ....engine.config.validation.schema import OptionSchema


class TrainSettings(OptionSchema):
    prompts: str = Field(description="conversations or prompts, as JSON lines or a JSON array; or a .txt file")
    output_directory: str | None = Field(None, description="the folder for the heads, from whose newest a run goes on")
    minutes: PositiveFloat | None = Field(None, description="the longest run (default: until all prompts are learnt)")
    max_tokens: PositiveInt = Field(512, description="the longest answer")
    temperature: Temperature | None = Field(None, description="0 is greedy (default: the model's, or 1)")
    raw_prompts: bool = Field(False, description="complete a plain prompt as it stands, not as a user's message")

"""The flags of `outrider capture`, beside the engine's."""

from pydantic import Field, PositiveInt

from ....engine.config.validation.ranges import Temperature
from ....engine.config.validation.schema import OptionSchema


class CaptureSettings(OptionSchema):
    prompts: str = Field(description="conversations or prompts, as JSON lines or a JSON array; or a .txt file")
    output_directory: str | None = Field(None, description="short for --save-hidden-states-config.output_directory")
    max_tokens: PositiveInt = Field(512, description="the longest answer")
    temperature: Temperature | None = Field(None, description="0 is greedy (default: the model's, or 1)")
    regenerate: bool = Field(False, description="let the model answer in place of a conversation's last answer")
    raw_prompts: bool = Field(False, description="complete a plain prompt as it stands, not as a user's message")

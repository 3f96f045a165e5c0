"""What `outrider check` takes beside the flags of `serve`."""

from pydantic import Field

from ....engine.config.validation.schema import OptionSchema


class CheckSettings(OptionSchema):
    gpu_memory_gib: float | None = Field(
        None, gt=0, le=2**20, description="plan for Hopper cards of this size (default: for this machine)"
    )
    as_json: bool = Field(False, alias="json", description="print one JSON object, whether or not the launch is good")

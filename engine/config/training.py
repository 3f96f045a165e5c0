"""The schema of `speculative_config.online_training`, and what it means for one model."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import Field, PositiveInt, model_validator

from .api_keys import ApiKeys
from .validation.paths import AbsolutePath
from .validation.schema import FieldError, OptionSchema

TRAINED_METHODS = ("dspark", "eagle3")
DEFAULT_DEPTH = 6


class TrainingOptions(OptionSchema):
    output_directory: AbsolutePath
    time_share: float = Field(default=0.1, gt=0, le=1)
    dedicated_gpu: bool = False
    buffer_gib: float = Field(default=4.0, gt=0, le=4096)
    max_recorded_requests: PositiveInt = 32
    keep_last: int = Field(default=3, ge=2)
    api_keys: ApiKeys = Field(default=[])

    @classmethod
    def normalize(cls, given: dict[str, Any]) -> dict[str, Any]:
        given = super().normalize(given)
        return given | {"api_keys": [given["api_keys"]]} if isinstance(given.get("api_keys"), str) else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.dedicated_gpu and self.time_share != type(self).model_fields["time_share"].default:
            raise FieldError("time_share", "a trainer with a dedicated_gpu shares no time. Remove one.")
        return self


class BatchShape(NamedTuple):
    """The sizes of the trainer's work. They are fixed, so that its memory is known at start-up."""

    num_windows: int
    window_rows: int
    num_anchors: int  # in each window
    num_tokens: int  # of the vocabulary, that a step's loss covers
    max_steps_unjudged: int

    @property
    def num_rows(self) -> int:
        return self.num_windows * self.window_rows


BATCH_SHAPES = {"cuda": BatchShape(8, 1024, 128, 8192, 100), "cpu": BatchShape(4, 256, 64, 2048, 200)}


class TrainingSpec(NamedTuple):
    options: TrainingOptions
    settings: dict[str, Any]  # the config.json of the heads that it saves
    first_head: Path | None  # the weights in `speculative_config.model`, for a folder without a head

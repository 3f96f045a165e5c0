"""The schema of `save_hidden_states_config`, and what it means for one model."""

from collections import Counter
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, StrictInt, model_validator

from ...models.errors import StartupError
from .validation.paths import AbsolutePath
from .validation.schema import FieldError, OptionSchema

# In a list of layers, and in a list of states: the one after the final norm.
FINAL = -1
_LAYERS = "eagle3_layers_to_capture"


def _as_list(value: Any) -> Any:
    return sorted(value, key=str) if isinstance(value, set | frozenset) else value


class CaptureOptions(OptionSchema):
    output_directory: AbsolutePath
    format: Literal["speculators", "trtllm", "specforge"] = "speculators"
    file_prefix: str = Field(default="data", pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$")
    write_interval: PositiveInt = 20
    eagle3_layers_to_capture: Annotated[list[StrictInt] | None, BeforeValidator(_as_list)] = None
    sample_rate: float = Field(default=1.0, gt=0, le=1)
    disk_quota_gib: PositiveFloat | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        layers = self.eagle3_layers_to_capture
        if layers == []:
            raise FieldError(_LAYERS, "is empty. Name a layer, or remove it for the defaults.")
        if repeated := [layer for layer, count in Counter(layers).items() if count > 1]:
            raise FieldError(_LAYERS, f"names layer {repeated[0]} twice. Keep one.")
        if layers == [FINAL] and self.format == "specforge":
            raise FieldError(_LAYERS, "format 'specforge' needs a layer beside -1. Add one.")
        if self.format == "speculators" and self.file_prefix != "data":
            raise FieldError("file_prefix", "speculators' loader fixes the files' names. Remove it.")
        return self


class OfflineCaptureOptions(CaptureOptions):
    """Marks the options of `LLM` and `outrider capture`, where a step may wait for the disk."""


class CaptureSpec(NamedTuple):
    options: CaptureOptions
    model: str
    dtype: str
    hidden_size: int
    states: tuple[int, ...]  # the layers whose inputs are saved, ascending, and then the final state
    waits_for_disk: bool = False  # offline, where no client is kept waiting

    @property
    def layers(self) -> list[int]:
        """The auxiliary layers as users number them: by the layer that a state leaves."""
        return [state - 1 for state in self.states[:-1]]


def describe_capture(options: CaptureOptions, model: str, dtype: str, hidden_size: int, num_layers: int) -> CaptureSpec:
    name, given = f"option save_hidden_states_config.{_LAYERS}", options.eagle3_layers_to_capture
    layers = sorted(set(given) - {FINAL}) if given else [1, num_layers // 2 - 1, num_layers - 4]
    if not given and not 0 <= layers[0] < layers[1] < layers[2]:
        raise StartupError(f"{name}: a model of {num_layers} layers is too shallow for the defaults. Name its layers.")
    if outside := [layer for layer in layers if not 0 <= layer < num_layers]:
        raise StartupError(
            f"{name}: the model has no layer {outside[0]}. Use 0 to {num_layers - 1}, or -1 for the final state."
        )
    # speculators applies the final norm itself.
    final = num_layers if options.format == "speculators" else FINAL
    states = (*(layer + 1 for layer in layers), final)
    return CaptureSpec(options, model, dtype, hidden_size, states, isinstance(options, OfflineCaptureOptions))

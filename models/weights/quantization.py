"""How a model's weights are quantised, as plain data."""

from dataclasses import dataclass

# The rows and columns that share a scale. 0 means all.
PER_TENSOR, PER_CHANNEL = (0, 0), (1, 0)


@dataclass(frozen=True)
class QuantizationSpec:
    block: tuple[int, int] | None  # rows and columns; a matrix may also have one scale, or one for each row
    is_stored: bool = True  # otherwise it is quantized at start-up

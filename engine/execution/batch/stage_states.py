"""The hidden states that cross from one pipeline stage to the next, like vLLM's `IntermediateTensors`."""

from collections.abc import Collection

import torch
from torch import Tensor

from ....kernels.device_trace import TAG_WIDTH

_TAG_BYTES = 4 * TAG_WIDTH


class StageStates:
    """The state that enters `layer`, and those among `wanted` that came before it. Their address never changes."""

    def __init__(self, layer: int, wanted: Collection[int], hidden: Tensor) -> None:
        numbers, (rows, width) = sorted({layer, *(each for each in wanted if 0 <= each < layer)}), hidden.shape
        self._row_bytes = len(numbers) * width * hidden.itemsize
        self._bytes = torch.zeros(_TAG_BYTES + rows * self._row_bytes, dtype=torch.uint8, device=hidden.device)
        states = self._bytes[_TAG_BYTES:].view(hidden.dtype).view(rows, len(numbers), width)
        # A stage is timed alone at start-up, and equal rows would all go to the same experts.
        states.normal_(generator=torch.Generator(hidden.device).manual_seed(0))
        self._by_layer = dict(zip(numbers, states.unbind(1), strict=True))

    def places(self, num_rows: int) -> dict[int, Tensor]:
        return {layer: each[:num_rows] for layer, each in self._by_layer.items()}

    def packet(self, num_rows: int) -> Tensor:
        """In bytes: room for a tag, and then the rows."""
        return self._bytes[: _TAG_BYTES + num_rows * self._row_bytes]

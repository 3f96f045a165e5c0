"""Buffers for a pass's auxiliary hidden states, at fixed addresses for CUDA graphs."""

from torch import Tensor

from ...config.capture import FINAL


class AuxStates:
    """The states that a head or capture reads, each named by the layer that it enters. The model writes each once."""

    def __init__(self, for_head: tuple[int, ...], for_capture: tuple[int, ...], hidden: Tensor) -> None:
        rows, width = hidden.shape
        self.for_head = hidden.new_zeros((rows, len(for_head), width))
        self.for_capture = hidden.new_zeros((rows, len(for_capture), width))
        places = [*zip(for_head, self.for_head.unbind(1), strict=True)]
        places += zip(for_capture, self.for_capture.unbind(1), strict=True)
        self._written: dict[int, Tensor] = {FINAL: hidden}
        self._copies: list[tuple[Tensor, Tensor]] = []
        for state, place in places:
            if (source := self._written.setdefault(state, place)) is not place:
                self._copies.append((place, source))
        del self._written[FINAL]

    def places(self, num_rows: int) -> dict[int, Tensor]:
        return {state: place[:num_rows] for state, place in self._written.items()}

    def complete(self, num_rows: int) -> None:
        """Call it after the pass has written its final state to `hidden`."""
        for place, source in self._copies:
            place[:num_rows].copy_(source[:num_rows])

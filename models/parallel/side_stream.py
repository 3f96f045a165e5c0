"""Overlaps two independent parts of a layer on a second CUDA stream, when neither has the rows to fill the GPU."""

from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

Main = TypeVar("Main")
Side = TypeVar("Side")

# With more rows one part fills the GPU, and a second stream would only cost memory.
_MAX_ROWS = 256


class SideStream:
    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        # torch hands out streams round-robin from a pool. No other thread takes one of this priority.
        return torch.cuda.Stream(priority=-1)

    def both(self, main: Callable[[Tensor], Main], side: Callable[[Tensor], Side], x: Tensor) -> tuple[Main, Side]:
        """Neither may write what the other reads. `side` may have no collective, since those pair by order."""
        if not x.is_cuda or len(x) > _MAX_ROWS:
            return main(x), side(x)
        own = torch.cuda.current_stream()
        # The two waits also keep either stream from reusing memory that the other still reads.
        self._stream.wait_stream(own)
        try:
            with torch.cuda.stream(self._stream):
                beside = side(x)
            return main(x), beside
        finally:
            own.wait_stream(self._stream)

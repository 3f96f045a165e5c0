"""The interface of a library that moves bytes between two processes' pools."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from .chunks import Chunk, Limits, Part
from .protocol import Pool


def describe(tensor: Tensor, first_head: int = 0) -> Pool:
    layers, slots, heads, width = tensor.shape
    gpu = tensor.device.index if tensor.is_cuda else None
    return Pool(tensor.data_ptr(), (layers, slots, heads, width), tensor.element_size(), first_head, gpu)


def finish_copies(tensor: Tensor) -> None:
    if tensor.is_cuda:
        torch.cuda.current_stream().synchronize()


class Transport(ABC):
    """Used from one thread. Both sides must call `progress` for a read to advance."""

    # A GPU copies so fast that small chunks would leave it waiting for the host.
    LIMITS: ClassVar[Mapping[str, Limits]]
    contact: bytes

    def __init__(self, tensors: Mapping[str, Tensor], pools: Mapping[str, Pool], backends: list[str]) -> None:
        self.tensors, self.pools = tensors, pools
        self.device = next(iter(tensors.values())).device
        self.limits = self.LIMITS[self.device.type]

    def _view(self, part: Part) -> Tensor:
        """With all slots."""
        layers, heads = part.layers, part.heads
        return self.tensors[part.pool][layers.start : layers.stop, :, heads.start : heads.stop]

    def _unpack(self, packed: Tensor, part: Part) -> None:
        self._view(part)[:, torch.from_numpy(part.slots).to(packed.device)] = packed
        finish_copies(packed)

    @abstractmethod
    def connect(self, contact: bytes) -> Any:
        """Returns the peer that `read` and `disconnect` take."""

    @abstractmethod
    def disconnect(self, peer: Any) -> None:
        """Once no read from it is in flight."""

    @abstractmethod
    def read(self, peer: Any, chunk: Chunk) -> Callable[[], bool]:
        """Starts a read, and returns a function that polls it.

        Until that is true or raises, the target may be written.
        """

    @abstractmethod
    def progress(self) -> bool:
        """True asks to be called again without a pause."""

    @abstractmethod
    def close(self) -> None:
        """Afterwards nothing more is written, even by reads that never ended."""

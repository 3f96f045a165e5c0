"""The interface of a library that moves bytes between two processes' pools."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import Tensor

from .chunks import Chunk, Limits
from .protocol import Pool


class Transport(ABC):
    """Used from one thread. Both sides must call `progress` for a read to advance."""

    LIMITS: ClassVar[Limits]
    contact: bytes

    def __init__(self, tensors: Mapping[str, Tensor], pools: Mapping[str, Pool], backends: list[str]) -> None:
        self.tensors, self.pools = tensors, pools

    @abstractmethod
    def connect(self, contact: bytes) -> Any:
        """Returns the peer that the next two take."""

    @abstractmethod
    def disconnect(self, peer: Any) -> None:
        """Once no read from it is in flight."""

    @abstractmethod
    def read(self, peer: Any, chunk: Chunk) -> Callable[[], bool]:
        """Starts it, and returns a check for its end. Until that is true or raises, the target may be written."""

    @abstractmethod
    def progress(self) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Afterwards nothing more is written, even by reads that never ended."""

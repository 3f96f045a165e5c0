"""A process group's collectives, as the layers need them."""

from typing import Protocol

from torch import Tensor


class Communicator(Protocol):
    """A tensor with a part for each rank holds them in turn, along its first axis."""

    def all_reduce(self, x: Tensor) -> None: ...

    def all_gather(self, out: Tensor, x: Tensor) -> None: ...

    def reduce_scatter(self, out: Tensor, x: Tensor) -> None: ...

    def all_to_all(self, out: Tensor, x: Tensor) -> None: ...


class StageLink(Protocol):
    """Between two ranks of neighbouring pipeline stages."""

    def send(self, x: Tensor) -> None: ...

    def receive(self, out: Tensor) -> None: ...


class EchoCommunicator:
    """Answers with the rank's own data, so that a rank can warm up and be timed alone."""

    def all_reduce(self, x: Tensor) -> None:
        pass

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        out.view(-1, *x.shape).copy_(x)

    def reduce_scatter(self, out: Tensor, x: Tensor) -> None:
        out.copy_(x[: len(out)])

    def all_to_all(self, out: Tensor, x: Tensor) -> None:
        out.copy_(x)

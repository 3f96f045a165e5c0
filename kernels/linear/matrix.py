"""A weight matrix, plain or quantized, and the ways in which layers put matrices together."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from typing import Self

import torch
from torch import Tensor


class QuantizedMatrix(ABC):
    """Its tensors may have a leading axis, which is the expert."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """[..., outputs, inputs]"""

    @property
    @abstractmethod
    def kind(self) -> Hashable:
        """Matrices of one kind can be concatenated."""

    @property
    @abstractmethod
    def tensors(self) -> tuple[Tensor, ...]: ...

    @abstractmethod
    def with_tensors(self, tensors: Iterable[Tensor]) -> Self: ...

    @abstractmethod
    def __getitem__(self, outputs: slice | list[int]) -> Self: ...

    @abstractmethod
    def followed_by(self, others: Sequence[Self]) -> Self:
        """Concatenates along the outputs."""

    @abstractmethod
    def dequantized(self, dtype: torch.dtype) -> Tensor: ...

    def compacted(self) -> Self:
        """Its smallest form, once no more outputs will be chosen or added."""
        return self

    def experts(self) -> list[Self]:
        return [self.with_tensors(each) for each in zip(*self.tensors, strict=True)]


Matrix = Tensor | QuantizedMatrix


def as_dtype(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.dequantized(dtype)


def concat_outputs(parts: Sequence[Matrix], dtype: torch.dtype) -> Matrix:
    """The result is quantized only if all parts are, and alike."""
    # Concatenating meta tensors is slow, and their shape is not needed.
    if len(parts) == 1 or (isinstance(parts[0], Tensor) and parts[0].is_meta):
        return parts[0]
    quantized = [part for part in parts if isinstance(part, QuantizedMatrix)]
    if len(quantized) == len(parts) and len({part.kind for part in quantized}) == 1:
        return quantized[0].followed_by(quantized[1:])
    return torch.cat([as_dtype(part, dtype) for part in parts])


def _fits(part: QuantizedMatrix, stack: QuantizedMatrix) -> bool:
    pairs = zip(part.tensors, stack.tensors, strict=True)
    return part.kind == stack.kind and all(own.shape == whole.shape[1:] for own, whole in pairs)


def stack_experts(parts: Iterable[Matrix], count: int, dtype: torch.dtype) -> Matrix:
    """Filled in place, since a second copy of a layer's experts may not fit."""
    stack: Matrix | None = None
    for index, part in enumerate(parts):
        if stack is None and isinstance(part, QuantizedMatrix):
            stack = part.with_tensors(each.new_empty(count, *each.shape) for each in part.tensors)
        if isinstance(stack, QuantizedMatrix) and isinstance(part, QuantizedMatrix) and _fits(part, stack):
            for whole, own in zip(stack.tensors, part.tensors, strict=True):
                whole[index] = own
        elif not (plain := as_dtype(part, dtype)).is_meta or stack is None:
            stack = plain.new_empty(count, *plain.shape) if stack is None else as_dtype(stack, dtype)
            stack[index] = plain
    assert stack is not None
    return stack if isinstance(stack, Tensor) else stack.compacted()

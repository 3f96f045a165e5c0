"""FP8 (e4m3) matrices with their scales."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
LARGEST = 448.0
# The group size along K that shares one scale, in weights and in activations.
GROUP = 128
# Keeps a group of zeros from being divided by zero.
MIN_AMAX = 1e-20


@dataclass(frozen=True)
class Fp8Matrix:
    """A leading axis, if there is one, is the expert."""

    values: Tensor  # [..., outputs, inputs]
    scales: Tensor  # float32 [..., groups or 1, outputs]; once compacted, one for each GROUP outputs

    def __getitem__(self, outputs: slice | list[int]) -> "Fp8Matrix":
        return Fp8Matrix(self.values.view(torch.uint8)[outputs].view(FP8), self.scales[:, outputs].contiguous())

    @property
    def outputs_per_scale(self) -> int:
        return self.values.shape[-2] // self.scales.shape[-1]

    def compacted(self) -> "Fp8Matrix":
        """Keeps one scale for each block of outputs, if they are equal. Per-output scales add 3% to a matrix."""
        if self.scales.shape[-1] % GROUP:
            return self
        blocks = self.scales.unflatten(-1, (-1, GROUP))
        return Fp8Matrix(self.values, blocks[..., 0].contiguous()) if (blocks == blocks[..., :1]).all() else self

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        scales = self.scales.mT.repeat_interleave(self.outputs_per_scale, -2)
        if scales.shape[-1] > 1:
            scales = scales.repeat_interleave(GROUP, -1)[..., : self.values.shape[-1]]
        return self.values.float().mul_(scales).to(dtype)


Matrix = Tensor | Fp8Matrix


def concat_outputs(parts: Sequence[Matrix]) -> Matrix:
    """Concatenates along the outputs. The result is FP8 only if all parts are."""
    plain = [part for part in parts if isinstance(part, Tensor)]
    # Concatenating meta tensors is slow, and their shape is not needed.
    if len(parts) == 1 or (plain and plain[0].is_meta):
        return parts[0]
    if plain:
        return torch.cat([as_dtype(part, plain[0].dtype) for part in parts])
    narrow = [part for part in parts if isinstance(part, Fp8Matrix)]
    groups = max(len(part.scales) for part in narrow)
    values = torch.cat([part.values.view(torch.uint8) for part in narrow]).view(FP8)
    return Fp8Matrix(values, torch.cat([part.scales.expand(groups, -1) for part in narrow], 1))


def as_dtype(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    return matrix.dequantized(dtype) if isinstance(matrix, Fp8Matrix) else matrix


def stack_experts(parts: Iterable[Matrix], count: int, dtype: torch.dtype) -> Matrix:
    """Filled in place, since a second copy of a layer's experts may not fit."""
    stack: Matrix | None = None
    for index, part in enumerate(parts):
        if stack is None and isinstance(part, Fp8Matrix):
            stack = Fp8Matrix(*(each.new_empty(count, *each.shape) for each in (part.values, part.scales)))
        if isinstance(stack, Fp8Matrix) and isinstance(part, Fp8Matrix) and part.scales.shape == stack.scales.shape[1:]:
            stack.values[index], stack.scales[index] = part.values, part.scales
        elif not (plain := as_dtype(part, dtype)).is_meta or stack is None:
            stack = plain.new_empty(count, *plain.shape) if stack is None else as_dtype(stack, dtype)
            stack[index] = plain
    assert stack is not None
    return stack.compacted() if isinstance(stack, Fp8Matrix) else stack


def layout_of(matrix: Fp8Matrix) -> dict[str, int]:
    """The kernels' arguments that describe a weight."""
    columns, width = matrix.values.shape[-2:]
    groups, stride = matrix.scales.shape[-2:]
    return {
        "COLUMNS": columns,
        "WIDTH": width,
        "COLUMNS_PER_SCALE": matrix.outputs_per_scale,
        "SCALES_STRIDE": stride if groups > 1 else 0,
    }

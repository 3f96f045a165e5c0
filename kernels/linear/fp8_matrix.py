"""FP8 (e4m3) matrices with their scales."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .matrix import QuantizedMatrix

FP8 = torch.float8_e4m3fn
LARGEST = 448.0
# The group size along K that shares one scale, in weights and in activations.
GROUP = 128
# Keeps a group of zeros from being divided by zero.
MIN_AMAX = 1e-20


@dataclass(frozen=True)
class Fp8Matrix(QuantizedMatrix):
    values: Tensor  # [..., outputs, inputs]
    scales: Tensor  # float32 [..., groups or 1, outputs]; once compacted, one for each GROUP outputs

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def kind(self) -> Hashable:
        return FP8

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.values, self.scales

    def with_tensors(self, tensors: Iterable[Tensor]) -> "Fp8Matrix":
        return Fp8Matrix(*tensors)

    def followed_by(self, others: Sequence["Fp8Matrix"]) -> "Fp8Matrix":
        parts = [self, *others]
        groups = max(len(part.scales) for part in parts)
        values = torch.cat([part.values.view(torch.uint8) for part in parts]).view(FP8)
        return Fp8Matrix(values, torch.cat([part.scales.expand(groups, -1) for part in parts], 1))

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


# Activations, which FP8 GEMMs take quantized.
Rows = Tensor | Fp8Matrix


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

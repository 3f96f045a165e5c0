"""A linear layer with packed weights and 16-bit activations."""

import torch
from torch import Tensor

from ... import dispatch
from ..layer import LinearLayer
from . import few_rows, gemm, gemv, many_rows
from .matrix import WeightOnlyMatrix


def has_weight_only_gemm(device: torch.device, dtype: torch.dtype) -> bool:
    """If not, the weights are dequantized at load."""
    return device.type == "cuda" and dtype.itemsize == 2


class WeightOnlyLinear(LinearLayer):
    def __init__(self, matrix: WeightOnlyMatrix, bias: Tensor | None = None, is_invariant: bool = False) -> None:
        self._matrix, self._bias, self._is_invariant = matrix, bias, is_invariant

    def __call__(self, x: Tensor) -> Tensor:
        matrix, bias, rows = self._matrix, self._bias, len(x)
        if not dispatch.runs_triton(x):
            return gemm.weight_only_matmul_torch(x, matrix, bias)
        tiling = gemm.choose_tiling(rows, matrix.shape[0])
        if self._is_invariant:
            return gemm.weight_only_matmul_triton(x, matrix, bias, tiling)
        if rows == 1 and matrix.format.encoding == "int4":
            return gemv.int4_gemv_triton(x, matrix, bias, gemv.choose_tiling(*matrix.shape))
        if rows <= few_rows.MAX_ROWS:
            return few_rows.few_rows_triton(x, matrix, bias, few_rows.choose_tiling(*matrix.shape))
        if rows >= many_rows.MIN_ROWS:
            return many_rows.many_rows_triton(x, matrix, bias)
        return gemm.weight_only_matmul_triton(x, matrix, bias, tiling, gemm.count_splits(rows, matrix, tiling))

"""A linear layer with FP8 weights. This is the only user of torch's private `_scaled_mm`."""

import logging
from functools import cache

import torch
from torch import Tensor

from .fp8_gemm import fp8_matmul, quantize_rows_triton
from .fp8_matrix import FP8, GROUP, Fp8Matrix

logger = logging.getLogger(__name__)

# From about this many rows cuBLAS is faster, and for a prefill twice as fast.
_MANY_ROWS = 128
# It has no split-K, so it also needs this many outputs to fill the GPU with its tiles of 128 x 128.
_MANY_OUTPUTS = 64 * 128 * 128


def _in_cublas_layout(matrix: Fp8Matrix) -> Fp8Matrix:
    scales = matrix.scales.expand(matrix.values.shape[1] // GROUP, -1)
    return Fp8Matrix(matrix.values, scales.T.contiguous().T if matrix.outputs_per_scale > 1 else scales.contiguous())


def _cublas_gemm(x: Tensor, matrix: Fp8Matrix) -> Tensor:
    rows, scales = len(x), _in_cublas_layout(matrix).scales
    quantized = quantize_rows_triton(torch.nn.functional.pad(x, (0, 0, 0, -rows % 4)) if rows % 4 else x)
    return torch._scaled_mm(quantized.values, matrix.values.T, quantized.scales.T, scales, out_dtype=x.dtype)[:rows]


@cache
def cublas_works(outputs_per_scale: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether this torch and this CUDA take such scales, and give the right answer."""
    values = (torch.arange(256 * 512, device=device).view(256, 512) % 7).to(dtype)
    scales = 1 + torch.arange(4 * 256 // outputs_per_scale, device=device).view(4, -1) % 5
    matrix = Fp8Matrix(values.to(FP8), scales / 64)
    try:
        works = torch.allclose(_cublas_gemm(values[:9], matrix), fp8_matmul(values[:9], matrix), rtol=0.02)
    except (AttributeError, RuntimeError, ValueError):
        works = False
    if not works:
        logger.warning("cuBLAS has no FP8 product with these scales here, so prompts will take longer.")
    return works


class Fp8Linear:
    def __init__(self, matrix: Fp8Matrix, bias: Tensor | None, is_invariant: bool) -> None:
        self._matrix, self._bias, self._is_invariant = matrix.compacted(), bias, is_invariant
        outputs, inputs = matrix.values.shape
        self._suits_cublas = matrix.values.is_cuda and not is_invariant and outputs % GROUP == inputs % (4 * GROUP) == 0
        # Block scales are small enough to keep twice.
        is_blocked = self._suits_cublas and self._matrix.outputs_per_scale > 1
        self._for_cublas = _in_cublas_layout(self._matrix) if is_blocked else self._matrix

    def last_outputs(self, x: Tensor, count: int) -> Tensor:
        return self(x)[:, -count:].contiguous()

    def __call__(self, x: Tensor) -> Tensor:
        is_many = self._suits_cublas and len(x) >= max(_MANY_ROWS, _MANY_OUTPUTS / len(self._matrix.values))
        if is_many and cublas_works(self._matrix.outputs_per_scale, x.dtype, x.device):
            output = _cublas_gemm(x, self._for_cublas)
            return output if self._bias is None else output.add_(self._bias)
        return fp8_matmul(x, self._matrix, self._bias, not self._is_invariant)

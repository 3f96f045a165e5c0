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


def _cublas_gemm(x: Tensor, matrix: Fp8Matrix) -> Tensor:
    rows, scales = len(x), matrix.scales.expand(x.shape[1] // GROUP, -1)
    quantized = quantize_rows_triton(torch.nn.functional.pad(x, (0, 0, 0, -rows % 4)) if rows % 4 else x)
    scales = scales.T.contiguous().T if matrix.outputs_per_scale > 1 else scales.contiguous()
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

    def last_outputs(self, x: Tensor, count: int) -> Tensor:
        return self(x)[:, -count:].contiguous()

    def __call__(self, x: Tensor) -> Tensor:
        is_many = self._suits_cublas and len(x) >= _MANY_ROWS
        if is_many and cublas_works(self._matrix.outputs_per_scale, x.dtype, x.device):
            output = _cublas_gemm(x, self._matrix)
            return output if self._bias is None else output.add_(self._bias)
        return fp8_matmul(x, self._matrix, self._bias, not self._is_invariant)

"""A linear layer with FP8 weights. This is the only user of torch's private `_scaled_mm`."""

import logging
from functools import cache

import torch
from torch import Tensor

from .fp8_gemm import fp8_matmul, is_by_token, quantize_rows_triton
from .fp8_matrix import FP8, GROUP, Fp8Matrix
from .fp8_per_token import quantize_tokens
from .layer import LinearLayer

logger = logging.getLogger(__name__)

# From about this many rows cuBLAS is faster, and for a prefill twice as fast.
_MANY_ROWS = 128
# It has no split-K, so it also needs this many outputs to fill the GPU with its tiles of 128 x 128.
_MANY_OUTPUTS = 64 * 128 * 128


def _in_cublas_layout(matrix: Fp8Matrix) -> Fp8Matrix:
    if len(matrix.scales) == 1:
        return Fp8Matrix(matrix.values, matrix.scales.repeat_interleave(matrix.outputs_per_scale, 1))
    return Fp8Matrix(matrix.values, matrix.scales.T.contiguous().T) if matrix.outputs_per_scale > 1 else matrix


def _cublas_gemm(x: Tensor, matrix: Fp8Matrix, is_gated: bool = False) -> Tensor:
    rows, by_token = len(x), is_by_token(matrix, is_invariant=False)
    if by_token:
        quantized = quantize_tokens(x, is_gated)
    else:
        padded = torch.nn.functional.pad(x, (0, 0, 0, -rows % 4)) if rows % 4 else x
        quantized = quantize_rows_triton(padded, is_gated)
    scales = quantized.scales.view(-1, 1) if by_token else quantized.scales.T
    product = torch._scaled_mm(
        quantized.values, matrix.values.T, scales, matrix.scales, out_dtype=x.dtype, use_fast_accum=by_token
    )
    return product[:rows]


@cache
def cublas_works(outputs_per_scale: int, is_by_group: bool, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether this torch and this CUDA take such scales, and give the right answer."""
    values, groups = (torch.arange(256 * 512, device=device).view(256, 512) % 7).to(dtype), 4 if is_by_group else 1
    scales = 1 + torch.arange(groups * 256 // outputs_per_scale, device=device).view(groups, -1) % 5
    matrix = Fp8Matrix(values.to(FP8), scales / 64)
    try:
        expected = values[:9].float() @ matrix.dequantized(torch.float32).T
        works = torch.allclose(_cublas_gemm(values[:9], _in_cublas_layout(matrix)).float(), expected, rtol=0.05)
    except (AttributeError, RuntimeError, ValueError):
        works = False
    if not works:
        logger.warning("cuBLAS has no FP8 product with these scales here, so prompts will take longer.")
    return works


class Fp8Linear(LinearLayer):
    def __init__(self, matrix: Fp8Matrix, bias: Tensor | None, is_invariant: bool) -> None:
        self._matrix, self._bias, self._is_invariant = matrix.compacted(), bias, is_invariant
        outputs, inputs = matrix.values.shape
        self._suits_cublas = matrix.values.is_cuda and not is_invariant and outputs % GROUP == inputs % (4 * GROUP) == 0
        self._for_cublas = _in_cublas_layout(self._matrix) if self._suits_cublas else self._matrix

    def after_silu_mul(self, gate_up: Tensor) -> Tensor:
        return self(gate_up, is_gated=True)

    def __call__(self, x: Tensor, is_gated: bool = False) -> Tensor:
        matrix = self._matrix
        is_many = self._suits_cublas and len(x) >= max(_MANY_ROWS, _MANY_OUTPUTS / len(matrix.values))
        if is_many and cublas_works(matrix.outputs_per_scale, len(matrix.scales) > 1, x.dtype, x.device):
            output = _cublas_gemm(x, self._for_cublas, is_gated)
            return output if self._bias is None else output.add_(self._bias)
        return fp8_matmul(x, matrix, self._bias, self._is_invariant, is_gated)

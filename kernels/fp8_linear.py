"""A product with a matrix in FP8. The only place that uses torch's private cuBLAS call for it."""

import logging
from functools import cache

import torch
from torch import Tensor

from .fp8 import fp8_product, round_rows_triton
from .fp8_matrix import FP8, GROUP, Fp8Matrix

logger = logging.getLogger(__name__)

# From about here cuBLAS is the faster, and for a prompt by a factor of two.
_MANY_ROWS = 128


def _library_product(x: Tensor, matrix: Fp8Matrix) -> Tensor:
    rows, scales = len(x), matrix.scales.expand(x.shape[1] // GROUP, -1)
    rounded = round_rows_triton(torch.nn.functional.pad(x, (0, 0, 0, -rows % 4)) if rows % 4 else x)
    scales = scales.T.contiguous().T if matrix.outputs_a_scale > 1 else scales.contiguous()
    return torch._scaled_mm(rounded.values, matrix.values.T, rounded.scales.T, scales, out_dtype=x.dtype)[:rows]


@cache
def library_works(outputs_a_scale: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether this torch and this CUDA take such scales, and give the right answer."""
    values = (torch.arange(256 * 512, device=device).view(256, 512) % 7).to(dtype)
    scales = 1 + torch.arange(4 * 256 // outputs_a_scale, device=device).view(4, -1) % 5
    matrix = Fp8Matrix(values.to(FP8), scales / 64)
    try:
        works = torch.allclose(_library_product(values[:9], matrix), fp8_product(values[:9], matrix), rtol=0.02)
    except (AttributeError, RuntimeError, ValueError):
        works = False
    if not works:
        logger.warning("cuBLAS has no FP8 product with these scales here, so prompts will take longer.")
    return works


class Fp8Linear:
    def __init__(self, matrix: Fp8Matrix, bias: Tensor | None, is_invariant: bool) -> None:
        self._matrix, self._bias, self._is_invariant = matrix.compacted(), bias, is_invariant
        outputs, inputs = matrix.values.shape
        self._suits_library = (
            matrix.values.is_cuda and not is_invariant and outputs % GROUP == inputs % (4 * GROUP) == 0
        )

    def last_outputs(self, x: Tensor, count: int) -> Tensor:
        return self(x)[:, -count:].contiguous()

    def __call__(self, x: Tensor) -> Tensor:
        is_many = self._suits_library and len(x) >= _MANY_ROWS
        if is_many and library_works(self._matrix.outputs_a_scale, x.dtype, x.device):
            product = _library_product(x, self._matrix)
            return product if self._bias is None else product.add_(self._bias)
        return fp8_product(x, self._matrix, self._bias, not self._is_invariant)

"""The weight-only GEMM of a long prefill: cuBLAS on dequantized weights. `weight_only_matmul_torch` is its twin."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .chunks import count_planes, load_chunk, plane_of
from .matrix import CHUNK, WeightOnlyMatrix

# From here on, cuBLAS gains more than the pass over the weights costs.
MIN_ROWS = 2048
# A larger matrix takes several turns.
MAX_DEQUANTIZED_BYTES = 2**28
_COLUMNS = 64
_CHUNK = tl.constexpr(CHUNK)


@triton.jit(do_not_specialize=["first", "count"])
def _dequantize(
    words: tl.tensor,
    scales: tl.tensor,
    output_scales: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = out.dtype.element_ty
    INPUTS: tl.constexpr = _CHUNK // count_planes(LAYOUT)
    # Out-of-range columns repeat the last one.
    own = tl.minimum(tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[:, None], count - 1)
    loaded = load_chunk(words, scales, first + own, tl.program_id(0), LAYOUT)
    for plane in tl.static_range(count_planes(LAYOUT)):
        weights = plane_of(loaded, plane, DTYPE, LAYOUT)
        if output_scales is not None:
            weights = (weights.to(tl.float32) * tl.load(output_scales + first + own)).to(DTYPE)
        dims = tl.program_id(0) * _CHUNK + plane * INPUTS + tl.arange(0, INPUTS)[None, :]
        tl.store(out + own * LAYOUT.width + dims, weights, dims < LAYOUT.width)


def dequantize_triton(matrix: WeightOnlyMatrix, columns: range) -> Tensor:
    out = matrix.words.new_empty(len(columns), matrix.width, dtype=matrix.dtype)
    _dequantize[(triton.cdiv(matrix.width, CHUNK), triton.cdiv(len(columns), _COLUMNS))](
        matrix.words, matrix.scales, matrix.output_scales, out, columns.start, len(columns), matrix.layout, _COLUMNS
    )
    return out


def many_rows_triton(x: Tensor, matrix: WeightOnlyMatrix, bias: Tensor | None) -> Tensor:
    out, step = x.new_empty(len(x), matrix.shape[0]), MAX_DEQUANTIZED_BYTES // x[0].nbytes // _COLUMNS * _COLUMNS
    for first in range(0, matrix.shape[0], step):
        own, columns = slice(first, first + step), range(matrix.shape[0])[first : first + step]
        if bias is None:
            torch.mm(x, dequantize_triton(matrix, columns).T, out=out[:, own])
        else:
            torch.addmm(bias[own], x, dequantize_triton(matrix, columns).T, out=out[:, own])
    return out

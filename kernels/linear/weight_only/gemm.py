"""The weight-only GEMM. Weights are the left operand, which tensor cores take from registers.

Without split-K a row's chunks add up in order, so it has the same bits in any batch.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import pdl
from .. import batch_invariant
from ..batch_invariant import grouped_tile, invariant_matmul_torch, invariant_sum_triton
from .chunks import load_chunk, words_in_row
from .matrix import CHUNK, WeightOnlyMatrix

_CHUNK = tl.constexpr(CHUNK)


class Tiling(NamedTuple):
    rows: int
    columns: int  # 16 or more for each warp, or Hopper takes another instruction, which may round differently
    warps: int
    stages: int


# By the largest row count.
_TILINGS = {
    16: Tiling(16, 64, 4, 5),
    32: Tiling(32, 64, 4, 4),
    64: Tiling(64, 128, 8, 4),
    math.inf: Tiling(128, 128, 8, 3),
}
# Several programs on each SM of an H100, so that one multiplies while another dequantizes.
_MAX_SPLIT_PROGRAMS = 528
_MAX_SPLIT_ROWS = 128
_DEQUANTIZED_COLUMNS = 64


def weight_only_matmul_torch(x: Tensor, matrix: WeightOnlyMatrix, bias: Tensor | None = None) -> Tensor:
    """[rows, inputs] to [rows, outputs]."""
    return invariant_matmul_torch(x[:, None], matrix.dequantized(x.dtype)[None], bias)[:, 0]


@triton.jit
def load_inputs(lines: tl.tensor, chunk: tl.tensor, is_row: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[CHUNK, rows], from [1, rows] pointers."""
    dims = chunk * _CHUNK + tl.arange(0, _CHUNK)[:, None]
    return tl.load(lines + dims, is_row & ((dims < WIDTH) | (WIDTH % _CHUNK.value == 0)), 0.0)


@triton.jit(do_not_specialize=["num_rows"])
def _weight_only_matmul(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    output_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    ENCODING: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE_BITS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    pdl.wait_and_launch_next()
    rows, columns = grouped_tile(num_rows, COLUMNS, BLOCK_ROWS, BLOCK_COLUMNS)
    rows, columns, split = rows.to(tl.int64)[None, :], columns[:, None], tl.program_id(1)
    # Out-of-range columns repeat the last one, so the loads need no mask.
    own = tl.minimum(columns, COLUMNS - 1)
    lines = words + own.to(tl.int64) * words_in_row(WIDTH, ENCODING)
    CHUNKS: tl.constexpr = (WIDTH + _CHUNK - 1) // _CHUNK // SPLITS
    total = tl.zeros([BLOCK_COLUMNS, BLOCK_ROWS], tl.float32)
    for step in tl.range(CHUNKS, num_stages=STAGES):
        chunk = split * CHUNKS + step
        weights = load_chunk(lines, scales + own, chunk, COLUMNS, x.dtype.element_ty, ENCODING, GROUP_SIZE, SCALE_BITS)
        total = tl.dot(weights, load_inputs(x + rows * WIDTH, chunk, rows < num_rows, WIDTH), total)
    if output_scales is not None:
        total *= tl.load(output_scales + own)
    if bias is not None:
        total += tl.load(bias + own, mask=split == 0, other=0.0).to(tl.float32)
    places = out + (rows * SPLITS + split) * COLUMNS + columns
    tl.store(places, total.to(out.dtype.element_ty), mask=(rows < num_rows) & (columns < COLUMNS))


@triton.jit
def _dequantize(
    words: tl.tensor,
    scales: tl.tensor,
    output_scales: tl.tensor,
    out: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    ENCODING: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE_BITS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = out.dtype.element_ty
    chunk = tl.program_id(0)
    # Out-of-range columns repeat the last one.
    own = tl.minimum(tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[:, None], COLUMNS - 1)
    lines = words + own.to(tl.int64) * words_in_row(WIDTH, ENCODING)
    weights = load_chunk(lines, scales + own, chunk, COLUMNS, DTYPE, ENCODING, GROUP_SIZE, SCALE_BITS)
    if output_scales is not None:
        weights = (weights.to(tl.float32) * tl.load(output_scales + own)).to(DTYPE)
    dims = chunk * _CHUNK + tl.arange(0, _CHUNK)[None, :]
    tl.store(out + own.to(tl.int64) * WIDTH + dims, weights, dims < WIDTH)


def dequantize_triton(matrix: WeightOnlyMatrix) -> Tensor:
    """`WeightOnlyMatrix.dequantized` is its twin."""
    out = matrix.words.new_empty(matrix.shape, dtype=matrix.dtype)
    _dequantize[(triton.cdiv(matrix.width, CHUNK), triton.cdiv(len(out), _DEQUANTIZED_COLUMNS))](
        matrix.words, matrix.scales, matrix.output_scales, out, **matrix.layout, BLOCK_COLUMNS=_DEQUANTIZED_COLUMNS
    )
    return out


def fitted(tiling: Tiling, matrix: WeightOnlyMatrix) -> Tiling:
    """With no more stages than the GPU's shared memory holds."""
    stage_bytes = 2 * tiling.rows * CHUNK + matrix.format.size_bytes(tiling.columns, CHUNK)
    return tiling._replace(stages=min(tiling.stages, batch_invariant.shared_bytes(matrix.words.device) // stage_bytes))


def choose_tiling(rows: int) -> Tiling:
    """Tilings do not change the result's bits."""
    return next(each for limit, each in _TILINGS.items() if rows <= limit)


def count_splits(rows: int, matrix: WeightOnlyMatrix, tiling: Tiling) -> int:
    columns, width = matrix.shape
    tiles, chunks = triton.cdiv(rows, tiling.rows) * triton.cdiv(columns, tiling.columns), triton.cdiv(width, CHUNK)
    useful = (n for n in (8, 4, 2) if chunks % n == 0 and chunks >= 4 * n and n * tiles <= _MAX_SPLIT_PROGRAMS)
    return next(useful, 1) if rows <= _MAX_SPLIT_ROWS else 1


def weight_only_matmul_triton(
    x: Tensor, matrix: WeightOnlyMatrix, bias: Tensor | None, tiling: Tiling, splits: int = 1
) -> Tensor:
    """`splits` divides the number of chunks."""
    rows, columns, tiling = len(x), matrix.shape[0], fitted(tiling, matrix)
    out = x.new_empty(rows, splits, columns, dtype=torch.float32 if splits > 1 else x.dtype)
    _weight_only_matmul[(triton.cdiv(rows, tiling.rows) * triton.cdiv(columns, tiling.columns), splits)](
        x.contiguous(),
        matrix.words,
        matrix.scales,
        matrix.output_scales,
        bias,
        out,
        rows,
        **matrix.layout,
        BLOCK_ROWS=tiling.rows,
        BLOCK_COLUMNS=tiling.columns,
        STAGES=tiling.stages,
        SPLITS=splits,
        num_warps=tiling.warps,
        launch_pdl=pdl.has_pdl(x.device),
    )
    return invariant_sum_triton(out, x.dtype) if splits > 1 else out[:, 0]

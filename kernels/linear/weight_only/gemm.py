"""The weight-only GEMM. Weights are the left operand, which tensor cores take from registers.

Without split-K a row's chunks add up in order, so it has the same bits in any batch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import pdl
from .. import batch_invariant
from ..batch_invariant import grouped_tile, invariant_matmul_torch, invariant_sum_triton
from .chunks import count_chunks, count_planes, is_multiple, load_chunk, plane_of, side_by_side
from .matrix import CHUNK, WeightOnlyMatrix

_CHUNK = tl.constexpr(CHUNK)


class Tiling(NamedTuple):
    rows: int
    columns: int  # 16 or more for each warp, or Hopper takes another instruction, which may round differently
    warps: int
    stages: int


# Of an H100.
_SMS = 132


def weight_only_matmul_torch(x: Tensor, matrix: WeightOnlyMatrix, bias: Tensor | None = None) -> Tensor:
    """[rows, inputs] to [rows, outputs]."""
    return invariant_matmul_torch(x[:, None], matrix.dequantized(x.dtype)[None], bias)[:, 0]


@triton.jit
def _await_products(PENDING: tl.constexpr) -> None:
    """Until Hopper has no more than this many products under way.

    They read their registers while later instructions run, and Triton refills those without waiting.
    """
    if tl.target_info.cuda_capability_geq(9, 0) and not tl.target_info.cuda_capability_geq(10, 0):
        PTX: tl.constexpr = "wgmma.wait_group.sync.aligned $1; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(PTX, "=r,n", [tl.full([], PENDING, tl.int32)], tl.uint32, False, 1)


@triton.jit
def _half_of(loaded: tl.tuple, HALF: tl.constexpr, DTYPE: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    weights = plane_of(loaded, HALF * count_planes(LAYOUT) // 2, DTYPE, LAYOUT)
    if count_planes(LAYOUT) == 4:
        weights = side_by_side(weights, plane_of(loaded, 2 * HALF + 1, DTYPE, LAYOUT))
    return weights


@triton.jit
def _load_inputs(lines: tl.tensor, is_row: tl.tensor, first: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    dims = first + tl.arange(0, _CHUNK // 2)[:, None]
    return tl.load(lines + dims, is_row & ((dims < LAYOUT.width) | is_multiple(LAYOUT.width, _CHUNK)), 0.0)


@triton.jit
def staged_product(
    lines: tl.tensor,
    is_row: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    columns: tl.tensor,
    first_chunk: tl.tensor,
    CHUNKS: tl.constexpr,
    STAGES: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """[columns, rows] in float32, without the output scales. `lines` is [1, rows] pointers to the inputs."""
    DTYPE: tl.constexpr = lines.dtype.element_ty
    total = tl.zeros([columns.shape[0], lines.shape[1]], tl.float32)
    for step in tl.range(CHUNKS, num_stages=STAGES):
        loaded = load_chunk(words, scales, columns, first_chunk + step, LAYOUT)
        first = (first_chunk + step) * _CHUNK
        # The first half is dequantized while the last chunk's second is still being multiplied.
        _await_products(1)
        left = _half_of(loaded, 0, DTYPE, LAYOUT)
        _await_products(0)
        right = _half_of(loaded, 1, DTYPE, LAYOUT)
        total = tl.dot(left, _load_inputs(lines, is_row, first, LAYOUT), total)
        total = tl.dot(right, _load_inputs(lines, is_row, first + _CHUNK // 2, LAYOUT), total)
    return total


@triton.jit(do_not_specialize=["num_rows"])
def _weight_only_matmul(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    output_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    pdl.wait_and_launch_next()
    rows, columns = grouped_tile(num_rows, LAYOUT.columns, BLOCK_ROWS, BLOCK_COLUMNS)
    rows, columns, split = rows.to(tl.int64)[None, :], columns[:, None], tl.program_id(1)
    # Out-of-range columns repeat the last one, so the loads need no mask.
    own, is_row = tl.minimum(columns, LAYOUT.columns - 1), rows < num_rows
    CHUNKS: tl.constexpr = count_chunks(LAYOUT) // SPLITS
    total = staged_product(x + rows * LAYOUT.width, is_row, words, scales, own, split * CHUNKS, CHUNKS, STAGES, LAYOUT)
    if output_scales is not None:
        total *= tl.load(output_scales + own)
    if bias is not None:
        total += tl.load(bias + own, mask=split == 0, other=0.0).to(tl.float32)
    places = out + (rows * SPLITS + split) * LAYOUT.columns + columns
    tl.store(places, total.to(out.dtype.element_ty), mask=is_row & (columns < LAYOUT.columns))


def fitted(tiling: Tiling, matrix: WeightOnlyMatrix) -> Tiling:
    """With no more stages than the GPU's shared memory holds. The largest tile gives up rows first."""
    stage_bytes = 2 * tiling.rows * CHUNK + matrix.format.size_bytes(tiling.columns, CHUNK)
    stages = min(tiling.stages, batch_invariant.shared_bytes(matrix.words.device) // stage_bytes)
    if stages < tiling.stages and tiling.rows > 128:
        return fitted(tiling._replace(rows=128), matrix)
    return tiling._replace(stages=stages)


def choose_tiling(rows: int, columns: int) -> Tiling:
    """Tuned on Hopper. Tilings do not change the result's bits.

    At most two programs fit on an SM. More would pile up on the SMs that the kernel before them leaves first.
    """
    is_wide = columns >= 128 * _SMS
    if rows <= 32:
        return Tiling(32, 128, 8, 6) if is_wide else Tiling(32, 64, 4, 7)
    if rows <= 64:
        return Tiling(64, 128 if is_wide else 64, 4, 4)
    fills_gpu = rows // 256 * (columns // 128) >= 3 * _SMS // 4
    return Tiling(256 if fills_gpu else 128, 128, 8, 3)


def count_splits(rows: int, matrix: WeightOnlyMatrix, tiling: Tiling) -> int:
    columns, width = matrix.shape
    tiles, chunks = triton.cdiv(rows, tiling.rows) * triton.cdiv(columns, tiling.columns), triton.cdiv(width, CHUNK)
    room = _SMS * (2 if tiling.rows <= 64 else 1)
    return next((n for n in (8, 4, 2) if chunks % n == 0 and chunks >= 4 * n and n * tiles <= room), 1)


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
        matrix.layout,
        BLOCK_ROWS=tiling.rows,
        BLOCK_COLUMNS=tiling.columns,
        STAGES=tiling.stages,
        SPLITS=splits,
        num_warps=tiling.warps,
        launch_pdl=pdl.has_pdl(x.device),
    )
    return invariant_sum_triton(out, x.dtype) if splits > 1 else out[:, 0]

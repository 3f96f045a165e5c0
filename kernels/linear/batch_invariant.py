"""Batch-invariant matmul and sum: a row has the same bits whatever else is in the batch.

cuBLAS uses split-K when there are few rows. Here each sum runs from start to end.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import pdl
from ..dispatch import by_device


class Blocks(NamedTuple):
    rows: int
    columns: int
    width: int
    warps: int
    stages: int


# By the largest row count: block sizes for up to 4,096 columns, up to 8,192, and more. Tuned on an H100.
_BLOCKS = {
    16: [Blocks(16, 64, 256, 4, 5)] * 3,
    32: [Blocks(32, 64, 256, 4, 4), *[Blocks(32, 64, 128, 4, 5)] * 2],
    64: [Blocks(64, 32, 128, 4, 6), Blocks(64, 64, 128, 4, 4), Blocks(64, 128, 128, 4, 4)],
    128: [Blocks(128, 32, 128, 4, 5), Blocks(64, 128, 128, 4, 4), Blocks(128, 128, 64, 8, 5)],
    192: [Blocks(64, 128, 128, 4, 4), *[Blocks(64, 128, 64, 4, 4)] * 2],
    256: [Blocks(64, 128, 128, 4, 4), Blocks(128, 128, 64, 8, 5), Blocks(256, 128, 64, 8, 4)],
    384: [*[Blocks(64, 128, 64, 4, 4)] * 2, Blocks(64, 128, 128, 4, 4)],
    1024: [Blocks(128, 128, 64, 8, 5)] * 3,
    math.inf: [Blocks(256, 128, 64, 8, 4)] * 3,
}
_FLOAT32_BLOCKS = Blocks(rows=16, columns=16, width=64, warps=4, stages=3)
# The shared memory that every supported GPU gives a program.
_MIN_SHARED_BYTES = 99 * 1024


@cache
def shared_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return _MIN_SHARED_BYTES
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin


def _choose_blocks(rows: int, columns: int, like: Tensor) -> Blocks:
    """Block sizes do not change the result's bits, since a tensor core always adds 16 terms at a time."""
    if like.dtype == torch.float32:
        return _FLOAT32_BLOCKS
    blocks = next(each for limit, each in _BLOCKS.items() if rows <= limit)[(columns > 4096) + (columns > 8192)]
    return fitted(blocks, like)


def fitted(blocks: Blocks, like: Tensor, num_matrices: int = 1) -> Blocks:
    """With no more stages than the GPU's shared memory holds."""
    stage_bytes = (blocks.rows + num_matrices * blocks.columns) * blocks.width * like.element_size()
    return blocks._replace(stages=min(blocks.stages, shared_bytes(like.device) // stage_bytes))


def invariant_matmul_torch(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """[rows, heads, width] by [heads, columns, width], to [rows, heads, columns]."""
    matrices = weights.float()
    # A copy, since the host's BLAS sums in an order that depends on the address.
    out = torch.stack([torch.bmm(matrices, row[..., None].to(torch.float32, copy=True))[..., 0] for row in x])
    return (out if bias is None else out + bias).to(x.dtype)


@triton.jit
def grouped_tile(
    num_rows: tl.tensor, num_columns: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
) -> tl.tuple:
    """Grouped launch order: programs go down a band of rows before they move right, so both operands stay in L2."""
    BAND: tl.constexpr = 16
    band_programs = BAND * tl.cdiv(num_columns, BLOCK_COLUMNS)
    first = tl.program_id(0) // band_programs * BAND
    height = tl.minimum(tl.cdiv(num_rows, BLOCK_ROWS) - first, BAND)
    place = tl.program_id(0) % band_programs
    rows = (first + place % height) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    return rows, place // height * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)


@triton.jit(do_not_specialize=["num_rows"])
def _invariant_matmul(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    num_columns: tl.tensor,
    width: tl.tensor,
    head_stride: tl.tensor,
    HEADS: tl.constexpr,
    IS_EVEN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    pdl.wait_and_launch_next()
    rows, columns = grouped_tile(num_rows, num_columns, BLOCK_ROWS, BLOCK_COLUMNS)
    head = tl.program_id(1).to(tl.int64)
    dims = tl.arange(0, BLOCK_WIDTH)
    # Out-of-range columns repeat the last one. Rows are masked, since all programs would queue for the last one's line.
    lines, is_row = rows.to(tl.int64) * HEADS + head, (rows < num_rows)[:, None]
    inputs = x + lines[:, None] * width + dims[None, :]
    matrix = weights + head * head_stride + tl.minimum(columns, num_columns - 1).to(tl.int64)[:, None] * width + dims
    # Hopper's wgmma needs M = 64, which a few rows do not fill. So swap the operands.
    SWAP: tl.constexpr = BLOCK_ROWS <= 32
    total = tl.zeros([BLOCK_COLUMNS, BLOCK_ROWS] if SWAP else [BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for start in range(0, width, BLOCK_WIDTH):
        inside = (start + dims < width)[None, :] | IS_EVEN
        some_inputs, some_weights = tl.load(inputs + start, is_row & inside, 0.0), tl.load(matrix + start, inside, 0.0)
        if SWAP:
            total = tl.dot(some_weights, tl.trans(some_inputs), total, input_precision="ieee")
        else:
            total = tl.dot(some_inputs, tl.trans(some_weights), total, input_precision="ieee")
    if SWAP:
        total = tl.trans(total)
    is_column = (columns < num_columns)[None, :]
    if bias is not None:
        total += tl.load(bias + columns[None, :], is_column).to(tl.float32)
    places = out + lines[:, None] * num_columns + columns[None, :]
    tl.store(places, total.to(out.dtype.element_ty), mask=is_row & is_column)


def invariant_matmul_triton(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    (rows, heads, width), columns = x.shape, weights.shape[1]
    blocks, out = _choose_blocks(rows, columns, x), x.new_empty(rows, heads, columns)
    _invariant_matmul[(triton.cdiv(rows, blocks.rows) * triton.cdiv(columns, blocks.columns), heads)](
        x.contiguous(),
        weights,
        bias,
        out,
        num_rows=rows,
        num_columns=columns,
        width=width,
        head_stride=weights.stride(0),
        HEADS=heads,
        IS_EVEN=width % blocks.width == 0,
        BLOCK_ROWS=blocks.rows,
        BLOCK_COLUMNS=blocks.columns,
        BLOCK_WIDTH=blocks.width,
        num_warps=blocks.warps,
        num_stages=blocks.stages,
        launch_pdl=pdl.has_pdl(x.device),
    )
    return out


def invariant_sum_torch(parts: Tensor) -> Tensor:
    """[rows, parts, width] to [rows, width], summed in float32."""
    return sum(parts.float().unbind(1)[1:], parts[:, 0].float()).to(parts.dtype)


@triton.jit(do_not_specialize=["width"])
def _invariant_sum(
    parts: tl.tensor, out: tl.tensor, width: tl.tensor, PARTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    pdl.wait_and_launch_next()
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(parts + (row * PARTS + part) * width + columns, mask=columns < width).to(tl.float32)
    tl.store(out + row * width + columns, total.to(out.dtype.element_ty), mask=columns < width)


def invariant_sum_triton(parts: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    (rows, num_parts, width), block = parts.shape, 512
    out = parts.new_empty(rows, width, dtype=dtype)
    _invariant_sum[(rows * triton.cdiv(width, block),)](
        parts, out, width, num_parts, block, launch_pdl=pdl.has_pdl(out.device)
    )
    return out


invariant_matmul = by_device(invariant_matmul_triton, invariant_matmul_torch)
invariant_sum = by_device(invariant_sum_triton, invariant_sum_torch)

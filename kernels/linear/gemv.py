"""The matrix-vector product of a step with one row. `invariant_matmul_torch` is its twin.

Its programs are small, and hold their first weights in registers before the kernel that makes the input has ended. So
the GPU's memory stays busy through the small kernels between two products.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import pdl
from .fp8_matrix import GROUP, Fp8Matrix, layout_of

_GROUP = tl.constexpr(GROUP)
# Adjacent values in one thread's load.
LANE = tl.constexpr(8)


class GemvBlocks(NamedTuple):
    columns: int
    width: int
    warps: int


@triton.jit
def load_weights(lines: tl.tensor, dims: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """They are read once, so they should not push the input out of the caches."""
    return tl.load(lines + dims, mask=dims < WIDTH, other=0.0, eviction_policy="evict_first")


@triton.jit
def lane_sums(weights: tl.tensor, x: tl.tensor, dims: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The products with `x`, summed only within each thread."""
    products = weights.to(tl.float32) * tl.load(x + dims, mask=dims < WIDTH, other=0.0).to(tl.float32)
    return tl.sum(products.reshape(products.shape[0], products.shape[1] // LANE, LANE), 2)


@triton.jit
def _gemv(
    x: tl.tensor,
    input_scales: tl.tensor,
    matrix: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    COLUMNS_PER_SCALE: tl.constexpr = 1,
    SCALES_STRIDE: tl.constexpr = 0,
) -> None:
    pdl.launch_next()
    # Out-of-range columns repeat the last one, so the loads need no mask.
    columns = tl.minimum(tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS), COLUMNS - 1)
    lines = matrix + columns.to(tl.int64)[:, None] * WIDTH
    # With FP8 too, so that a thread's values lie in one group.
    dims = tl.max_contiguous(tl.arange(0, BLOCK_WIDTH), LANE)[None, :]
    weights = load_weights(lines, dims, WIDTH)
    pdl.wait()
    total = tl.zeros([BLOCK_COLUMNS, BLOCK_WIDTH // LANE], tl.float32)
    for start in range(0, WIDTH, BLOCK_WIDTH):
        current = weights
        if BLOCK_WIDTH < WIDTH:
            weights = load_weights(lines, start + BLOCK_WIDTH + dims, WIDTH)
        sums = lane_sums(current, x, start + dims, WIDTH)
        if SCALES_STRIDE > 0:
            groups = tl.minimum(start + tl.arange(0, BLOCK_WIDTH // LANE) * LANE, WIDTH - 1) // _GROUP
            own_scales = tl.load(scales + groups[None, :] * SCALES_STRIDE + columns[:, None] // COLUMNS_PER_SCALE)
            sums *= own_scales * tl.load(input_scales + groups)[None, :]
        total += sums
    result = tl.sum(total, 1)
    if scales is not None and SCALES_STRIDE == 0:
        result *= tl.load(input_scales) * tl.load(scales + columns // COLUMNS_PER_SCALE)
    if bias is not None:
        result += tl.load(bias + columns).to(tl.float32)
    tl.store(out + columns, result.to(out.dtype.element_ty))


def choose_blocks(columns: int, width: int) -> GemvBlocks:
    """Tuned on Hopper."""
    block_width = max(LANE.value, triton.next_power_of_2(width))
    if block_width > 16384:
        return GemvBlocks(4, 2048, 4)
    if block_width > 4096:
        return GemvBlocks(1 if columns < 1024 else 2, block_width, 8)
    return GemvBlocks(1 if columns < 512 else 4, block_width, max(1, block_width // 1024))


def gemv_triton(row: Tensor, matrix: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """[1, width] to [1, columns]."""
    return _launch(row, None, matrix, None, bias, dtype, {"COLUMNS": len(matrix), "WIDTH": matrix.shape[1]})


def fp8_gemv_triton(row: Fp8Matrix, matrix: Fp8Matrix, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`row` has as many groups as `matrix`."""
    return _launch(row.values, row.scales, matrix.values, matrix.scales, bias, dtype, layout_of(matrix))


def _launch(
    x: Tensor,
    input_scales: Tensor | None,
    values: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype | None,
    layout: dict[str, int],
) -> Tensor:
    columns, width = values.shape
    blocks, out = choose_blocks(columns, width), x.new_empty(1, columns, dtype=dtype)
    _gemv[(triton.cdiv(columns, blocks.columns),)](
        x.contiguous(),
        input_scales,
        values,
        scales,
        bias,
        out,
        **layout,
        BLOCK_COLUMNS=blocks.columns,
        BLOCK_WIDTH=blocks.width,
        num_warps=blocks.warps,
        launch_pdl=pdl.has_pdl(x.device),
    )
    return out

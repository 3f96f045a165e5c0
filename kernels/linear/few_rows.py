"""The GEMM of a step with a few rows. `invariant_matmul_torch` is its twin.

A program has only 16 columns, so a narrow matrix fills the GPU without split-K. Its warps share out the width instead.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import pdl

MAX_ROWS = 8
# Tuned on Hopper.
_COLUMNS, _WIDTH, _WARPS, _STAGES = 16, 512, 4, 5


@triton.jit(do_not_specialize=["num_rows"])
def _few_rows_gemm(
    x: tl.tensor,
    matrix: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    pdl.wait_and_launch_next()
    rows, columns = tl.arange(0, BLOCK_ROWS)[None, :], tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    # Out-of-range columns repeat the last one, so the loads need no mask.
    lines = matrix + tl.minimum(columns, COLUMNS - 1).to(tl.int64)[:, None] * WIDTH
    places = tl.arange(0, WARPS)[:, None] * (BLOCK_WIDTH // WARPS) + tl.arange(0, BLOCK_WIDTH // WARPS)
    total = tl.zeros([WARPS, BLOCK_COLUMNS, BLOCK_ROWS], tl.float32)
    for start in range(0, WIDTH, BLOCK_WIDTH):
        dims, input_dims = start + places[:, None, :], start + places[:, :, None]
        weights = tl.load(lines + dims, (dims < WIDTH) | (WIDTH % BLOCK_WIDTH == 0), 0.0)
        inputs = tl.load(x + rows * WIDTH + input_dims, (rows < num_rows) & (input_dims < WIDTH), 0.0)
        total = tl.dot(weights, inputs, total)
    result, is_column = tl.sum(total, 0), columns[:, None] < COLUMNS
    if bias is not None:
        result += tl.load(bias + columns[:, None], is_column).to(tl.float32)
    tl.store(out + rows * COLUMNS + columns[:, None], result.to(out.dtype.element_ty), (rows < num_rows) & is_column)


def few_rows_gemm_triton(
    x: Tensor, matrix: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """[rows, width] to [rows, columns], in 16 bits."""
    (columns, width), rows = matrix.shape, len(x)
    out, blocks = x.new_empty(rows, columns, dtype=dtype), (MAX_ROWS, _COLUMNS, _WIDTH, _WARPS)
    _few_rows_gemm[(triton.cdiv(columns, _COLUMNS),)](
        x.contiguous(),
        matrix,
        bias,
        out,
        rows,
        columns,
        width,
        *blocks,
        num_warps=_WARPS,
        num_stages=_STAGES,
        launch_pdl=pdl.has_pdl(x.device),
    )
    return out

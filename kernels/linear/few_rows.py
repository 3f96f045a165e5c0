"""The GEMM of a step with a few rows. `invariant_matmul_torch` is its twin.

A program has only 16 columns, so a narrow matrix fills the GPU without split-K. Its warps share out the width instead.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import pdl
from ..dispatch import count_sms, is_hopper

MAX_ROWS = 8
# Tuned on Hopper.
_COLUMNS, _WIDTH, _WARPS = 16, 512, 4
# Two programs fit on an SM. Where each can have its own, it takes all the shared memory.
_STAGES, _LONE_STAGES = 5, 8
_CACHE_LINE_VALUES = tl.constexpr(64)


@triton.jit
def _prefetch(places: tl.tensor) -> None:
    if tl.target_info.cuda_capability_geq(9, 0):
        PTX: tl.constexpr = "{ prefetch.global.L2 [$1]; mov.u32 $0, 0; }"
        tl.inline_asm_elementwise(PTX, "=r,l", [places.to(tl.int64)], tl.int32, False, 1)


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
    FIRST_WAVE: tl.constexpr,
) -> None:
    # The memory is idle until the kernel before has ended. Reading more than the first tile then was slower.
    if tl.program_id(0) < FIRST_WAVE:
        starts = tl.arange(0, BLOCK_COLUMNS * BLOCK_WIDTH // _CACHE_LINE_VALUES) * _CACHE_LINE_VALUES
        own = tl.minimum(tl.program_id(0) * BLOCK_COLUMNS + starts // BLOCK_WIDTH, COLUMNS - 1).to(tl.int64)
        _prefetch(matrix + own * WIDTH + tl.minimum(starts % BLOCK_WIDTH, WIDTH - 1))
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
    num_programs, num_sms = triton.cdiv(columns, _COLUMNS), count_sms(x.device)
    _few_rows_gemm[(num_programs,)](
        x.contiguous(),
        matrix,
        bias,
        out,
        rows,
        columns,
        width,
        *blocks,
        2 * num_sms,
        num_warps=_WARPS,
        num_stages=_LONE_STAGES if num_programs <= num_sms and is_hopper(x.device) else _STAGES,
        launch_pdl=pdl.has_pdl(x.device),
    )
    return out

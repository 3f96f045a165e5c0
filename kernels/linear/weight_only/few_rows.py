"""The weight-only GEMM of a step with a few rows. `weight_only_matmul_torch` is its twin.

A program has only 16 columns, so a narrow matrix fills the GPU without split-K. Its warps share out the chunks instead.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ... import pdl
from .chunks import load_chunk, words_in_row
from .matrix import CHUNK, WeightOnlyMatrix

MAX_ROWS = 8
_COLUMNS = 16
_CHUNK = tl.constexpr(CHUNK)


class FewRowsTiling(NamedTuple):
    warps: int = 4
    stages: int = 4


@triton.jit(do_not_specialize=["num_rows"])
def _weight_only_few_rows(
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
    WARPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    pdl.wait_and_launch_next()
    CHUNKS: tl.constexpr = (WIDTH + _CHUNK - 1) // _CHUNK
    first, rows = tl.program_id(0) * BLOCK_COLUMNS, tl.arange(0, BLOCK_ROWS)[None, :]
    # Out-of-range columns and chunks repeat the last one, so the weights need no mask.
    places = tl.arange(0, WARPS * BLOCK_COLUMNS)[:, None]
    own = tl.minimum(first + places % BLOCK_COLUMNS, COLUMNS - 1)
    lines = words + own.to(tl.int64) * words_in_row(WIDTH, ENCODING)
    dims = tl.arange(0, WARPS)[:, None, None] * _CHUNK + tl.arange(0, _CHUNK)[None, :, None]
    total = tl.zeros([WARPS, BLOCK_COLUMNS, BLOCK_ROWS], tl.float32)
    for start in tl.range(0, CHUNKS, WARPS, num_stages=STAGES):
        chunks = start + places // BLOCK_COLUMNS
        if CHUNKS % WARPS:
            chunks = tl.minimum(chunks, CHUNKS - 1)
        weights = load_chunk(lines, scales + own, chunks, COLUMNS, x.dtype.element_ty, ENCODING, GROUP_SIZE, SCALE_BITS)
        is_inside = (start * _CHUNK + dims < WIDTH) | (WIDTH % (WARPS * _CHUNK.value) == 0)
        inputs = tl.load(x + rows * WIDTH + start * _CHUNK + dims, (rows < num_rows) & is_inside, 0.0)
        total = tl.dot(weights.reshape(WARPS, BLOCK_COLUMNS, _CHUNK), inputs, total)
    result, columns = tl.sum(total, 0), first + tl.arange(0, BLOCK_COLUMNS)[:, None]
    is_column = columns < COLUMNS
    if output_scales is not None:
        result *= tl.load(output_scales + columns, is_column)
    if bias is not None:
        result += tl.load(bias + columns, is_column).to(tl.float32)
    tl.store(out + rows * COLUMNS + columns, result.to(out.dtype.element_ty), (rows < num_rows) & is_column)


def few_rows_triton(x: Tensor, matrix: WeightOnlyMatrix, bias: Tensor | None, tiling: FewRowsTiling) -> Tensor:
    out = x.new_empty(len(x), matrix.shape[0])
    _weight_only_few_rows[(triton.cdiv(out.shape[1], _COLUMNS),)](
        x.contiguous(),
        matrix.words,
        matrix.scales,
        matrix.output_scales,
        bias,
        out,
        len(x),
        **matrix.layout,
        BLOCK_ROWS=MAX_ROWS,
        BLOCK_COLUMNS=_COLUMNS,
        WARPS=tiling.warps,
        STAGES=tiling.stages,
        num_warps=tiling.warps,
        launch_pdl=pdl.has_pdl(x.device),
    )
    return out

"""The weight-only GEMM of a step with a few rows. `weight_only_matmul_torch` is its twin.

A program has few columns, so a narrow matrix fills the GPU without split-K. Its warps share out the width instead, and
load their first weights before the kernel that makes the input has ended.

Both operands go from global memory straight into registers, since staging them takes as many instructions as
dequantizing. So a tensor here has a line for each thread.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ... import pdl
from .chunks import (
    as_operand,
    count_chunks,
    count_planes,
    is_multiple,
    load_scales,
    scale_at,
    scaled_plane,
    words_in_chunk,
)
from .matrix import CHUNK, WeightOnlyMatrix

MAX_ROWS = 8
_CHUNK, _ROWS = tl.constexpr(CHUNK), tl.constexpr(MAX_ROWS)
# A piece is what four threads load of one column. Each has 4 words, and so 8 inputs of each plane.
_PIECE_WORDS, _THREAD_WORDS, _THREAD_INPUTS = tl.constexpr(16), tl.constexpr(4), tl.constexpr(8)


class FewRowsTiling(NamedTuple):
    columns: int
    warps: int
    pieces: int  # that a warp takes in one step


@triton.jit
def _load_step(
    words: tl.tensor,
    scales: tl.tensor,
    step: tl.tensor,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    WARPS: tl.constexpr,
    PIECES: tl.constexpr,
) -> tl.tuple:
    """Each piece's words and scales. Out-of-range columns and pieces repeat the last one, so they need no mask."""
    CHUNK_PIECES: tl.constexpr = words_in_chunk(LAYOUT) // _PIECE_WORDS
    ROW_PIECES: tl.constexpr = count_chunks(LAYOUT) * CHUNK_PIECES
    threads = tl.arange(0, COLUMNS * WARPS * 4)
    columns = tl.program_id(0) * COLUMNS + threads // (WARPS * 32) * 8 + threads // 4 % 8
    columns = tl.minimum(columns, LAYOUT.columns - 1)
    lines = words + columns.to(tl.int64) * (ROW_PIECES * _PIECE_WORDS) + threads % 4 * _THREAD_WORDS
    loaded = ()
    for own in tl.static_range(PIECES):
        piece = (step * WARPS + threads // 32 % WARPS) * PIECES + own
        if not is_multiple(ROW_PIECES, WARPS * PIECES):
            piece = tl.minimum(piece, ROW_PIECES - 1)
        places = (lines + piece * _PIECE_WORDS)[:, None] + tl.arange(0, _THREAD_WORDS)[None, :]
        codes = tl.load(places, eviction_policy="evict_first").to(tl.uint32, bitcast=True)
        loaded += ((codes, load_scales(scales, columns, piece // CHUNK_PIECES, LAYOUT)),)  # type: ignore[assignment]
    return loaded


@triton.jit
def _multiply_step(
    lines: tl.tensor, loaded: tl.tuple, total: tl.tensor, step: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    """`lines` points to each thread's row of inputs."""
    WARPS: tl.constexpr = total.shape[0]
    PIECES: tl.constexpr = len(loaded)
    CHUNK_PIECES: tl.constexpr = words_in_chunk(LAYOUT) // _PIECE_WORDS
    IS_WHOLE: tl.constexpr = is_multiple(LAYOUT.width, _CHUNK * WARPS * PIECES)
    threads = tl.arange(0, lines.shape[0])
    for own in tl.static_range(PIECES):
        codes, scale_words = loaded[own]
        piece = (step * WARPS + threads // 32) * PIECES + own
        first = piece // CHUNK_PIECES * _CHUNK + piece % CHUNK_PIECES * 32 + threads % 4 * _THREAD_INPUTS
        for plane in tl.static_range(count_planes(LAYOUT)):
            dims = first[:, None] + plane * 32 * CHUNK_PIECES + tl.arange(0, _THREAD_INPUTS)[None, :]
            inputs = tl.load(lines[:, None] + dims, (dims < LAYOUT.width) | IS_WHOLE, 0.0)
            bits = scale_at(scale_words, plane * 32 * CHUNK_PIECES, LAYOUT)
            if LAYOUT.group_size < 32:
                bits >>= tl.arange(0, bits.shape[0]) % 4 * _THREAD_INPUTS // LAYOUT.group_size * LAYOUT.scale_bits
            weights = as_operand(scaled_plane(codes, bits[:, None], plane, inputs.dtype, LAYOUT), WARPS)
            total = tl.dot(weights, as_operand(inputs, WARPS).permute(0, 2, 1), total)
    return total


@triton.jit(do_not_specialize=["num_rows"])
def _weight_only_few_rows(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    output_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    WARPS: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    pdl.launch_next()
    STEP_WORDS: tl.constexpr = _PIECE_WORDS * WARPS * PIECES
    LAST: tl.constexpr = (count_chunks(LAYOUT) * words_in_chunk(LAYOUT) - 1) // STEP_WORDS
    loaded = _load_step(words, scales, 0, LAYOUT, COLUMNS, WARPS, PIECES)
    pdl.wait()
    lines = x + tl.minimum(tl.arange(0, WARPS * 32) // 4 % _ROWS, num_rows - 1) * LAYOUT.width
    total = tl.zeros([WARPS, COLUMNS, _ROWS], tl.float32)
    for step in tl.range(LAST, num_stages=1):
        current, loaded = loaded, _load_step(words, scales, step + 1, LAYOUT, COLUMNS, WARPS, PIECES)
        total = _multiply_step(lines, current, total, step, LAYOUT)
    result = tl.sum(_multiply_step(lines, loaded, total, LAST, LAYOUT), 0)
    rows, columns = (
        tl.arange(0, _ROWS)[None, :],
        tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None],
    )
    is_column = columns < LAYOUT.columns
    if output_scales is not None:
        result *= tl.load(output_scales + columns, is_column)
    if bias is not None:
        result += tl.load(bias + columns, is_column).to(tl.float32)
    tl.store(out + rows * LAYOUT.columns + columns, result.to(out.dtype.element_ty), (rows < num_rows) & is_column)


def choose_tiling(columns: int, width: int) -> FewRowsTiling:
    """Tuned on Hopper."""
    if columns >= 16384:
        return FewRowsTiling(16, 2, 2)
    warps = min(8, triton.next_power_of_2(triton.cdiv(width, 2 * CHUNK)))
    return FewRowsTiling(16, warps, 4 if columns <= 4096 <= width else 2)


def few_rows_triton(x: Tensor, matrix: WeightOnlyMatrix, bias: Tensor | None, tiling: FewRowsTiling) -> Tensor:
    out = x.new_empty(len(x), matrix.shape[0])
    _weight_only_few_rows[(triton.cdiv(out.shape[1], tiling.columns),)](
        x.contiguous(),
        matrix.words,
        matrix.scales,
        matrix.output_scales,
        bias,
        out,
        len(x),
        matrix.layout,
        *tiling,
        num_warps=tiling.warps,
        launch_pdl=pdl.has_pdl(x.device),
    )
    return out

"""The weight-only GEMM of a step with a few rows. `weight_only_matmul_torch` is its twin.

A program has few columns, so a narrow matrix fills the GPU without split-K. Its warps share out the width instead, and
load their first weights before the kernel that makes the input has ended.

Both operands go from global memory straight into registers, since staging them takes as many instructions as
dequantizing. So a tensor here has a line for each thread, in the order in which Triton deals them out, and its reshape
to an operand moves no data. With another order in a later Triton, the result is still right.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ... import pdl
from .chunks import count_chunks, count_planes, load_scales, scale_at, scaled_plane, words_in_chunk
from .matrix import CHUNK, WeightOnlyMatrix

MAX_ROWS = 8
_CHUNK, _ROWS = tl.constexpr(CHUNK), tl.constexpr(MAX_ROWS)
# A piece is what four threads load of one column. Each has 4 words, and so 8 inputs of each plane.
_PIECE_WORDS, _THREAD_WORDS, _THREAD_INPUTS = tl.constexpr(16), tl.constexpr(4), tl.constexpr(8)
# The neighbouring inputs that Triton gives a thread in these operands.
_K_WIDTH = tl.constexpr(4)


class FewRowsTiling(NamedTuple):
    columns: int
    warps: int
    pieces: int  # that a warp takes in one step


@triton.jit
def _as_operand(values: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """[threads, 8] to [warps, lines, 32 inputs in an order that both operands share]."""
    TILES: tl.constexpr = values.shape[0] // WARPS // 32
    parts = values.reshape(TILES, WARPS, 8, 4, _THREAD_INPUTS // _K_WIDTH, _K_WIDTH)
    return parts.permute(1, 0, 2, 4, 3, 5).reshape(WARPS, TILES * 8, 32)


@triton.jit
def _load_step(
    words: tl.tensor, scales: tl.tensor, step: tl.tensor, LAYOUT: tl.constexpr, TILING: tl.constexpr
) -> tl.tuple:
    """Each piece's words and scales. Out-of-range columns and pieces repeat the last one, so they need no mask."""
    CHUNK_PIECES: tl.constexpr = words_in_chunk(LAYOUT) // _PIECE_WORDS
    PIECES: tl.constexpr = count_chunks(LAYOUT) * CHUNK_PIECES
    threads = tl.arange(0, TILING.columns * TILING.warps * 4)
    columns = tl.program_id(0) * TILING.columns + threads // (TILING.warps * 32) * 8 + threads // 4 % 8
    columns = tl.minimum(columns, LAYOUT.columns - 1)
    lines = words + columns.to(tl.int64) * (PIECES * _PIECE_WORDS) + threads % 4 * _THREAD_WORDS
    loaded = ()
    for own in tl.static_range(TILING.pieces):
        piece = (step * TILING.warps + threads // 32 % TILING.warps) * TILING.pieces + own
        if tl.constexpr(PIECES) % (TILING.warps * TILING.pieces):
            piece = tl.minimum(piece, PIECES - 1)
        places = (lines + piece * _PIECE_WORDS)[:, None] + tl.arange(0, _THREAD_WORDS)[None, :]
        codes = tl.load(places, eviction_policy="evict_first").to(tl.uint32, bitcast=True)
        loaded += ((codes, load_scales(scales, columns, piece // CHUNK_PIECES, LAYOUT)),)  # type: ignore[assignment]
    return loaded


@triton.jit
def _multiply_step(
    lines: tl.tensor, loaded: tl.tuple, total: tl.tensor, step: tl.tensor, LAYOUT: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    """`lines` points to each thread's row of inputs."""
    CHUNK_PIECES: tl.constexpr = words_in_chunk(LAYOUT) // _PIECE_WORDS
    IS_WHOLE: tl.constexpr = LAYOUT.width % (_CHUNK * TILING.warps * TILING.pieces) == 0
    threads = tl.arange(0, lines.shape[0])
    for own in tl.static_range(TILING.pieces):
        codes, scale_words = loaded[own]
        piece = (step * TILING.warps + threads // 32) * TILING.pieces + own
        first = piece // CHUNK_PIECES * _CHUNK + piece % CHUNK_PIECES * 32 + threads % 4 * _THREAD_INPUTS
        for plane in tl.static_range(count_planes(LAYOUT)):
            dims = first[:, None] + plane * 32 * CHUNK_PIECES + tl.arange(0, _THREAD_INPUTS)[None, :]
            inputs = tl.load(lines[:, None] + dims, (dims < LAYOUT.width) | IS_WHOLE, 0.0)
            bits = scale_at(scale_words, plane * 32 * CHUNK_PIECES, LAYOUT)
            if LAYOUT.group_size < 32:
                bits >>= tl.arange(0, bits.shape[0]) % 4 * _THREAD_INPUTS // LAYOUT.group_size * LAYOUT.scale_bits
            weights = _as_operand(scaled_plane(codes, bits[:, None], plane, inputs.dtype, LAYOUT), TILING.warps)
            total = tl.dot(weights, _as_operand(inputs, TILING.warps).permute(0, 2, 1), total)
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
    TILING: tl.constexpr,
) -> None:
    pdl.launch_next()
    STEP_WORDS: tl.constexpr = _PIECE_WORDS * TILING.warps * TILING.pieces
    LAST: tl.constexpr = (count_chunks(LAYOUT) * words_in_chunk(LAYOUT) - 1) // STEP_WORDS
    loaded = _load_step(words, scales, 0, LAYOUT, TILING)
    pdl.wait()
    lines = x + tl.minimum(tl.arange(0, TILING.warps * 32) // 4 % _ROWS, num_rows - 1) * LAYOUT.width
    total = tl.zeros([TILING.warps, TILING.columns, _ROWS], tl.float32)
    for step in tl.range(LAST, num_stages=1):
        current, loaded = loaded, _load_step(words, scales, step + 1, LAYOUT, TILING)
        total = _multiply_step(lines, current, total, step, LAYOUT, TILING)
    result = tl.sum(_multiply_step(lines, loaded, total, LAST, LAYOUT, TILING), 0)
    rows, columns = (
        tl.arange(0, _ROWS)[None, :],
        tl.program_id(0) * TILING.columns + tl.arange(0, TILING.columns)[:, None],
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
        FewRowsTiling._make(map(tl.constexpr, tiling)),
        num_warps=tiling.warps,
        launch_pdl=pdl.has_pdl(x.device),
    )
    return out

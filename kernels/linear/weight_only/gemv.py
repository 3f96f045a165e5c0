"""The INT4 matrix-vector product of a step with one row. `weight_only_matmul_torch` is its twin.

As in `kernels/linear/gemv.py`, a program loads its first weights before the kernel that makes the input has ended.
A weight costs one mask and one FMA: masked where it lies, a code is a subnormal float32 and needs no conversion.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ... import pdl
from .chunks import load_scale, scale_words_in_row, widened, words_in_row, zero_points_in
from .matrix import CHUNK, WeightOnlyMatrix

_CHUNK = tl.constexpr(CHUNK)
_CHUNK_WORDS = tl.constexpr(16)
# Adjacent words in one thread's load.
_LANE = tl.constexpr(4)
# A subnormal is its bits times 2^-149. The inputs make up a part of that, so that sums keep their precision.
# Inputs from 2^-57 to 2^47 lose nothing.
_INPUT_GAIN, _SUM_GAIN = tl.constexpr(2.0**80), tl.constexpr(2.0**69)


class GemvTiling(NamedTuple):
    columns: int = 8
    warps: int = 4  # each takes 8 chunks at a time


@triton.jit
def _load_weights(
    lines: tl.tensor,
    scales: tl.tensor,
    start: tl.tensor,
    WORDS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE_BITS: tl.constexpr,
) -> tl.tuple:
    """[columns, WORDS] words, and for each plane [columns, WORDS / _LANE] scales."""
    ROW_WORDS: tl.constexpr = words_in_row(WIDTH, "int4")
    places = start + tl.arange(0, WORDS)[None, :]
    words = tl.load(lines + places, places < ROW_WORDS, 0, eviction_policy="evict_first").to(tl.uint32, bitcast=True)
    # As one axis, since with two Triton 3.6 gives a scale to another thread than its words.
    SHAPE: tl.constexpr = (lines.shape[0], WORDS // _LANE)
    lanes = tl.arange(0, SHAPE[0] * SHAPE[1])
    chunks = tl.minimum(start + lanes % SHAPE[1] * _LANE, ROW_WORDS - 1) // _CHUNK_WORDS
    scales += tl.minimum(tl.program_id(0) * SHAPE[0] + lanes // SHAPE[1], COLUMNS - 1)
    scales += chunks * scale_words_in_row(_CHUNK, GROUP_SIZE, SCALE_BITS) * COLUMNS
    by_plane = [load_scale(scales, plane * 32 // GROUP_SIZE, COLUMNS, SCALE_BITS) for plane in (0, 1, 2, 3)]
    return words, [each.reshape(SHAPE[0], SHAPE[1]) for each in by_plane]


@triton.jit
def _in_threads(terms: tl.tensor) -> tl.tensor:
    return tl.sum(terms.reshape(terms.shape[0], terms.shape[1] // _LANE, _LANE), 2)


@triton.jit
def _lane_sums(
    x: tl.tensor,
    loaded: tl.tuple,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE_BITS: tl.constexpr,
) -> tl.tensor:
    """The products with `x`, summed only within each thread."""
    words, scales = loaded
    DTYPE: tl.constexpr = x.dtype.element_ty
    # The inputs are read in pairs, as a word's halves hold their codes.
    places = start + tl.arange(0, words.shape[1])[None, :]
    pairs = places // _CHUNK_WORDS * (_CHUNK // 2) + places % _CHUNK_WORDS
    total = tl.zeros([words.shape[0], words.shape[1] // _LANE], tl.float32)
    for plane in tl.static_range(4):
        own = pairs + plane * _CHUNK_WORDS
        both = tl.load(x.to(tl.pointer_type(tl.uint32)) + own, own < WIDTH // 2, 0)
        low, high = widened(both, DTYPE), widened(both >> 16, DTYPE)
        if plane * 32 % GROUP_SIZE == 0:
            products, inputs = tl.zeros(words.shape, tl.float32), tl.zeros(low.shape, tl.float32)
        gain = _INPUT_GAIN / (1 << 4 * plane)
        products += (words & (0xF << 4 * plane)).to(tl.float32, bitcast=True) * (low * gain)
        products += (words >> 16 & (0xF << 4 * plane)).to(tl.float32, bitcast=True) * (high * gain)
        inputs += low + high
        if (plane + 1) * 32 % GROUP_SIZE == 0:
            offsets = zero_points_in(scales[plane], SCALE_BITS).to(tl.float32) * _in_threads(inputs)
            total += (_in_threads(products) * _SUM_GAIN - offsets) * widened(scales[plane], DTYPE)
    return total


@triton.jit
def _int4_gemv(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    ENCODING: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE_BITS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    pdl.launch_next()
    ROW_WORDS: tl.constexpr = words_in_row(WIDTH, ENCODING)
    # Out-of-range columns repeat the last one, so the loads need no mask.
    columns = tl.minimum(tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS), COLUMNS - 1)
    lines = words + columns.to(tl.int64)[:, None] * ROW_WORDS
    loaded = _load_weights(lines, scales, 0, WORDS, COLUMNS, WIDTH, GROUP_SIZE, SCALE_BITS)
    pdl.wait()
    total = tl.zeros([BLOCK_COLUMNS, WORDS // _LANE], tl.float32)
    for start in range(0, ROW_WORDS, WORDS):
        current = loaded
        if WORDS < ROW_WORDS:
            loaded = _load_weights(lines, scales, start + WORDS, WORDS, COLUMNS, WIDTH, GROUP_SIZE, SCALE_BITS)
        total += _lane_sums(x, current, start, WIDTH, GROUP_SIZE, SCALE_BITS)
    result = tl.sum(total, 1)
    if bias is not None:
        result += tl.load(bias + columns).to(tl.float32)
    tl.store(out + columns, result.to(out.dtype.element_ty))


def int4_gemv_triton(x: Tensor, matrix: WeightOnlyMatrix, bias: Tensor | None, tiling: GemvTiling) -> Tensor:
    """[1, width] to [1, columns]. The width is even."""
    out = x.new_empty(1, matrix.shape[0])
    warps = min(tiling.warps, triton.next_power_of_2(triton.cdiv(matrix.width, 8 * CHUNK)))
    _int4_gemv[(triton.cdiv(out.shape[1], tiling.columns),)](
        x.contiguous(),
        matrix.words,
        matrix.scales,
        bias,
        out,
        **matrix.layout,
        BLOCK_COLUMNS=tiling.columns,
        WORDS=32 * _LANE.value * warps,
        num_warps=warps,
        launch_pdl=pdl.has_pdl(x.device),
    )
    return out

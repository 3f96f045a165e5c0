"""The INT4 matrix-vector product of a step with one row. `weight_only_matmul_torch` is its twin.

As in `kernels/linear/gemv.py`, a program loads its first weights before the kernel that makes the input has ended.
A weight costs one mask and one FMA: masked where it lies, a code is a subnormal float32 and needs no conversion.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ... import pdl
from .chunks import count_chunks, load_scales, scale_at, widened, zero_points_in
from .matrix import CHUNK, WeightOnlyMatrix

_CHUNK = tl.constexpr(CHUNK)
_CHUNK_WORDS = tl.constexpr(16)
# Adjacent words in one thread's load.
_LANE = tl.constexpr(4)
# A subnormal is its bits times 2^-149. The inputs make up a part of that, so that sums keep their precision.
# Inputs from 2^-57 to 2^47 lose nothing.
_INPUT_GAIN, _SUM_GAIN = tl.constexpr(2.0**80), tl.constexpr(2.0**69)


# A warp takes 8 chunks of each column.
MAX_WIDTH = 16 * 8 * CHUNK


class GemvTiling(NamedTuple):
    columns: int  # of a tile
    tiles: int  # of a program, which prepares the inputs only once


@triton.jit
def _load_weights(
    words: tl.tensor,
    scales: tl.tensor,
    first: tl.tensor,
    COLUMNS: tl.constexpr,
    WORDS: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tuple:
    """[COLUMNS, WORDS] words, and [COLUMNS * WORDS / _LANE] words of scales. Out of range, they repeat the last."""
    ROW_WORDS: tl.constexpr = count_chunks(LAYOUT) * _CHUNK_WORDS
    columns, places = tl.minimum(first + tl.arange(0, COLUMNS), LAYOUT.columns - 1), tl.arange(0, WORDS)[None, :]
    lines = words + columns.to(tl.int64)[:, None] * ROW_WORDS
    codes = tl.load(lines + places, places < ROW_WORDS, 0, eviction_policy="evict_first").to(tl.uint32, bitcast=True)
    # As one axis, since with two Triton 3.6 gives a scale to another thread than its words.
    lanes = tl.arange(0, COLUMNS * WORDS // _LANE)
    chunks = tl.minimum(lanes % (WORDS // _LANE) * _LANE, ROW_WORDS - 1) // _CHUNK_WORDS
    return codes, load_scales(scales, tl.minimum(first + lanes // (WORDS // _LANE), LAYOUT.columns - 1), chunks, LAYOUT)


@triton.jit
def _in_threads(terms: tl.tensor) -> tl.tensor:
    return tl.sum(terms.reshape(terms.shape[0], terms.shape[1] // _LANE, _LANE), 2)


@triton.jit
def _load_inputs(x: tl.tensor, WORDS: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tuple:
    """For each plane: the factors of the words' low and high halves, and each thread's sum of its inputs."""
    places = tl.arange(0, WORDS)[None, :]
    planes = ()
    for plane in tl.static_range(4):
        pairs = places // _CHUNK_WORDS * (_CHUNK // 2) + plane * _CHUNK_WORDS + places % _CHUNK_WORDS
        both = tl.load(x.to(tl.pointer_type(tl.uint32)) + pairs, pairs < LAYOUT.width // 2, 0)
        low, high = widened(both, x.dtype.element_ty), widened(both >> 16, x.dtype.element_ty)
        gain = _INPUT_GAIN / (1 << 4 * plane)
        planes += ((low * gain, high * gain, _in_threads(low + high)),)  # type: ignore[assignment]
    return planes


@triton.jit
def _products(planes: tl.tuple, loaded: tl.tuple, DTYPE: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    codes, scale_words = loaded
    total = tl.zeros([codes.shape[0], codes.shape[1] // _LANE], tl.float32)
    for plane in tl.static_range(4):
        low, high, own_sums = planes[plane]
        if tl.constexpr(32 * plane) % LAYOUT.group_size == 0:
            products, sums = tl.zeros(codes.shape, tl.float32), tl.zeros_like(own_sums)
        products += (codes & (0xF << 4 * plane)).to(tl.float32, bitcast=True) * low
        products += (codes >> 16 & (0xF << 4 * plane)).to(tl.float32, bitcast=True) * high
        sums += own_sums
        if tl.constexpr(32 * plane + 32) % LAYOUT.group_size == 0:
            bits = scale_at(scale_words, plane * 32, LAYOUT).reshape(total.shape)
            offsets = zero_points_in(bits, LAYOUT.scale_bits).to(tl.float32) * sums
            total += (_in_threads(products) * _SUM_GAIN - offsets) * widened(bits, DTYPE)
    return tl.sum(total, 1)


@triton.jit
def _int4_gemv(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILES: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    pdl.launch_next()
    first = tl.program_id(0) * TILES * COLUMNS
    loaded = _load_weights(words, scales, first, COLUMNS, WORDS, LAYOUT)
    pdl.wait()
    planes = _load_inputs(x, WORDS, LAYOUT)
    for tile in tl.static_range(TILES):
        current = loaded
        if tile + 1 < TILES:
            loaded = _load_weights(words, scales, first + (tile + 1) * COLUMNS, COLUMNS, WORDS, LAYOUT)
        columns = tl.minimum(first + tile * COLUMNS + tl.arange(0, COLUMNS), LAYOUT.columns - 1)
        result = _products(planes, current, x.dtype.element_ty, LAYOUT)
        if bias is not None:
            result += tl.load(bias + columns).to(tl.float32)
        tl.store(out + columns, result.to(out.dtype.element_ty))


def choose_tiling(columns: int, width: int) -> GemvTiling:
    """Tuned on Hopper."""
    return GemvTiling(4, 4)


def int4_gemv_triton(x: Tensor, matrix: WeightOnlyMatrix, bias: Tensor | None, tiling: GemvTiling) -> Tensor:
    """[1, width] to [1, columns]. The width is even."""
    out, warps = x.new_empty(1, matrix.shape[0]), triton.next_power_of_2(triton.cdiv(matrix.width, 8 * CHUNK))
    _int4_gemv[(triton.cdiv(out.shape[1], tiling.columns * tiling.tiles),)](
        x.contiguous(),
        matrix.words,
        matrix.scales,
        bias,
        out,
        matrix.layout,
        *tiling,
        WORDS=32 * _LANE.value * warps,
        num_warps=warps,
        launch_pdl=pdl.has_pdl(x.device),
    )
    return out

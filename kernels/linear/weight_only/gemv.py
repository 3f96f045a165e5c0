"""The INT4 matrix-vector product of a step with one row. `weight_only_matmul_torch` is its twin.

As in `kernels/linear/gemv.py`, a program loads its first weights before the kernel that makes the input has ended.

A warp takes 8 chunks of each column. It gives them to a tensor core as 8 lines, against those chunks of the input as 8
rows, and keeps the diagonal. So a weight is only masked, and its scale and zero point apply to a group's sum.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ... import pdl
from .chunks import (
    as_operand,
    count_chunks,
    is_multiple,
    load_scales,
    raised_int4,
    scale_at,
    unpaired,
    widened,
    zero_points_in,
)
from .matrix import CHUNK, WeightOnlyMatrix

_CHUNK, _CHUNK_WORDS = tl.constexpr(CHUNK), tl.constexpr(16)


class GemvTiling(NamedTuple):
    columns: int
    warps: int


@triton.jit
def _load_step(
    words: tl.tensor,
    scales: tl.tensor,
    step: tl.tensor,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    WARPS: tl.constexpr,
) -> tl.tuple:
    """Each thread's words and scales, of each column. Out of range they repeat the last, so they need no mask."""
    CHUNKS: tl.constexpr = count_chunks(LAYOUT)
    first, threads = tl.program_id(0) * COLUMNS, tl.arange(0, COLUMNS * WARPS * 32)
    columns, chunks = threads // (WARPS * 32), step * WARPS * 8 + threads // 4 % (WARPS * 8)
    if not is_multiple(LAYOUT.columns, COLUMNS):
        columns = tl.minimum(columns, LAYOUT.columns - 1 - first)
    if not is_multiple(CHUNKS, WARPS * 8):
        chunks = tl.minimum(chunks, CHUNKS - 1)
    # The columns are added last, so that they become the loads' constant offsets.
    lines = words + first.to(tl.int64) * CHUNKS * _CHUNK_WORDS + (chunks * _CHUNK_WORDS + threads % 4 * 4)
    places = (lines + columns * CHUNKS * _CHUNK_WORDS)[:, None] + tl.arange(0, 4)[None, :]
    codes = tl.load(places, eviction_policy="evict_first").to(tl.uint32, bitcast=True)
    return codes, load_scales(scales + first, columns, chunks, LAYOUT)


@triton.jit
def _diagonal(products: tl.tensor) -> tl.tensor:
    """[warps, columns * 8, 8] to [warps, columns, threads]. Of a chunk's four threads, all but one get 0."""
    even, odd = products.reshape(products.shape[0], products.shape[1] // 8, 32, 2).split()
    chunks, first = tl.arange(0, 32) // 4, tl.arange(0, 32) % 4 * 2
    return tl.where(chunks == first, even, tl.where(chunks == first + 1, odd, 0.0))


@triton.jit
def _multiply_step(
    x: tl.tensor, loaded: tl.tuple, total: tl.tensor, step: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    DTYPE: tl.constexpr = x.dtype.element_ty
    WARPS: tl.constexpr = total.shape[0]
    COLUMNS: tl.constexpr = total.shape[1]
    codes, scale_words = loaded
    threads = tl.arange(0, WARPS * 32)[:, None]
    dims = (step * WARPS * 8 + threads // 4) * _CHUNK + threads % 4 * 8 + tl.arange(0, 8)[None, :]
    for plane in tl.static_range(4):
        is_inside = (dims + 32 * plane < LAYOUT.width) | (is_multiple(LAYOUT.width, WARPS * 8 * _CHUNK))
        inputs = tl.load(x + dims + 32 * plane, is_inside, 0.0)
        if is_multiple(32 * plane, LAYOUT.group_size):
            products, sums = tl.zeros([WARPS, COLUMNS * 8, 8], tl.float32), tl.zeros([WARPS, 16, 8], tl.float32)
        weights = as_operand(unpaired(raised_int4(codes, plane, DTYPE), DTYPE), WARPS)
        products = tl.dot(weights, as_operand(inputs, WARPS).permute(0, 2, 1), products)
        sums = tl.dot(tl.full([WARPS, 16, 32], 1, DTYPE), as_operand(inputs, WARPS, 2).permute(0, 2, 1), sums)
        if is_multiple(32 * (plane + 1), LAYOUT.group_size):
            bits = scale_at(scale_words, 32 * plane, LAYOUT).reshape(COLUMNS, WARPS, 32).permute(1, 0, 2)
            offsets = zero_points_in(bits, LAYOUT.scale_bits).to(tl.float32) + (1 << DTYPE.fp_mantissa_width)
            total += (_diagonal(products) - offsets * tl.max(_diagonal(sums), 1, keep_dims=True)) * widened(bits, DTYPE)
    return total


@triton.jit
def _int4_gemv(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    pdl.launch_next()
    LAST: tl.constexpr = (count_chunks(LAYOUT) - 1) // (WARPS * 8)
    loaded = _load_step(words, scales, 0, LAYOUT, COLUMNS, WARPS)
    pdl.wait()
    total = tl.zeros([WARPS, COLUMNS, 32], tl.float32)
    for step in tl.range(LAST, num_stages=1):
        current, loaded = loaded, _load_step(words, scales, step + 1, LAYOUT, COLUMNS, WARPS)
        total = _multiply_step(x, current, total, step, LAYOUT)
    result = tl.sum(_multiply_step(x, loaded, total, LAST, LAYOUT).permute(1, 0, 2).reshape(COLUMNS, WARPS * 32), 1)
    columns = tl.minimum(tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), LAYOUT.columns - 1)
    if bias is not None:
        result += tl.load(bias + columns).to(tl.float32)
    tl.store(out + columns, result.to(out.dtype.element_ty))


def choose_tiling(columns: int, width: int) -> GemvTiling:
    """Tuned on Hopper."""
    warps = min(8, triton.next_power_of_2(triton.cdiv(width, 8 * CHUNK)))
    if columns > 4096:
        return GemvTiling(8, min(2, warps))
    return GemvTiling(8 if warps == 8 else 4, warps)


def int4_gemv_triton(x: Tensor, matrix: WeightOnlyMatrix, bias: Tensor | None, tiling: GemvTiling) -> Tensor:
    """[1, width] to [1, columns]."""
    out = x.new_empty(1, matrix.shape[0])
    _int4_gemv[(triton.cdiv(out.shape[1], tiling.columns),)](
        x.contiguous(),
        matrix.words,
        matrix.scales,
        bias,
        out,
        matrix.layout,
        *tiling,
        num_warps=tiling.warps,
        launch_pdl=pdl.has_pdl(x.device),
    )
    return out

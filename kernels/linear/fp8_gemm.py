"""FP8 GEMMs. The partial results of each group of 128 inputs add up in float32.

Without split-K they add up in order, so a row has the same bits in any batch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import pdl
from ..activation import load_activated, silu_mul_torch
from ..dispatch import by_device, is_hopper
from .batch_invariant import grouped_tile, invariant_matmul_torch, invariant_sum_triton
from .fp8_matrix import FP8, GROUP, LARGEST, MIN_AMAX, Fp8Matrix, layout_of
from .fp8_per_token import quantize_tokens_torch, quantize_tokens_triton
from .gemv import fp8_gemv_triton

_GROUP = tl.constexpr(GROUP)
# The candidates for a group's scaled maximum. Each is exact in FP8, and rounds the other values differently.
_FIRST_TOP, _TOP_STEP, _END_OF_TOPS = tl.constexpr(256), tl.constexpr(64), tl.constexpr(int(LARGEST) + 1)
_MIN_AMAX = tl.constexpr(MIN_AMAX)


class Fp8Blocks(NamedTuple):
    rows: int
    columns: int  # at least 64: below that Triton takes another instruction, which rounds differently
    stages: int
    unroll: int = 1
    warps: int = 4


# About three programs for each SM of an H100 keep its memory busy.
_MAX_SPLIT_PROGRAMS = 400


def has_fp8_gemm(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device runs FP8 GEMMs. If not, the weights are dequantized at load."""
    return dtype.itemsize == 2 and is_hopper(device)


def quantize_rows_torch(x: Tensor, is_gated: bool = False) -> Fp8Matrix:
    """Each group takes the scale with the least squared error. With `is_gated`, `silu_mul` comes first."""
    x = silu_mul_torch(x) if is_gated else x
    groups = torch.nn.functional.pad(x.float(), (0, -x.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    amax = groups.abs().amax(2, keepdim=True).clamp(min=_MIN_AMAX.value)
    shares = groups * amax.reciprocal()
    tops = torch.arange(_FIRST_TOP.value, _END_OF_TOPS.value, _TOP_STEP.value).to(shares)
    errors = [((shares * top).to(FP8).float() - shares * top).square().sum(2, keepdim=True) / top**2 for top in tops]
    best = tops[torch.stack(errors).argmin(0)]
    return Fp8Matrix((shares * best).flatten(1)[:, : x.shape[1]].to(FP8), (amax / best)[..., 0].T.contiguous())


@triton.jit
def quantize_groups(groups: tl.tensor) -> tl.tuple:
    """Float32 [groups, GROUP] to its FP8 values, and a scale for each group."""
    amax = tl.maximum(tl.max(tl.abs(groups), 1), _MIN_AMAX)
    shares = groups * tl.div_rn(1.0, amax)[:, None]
    best, min_error = tl.full(amax.shape, _FIRST_TOP, tl.float32), tl.full(amax.shape, float("inf"), tl.float32)
    for top in tl.static_range(_FIRST_TOP, _END_OF_TOPS, _TOP_STEP):
        miss = (shares * top).to(tl.float8e4nv).to(tl.float16).to(tl.float32) - shares * top
        error = tl.sum(miss * miss, 1) * (1 / (top * top))
        best, min_error = tl.where(error < min_error, top, best), tl.minimum(error, min_error)
    return (shares * best[:, None]).to(tl.float8e4nv), amax / best


@triton.jit(do_not_specialize=["num_rows"])
def _quantize_rows(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    pdl.wait_and_launch_next()
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    dims = groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    quantized, scale = quantize_groups(load_activated(x, row, dims, WIDTH, GATED))
    tl.store(values + row * WIDTH + dims, quantized, mask=dims < WIDTH)
    tl.store(scales + groups * num_rows + row, scale, mask=groups * _GROUP < WIDTH)


def quantize_rows_triton(x: Tensor, is_gated: bool = False) -> Fp8Matrix:
    rows, width, groups_each = len(x), x.shape[1] // (2 if is_gated else 1), 8
    groups = triton.cdiv(width, GROUP)
    out = Fp8Matrix(x.new_empty(rows, width, dtype=FP8), x.new_empty(groups, rows, dtype=torch.float32))
    # With more warps, a prefill would spend its time reducing the errors across them.
    _quantize_rows[(rows, triton.cdiv(groups, groups_each))](
        x.contiguous(),
        out.values,
        out.scales,
        rows,
        width,
        is_gated,
        groups_each,
        num_warps=2,
        launch_pdl=pdl.has_pdl(x.device),
    )
    return out


def quantized_matmul_torch(x: Tensor, matrix: Fp8Matrix, bias: Tensor | None = None) -> Tensor:
    """For float32 rows that were quantized, and then dequantized."""
    return invariant_matmul_torch(x[:, None], matrix.dequantized(torch.float32)[None], bias)[:, 0]


def is_by_token(matrix: Fp8Matrix, is_invariant: bool) -> bool:
    """Whether activations have one scale for each token. It must not depend on the rows, which drafts add to."""
    return len(matrix.scales) == 1 and not is_invariant


def fp8_matmul_torch(
    x: Tensor, matrix: Fp8Matrix, bias: Tensor | None = None, is_invariant: bool = True, is_gated: bool = False
) -> Tensor:
    """[rows, inputs] to [rows, outputs]. With `is_gated`, `silu_mul` comes first."""
    rows = (quantize_tokens_torch if is_by_token(matrix, is_invariant) else quantize_rows_torch)(x, is_gated)
    return quantized_matmul_torch(rows.dequantized(torch.float32), matrix, bias).to(x.dtype)


@triton.jit
def scale_offsets(
    first_column: tl.tensor, columns: tl.tensor, COLUMNS_PER_SCALE: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
) -> tl.tensor:
    """The offsets of a tile's weight scales. A tile inside one block has a single scale, which saves multiplies."""
    return (first_column if COLUMNS_PER_SCALE % BLOCK_COLUMNS == 0 else columns) // COLUMNS_PER_SCALE


@triton.jit
def scaled_gemm_tile(
    matrix: tl.tensor,
    matrix_scales: tl.tensor,
    inputs: tl.tensor,
    input_scales: tl.tensor,
    input_scales_stride: tl.tensor,
    WIDTH: tl.constexpr,
    SCALES_STRIDE: tl.constexpr,
    STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """One [rows, columns] tile of the GEMM, from pointers to the starts of those weights and inputs.

    The strides are from one group's scale to the next. With a SCALES_STRIDE of 0, a column has one for all its groups.
    """
    dims = tl.arange(0, _GROUP)[None, :]
    # Hopper's wgmma needs M = 64. With fewer rows, the weights are the left operand.
    SWAP: tl.constexpr = inputs.shape[0] < 64
    ROW_AXIS: tl.constexpr = 1 if SWAP else 0
    total = tl.zeros([matrix.shape[0], inputs.shape[0]] if SWAP else [inputs.shape[0], matrix.shape[0]], tl.float32)
    if len(matrix_scales.shape) == 1:
        matrix_scales = tl.expand_dims(matrix_scales, ROW_AXIS)
    for group in tl.range(triton.cdiv(WIDTH, _GROUP.value), num_stages=STAGES, loop_unroll_factor=UNROLL):
        inside = (group * _GROUP + dims < WIDTH) | (WIDTH % _GROUP.value == 0)
        some_weights = tl.load(matrix[:, None] + group * _GROUP + dims, inside, 0.0)
        some_inputs = tl.load(inputs[:, None] + group * _GROUP + dims, inside, 0.0)
        scales = tl.expand_dims(tl.load(input_scales + group * input_scales_stride), 1 - ROW_AXIS)
        if SCALES_STRIDE > 0:
            scales = scales * tl.load(matrix_scales + group * SCALES_STRIDE)
        product = tl.dot(some_weights, tl.trans(some_inputs)) if SWAP else tl.dot(some_inputs, tl.trans(some_weights))
        total = tl.fma(product, tl.broadcast_to(scales, total.shape), total)
    if SCALES_STRIDE == 0:
        total *= tl.load(matrix_scales)
    return tl.trans(total) if SWAP else total


@triton.jit(do_not_specialize=["num_rows"])
def _fp8_matmul(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    matrix: tl.tensor,
    matrix_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS_PER_SCALE: tl.constexpr,
    SCALES_STRIDE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
    SPLITS: tl.constexpr,
    BY_GROUP: tl.constexpr,
) -> None:
    pdl.wait_and_launch_next()
    rows, columns = grouped_tile(num_rows, COLUMNS, BLOCK_ROWS, BLOCK_COLUMNS)
    # Out-of-range rows and columns repeat the last one, so the loads need no mask.
    input_rows, weight_rows = tl.minimum(rows, num_rows - 1).to(tl.int64), tl.minimum(columns, COLUMNS - 1).to(tl.int64)
    split = tl.program_id(1)
    first, group = split * (WIDTH // SPLITS), split * (WIDTH // SPLITS // _GROUP.value)
    own_scales = scale_offsets(tl.min(columns, 0), weight_rows, COLUMNS_PER_SCALE, BLOCK_COLUMNS)
    total = scaled_gemm_tile(
        matrix + weight_rows * WIDTH + first,
        matrix_scales + own_scales + group * SCALES_STRIDE,
        inputs + input_rows * WIDTH + first,
        input_scales + input_rows + group * num_rows * BY_GROUP,
        num_rows * BY_GROUP,
        WIDTH // SPLITS,
        SCALES_STRIDE,
        STAGES,
        UNROLL,
    )
    if bias is not None:
        total += tl.load(bias + weight_rows, mask=split == 0, other=0.0).to(tl.float32)[None, :]
    places = out + (input_rows[:, None] * SPLITS + split) * COLUMNS + columns[None, :]
    tl.store(places, total.to(out.dtype.element_ty), mask=(rows < num_rows)[:, None] & (columns < COLUMNS)[None, :])


def _choose_blocks(rows: int, columns: int, is_split: bool) -> Fp8Blocks:
    """Tuned on Hopper. Block sizes do not change the result's bits."""
    block_rows = min(64, max(16, triton.next_power_of_2(rows)))
    if columns > 8192 or rows > 256:
        return Fp8Blocks(block_rows, columns=128, stages=4)
    if rows > 64 and is_split and columns > 4096:
        return Fp8Blocks(block_rows, columns=128, stages=4)
    if rows > 64:
        return Fp8Blocks(block_rows, columns=64, stages=5)
    if is_split:
        return Fp8Blocks(block_rows, columns=64, stages=4)
    if rows <= 16:
        return Fp8Blocks(rows=16, columns=64, stages=4, unroll=4)
    return Fp8Blocks(block_rows // 2, columns=64, stages=6)


def _count_splits(rows: int, columns: int, width: int) -> int:
    if columns > 8192 or rows > 256:
        return 1
    # With more rows, the partial sums of a short GEMM cost more than its splits gain.
    if rows > 64 and width < 4096:
        return 1
    tiles = triton.cdiv(rows, 64) * columns // (128 if rows > 64 and columns > 4096 else 64)
    return next((n for n in (4, 2) if width % (2 * n * GROUP) == 0 and n * tiles <= _MAX_SPLIT_PROGRAMS), 1)


def fp8_matmul_triton(
    x: Tensor, matrix: Fp8Matrix, bias: Tensor | None = None, is_invariant: bool = True, is_gated: bool = False
) -> Tensor:
    quantized = (quantize_tokens_triton if is_by_token(matrix, is_invariant) else quantize_rows_triton)(x, is_gated)
    rows, (columns, width) = len(x), matrix.values.shape
    if rows == 1 and not is_invariant:
        return fp8_gemv_triton(quantized, matrix, bias, x.dtype)
    splits = 1 if is_invariant else _count_splits(rows, columns, width)
    blocks = _choose_blocks(rows, columns, splits > 1)
    out = x.new_empty(rows, splits, columns, dtype=torch.float32 if splits > 1 else x.dtype)
    _fp8_matmul[(triton.cdiv(rows, blocks.rows) * triton.cdiv(columns, blocks.columns), splits)](
        quantized.values,
        quantized.scales,
        matrix.values,
        matrix.scales,
        bias,
        out,
        rows,
        **layout_of(matrix),
        BLOCK_ROWS=blocks.rows,
        BLOCK_COLUMNS=blocks.columns,
        STAGES=blocks.stages,
        UNROLL=blocks.unroll,
        SPLITS=splits,
        BY_GROUP=int(len(quantized.scales) > 1),
        num_warps=blocks.warps,
        launch_pdl=pdl.has_pdl(x.device),
    )
    return invariant_sum_triton(out, x.dtype) if splits > 1 else out[:, 0]


quantize_rows = by_device(quantize_rows_triton, quantize_rows_torch)
fp8_matmul = by_device(fp8_matmul_triton, fp8_matmul_torch)

"""Products in FP8. Each row's inputs are rounded group by group, and the groups' products add up in float32.

Unless a product is split, they add up from first to last, so a row has the same bits in any batch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dispatch import by_device, is_hopper
from .fp8_matrix import FP8, GROUP, LARGEST, Fp8Matrix
from .ordered import ordered_product_torch, ordered_sum_triton, place_in_bands

_GROUP = tl.constexpr(GROUP)
# What a group's largest input may become. Each is exact in FP8, and puts the others elsewhere between its values.
_FIRST_TOP, _TOP_STEP, _END_OF_TOPS = tl.constexpr(256), tl.constexpr(64), tl.constexpr(int(LARGEST) + 1)
# Keeps a group of zeros from being divided by zero.
_LEAST_PEAK = tl.constexpr(1e-20)


class Fp8Blocks(NamedTuple):
    rows: int
    columns: int  # at least 64: below that Triton takes another instruction, which rounds differently
    stages: int
    unroll: int


# About three programs for each of an H100's multiprocessors keep its memory busy.
_MOST_SPLIT_PROGRAMS = 400


def multiplies_fp8(device: torch.device, dtype: torch.dtype) -> bool:
    """Elsewhere the weights are widened as they are loaded."""
    return dtype.itemsize == 2 and is_hopper(device)


def round_rows_torch(x: Tensor) -> Fp8Matrix:
    """Each group takes the scale that leaves it the least squared error."""
    groups = torch.nn.functional.pad(x.float(), (0, -x.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    peaks = groups.abs().amax(2, keepdim=True).clamp(min=_LEAST_PEAK.value)
    shares = groups * peaks.reciprocal()
    tops = torch.arange(_FIRST_TOP.value, _END_OF_TOPS.value, _TOP_STEP.value).to(shares)
    errors = [((shares * top).to(FP8).float() - shares * top).square().sum(2, keepdim=True) / top**2 for top in tops]
    best = tops[torch.stack(errors).argmin(0)]
    return Fp8Matrix((shares * best).flatten(1)[:, : x.shape[1]].to(FP8), (peaks / best)[..., 0].T.contiguous())


@triton.jit(do_not_specialize=["num_rows"])
def _round_rows(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, num_rows: tl.tensor, WIDTH: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    dims = groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    some = tl.load(x + row * WIDTH + dims, mask=dims < WIDTH, other=0.0).to(tl.float32)
    peak = tl.maximum(tl.max(tl.abs(some), 1), _LEAST_PEAK)
    shares = some * tl.div_rn(1.0, peak)[:, None]
    best, least_error = tl.full([GROUPS], _FIRST_TOP, tl.float32), tl.full([GROUPS], float("inf"), tl.float32)
    for top in tl.static_range(_FIRST_TOP, _END_OF_TOPS, _TOP_STEP):
        miss = (shares * top).to(tl.float8e4nv).to(tl.float16).to(tl.float32) - shares * top
        error = tl.sum(miss * miss, 1) * (1 / (top * top))
        best, least_error = tl.where(error < least_error, top, best), tl.minimum(error, least_error)
    tl.store(values + row * WIDTH + dims, (shares * best[:, None]).to(tl.float8e4nv), mask=dims < WIDTH)
    tl.store(scales + groups * num_rows + row, peak / best, mask=groups * _GROUP < WIDTH)


def round_rows_triton(x: Tensor) -> Fp8Matrix:
    (rows, width), groups_each = x.shape, 8
    groups = triton.cdiv(width, GROUP)
    out = Fp8Matrix(x.new_empty(rows, width, dtype=FP8), x.new_empty(groups, rows, dtype=torch.float32))
    # More warps would spend a prompt's time on adding up each other's errors.
    _round_rows[(rows, triton.cdiv(groups, groups_each))](
        x.contiguous(), out.values, out.scales, rows, width, groups_each, num_warps=2
    )
    return out


def fp8_product_torch(x: Tensor, matrix: Fp8Matrix, bias: Tensor | None = None, may_split: bool = False) -> Tensor:
    """[rows, inputs] to [rows, outputs]."""
    rounded = round_rows_torch(x).widened(torch.float32)
    return ordered_product_torch(rounded[:, None], matrix.widened(torch.float32)[None], bias)[:, 0].to(x.dtype)


@triton.jit
def scaled_product(
    matrix: tl.tensor,
    matrix_scales: tl.tensor,
    inputs: tl.tensor,
    input_scales: tl.tensor,
    num_lines: tl.tensor,
    WIDTH: tl.constexpr,
    SCALES_STRIDE: tl.constexpr,
    STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """Takes pointers to the starts of some columns' weights and some lines' inputs, and gives [lines, columns].

    At a SCALES_STRIDE of 0, a column has one scale for all its groups.
    """
    dims = tl.arange(0, _GROUP)[None, :]
    # The weights stand on the left, where Hopper's product needs 64 lines.
    total = tl.zeros([matrix.shape[0], inputs.shape[0]], tl.float32)
    for group in tl.range(triton.cdiv(WIDTH, _GROUP.value), num_stages=STAGES, loop_unroll_factor=UNROLL):
        inside = (group * _GROUP + dims < WIDTH) | (WIDTH % _GROUP.value == 0)
        some_weights = tl.load(matrix[:, None] + group * _GROUP + dims, inside, 0.0)
        some_inputs = tl.load(inputs[:, None] + group * _GROUP + dims, inside, 0.0)
        scales = tl.load(input_scales + group * num_lines)[None, :]
        if SCALES_STRIDE > 0:
            scales = scales * tl.load(matrix_scales + group * SCALES_STRIDE)[:, None]
        total = tl.fma(tl.dot(some_weights, tl.trans(some_inputs)), tl.broadcast_to(scales, total.shape), total)
    if SCALES_STRIDE == 0:
        total *= tl.load(matrix_scales)[:, None]
    return tl.trans(total)


@triton.jit(do_not_specialize=["num_rows"])
def _fp8_product(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    matrix: tl.tensor,
    matrix_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS_A_SCALE: tl.constexpr,
    SCALES_STRIDE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    rows, columns = place_in_bands(num_rows, COLUMNS, BLOCK_ROWS, BLOCK_COLUMNS)
    # Spare rows and columns repeat the last, which spares their loads a mask.
    lines, held = tl.minimum(rows, num_rows - 1).to(tl.int64), tl.minimum(columns, COLUMNS - 1).to(tl.int64)
    split = tl.program_id(1)
    first, group = split * (WIDTH // SPLITS), split * (WIDTH // SPLITS // _GROUP.value)
    total = scaled_product(
        matrix + held * WIDTH + first,
        matrix_scales + held // COLUMNS_A_SCALE + group * SCALES_STRIDE,
        inputs + lines * WIDTH + first,
        input_scales + lines + group * num_rows,
        num_rows,
        WIDTH // SPLITS,
        SCALES_STRIDE,
        STAGES,
        UNROLL,
    )
    if bias is not None:
        total += tl.load(bias + held, mask=split == 0, other=0.0).to(tl.float32)[None, :]
    places = out + (lines[:, None] * SPLITS + split) * COLUMNS + columns[None, :]
    tl.store(places, total.to(out.dtype.element_ty), mask=(rows < num_rows)[:, None] & (columns < COLUMNS)[None, :])


def layout_of(matrix: Fp8Matrix) -> tuple[int, ...]:
    """COLUMNS, WIDTH, COLUMNS_A_SCALE and SCALES_STRIDE."""
    groups, stride = matrix.scales.shape[-2:]
    return *matrix.values.shape[-2:], matrix.outputs_a_scale, stride * (groups > 1)


def _choose_blocks(rows: int, columns: int, is_split: bool) -> Fp8Blocks:
    """Tuned on Hopper. They change no bit."""
    block_rows = min(64, max(16, triton.next_power_of_2(rows)))
    if columns > 8192 or rows > 64:
        return Fp8Blocks(block_rows, 128, 4, 1)
    if is_split:
        return Fp8Blocks(block_rows, 64, 4, 1)
    return Fp8Blocks(16, 64, 4, 4) if rows <= 16 else Fp8Blocks(block_rows // 2, 64, 6, 1)


def _count_splits(rows: int, columns: int, width: int) -> int:
    fit = (n for n in (4, 2) if width % (2 * n * GROUP) == 0 and n * columns // 64 <= _MOST_SPLIT_PROGRAMS)
    return next(fit, 1) if rows <= 64 and columns <= 8192 else 1


def fp8_product_triton(x: Tensor, matrix: Fp8Matrix, bias: Tensor | None = None, may_split: bool = False) -> Tensor:
    (rows, width), columns, rounded = x.shape, len(matrix.values), round_rows_triton(x)
    splits = _count_splits(rows, columns, width) if may_split else 1
    blocks = _choose_blocks(rows, columns, splits > 1)
    out = x.new_empty(rows, splits, columns, dtype=torch.float32 if splits > 1 else x.dtype)
    _fp8_product[(triton.cdiv(rows, blocks.rows) * triton.cdiv(columns, blocks.columns), splits)](
        rounded.values,
        rounded.scales,
        matrix.values,
        matrix.scales,
        bias,
        out,
        rows,
        *layout_of(matrix),
        *blocks,
        splits,
    )
    return ordered_sum_triton(out, x.dtype) if splits > 1 else out[:, 0]


fp8_product = by_device(fp8_product_triton, fp8_product_torch)

"""The feed-forward blocks of all experts, with products in FP8."""

import triton
import triton.language as tl
from torch import Tensor

from .activation import activate
from .experts import ExpertWeights, find_tile, most_tiles
from .fp8 import Fp8Blocks, layout_of, round_rows_triton, scaled_product
from .fp8_matrix import Fp8Matrix
from .ordered import ordered_sum_triton
from .routing import Routes


@triton.jit(do_not_specialize=["num_rows"])
def _fp8_expert_product(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    matrices: tl.tensor,
    matrix_scales: tl.tensor,
    routes: Routes,
    out: tl.tensor,
    num_rows: tl.tensor,
    EXPERTS: tl.constexpr,
    PER_ROW: tl.constexpr,
    IS_FIRST: tl.constexpr,
    SCALES_EACH: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS_A_SCALE: tl.constexpr,
    SCALES_STRIDE: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """The first product takes rows. The second takes pairs, and weights them."""
    expert, places = find_tile(routes, EXPERTS, BLOCK_PAIRS)
    if expert >= EXPERTS:
        return
    count = tl.load(routes.counts + expert)
    pairs = tl.load(routes.pairs + expert * num_rows + tl.minimum(places, count - 1)).to(tl.int64)
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    lines, held = pairs // PER_ROW if IS_FIRST else pairs, tl.minimum(columns, COLUMNS - 1)
    weights = matrices + (expert.to(tl.int64) * COLUMNS + held) * WIDTH
    weight_scales = matrix_scales + expert * SCALES_EACH + held // COLUMNS_A_SCALE
    num_lines = num_rows if IS_FIRST else num_rows * PER_ROW
    total = scaled_product(
        weights,
        weight_scales,
        inputs + lines * WIDTH,
        input_scales + lines,
        num_lines,
        WIDTH,
        SCALES_STRIDE,
        STAGES,
        UNROLL,
    )
    if not IS_FIRST:
        total *= tl.load(routes.weights + pairs)[:, None]
    is_real = (places < count)[:, None] & (columns < COLUMNS)[None, :]
    tl.store(out + pairs[:, None] * COLUMNS + columns[None, :], total.to(out.dtype.element_ty), mask=is_real)


def _choose_blocks(num_pairs: int, num_experts: int) -> Fp8Blocks:
    return Fp8Blocks(64, 128, 3, 1) if num_pairs > 16 * num_experts else Fp8Blocks(16, 128, 4, 1)


def mix_fp8_experts_triton(weights: ExpertWeights, hidden: Tensor, routes: Routes, is_partial: bool = False) -> Tensor:
    """`is_partial` says that some pairs are in no list, and add nothing."""
    (rows, per_row), num_experts = routes.weights.shape, len(routes.counts)
    num_pairs = rows * per_row
    blocks, x = _choose_blocks(num_pairs, num_experts), hidden
    for matrices, is_first in zip(weights, (True, False), strict=True):
        assert isinstance(matrices, Fp8Matrix)
        rounded, columns = round_rows_triton(x), matrices.values.shape[1]
        out = (hidden.new_zeros if is_partial and not is_first else hidden.new_empty)(num_pairs, columns)
        _fp8_expert_product[(triton.cdiv(columns, blocks.columns), most_tiles(routes, blocks.rows))](
            *(rounded.values, rounded.scales, matrices.values, matrices.scales, routes, out, rows),
            *(num_experts, per_row, is_first, matrices.scales.stride(0), *layout_of(matrices), *blocks),
        )
        x = activate(out, weights.is_gated) if is_first else out
    return ordered_sum_triton(x.view(rows, per_row, -1))

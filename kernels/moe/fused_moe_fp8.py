"""The fused MoE with FP8 GEMMs."""

import triton
import triton.language as tl
from torch import Tensor

from ..activation import activate
from ..linear.batch_invariant import invariant_sum_triton
from ..linear.fp8_gemm import Fp8Blocks, layout_of, quantize_rows_triton, scaled_gemm_tile
from ..linear.fp8_matrix import Fp8Matrix
from .fused_moe import ExpertWeights, find_tile, max_tiles
from .routing import Routing


@triton.jit(do_not_specialize=["num_rows"])
def _grouped_gemm_fp8(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    matrices: tl.tensor,
    matrix_scales: tl.tensor,
    routing: Routing,
    out: tl.tensor,
    num_rows: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    IS_FIRST: tl.constexpr,
    SCALES_PER_EXPERT: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS_PER_SCALE: tl.constexpr,
    SCALES_STRIDE: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """The first GEMM reads rows. The second reads pairs and applies the router's weights."""
    expert, places = find_tile(routing, EXPERTS, BLOCK_PAIRS)
    if expert >= EXPERTS:
        return
    count = tl.load(routing.counts + expert)
    pairs = tl.load(routing.pairs + expert * num_rows + tl.minimum(places, count - 1)).to(tl.int64)
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    input_rows, weight_rows = pairs // TOP_K if IS_FIRST else pairs, tl.minimum(columns, COLUMNS - 1)
    weights = matrices + (expert.to(tl.int64) * COLUMNS + weight_rows) * WIDTH
    weight_scales = matrix_scales + expert * SCALES_PER_EXPERT + weight_rows // COLUMNS_PER_SCALE
    num_input_rows = num_rows if IS_FIRST else num_rows * TOP_K
    total = scaled_gemm_tile(
        weights,
        weight_scales,
        inputs + input_rows * WIDTH,
        input_scales + input_rows,
        num_input_rows,
        WIDTH,
        SCALES_STRIDE,
        STAGES,
        UNROLL,
    )
    if not IS_FIRST:
        total *= tl.load(routing.weights + pairs)[:, None]
    is_real = (places < count)[:, None] & (columns < COLUMNS)[None, :]
    tl.store(out + pairs[:, None] * COLUMNS + columns[None, :], total.to(out.dtype.element_ty), mask=is_real)


def _choose_blocks(num_pairs: int, num_experts: int) -> Fp8Blocks:
    if num_pairs > 16 * num_experts:
        return Fp8Blocks(rows=64, columns=128, stages=3)
    return Fp8Blocks(rows=16, columns=128, stages=4)


def fused_experts_fp8_triton(
    weights: ExpertWeights, hidden: Tensor, routing: Routing, is_partial: bool = False
) -> Tensor:
    """`is_partial` says that some pairs go to no local expert, and contribute zero."""
    (rows, top_k), num_experts = routing.weights.shape, len(routing.counts)
    num_pairs = rows * top_k
    blocks, x = _choose_blocks(num_pairs, num_experts), hidden
    for matrices, is_first in zip(weights, (True, False), strict=True):
        assert isinstance(matrices, Fp8Matrix)
        quantized, columns = quantize_rows_triton(x), matrices.values.shape[1]
        out = (hidden.new_zeros if is_partial and not is_first else hidden.new_empty)(num_pairs, columns)
        _grouped_gemm_fp8[(triton.cdiv(columns, blocks.columns), max_tiles(routing, blocks.rows))](
            quantized.values,
            quantized.scales,
            matrices.values,
            matrices.scales,
            routing,
            out,
            rows,
            EXPERTS=num_experts,
            TOP_K=top_k,
            IS_FIRST=is_first,
            SCALES_PER_EXPERT=matrices.scales.stride(0),
            **layout_of(matrices),
            BLOCK_PAIRS=blocks.rows,
            BLOCK_COLUMNS=blocks.columns,
            STAGES=blocks.stages,
            UNROLL=blocks.unroll,
        )
        x = activate(out, weights.is_gated) if is_first else out
    return invariant_sum_triton(x.view(rows, top_k, -1))

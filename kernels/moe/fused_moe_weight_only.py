"""The fused MoE with packed weights and 16-bit activations. A pair has the same bits in any batch."""

import math

import triton
import triton.language as tl
from torch import Tensor

from .. import pdl
from ..linear.weight_only.chunks import load_chunk, scale_words_in_row, words_in_row
from ..linear.weight_only.gemm import Tiling, fitted, load_inputs
from ..linear.weight_only.layer import WeightOnlyLinear
from ..linear.weight_only.matrix import CHUNK, WeightOnlyMatrix
from .epilogue import finish_tile
from .fused_moe import ExpertWeights, experts_torch
from .routing import Routing
from .tiles import count_tiles, expected_tiles, find_tile

_CHUNK = tl.constexpr(CHUNK)
# By the most pairs that an expert has on average.
_TILINGS = {
    9: Tiling(16, 64, 4, 4),
    24: Tiling(32, 64, 4, 4),
    math.inf: Tiling(64, 128, 8, 3),
}


def weight_only_experts_torch(weights: ExpertWeights, rows: Tensor, routing: Routing) -> Tensor:
    assert isinstance(weights.up, WeightOnlyMatrix) and isinstance(weights.down, WeightOnlyMatrix)
    ups, downs = ([*map(WeightOnlyLinear, stack.experts())] for stack in (weights.up, weights.down))
    return experts_torch(ups, downs, weights.is_gated, rows, routing, weights.swiglu, weights.uses_gelu)


@triton.jit(do_not_specialize=["num_rows"])
def _grouped_gemm_weight_only(
    inputs: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    output_scales: tl.tensor,
    routing: Routing,
    out: tl.tensor,
    num_rows: tl.tensor,
    biases: tl.tensor,
    LIMIT: tl.constexpr,
    GELU: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    IS_FIRST: tl.constexpr,
    GATED: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    ENCODING: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE_BITS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The first GEMM reads rows and applies the activation. The second reads pairs and applies the router's weights."""
    OUTPUTS: tl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    ROW_WORDS: tl.constexpr = words_in_row(WIDTH, ENCODING)
    DTYPE: tl.constexpr = inputs.dtype.element_ty
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[:, None]
    # Out-of-range columns repeat the last one, so the loads need no mask.
    own = tl.minimum(columns, OUTPUTS - 1)
    pdl.wait_and_launch_next()
    tiles = count_tiles(routing, EXPERTS, BLOCK_PAIRS)
    for tile in range(tl.program_id(1), tl.sum(tiles, 0), tl.num_programs(1)):
        expert, pairs, is_pair = find_tile(routing, num_rows, tiles, tile, BLOCK_PAIRS)
        pairs, is_pair, first = pairs[None, :], is_pair[None, :], expert.to(tl.int64) * COLUMNS
        rows = inputs + (pairs // TOP_K if IS_FIRST else pairs) * INPUT_STRIDE
        lines = words + (first + own) * ROW_WORDS
        own_scales = scales + first * scale_words_in_row(WIDTH, GROUP_SIZE, SCALE_BITS) + own
        total = tl.zeros([BLOCK_COLUMNS, BLOCK_PAIRS], tl.float32)
        up = tl.zeros([BLOCK_COLUMNS, BLOCK_PAIRS], tl.float32)
        for chunk in tl.range((WIDTH + _CHUNK - 1) // _CHUNK, num_stages=STAGES):
            x = load_inputs(rows, chunk, is_pair, WIDTH)
            weights = load_chunk(lines, own_scales, chunk, COLUMNS, DTYPE, ENCODING, GROUP_SIZE, SCALE_BITS)
            total = tl.dot(weights, x, total)
            if GATED:
                up_lines, up_scales = lines + OUTPUTS * ROW_WORDS, own_scales + OUTPUTS
                weights = load_chunk(up_lines, up_scales, chunk, COLUMNS, DTYPE, ENCODING, GROUP_SIZE, SCALE_BITS)
                up = tl.dot(weights, x, up)
        if output_scales is not None:
            total *= tl.load(output_scales + first + own)
            if GATED:
                up *= tl.load(output_scales + first + OUTPUTS + own)
        total = finish_tile(
            total, up, routing.weights + pairs, biases, first + own, OUTPUTS, IS_FIRST, GATED, LIMIT, GELU
        )
        tl.store(out + pairs * OUTPUTS + columns, total.to(DTYPE), mask=is_pair & (columns < OUTPUTS))


def choose_tiling(pairs_per_expert: float) -> Tiling:
    """Tilings do not change the result's bits."""
    return next(each for limit, each in _TILINGS.items() if pairs_per_expert <= limit)


def weight_only_experts_triton(
    weights: ExpertWeights, num_experts: int, rows: Tensor, routing: Routing, tiling: Tiling | None = None
) -> Tensor:
    """`num_experts` counts those of all ranks."""
    x, num_pairs = rows, routing.weights.numel()
    for stack, is_first in zip(weights[:2], (True, False), strict=True):
        assert isinstance(stack, WeightOnlyMatrix)
        is_gated = is_first and weights.is_gated
        out = rows.new_empty(num_pairs, stack.shape[1] // (1 + is_gated))
        own = fitted(tiling or choose_tiling(num_pairs / num_experts), stack, 1 + is_gated)
        grid = triton.cdiv(out.shape[1], own.columns), expected_tiles(routing, num_experts, own.rows)
        _grouped_gemm_weight_only[grid](
            x,
            stack.words,
            stack.scales,
            stack.output_scales,
            routing,
            out,
            len(rows),
            *weights.epilogue_arguments(is_first),
            EXPERTS=len(routing.counts),
            TOP_K=routing.weights.shape[1],
            INPUT_STRIDE=x.stride(0),
            IS_FIRST=is_first,
            GATED=is_gated,
            **stack.layout,
            BLOCK_PAIRS=own.rows,
            BLOCK_COLUMNS=own.columns,
            STAGES=own.stages,
            num_warps=own.warps,
            launch_pdl=pdl.has_pdl(out.device),
        )
        x = out
    return x.view(*routing.weights.shape, -1)

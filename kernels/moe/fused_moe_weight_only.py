"""The fused MoE with packed weights and 16-bit activations. A pair has the same bits in any batch."""

import math

import triton
import triton.language as tl
from torch import Tensor

from .. import pdl
from ..linear.weight_only.chunks import count_chunks, scale_words_in_chunk, words_in_chunk
from ..linear.weight_only.gemm import Tiling, fitted, staged_product
from ..linear.weight_only.layer import WeightOnlyLinear
from ..linear.weight_only.matrix import WeightOnlyMatrix
from .epilogue import finish_tile
from .fused_moe import ExpertWeights, experts_torch
from .routing import Routing
from .tiles import count_tiles, expected_tiles, find_tile

# By the most pairs that an expert has on average. Tuned on Hopper.
_TILINGS = {
    4.5: Tiling(8, 64, 4, 5),
    9: Tiling(16, 64, 4, 4),
    24: Tiling(32, 64, 4, 4),
    96: Tiling(64, 128, 4, 3),
    384: Tiling(128, 128, 8, 4),
    math.inf: Tiling(256, 128, 8, 3),
}


def weight_only_experts_torch(weights: ExpertWeights, rows: Tensor, routing: Routing) -> Tensor:
    assert isinstance(weights.up, WeightOnlyMatrix) and isinstance(weights.down, WeightOnlyMatrix)
    ups, downs = ([*map(WeightOnlyLinear, stack.experts())] for stack in (weights.up, weights.down))
    return experts_torch(ups, downs, weights.is_gated, rows, routing, weights.swiglu, weights.uses_gelu)


@triton.jit
def _gate_and_up(total: tl.tensor) -> tl.tuple:
    OUTPUTS: tl.constexpr = total.shape[0] // 2
    both = total.reshape(OUTPUTS // 8, 2, 8, total.shape[1]).permute(0, 2, 3, 1)
    return both.reshape(OUTPUTS, total.shape[1], 2).split()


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
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """The first GEMM reads rows and applies the activation. The second reads pairs and applies the router's weights."""
    OUTPUTS: tl.constexpr = LAYOUT.columns // 2 if GATED else LAYOUT.columns
    CHUNKS: tl.constexpr = count_chunks(LAYOUT)
    BLOCK_OUTPUTS: tl.constexpr = BLOCK_COLUMNS // 2 if GATED else BLOCK_COLUMNS
    places = tl.arange(0, BLOCK_COLUMNS)[:, None]
    # A thread holds columns that are 8 apart, so an output's gate and up take such places.
    is_up, places = (places // 8 % 2, places // 16 * 8 + places % 8) if GATED else (0, places)
    # Out-of-range outputs repeat the last one, so the loads need no mask.
    own = tl.minimum(tl.program_id(0) * BLOCK_OUTPUTS + places, OUTPUTS - 1) + is_up * OUTPUTS
    outputs = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[:, None]
    pdl.wait_and_launch_next()
    tiles = count_tiles(routing, EXPERTS, BLOCK_PAIRS)
    for tile in range(tl.program_id(1), tl.sum(tiles, 0), tl.num_programs(1)):
        expert, pairs, is_pair = find_tile(routing, num_rows, tiles, tile, BLOCK_PAIRS)
        pairs, is_pair, first = pairs[None, :], is_pair[None, :], expert.to(tl.int64) * LAYOUT.columns
        rows = pairs // TOP_K if IS_FIRST else pairs
        own_words = words + first * (CHUNKS * words_in_chunk(LAYOUT))
        own_scales = scales + first * (CHUNKS * scale_words_in_chunk(LAYOUT))
        total = staged_product(
            inputs + rows * INPUT_STRIDE, is_pair, own_words, own_scales, own, 0, CHUNKS, STAGES, LAYOUT
        )
        if output_scales is not None:
            total *= tl.load(output_scales + first + own)
        total, up = _gate_and_up(total) if GATED else (total, total)
        numbers = first + tl.minimum(outputs, OUTPUTS - 1)
        total = finish_tile(total, up, routing.weights + pairs, biases, numbers, OUTPUTS, IS_FIRST, GATED, LIMIT, GELU)
        tl.store(out + pairs * OUTPUTS + outputs, total.to(out.dtype.element_ty), mask=is_pair & (outputs < OUTPUTS))


def choose_tiling(pairs_per_expert: float) -> Tiling:
    """Tilings do not change the result's bits."""
    return next(each for limit, each in _TILINGS.items() if pairs_per_expert <= limit)


def _gemm(
    weights: ExpertWeights, num_experts: int, x: Tensor, routing: Routing, is_first: bool, tiling: Tiling
) -> Tensor:
    stack, is_gated = weights.up if is_first else weights.down, is_first and weights.is_gated
    assert isinstance(stack, WeightOnlyMatrix)
    out, tiling = x.new_empty(routing.weights.numel(), stack.shape[1] // (1 + is_gated)), fitted(tiling, stack)
    grid = triton.cdiv(stack.shape[1], tiling.columns), expected_tiles(routing, num_experts, tiling.rows)
    _grouped_gemm_weight_only[grid](
        x,
        stack.words,
        stack.scales,
        stack.output_scales,
        routing,
        out,
        len(routing.weights),
        *weights.epilogue_arguments(is_first),
        EXPERTS=len(routing.counts),
        TOP_K=routing.weights.shape[1],
        INPUT_STRIDE=x.stride(0),
        IS_FIRST=is_first,
        GATED=is_gated,
        BLOCK_PAIRS=tiling.rows,
        BLOCK_COLUMNS=tiling.columns,
        STAGES=tiling.stages,
        LAYOUT=stack.layout,
        num_warps=tiling.warps,
        launch_pdl=pdl.has_pdl(out.device),
    )
    return out


def weight_only_experts_triton(
    weights: ExpertWeights, num_experts: int, rows: Tensor, routing: Routing, tiling: Tiling | None = None
) -> Tensor:
    """`num_experts` counts those of all ranks."""
    tiling = tiling or choose_tiling(routing.weights.numel() / num_experts)
    inner = _gemm(weights, num_experts, rows, routing, True, tiling)
    return _gemm(weights, num_experts, inner, routing, False, tiling).view(*routing.weights.shape, -1)

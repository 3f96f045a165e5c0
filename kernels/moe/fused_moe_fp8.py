"""The fused MoE with FP8 GEMMs. Its rows come quantized, so that they can cross between ranks in FP8."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import pdl
from ..activation import gate_sigmoid
from ..linear.fp8_gemm import Fp8Blocks, quantize_groups, quantized_matmul_torch, scale_offsets, scaled_gemm_tile
from ..linear.fp8_layer import Fp8Linear
from ..linear.fp8_matrix import FP8, GROUP, Fp8Matrix, layout_of
from ..linear.matrix import Matrix
from .fused_moe import ExpertWeights, ListedExperts, experts_torch
from .routing import Routing
from .tiles import count_tiles, expected_tiles, find_tile

_GROUP = tl.constexpr(GROUP)
_ACTIVATION_PAIRS = 8


class Fp8Experts(ListedExperts):
    """The torch twin."""

    def __init__(self, weights: ExpertWeights, dtype: torch.dtype, is_invariant: bool = False) -> None:
        assert isinstance(weights.up, Fp8Matrix) and isinstance(weights.down, Fp8Matrix)
        self._is_gated, self._uses_gelu, self._dtype = weights.is_gated, weights.uses_gelu, dtype
        self._ups = [partial(self._up, each) for each in weights.up.experts()]
        self._downs = [Fp8Linear(each, None, is_invariant) for each in weights.down.experts()]

    def _up(self, matrix: Fp8Matrix, x: Tensor) -> Tensor:
        return quantized_matmul_torch(x, matrix).to(self._dtype)

    def __call__(self, rows: Fp8Matrix, routing: Routing) -> Tensor:
        hidden = rows.dequantized(torch.float32)
        return experts_torch(self._ups, self._downs, self._is_gated, hidden, routing, uses_gelu=self._uses_gelu)


@triton.jit(do_not_specialize=["num_rows", "group_stride"])
def _grouped_gemm_fp8(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    matrices: tl.tensor,
    matrix_scales: tl.tensor,
    routing: Routing,
    out: tl.tensor,
    num_rows: tl.tensor,
    group_stride: tl.tensor,
    INPUT_STRIDE: tl.constexpr,
    INPUT_SCALES_STRIDE: tl.constexpr,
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
    first_column = tl.program_id(0) * BLOCK_COLUMNS
    columns = first_column + tl.arange(0, BLOCK_COLUMNS)
    weight_rows = tl.minimum(columns, COLUMNS - 1)
    own_scales = matrix_scales + scale_offsets(first_column, weight_rows, COLUMNS_PER_SCALE, BLOCK_COLUMNS)
    pdl.wait_and_launch_next()
    tiles = count_tiles(routing, EXPERTS, BLOCK_PAIRS)
    for tile in range(tl.program_id(1), tl.sum(tiles, 0), tl.num_programs(1)):
        expert, pairs, is_pair = find_tile(routing, num_rows, tiles, tile, BLOCK_PAIRS)
        input_rows = pairs // TOP_K if IS_FIRST else pairs
        total = scaled_gemm_tile(
            matrices + (expert.to(tl.int64) * COLUMNS + weight_rows) * WIDTH,
            own_scales + expert * SCALES_PER_EXPERT,
            inputs + input_rows * INPUT_STRIDE,
            input_scales + input_rows * INPUT_SCALES_STRIDE,
            group_stride,
            WIDTH,
            SCALES_STRIDE,
            STAGES,
            UNROLL,
        )
        if not IS_FIRST:
            total *= tl.load(routing.weights + pairs)[:, None]
        is_real = is_pair[:, None] & (columns < COLUMNS)[None, :]
        tl.store(out + pairs[:, None] * COLUMNS + columns[None, :], total.to(out.dtype.element_ty), mask=is_real)


@triton.jit(do_not_specialize=["num_rows"])
def _activate_and_quantize(
    inner: tl.tensor,
    routing: Routing,
    values: tl.tensor,
    scales: tl.tensor,
    num_rows: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    """`activate` and then `quantize_rows`, for the listed pairs only. A pair's scales lie together."""
    pdl.wait_and_launch_next()
    group, tiles = tl.program_id(0), count_tiles(routing, EXPERTS, BLOCK_PAIRS)
    dims = group * _GROUP + tl.arange(0, _GROUP)[None, :]
    for tile in range(tl.program_id(1), tl.sum(tiles, 0), tl.num_programs(1)):
        _, pairs, is_pair = find_tile(routing, num_rows, tiles, tile, BLOCK_PAIRS)
        is_real = is_pair[:, None] & (dims < WIDTH)
        lines = inner + pairs[:, None] * (2 * WIDTH if GATED else WIDTH) + dims
        x = tl.load(lines, mask=is_real, other=0.0).to(tl.float32)
        if GATED:
            x = x * gate_sigmoid(x, GELU) * tl.load(lines + WIDTH, mask=is_real, other=0.0).to(tl.float32)
        else:
            x = tl.where(x < 0, 0.0, x * x)
        quantized, scale = quantize_groups(x.to(inner.dtype.element_ty).to(tl.float32))
        tl.store(values + pairs[:, None] * WIDTH + dims, quantized, mask=is_real)
        tl.store(scales + pairs * tl.num_programs(0) + group, scale, mask=is_pair)


def _choose_blocks(pairs_per_expert: float, is_first: bool) -> Fp8Blocks:
    """Tuned on Hopper. Block sizes do not change the result's bits."""
    if pairs_per_expert > 96:
        return Fp8Blocks(rows=128, columns=128, stages=4, warps=8)
    if pairs_per_expert > 32:
        return Fp8Blocks(rows=64, columns=128, stages=3 if is_first else 4)
    if pairs_per_expert > 6:
        return Fp8Blocks(rows=32, columns=128, stages=4)
    return Fp8Blocks(rows=16, columns=128, stages=4)


def _gemm(rows: Fp8Matrix, matrices: Matrix, routing: Routing, num_experts: int, out: Tensor, is_first: bool) -> Tensor:
    assert isinstance(matrices, Fp8Matrix)
    num_pairs, columns = routing.weights.numel(), matrices.values.shape[1]
    blocks = _choose_blocks(num_pairs / num_experts, is_first)
    _grouped_gemm_fp8[(triton.cdiv(columns, blocks.columns), expected_tiles(routing, num_experts, blocks.rows))](
        rows.values,
        rows.scales,
        matrices.values,
        matrices.scales,
        routing,
        out,
        num_rows=len(routing.weights),
        group_stride=rows.scales.stride(0),
        INPUT_STRIDE=rows.values.stride(0),
        INPUT_SCALES_STRIDE=rows.scales.stride(1),
        EXPERTS=len(routing.counts),
        TOP_K=routing.weights.shape[1],
        IS_FIRST=is_first,
        SCALES_PER_EXPERT=matrices.scales.stride(0),
        **layout_of(matrices),
        BLOCK_PAIRS=blocks.rows,
        BLOCK_COLUMNS=blocks.columns,
        STAGES=blocks.stages,
        UNROLL=blocks.unroll,
        num_warps=blocks.warps,
        launch_pdl=pdl.has_pdl(out.device),
    )
    return out[: num_pairs * columns].view(num_pairs, columns)


def _activate(inner: Tensor, routing: Routing, num_experts: int, weights: ExpertWeights) -> Fp8Matrix:
    num_pairs, width = len(inner), weights.down.shape[2]
    values = inner.new_empty(num_pairs, width, dtype=FP8)
    scales = inner.new_empty(num_pairs, triton.cdiv(width, GROUP), dtype=torch.float32)
    grid = (scales.shape[1], expected_tiles(routing, num_experts, _ACTIVATION_PAIRS))
    _activate_and_quantize[grid](
        inner,
        routing,
        values,
        scales,
        num_rows=len(routing.weights),
        EXPERTS=len(routing.counts),
        WIDTH=width,
        GATED=weights.is_gated,
        GELU=weights.uses_gelu,
        BLOCK_PAIRS=_ACTIVATION_PAIRS,
        num_warps=2,
        launch_pdl=pdl.has_pdl(inner.device),
    )
    return Fp8Matrix(values, scales.T)


def fused_experts_fp8_triton(
    weights: ExpertWeights, num_experts: int, dtype: torch.dtype, rows: Fp8Matrix, routing: Routing
) -> Tensor:
    """`num_experts` counts those of all ranks. `dtype` is that of the activations."""
    # The first GEMM's output is dead before the second begins, so they share their memory.
    out = rows.values.new_empty(routing.weights.numel() * max(weights.up.shape[1:]), dtype=dtype)
    inner = _gemm(rows, weights.up, routing, num_experts, out, is_first=True)
    activated = _activate(inner, routing, num_experts, weights)
    return _gemm(activated, weights.down, routing, num_experts, out, is_first=False).view(*routing.weights.shape, -1)

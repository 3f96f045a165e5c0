"""The fused MoE: all experts' MLPs as two grouped GEMMs. Only the routed experts' weights are read."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..activation import activate
from ..linear.batch_invariant import invariant_sum_torch, invariant_sum_triton
from ..linear.fp8_matrix import Fp8Matrix, Matrix
from ..linear.layer import make_linear
from .routing import Routing


class ExpertWeights(NamedTuple):
    up: Matrix  # [experts, width, hidden], or with 2 * width for gate and up
    down: Matrix  # [experts, hidden, width]

    @property
    def is_gated(self) -> bool:
        up, down = (each.values if isinstance(each, Fp8Matrix) else each for each in self)
        return up.shape[1] > down.shape[2]


def _each_expert(stack: Matrix) -> list[Matrix]:
    return list(map(Fp8Matrix, stack.values, stack.scales) if isinstance(stack, Fp8Matrix) else stack)


class PackedExperts:
    """The torch twin. It keeps each expert's weights in the CPU's fastest layout."""

    def __init__(self, weights: ExpertWeights, is_invariant: bool = False) -> None:
        pairs, self._is_gated = zip(*map(_each_expert, weights), strict=True), weights.is_gated
        self._experts = [[make_linear(each, None, is_invariant) for each in pair] for pair in pairs]

    def __call__(self, hidden: Tensor, routing: Routing) -> Tensor:
        rows, top_k = routing.weights.shape
        parts = hidden.new_zeros(rows * top_k, hidden.shape[1])
        for (up, down), count, listed in zip(self._experts, routing.counts.tolist(), routing.pairs, strict=True):
            if count:
                pairs = listed[:count]
                parts[pairs] = down(activate(up(hidden[pairs // top_k]), self._is_gated))
        return invariant_sum_torch(parts.view(rows, top_k, -1) * routing.weights[..., None]).to(hidden.dtype)


def max_tiles(routing: Routing, tile_pairs: int) -> int:
    """An upper bound on the tiles for any routing, which sizes the grid. A tile is some pairs of one expert."""
    return min(routing.weights.numel(), len(routing.counts) + routing.weights.numel() // tile_pairs)


@triton.jit
def find_tile(routing: Routing, EXPERTS: tl.constexpr, BLOCK_PAIRS: tl.constexpr) -> tl.tuple:
    """This program's expert, and its offsets in that expert's list. A spare program gets an expert past the last."""
    tile = tl.program_id(1)
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    tiles = tl.cdiv(tl.load(routing.counts + experts, mask=experts < EXPERTS, other=0), BLOCK_PAIRS)
    is_before = tl.cumsum(tiles, 0) <= tile
    places = (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS)
    return tl.sum(is_before.to(tl.int32), 0), places


@triton.jit(do_not_specialize=["num_rows"])
def _grouped_gemm(
    inputs: tl.tensor,
    matrices: tl.tensor,
    routing: Routing,
    out: tl.tensor,
    num_rows: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    IS_FIRST: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """The first GEMM reads rows and applies the activation. The second reads pairs and applies the router's weights."""
    expert, places = find_tile(routing, EXPERTS, BLOCK_PAIRS)
    if expert >= EXPERTS:
        return
    count = tl.load(routing.counts + expert)
    # Out-of-range rows and columns repeat the last one, so the loads need no mask.
    pairs = tl.load(routing.pairs + expert * num_rows + tl.minimum(places, count - 1)).to(tl.int64)
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    dims = tl.arange(0, BLOCK_WIDTH)
    lines = inputs + (pairs // TOP_K if IS_FIRST else pairs)[:, None] * WIDTH + dims[None, :]
    first_column = expert.to(tl.int64) * (2 * COLUMNS if GATED else COLUMNS)
    matrix = matrices + (first_column + tl.minimum(columns, COLUMNS - 1))[None, :] * WIDTH + dims[:, None]

    total = tl.zeros([BLOCK_PAIRS, BLOCK_COLUMNS], tl.float32)
    up = tl.zeros([BLOCK_PAIRS, BLOCK_COLUMNS], tl.float32)
    for start in range(0, WIDTH, BLOCK_WIDTH):
        inside = (start + dims < WIDTH) | (WIDTH % BLOCK_WIDTH == 0)
        x = tl.load(lines + start, mask=inside[None, :], other=0.0)
        total = tl.dot(x, tl.load(matrix + start, mask=inside[:, None], other=0.0), total, input_precision="ieee")
        if GATED:
            up_weights = tl.load(matrix + COLUMNS * WIDTH + start, mask=inside[:, None], other=0.0)
            up = tl.dot(x, up_weights, up, input_precision="ieee")
    if GATED:
        total *= tl.sigmoid(total) * up
    elif IS_FIRST:
        total = tl.where(total < 0, 0.0, total * total)
    else:
        total *= tl.load(routing.weights + pairs)[:, None]
    is_real = (places < count)[:, None] & (columns < COLUMNS)[None, :]
    tl.store(out + pairs[:, None] * COLUMNS + columns[None, :], total.to(out.dtype.element_ty), mask=is_real)


def _choose_blocks(num_pairs: int, num_experts: int, dtype: torch.dtype) -> tuple[int, int, int]:
    """A program's block sizes: pairs, columns and width (M, N and K)."""
    if dtype == torch.float32:
        return 16, 32, 32
    if num_pairs > 16 * num_experts:
        return 64, 128, 64
    # With few pairs, narrow blocks make enough programs to fill the GPU.
    return (16, 32, 128) if num_pairs <= 32 else (16, 64, 64)


def fused_experts_triton(weights: ExpertWeights, hidden: Tensor, routing: Routing, is_partial: bool = False) -> Tensor:
    """`is_partial` says that some pairs go to no local expert, and contribute zero."""
    (rows, top_k), num_experts = routing.weights.shape, len(routing.counts)
    num_pairs = rows * top_k
    block_pairs, block_columns, block_width = _choose_blocks(num_pairs, num_experts, hidden.dtype)
    x = hidden
    for matrices, is_first in zip(weights, (True, False), strict=True):
        assert isinstance(matrices, Tensor)
        is_gated = is_first and weights.is_gated
        columns, width = matrices.shape[1] // (2 if is_gated else 1), matrices.shape[2]
        out = (hidden.new_zeros if is_partial and not is_first else hidden.new_empty)(num_pairs, columns)
        _grouped_gemm[(triton.cdiv(columns, block_columns), max_tiles(routing, block_pairs))](
            x,
            matrices,
            routing,
            out,
            rows,
            EXPERTS=num_experts,
            TOP_K=top_k,
            WIDTH=width,
            COLUMNS=columns,
            IS_FIRST=is_first,
            GATED=is_gated,
            BLOCK_PAIRS=block_pairs,
            BLOCK_COLUMNS=block_columns,
            BLOCK_WIDTH=block_width,
            num_stages=4,
            num_warps=4 if block_pairs < 64 else 8,
        )
        x = out
    return invariant_sum_triton(x.view(rows, top_k, -1))

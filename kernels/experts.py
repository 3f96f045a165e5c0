"""The feed-forward blocks of all experts, in two launches. Only the chosen experts' weights are read."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .activation import activate
from .fp8_matrix import Fp8Matrix, Matrix
from .linear import product_of
from .ordered import ordered_sum_torch, ordered_sum_triton
from .routing import Routes


class ExpertWeights(NamedTuple):
    up: Matrix  # [experts, width, hidden]; or twice the width, with a gate first
    down: Matrix  # [experts, hidden, width]

    @property
    def is_gated(self) -> bool:
        up, down = (each.values if isinstance(each, Fp8Matrix) else each for each in self)
        return up.shape[1] > down.shape[2]


def _each_expert(stack: Matrix) -> list[Matrix]:
    return list(map(Fp8Matrix, stack.values, stack.scales) if isinstance(stack, Fp8Matrix) else stack)


class PackedExperts:
    """The torch twin. It keeps each expert's matrices as a CPU multiplies them fastest."""

    def __init__(self, weights: ExpertWeights, is_invariant: bool = False) -> None:
        pairs, self._is_gated = zip(*map(_each_expert, weights), strict=True), weights.is_gated
        self._experts = [[product_of(each, None, is_invariant) for each in pair] for pair in pairs]

    def __call__(self, hidden: Tensor, routes: Routes) -> Tensor:
        rows, per_row = routes.weights.shape
        parts = hidden.new_zeros(rows * per_row, hidden.shape[1])
        for (up, down), count, listed in zip(self._experts, routes.counts.tolist(), routes.pairs, strict=True):
            if count:
                pairs = listed[:count]
                parts[pairs] = down(activate(up(hidden[pairs // per_row]), self._is_gated))
        return ordered_sum_torch(parts.view(rows, per_row, -1) * routes.weights[..., None]).to(hidden.dtype)


def most_tiles(routes: Routes, tile_pairs: int) -> int:
    """A tile is some pairs of one expert. A grid's second axis has the most tiles that there could be."""
    return min(routes.weights.numel(), len(routes.counts) + routes.weights.numel() // tile_pairs)


@triton.jit
def find_tile(routes: Routes, EXPERTS: tl.constexpr, BLOCK_PAIRS: tl.constexpr) -> tl.tuple:
    """This program's expert, which for a spare one is beyond the last, and its places in that expert's list."""
    tile = tl.program_id(1)
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    tiles = tl.cdiv(tl.load(routes.counts + experts, mask=experts < EXPERTS, other=0), BLOCK_PAIRS)
    is_before = tl.cumsum(tiles, 0) <= tile
    places = (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS)
    return tl.sum(is_before.to(tl.int32), 0), places


@triton.jit(do_not_specialize=["num_rows"])
def _expert_product(
    inputs: tl.tensor,
    matrices: tl.tensor,
    routes: Routes,
    out: tl.tensor,
    num_rows: tl.tensor,
    EXPERTS: tl.constexpr,
    PER_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    IS_FIRST: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """The first product takes rows, and ends in the activation. The second takes pairs, and weights them."""
    expert, places = find_tile(routes, EXPERTS, BLOCK_PAIRS)
    if expert >= EXPERTS:
        return
    count = tl.load(routes.counts + expert)
    # Spare lines and columns repeat the last, which spares their loads a mask.
    pairs = tl.load(routes.pairs + expert * num_rows + tl.minimum(places, count - 1)).to(tl.int64)
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    dims = tl.arange(0, BLOCK_WIDTH)
    lines = inputs + (pairs // PER_ROW if IS_FIRST else pairs)[:, None] * WIDTH + dims[None, :]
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
        total *= tl.load(routes.weights + pairs)[:, None]
    is_real = (places < count)[:, None] & (columns < COLUMNS)[None, :]
    tl.store(out + pairs[:, None] * COLUMNS + columns[None, :], total.to(out.dtype.element_ty), mask=is_real)


def _choose_blocks(num_pairs: int, num_experts: int, dtype: torch.dtype) -> tuple[int, int, int]:
    """Pairs, columns and width of a program's block."""
    if dtype == torch.float32:
        return 16, 32, 32
    if num_pairs > 16 * num_experts:
        return 64, 128, 64
    # With few pairs, narrow blocks make enough programs to fill the GPU.
    return (16, 32, 128) if num_pairs <= 32 else (16, 64, 64)


def mix_experts_triton(weights: ExpertWeights, hidden: Tensor, routes: Routes, is_partial: bool = False) -> Tensor:
    """`is_partial` says that some pairs are in no list, and add nothing."""
    (rows, per_row), num_experts = routes.weights.shape, len(routes.counts)
    num_pairs = rows * per_row
    blocks = _choose_blocks(num_pairs, num_experts, hidden.dtype)
    x = hidden
    for matrices, is_first in zip(weights, (True, False), strict=True):
        assert isinstance(matrices, Tensor)
        is_gated = is_first and weights.is_gated
        columns, width = matrices.shape[1] // (1 + is_gated), matrices.shape[2]
        out = (hidden.new_zeros if is_partial and not is_first else hidden.new_empty)(num_pairs, columns)
        sizes = (num_experts, per_row, width, columns)
        _expert_product[(triton.cdiv(columns, blocks[1]), most_tiles(routes, blocks[0]))](
            x,
            matrices,
            routes,
            out,
            rows,
            *sizes,
            is_first,
            is_gated,
            *blocks,
            num_stages=4,
            num_warps=4 if blocks[0] < 64 else 8,
        )
        x = out
    return ordered_sum_triton(x.view(rows, per_row, -1))

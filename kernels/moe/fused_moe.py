"""The fused MoE: all experts' MLPs as two grouped GEMMs. Only the routed experts' weights are read."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import pdl
from ..activation import activate
from ..linear.batch_invariant import Blocks, fitted
from ..linear.layer import Linear
from ..linear.matrix import Matrix
from .epilogue import BiasedSwiGLU, finish_tile
from .routing import Routing
from .tiles import count_tiles, expected_tiles, find_tile

# By the most pairs that an expert has on average: for the first GEMM, and for the second.
_BLOCKS = {
    9: (Blocks(16, 32, 256, 4, 3), Blocks(16, 128, 64, 4, 3)),
    24: (Blocks(32, 64, 128, 4, 3), Blocks(32, 128, 128, 4, 3)),
    52: (Blocks(64, 128, 64, 8, 4), Blocks(64, 128, 64, 4, 3)),
    math.inf: (Blocks(128, 128, 64, 8, 4), Blocks(128, 256, 64, 8, 4)),
}


class ExpertWeights(NamedTuple):
    """Of a rank's local experts."""

    up: Matrix  # [experts, width, hidden], or with 2 * width for gate and up
    down: Matrix  # [experts, hidden, width]
    swiglu: BiasedSwiGLU | None = None
    uses_gelu: bool = False  # a gate has tanh-GELU, and not SiLU

    @property
    def is_gated(self) -> bool:
        return self.up.shape[1] > self.down.shape[2]

    def epilogue_arguments(self, is_first: bool) -> tuple[Tensor | None, float | None, bool]:
        """`finish_tile`'s biases, LIMIT and GELU."""
        if self.swiglu is None:
            return None, None, is_first and self.uses_gelu
        return (self.swiglu.up_biases, self.swiglu.limit, False) if is_first else (self.swiglu.down_biases, None, False)


_Layers = Sequence[Callable[[Tensor], Tensor]]


def experts_torch(
    ups: _Layers,
    downs: _Layers,
    is_gated: bool,
    hidden: Tensor,
    routing: Routing,
    swiglu: BiasedSwiGLU | None = None,
    uses_gelu: bool = False,
) -> Tensor:
    """Each pair's weighted output, [rows, top_k, hidden]. Only the local experts' pairs are written."""
    top_k = routing.weights.shape[1]
    out = hidden.new_empty(len(hidden) * top_k, hidden.shape[1], dtype=torch.float32)
    for expert, (up, down, count) in enumerate(zip(ups, downs, routing.counts.tolist(), strict=True)):
        if count:
            pairs = routing.pairs[expert, :count]
            inner = up(hidden[pairs // top_k])
            if swiglu:
                result = down(swiglu.activate(inner, expert)) + swiglu.down_biases[expert]
            else:
                result = down(activate(inner, is_gated, uses_gelu))
            out[pairs] = result * routing.weights.flatten()[pairs, None]
    return out.view(len(hidden), top_k, -1)


class ListedExperts:
    """A torch twin that has each expert as layers of its own."""

    _ups: list[Any]
    _downs: list[Any]

    def put(self, index: int, other: "ListedExperts") -> None:
        """`other` has one expert."""
        [self._ups[index]], [self._downs[index]] = other._ups, other._downs


class PackedExperts(ListedExperts):
    """The torch twin. It keeps each expert's weights in the CPU's fastest layout."""

    def __init__(self, weights: ExpertWeights, is_invariant: bool = False) -> None:
        assert isinstance(weights.up, Tensor) and isinstance(weights.down, Tensor)
        self._is_gated, self._swiglu, self._uses_gelu = weights.is_gated, weights.swiglu, weights.uses_gelu
        self._ups = [Linear(each, None, is_invariant) for each in weights.up]
        self._downs = [Linear(each, None, is_invariant) for each in weights.down]

    def __call__(self, rows: Tensor, routing: Routing) -> Tensor:
        return experts_torch(self._ups, self._downs, self._is_gated, rows, routing, self._swiglu, self._uses_gelu)


@triton.jit(do_not_specialize=["num_rows"])
def _grouped_gemm(
    inputs: tl.tensor,
    matrices: tl.tensor,
    routing: Routing,
    out: tl.tensor,
    num_rows: tl.tensor,
    biases: tl.tensor,
    LIMIT: tl.constexpr,
    GELU: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    IS_FIRST: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """The first GEMM reads rows and applies the activation. The second reads pairs and applies the router's weights."""
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    dims = tl.arange(0, BLOCK_WIDTH)
    pdl.wait_and_launch_next()
    tiles = count_tiles(routing, EXPERTS, BLOCK_PAIRS)
    for tile in range(tl.program_id(1), tl.sum(tiles, 0), tl.num_programs(1)):
        expert, pairs, is_pair = find_tile(routing, num_rows, tiles, tile, BLOCK_PAIRS)
        lines = inputs + (pairs // TOP_K if IS_FIRST else pairs)[:, None] * INPUT_STRIDE + dims[None, :]
        first_column = expert.to(tl.int64) * (2 * COLUMNS if GATED else COLUMNS)
        # Out-of-range columns repeat the last one, so the loads need no mask.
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
        own = first_column + tl.minimum(columns, COLUMNS - 1)[None, :]
        total = finish_tile(
            total, up, routing.weights + pairs[:, None], biases, own, COLUMNS, IS_FIRST, GATED, LIMIT, GELU
        )
        is_real = is_pair[:, None] & (columns < COLUMNS)[None, :]
        tl.store(out + pairs[:, None] * COLUMNS + columns[None, :], total.to(out.dtype.element_ty), mask=is_real)


def _choose_blocks(pairs_per_expert: float, is_first: bool, dtype: torch.dtype) -> Blocks:
    """Tuned on Hopper. Block sizes do not change the result's bits."""
    if dtype == torch.float32:
        return Blocks(16, 32, 32, 4, 4)
    return next(both for limit, both in _BLOCKS.items() if pairs_per_expert <= limit)[not is_first]


def fused_experts_triton(weights: ExpertWeights, num_experts: int, rows: Tensor, routing: Routing) -> Tensor:
    """`num_experts` counts those of all ranks."""
    num_pairs, top_k = routing.weights.numel(), routing.weights.shape[1]
    x = rows
    for matrices, is_first in zip(weights[:2], (True, False), strict=True):
        assert isinstance(matrices, Tensor)
        is_gated = is_first and weights.is_gated
        columns, width = matrices.shape[1] // (2 if is_gated else 1), matrices.shape[2]
        out = rows.new_empty(num_pairs, columns)
        blocks = fitted(_choose_blocks(num_pairs / num_experts, is_first, rows.dtype), rows, 1 + is_gated)
        _grouped_gemm[(triton.cdiv(columns, blocks.columns), expected_tiles(routing, num_experts, blocks.rows))](
            x,
            matrices,
            routing,
            out,
            len(rows),
            *weights.epilogue_arguments(is_first),
            EXPERTS=len(routing.counts),
            TOP_K=top_k,
            WIDTH=width,
            INPUT_STRIDE=x.stride(0),
            COLUMNS=columns,
            IS_FIRST=is_first,
            GATED=is_gated,
            BLOCK_PAIRS=blocks.rows,
            BLOCK_COLUMNS=blocks.columns,
            BLOCK_WIDTH=blocks.width,
            num_stages=blocks.stages,
            num_warps=blocks.warps,
            launch_pdl=pdl.has_pdl(out.device),
        )
        x = out
    return x.view(len(rows), top_k, -1)

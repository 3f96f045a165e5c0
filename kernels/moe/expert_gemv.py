"""The fused MoE for so few rows that they seldom share an expert. Each pair is a matrix-vector product.

It needs no lists of pairs, and its second kernel also sums them. `PackedExperts` with `sum_pairs_torch` is its twin.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .. import pdl
from ..activation import gate_sigmoid
from ..linear.gemv import LANE, GemvBlocks, lane_sums, load_weights
from .fused_moe import ExpertWeights
from .routing import Routing


class SharedExpert(NamedTuple):
    """One with a routed expert's shapes. For a single row it is one more pair, which spares five kernels."""

    up: Tensor
    down: Tensor
    gate: Tensor | None  # [1, hidden]; its sigmoid scales the output


@triton.jit(do_not_specialize=["first_local"])
def _experts_up(
    x: tl.tensor,
    matrices: tl.tensor,
    shared: tl.tensor,
    shared_gate: tl.tensor,
    topk_ids: tl.tensor,
    out: tl.tensor,
    first_local: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = 2 if GATED else 1
    # The shared expert is pair -1. It needs no routing, so it loads its first weights before the wait.
    pair = tl.program_id(1) - (0 if shared is None else 1)
    matrix = matrices if shared is None else shared
    if pair >= 0:
        # In this order, so that the next kernel may read the routing before its own wait.
        pdl.wait()
        pdl.launch_next()
        expert = tl.load(topk_ids + pair) - first_local
        if (expert < 0) | (expert >= EXPERTS):
            return
        matrix = matrices + expert.to(tl.int64) * PARTS * COLUMNS * WIDTH
    # A column's gate and up rows are neighbours here.
    places, dims = tl.arange(0, PARTS * BLOCK_COLUMNS), tl.arange(0, BLOCK_WIDTH)[None, :]
    own = tl.minimum(tl.program_id(0) * BLOCK_COLUMNS + places // PARTS, COLUMNS - 1)
    lines, row = matrix + (places % PARTS * COLUMNS + own)[:, None] * WIDTH, x + tl.maximum(pair, 0) // TOP_K * WIDTH
    weights = load_weights(lines, dims, WIDTH)
    if pair < 0:
        pdl.wait()
        pdl.launch_next()
    total = lane_sums(weights, row, dims, WIDTH)
    for start in tl.static_range(BLOCK_WIDTH, WIDTH, BLOCK_WIDTH):
        total += lane_sums(load_weights(lines, start + dims, WIDTH), row, start + dims, WIDTH)
    result = tl.sum(total, 1)
    if GATED:
        gate, up = tl.split(result.reshape(BLOCK_COLUMNS, 2))
        result = gate * gate_sigmoid(gate, GELU) * up
    else:
        result = tl.where(result < 0, 0.0, result * result)
    if shared_gate is not None:  # noqa: SIM102
        if pair < 0:
            whole = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
            result *= tl.sigmoid(tl.sum(lane_sums(tl.load(shared_gate + whole, whole < WIDTH, 0.0), x, whole, WIDTH)))
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    tl.store(out + tl.program_id(1) * COLUMNS + columns, result.to(out.dtype.element_ty), mask=columns < COLUMNS)


@triton.jit(do_not_specialize=["first_local"])
def _experts_down(
    inner: tl.tensor,
    matrices: tl.tensor,
    shared: tl.tensor,
    topk_ids: tl.tensor,
    pair_weights: tl.tensor,
    out: tl.tensor,
    first_local: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    pdl.launch_next()
    first_pair, dims = tl.program_id(1) * TOP_K, tl.arange(0, BLOCK_WIDTH)[None, :]
    columns = tl.minimum(tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS), COLUMNS - 1)
    # From L2, since before the wait L1 could still hold an earlier layer's routing.
    # It is one load, since all programs queue for that line.
    choices = tl.arange(0, triton.next_power_of_2(TOP_K))
    experts = tl.load(topk_ids + first_pair + choices, choices < TOP_K, cache_modifier=".cg") - first_local
    loaded = ()
    if shared is not None:
        loaded += ((load_weights(shared + columns[:, None] * WIDTH, dims, WIDTH), dims),)  # type: ignore[assignment]
    for choice in tl.static_range(TOP_K):
        expert = tl.sum(tl.where(choices == choice, experts, 0), 0)
        # Another rank's expert reads nothing.
        own_dims = dims + tl.where((expert >= 0) & (expert < EXPERTS), 0, BLOCK_WIDTH)
        lines = matrices + (expert.to(tl.int64) * COLUMNS + columns)[:, None] * WIDTH
        loaded += ((load_weights(lines, own_dims, WIDTH), own_dims),)  # type: ignore[assignment]
    pdl.wait()
    total = tl.zeros([BLOCK_COLUMNS, BLOCK_WIDTH // LANE], tl.float32)
    for place in tl.static_range(len(loaded)):
        choice = place + TOP_K - len(loaded)
        share = tl.load(pair_weights + first_pair + choice, choice >= 0, 1.0)
        total += lane_sums(loaded[place][0], inner + (first_pair + place) * WIDTH, loaded[place][1], WIDTH) * share
    tl.store(out + tl.program_id(1) * COLUMNS + columns, tl.sum(total, 1).to(out.dtype.element_ty))


def max_gemv_rows(weights: ExpertWeights, top_k: int, num_experts: int) -> int:
    """The most rows for these kernels. The second holds a column of all of a row's experts in registers."""
    if not isinstance(weights.down, Tensor) or weights.down.itemsize != 2 or weights.swiglu:
        return 0
    fits = top_k * triton.next_power_of_2(weights.down.shape[2]) <= 32768
    return max(1, min(8, num_experts // (4 * top_k))) if fits else 0


def choose_blocks(width: int, is_first: bool) -> GemvBlocks:
    """Tuned on Hopper."""
    block_width = max(LANE.value, triton.next_power_of_2(width))
    if is_first:
        return GemvBlocks(2 if block_width <= 2048 else 1, min(2048, block_width), max(1, min(4, block_width // 256)))
    columns = 4 if block_width == 1024 else 2 if block_width <= 2048 else 1
    return GemvBlocks(columns, block_width, max(1, min(16, block_width // 256)))


def experts_gemv_triton(
    weights: ExpertWeights, hidden: Tensor, routing: Routing, local: range, shared: SharedExpert | None = None
) -> Tensor:
    """The sum of the `local` experts' weighted outputs, [rows, hidden]. Only a single row may have `shared`."""
    assert isinstance(weights.up, Tensor) and isinstance(weights.down, Tensor)
    (rows, top_k), (_, outer, width) = routing.weights.shape, weights.down.shape
    inner, out = hidden.new_empty(rows * top_k + bool(shared), width), hidden.new_empty(rows, outer)
    shared_up, shared_down, shared_gate = shared or (None, None, None)
    common = {"first_local": local.start, "EXPERTS": len(local), "TOP_K": top_k, "launch_pdl": pdl.has_pdl(out.device)}
    blocks = choose_blocks(outer, is_first=True)
    _experts_up[(triton.cdiv(width, blocks.columns), len(inner))](
        hidden,
        weights.up,
        shared_up,
        shared_gate,
        routing.topk_ids,
        inner,
        COLUMNS=width,
        WIDTH=outer,
        GATED=weights.is_gated,
        GELU=weights.uses_gelu,
        BLOCK_COLUMNS=blocks.columns,
        BLOCK_WIDTH=blocks.width,
        num_warps=blocks.warps,
        **common,
    )
    blocks = choose_blocks(width, is_first=False)
    _experts_down[(triton.cdiv(outer, blocks.columns), rows)](
        inner,
        weights.down,
        shared_down,
        routing.topk_ids,
        routing.weights,
        out,
        COLUMNS=outer,
        WIDTH=width,
        BLOCK_COLUMNS=blocks.columns,
        BLOCK_WIDTH=blocks.width,
        num_warps=blocks.warps,
        **common,
    )
    return out

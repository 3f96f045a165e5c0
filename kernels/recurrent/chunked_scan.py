"""The chunked form of `scan` for prefill, which uses matmuls over several positions. It rounds differently."""

import triton
import triton.language as tl

from ..attention.metadata import LayerState, StateRuns

UNIT_EPS = tl.constexpr(1e-6)
# Above it, softplus is the identity in float32.
_LINEAR_FROM = tl.constexpr(20.0)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.where(x > _LINEAR_FROM, x, tl.log(1 + tl.exp(x)))


@triton.jit
def _inverse(lower: tl.tensor) -> tl.tensor:
    """The inverse of I + `lower`, which is 16 x 16 and strictly triangular. At 32, float32 would lose its digits."""
    places = tl.arange(0, 16)
    inverse, power = tl.where(places[:, None] == places[None, :], 1.0, 0.0) - lower, -lower
    for _ in tl.static_range(3):
        power = tl.dot(power, power, input_precision="tf32x3")
        inverse = tl.dot(inverse, power, inverse, input_precision="tf32x3")
    return inverse


@triton.jit(do_not_specialize=["chunked_from"])
def scan_chunks(
    mixed: tl.tensor,
    decay_rates: tl.tensor,
    step_biases: tl.tensor,
    skips: tl.tensor,
    state: LayerState,
    runs: StateRuns,
    request_indices: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    chunked_from: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_DIM: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Advances a request's state from `base` to `next_base`, if they are at least `chunked_from` apart."""
    run, head = tl.program_id(2), tl.program_id(1)
    first, base, next_base = tl.load(runs.first_rows + run), tl.load(runs.bases + run), tl.load(runs.next_bases + run)
    if (tl.load(runs.lengths + run) == 0) | (next_base - base < chunked_from):
        return
    request_index, start = tl.load(request_indices + first).to(tl.int64), tl.load(positions + first)
    values, dims = tl.program_id(0) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES), tl.arange(0, BLOCK_KEYS)[None, :]
    inside = (values < VALUE_DIM)[:, None] & (dims < KEY_DIM)
    stored = state.matrices + ((request_index * HEADS + head) * VALUE_DIM + values[:, None]) * KEY_DIM + dims
    matrix = tl.load(stored, mask=inside & (base > 0), other=0.0)
    decay_rate, step_bias = tl.load(decay_rates + head), tl.load(step_biases + head)
    kept, row_of_0, places = (
        state.scan_inputs + request_index * KEPT * WIDTH,
        (first - start).to(tl.int64),
        tl.arange(0, CHUNK),
    )
    # Square matrices are [earlier position, later position].
    is_earlier = places[:, None] < places[None, :]
    for begin in range(base, next_base, CHUNK):
        position = begin + places
        is_real = position < next_base
        lines = tl.where(position < start, kept + position % KEPT * WIDTH, mixed + (row_of_0 + position) * WIDTH)
        pairs, has_dim = (
            lines[:, None] + head // (HEADS // GROUPS) * KEY_DIM + dims,
            is_real[:, None] & (dims < KEY_DIM),
        )
        q, k = tl.load(pairs, has_dim, 0.0), tl.load(pairs + GROUPS * KEY_DIM, has_dim, 0.0)
        rest, has_value = lines + 2 * GROUPS * KEY_DIM, (values < VALUE_DIM)[:, None] & is_real[None, :]
        v = tl.load(rest[None, :] + head * VALUE_DIM + values[:, None], has_value, 0.0).to(tl.float32)
        gates = rest + HEADS * VALUE_DIM + head
        size = tl.where(is_real, softplus(tl.load(gates, is_real, 0.0).to(tl.float32) + step_bias), 0.0)
        logs, last = tl.cumsum(size, 0) * decay_rate, tl.sum(size, 0) * decay_rate
        decays = tl.exp(tl.minimum(logs[None, :] - logs[:, None], 0.0))
        wide_q, wide_k = q.to(tl.float32), k.to(tl.float32)
        if skips is None:
            to_unit = tl.rsqrt(tl.sum(wide_k * wide_k, 1) + UNIT_EPS)
            share = tl.sigmoid(tl.load(gates + HEADS, is_real, 0.0).to(tl.float32))
            overlaps = tl.dot(k, tl.trans(k)) * decays * to_unit[:, None] * (to_unit * share)[None, :]
            recalled = tl.dot(matrix, tl.trans(wide_k)) * (tl.exp(logs) * to_unit)[None, :]
            added = tl.dot((v - recalled) * share[None, :], _inverse(tl.where(is_earlier, overlaps, 0.0)))
            added *= to_unit[None, :]
        else:
            added = v * size[None, :]
        result = tl.dot(matrix, tl.trans(wide_q)) * tl.exp(logs)[None, :]
        result = tl.dot(added, tl.where(tl.trans(is_earlier), 0.0, tl.dot(k, tl.trans(q)) * decays), result)
        if skips is None:
            result *= tl.rsqrt((tl.sum(wide_q * wide_q, 1) + UNIT_EPS) * KEY_DIM)[None, :]
        else:
            result += v * tl.load(skips + head)
        outputs = out + ((row_of_0 + position)[None, :] * HEADS + head) * VALUE_DIM + values[:, None]
        tl.store(outputs, result.to(out.dtype.element_ty), mask=has_value & (position >= start)[None, :])
        matrix = tl.dot(added * tl.exp(last - logs)[None, :], wide_k, matrix * tl.exp(last))
    tl.store(stored, matrix, mask=inside)

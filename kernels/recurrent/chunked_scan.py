"""The chunked form of `scan` for prefill, which uses matmuls over 64 positions. It rounds differently.

One kernel does all that does not depend on the state, for all chunks at once. A second walks through them in order.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..attention.metadata import AttentionMetadata, LayerState, StateRuns

UNIT_EPS = tl.constexpr(1e-6)
# Fewer positions are left to the plain scan.
CHUNKED_FROM = tl.constexpr(16)
# Above it, softplus is the identity in float32.
_LINEAR_FROM = tl.constexpr(20.0)
_CHUNK = tl.constexpr(64)
# A walking program's values, warps and stages. Tuned on Hopper.
_WALK = (32, 4, 3)
_WALKED_AT_ONCE = 8


class Recurrence(NamedTuple):
    """float32, for each head."""

    decay_rates: Tensor  # negative
    step_biases: Tensor
    skips: Tensor | None  # Mamba's D. None selects the delta rule


class ScanSizes(NamedTuple):
    heads: int
    value_dim: int
    key_dim: int
    groups: int
    kept: int  # positions in the ring buffer
    width: int  # of an input row


class _Prepared(NamedTuple):
    """For each chunk and head. Square matrices are [later position, earlier position]."""

    scores: Tensor  # how much of each position's write a query reads
    inverses: Tensor | None  # for the delta rule: from the values that the state misses to the writes
    # float32 [4, chunk]: the scales of a query's and a key's product with the state, of a write at the chunk's end, and
    # of the state there.
    scales: Tensor


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.where(x > _LINEAR_FROM, x, tl.log(1 + tl.exp(x)))


@triton.jit
def _count_chunks(runs: StateRuns, num_runs: tl.tensor, MAX_RUNS: tl.constexpr) -> tl.tensor:
    """For each request."""
    numbers = tl.arange(0, MAX_RUNS)
    is_live = tl.load(runs.lengths + numbers, mask=numbers < num_runs, other=0) > 0
    count = tl.load(runs.next_bases + numbers, is_live, 0) - tl.load(runs.bases + numbers, is_live, 0)
    return tl.where(count >= CHUNKED_FROM, tl.cdiv(count, _CHUNK), 0)


@triton.jit
def _input_lines(
    mixed: tl.tensor, kept: tl.tensor, position: tl.tensor, start: tl.tensor, first: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    """Positions before the pass's `start` are replayed from the ring buffer."""
    own = mixed + (first - start + position).to(tl.int64) * SIZES.width
    return tl.where(position < start, kept + position % SIZES.kept * SIZES.width, own)


@triton.jit
def _load_queries_and_keys(
    lines: tl.tensor, head: tl.tensor, SIZES: tl.constexpr, BLOCK_KEYS: tl.constexpr
) -> tl.tuple:
    dims = tl.arange(0, BLOCK_KEYS)[None, :]
    places, inside = lines[:, None] + head // (SIZES.heads // SIZES.groups) * SIZES.key_dim + dims, dims < SIZES.key_dim
    return tl.load(places, inside, 0.0), tl.load(places + SIZES.groups * SIZES.key_dim, inside, 0.0)


@triton.jit
def _inverse(lower: tl.tensor) -> tl.tensor:
    """The inverse of I + `lower`, which is strictly triangular. It doubles the inverted diagonal blocks at each turn.

    No entry is much above 1, so float16 holds them, with more digits than the result is stored in.
    """
    later, earlier = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(later == earlier, 1.0, tl.where(later // 2 == earlier // 2, -lower, 0.0))
    for level in tl.static_range(1, 6):
        joins = tl.where((later ^ earlier) >> level == 1, -lower, 0.0).to(tl.float16)
        narrow = inverse.to(tl.float16)
        inverse = tl.dot(tl.dot(narrow, joins).to(tl.float16), narrow, inverse)
    return inverse


@triton.jit(do_not_specialize=["num_runs"])
def _prepare_chunks(
    mixed: tl.tensor,
    decay_rates: tl.tensor,
    step_biases: tl.tensor,
    scan_inputs: tl.tensor,
    runs: StateRuns,
    request_indices: tl.tensor,
    positions: tl.tensor,
    out: _Prepared,
    num_runs: tl.tensor,
    SIZES: tl.constexpr,
    MAX_RUNS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    head, places, chunks = tl.program_id(0), tl.arange(0, _CHUNK), _count_chunks(runs, num_runs, MAX_RUNS)
    for chunk in range(tl.program_id(1), tl.sum(chunks, 0), tl.num_programs(1)):
        is_before = tl.cumsum(chunks, 0) <= chunk
        run = tl.sum(is_before.to(tl.int32), 0)
        first, end = tl.load(runs.first_rows + run), tl.load(runs.next_bases + run)
        position = tl.load(runs.bases + run) + (chunk - tl.sum(tl.where(is_before, chunks, 0), 0)) * _CHUNK + places
        kept = scan_inputs + tl.load(request_indices + first).to(tl.int64) * SIZES.kept * SIZES.width
        # Positions past the end repeat the last one, and neither write nor decay.
        lines = _input_lines(mixed, kept, tl.minimum(position, end - 1), tl.load(positions + first), first, SIZES)
        q, k = _load_queries_and_keys(lines, head, SIZES, BLOCK_KEYS)
        gates = lines + 2 * SIZES.groups * SIZES.key_dim + SIZES.heads * SIZES.value_dim + head
        size = tl.where(position < end, softplus(tl.load(gates).to(tl.float32) + tl.load(step_biases + head)), 0.0)
        decay_rate = tl.load(decay_rates + head)
        logs, last = tl.cumsum(size, 0) * decay_rate, tl.sum(size, 0) * decay_rate
        decays = tl.exp(tl.where(places[:, None] >= places[None, :], logs[:, None] - logs[None, :], float("-inf")))
        own = (chunk * SIZES.heads + head).to(tl.int64)
        square = (own * _CHUNK + places[:, None]) * _CHUNK + places[None, :]
        query_scale, key_scale = tl.full([_CHUNK], 1.0, tl.float32), size
        if out.inverses is not None:
            wide_q, wide_k = q.to(tl.float32), k.to(tl.float32)
            query_scale = tl.rsqrt((tl.sum(wide_q * wide_q, 1) + UNIT_EPS) * SIZES.key_dim)
            key_scale = tl.rsqrt(tl.sum(wide_k * wide_k, 1) + UNIT_EPS)
            share = tl.where(position < end, tl.sigmoid(tl.load(gates + SIZES.heads).to(tl.float32)), 0.0)
            overlaps = tl.dot(k, tl.trans(k)) * decays * (key_scale * share)[:, None] * key_scale[None, :]
            inverse = _inverse(tl.where(places[:, None] > places[None, :], overlaps, 0.0)) * share[None, :]
            tl.store(out.inverses + square, inverse.to(k.dtype))
        scores = tl.dot(q, tl.trans(k)) * decays * query_scale[:, None] * key_scale[None, :]
        tl.store(out.scores + square, scores.to(k.dtype))
        scales = out.scales + own * 4 * _CHUNK + places
        tl.store(scales, query_scale * tl.exp(logs))
        tl.store(scales + _CHUNK, key_scale * tl.exp(logs))
        tl.store(scales + 2 * _CHUNK, key_scale * tl.exp(last - logs))
        tl.store(scales + 3 * _CHUNK, tl.exp(last))


@triton.jit(do_not_specialize=["num_runs"])
def _walk_chunks(
    mixed: tl.tensor,
    skips: tl.tensor,
    state: LayerState,
    runs: StateRuns,
    request_indices: tl.tensor,
    positions: tl.tensor,
    prepared: _Prepared,
    out: tl.tensor,
    num_runs: tl.tensor,
    SIZES: tl.constexpr,
    MAX_RUNS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
) -> None:
    head, places, chunks = tl.program_id(1), tl.arange(0, _CHUNK), _count_chunks(runs, num_runs, MAX_RUNS)
    values, dims = tl.program_id(0) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)[None, :], tl.arange(0, BLOCK_KEYS)
    is_value, is_chunked = values < SIZES.value_dim, (chunks > 0).to(tl.int32)
    for nth in range(tl.program_id(2), tl.sum(is_chunked, 0), tl.num_programs(2)):
        is_before = tl.cumsum(is_chunked, 0) <= nth
        run, first_chunk = tl.sum(is_before.to(tl.int32), 0), tl.sum(tl.where(is_before, chunks, 0), 0)
        first, base, end = tl.load(runs.first_rows + run), tl.load(runs.bases + run), tl.load(runs.next_bases + run)
        request_index, start = tl.load(request_indices + first).to(tl.int64), tl.load(positions + first)
        kept = state.scan_inputs + request_index * SIZES.kept * SIZES.width
        stored = state.matrices + ((request_index * SIZES.heads + head) * SIZES.value_dim + values) * SIZES.key_dim
        inside = is_value & (dims[:, None] < SIZES.key_dim)
        matrix = tl.load(stored + dims[:, None], mask=inside & (base > 0), other=0.0)
        for chunk in range(tl.cdiv(end - base, _CHUNK)):
            position = base + chunk * _CHUNK + places
            lines = _input_lines(mixed, kept, tl.minimum(position, end - 1), start, first, SIZES)
            q, k = _load_queries_and_keys(lines, head, SIZES, BLOCK_KEYS)
            v = tl.load(
                lines[:, None] + 2 * SIZES.groups * SIZES.key_dim + head * SIZES.value_dim + values, is_value, 0.0
            )
            own = ((first_chunk + chunk) * SIZES.heads + head).to(tl.int64)
            square = (own * _CHUNK + places[:, None]) * _CHUNK + places[None, :]
            scales, narrow, writes = prepared.scales + own * 4 * _CHUNK, matrix.to(k.dtype), v.to(tl.float32)
            result = tl.dot(q, narrow) * tl.load(scales + places)[:, None]
            if skips is None:
                missed = writes - tl.dot(k, narrow) * tl.load(scales + _CHUNK + places)[:, None]
                writes = tl.dot(tl.load(prepared.inverses + square), missed.to(k.dtype))
            else:
                result += writes * tl.load(skips + head)
            at_end = (writes * tl.load(scales + 2 * _CHUNK + places)[:, None]).to(k.dtype)
            matrix = tl.dot(tl.trans(k), at_end, matrix * tl.load(scales + 3 * _CHUNK))
            result = tl.dot(tl.load(prepared.scores + square), writes.to(k.dtype), result)
            rows = (first - start + position).to(tl.int64)[:, None]
            is_new = ((position >= start) & (position < end))[:, None] & is_value
            tl.store(out + (rows * SIZES.heads + head) * SIZES.value_dim + values, result.to(k.dtype), mask=is_new)
        tl.store(stored + dims[:, None], matrix, mask=inside)


def scan_chunks(
    mixed: Tensor, rule: Recurrence, state: LayerState, batch: AttentionMetadata, sizes: ScanSizes, out: Tensor
) -> None:
    """Advances each request's state from its base to its next, if they are at least `CHUNKED_FROM` apart."""
    assert batch.runs is not None
    num_runs, chunk = len(batch.runs.lengths), _CHUNK.value
    # A request's state advances by no more positions than it has rows, plus those that it replays.
    most_runs = min(num_runs, triton.cdiv(len(mixed) + num_runs * sizes.kept, CHUNKED_FROM.value))
    max_chunks = (len(mixed) + most_runs * sizes.kept) // chunk + most_runs
    scores = mixed.new_empty(max_chunks, sizes.heads, chunk, chunk)
    scales = rule.decay_rates.new_empty(max_chunks, sizes.heads, 4, chunk)
    prepared = _Prepared(scores, scores.new_empty(scores.shape) if rule.skips is None else None, scales)
    tables = (batch.runs, batch.request_indices, batch.positions, prepared)
    constants = (sizes, triton.next_power_of_2(len(state.matrices)), max(16, triton.next_power_of_2(sizes.key_dim)))
    _prepare_chunks[(sizes.heads, min(max_chunks, len(mixed) // chunk + _WALKED_AT_ONCE))](
        mixed, rule.decay_rates, rule.step_biases, state.scan_inputs, *tables, num_runs, *constants, num_stages=1
    )
    values, warps, stages = _WALK
    _walk_chunks[(triton.cdiv(sizes.value_dim, values), sizes.heads, min(most_runs, _WALKED_AT_ONCE))](
        mixed, rule.skips, state, *tables, out, num_runs, *constants, values, num_warps=warps, num_stages=stages
    )

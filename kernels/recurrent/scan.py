"""The recurrent scan of Gated DeltaNet and Mamba-2, one position at a time.

Drafts and replayed positions run in the same loop, so a rejection changes no bit of the state. A prefill does too,
unless it is chunked.

An input row holds queries, keys, values, each head's time step, and for the delta rule its beta.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import pdl
from ..activation import sigmoid_torch
from ..attention.metadata import AttentionMetadata, LayerState, StateRuns
from ..dispatch import by_device
from .chunked_scan import CHUNKED_FROM, UNIT_EPS, Recurrence, ScanSizes, scan_chunks, softplus

# Values and warps of a program. Tuned on Hopper.
_BLOCK = (8, 1)
_NEVER = 2**31 - 1


def _count_groups(mixed: Tensor, rule: Recurrence, state: LayerState) -> int:
    _, heads, value_dim, key_dim = state.matrices.shape
    return (mixed.shape[1] - heads * (value_dim + 1 + (rule.skips is None))) // (2 * key_dim)


def _advance(matrices: Tensor, line: Tensor, rule: Recurrence, groups: int) -> tuple[Tensor, Tensor]:
    heads, value_dim, key_dim = matrices.shape
    pair, values, gates = line.tensor_split([2 * groups * key_dim, 2 * groups * key_dim + heads * value_dim])
    pair, values = pair.view(2, groups, 1, key_dim), values.view(heads, value_dim)
    steps = torch.nn.functional.softplus(gates[:heads] + rule.step_biases)
    matrices = matrices * (steps * rule.decay_rates).exp()[:, None, None]
    if rule.skips is None:
        pair = pair * (pair.square().sum(3, keepdim=True) + UNIT_EPS.value).rsqrt()
    queries, keys = pair.repeat_interleave(heads // groups, 1)
    if rule.skips is None:
        matrices += ((values - (matrices * keys).sum(2)) * sigmoid_torch(gates[heads:, None]))[..., None] * keys
        return matrices, (matrices * queries).sum(2) * key_dim**-0.5
    matrices += (values * steps[:, None])[..., None] * keys
    return matrices, (matrices * queries).sum(2) + values * rule.skips[:, None]


def scan_torch(mixed: Tensor, rule: Recurrence, state: LayerState, batch: AttentionMetadata) -> Tensor:
    """[rows, input width] to [rows, heads * value_dim]."""
    assert batch.runs is not None
    groups, kept = _count_groups(mixed, rule, state), state.scan_inputs.shape[1]
    out = mixed.new_zeros(len(mixed), *state.matrices.shape[1:3])
    for first, length, base, next_base in zip(*(field.tolist() for field in batch.runs[:4]), strict=True):
        if not length:
            continue
        request_index, start = int(batch.request_indices[first]), int(batch.positions[first])
        matrices = state.matrices[request_index] if base else torch.zeros_like(state.matrices[request_index])
        for position in range(base, start + length):
            line = (
                state.scan_inputs[request_index, position % kept]
                if position < start
                else mixed[first + position - start]
            )
            matrices, result = _advance(matrices, line.to(torch.float32, copy=True), rule, groups)
            if position + 1 == next_base:
                state.matrices[request_index] = matrices
            if position >= start:
                out[first + position - start] = result
    return out.flatten(1)


@triton.jit
def _load_inputs_at(
    line: tl.tensor, head: tl.tensor, values: tl.tensor, dims: tl.tensor, SIZES: tl.constexpr
) -> tl.tuple:
    HEADS: tl.constexpr = SIZES[0]
    VALUE_DIM: tl.constexpr = SIZES[1]
    KEY_DIM: tl.constexpr = SIZES[2]
    GROUPS: tl.constexpr = SIZES[3]
    pair = line + head // (HEADS // GROUPS) * KEY_DIM + dims
    query, key = tl.load(pair, dims < KEY_DIM, 0.0), tl.load(pair + GROUPS * KEY_DIM, dims < KEY_DIM, 0.0)
    rest = line + 2 * GROUPS * KEY_DIM
    value = tl.load(rest + head * VALUE_DIM + values, values < VALUE_DIM, 0.0)
    gates = rest + HEADS * VALUE_DIM + head
    return query, key, value, tl.load(gates), tl.load(gates + HEADS * SIZES[4])


@triton.jit(do_not_specialize=["chunked_from"])
def _scan(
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
) -> None:
    pdl.launch_next()
    run, head = tl.program_id(2), tl.program_id(1)
    length = tl.load(runs.lengths + run)
    if length == 0:
        if run == 0:
            pdl.wait()
        return
    SIZES: tl.constexpr = (HEADS, VALUE_DIM, KEY_DIM, GROUPS, 1 if skips is None else 0)
    first, base, next_base = tl.load(runs.first_rows + run), tl.load(runs.bases + run), tl.load(runs.next_bases + run)
    base = tl.where(next_base - base < chunked_from, base, next_base)
    request_index, start = tl.load(request_indices + first).to(tl.int64), tl.load(positions + first)
    values = tl.program_id(0) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)[:, None]
    dims = tl.arange(0, triton.next_power_of_2(KEY_DIM))[None, :]
    inside = (values < VALUE_DIM) & (dims < KEY_DIM)
    stored = state.matrices + ((request_index * HEADS + head) * VALUE_DIM + values) * KEY_DIM + dims
    matrix = tl.load(stored, mask=inside & (base > 0), other=0.0)
    decay_rate, step_bias = tl.load(decay_rates + head), tl.load(step_biases + head)
    kept, row_of_0 = state.scan_inputs + request_index * KEPT * WIDTH, (first - start).to(tl.int64)
    # The chunked scan may have left no position.
    ahead = tl.minimum(base, start + length - 1)
    line = tl.where(ahead < start, kept + ahead % KEPT * WIDTH, mixed + (row_of_0 + ahead) * WIDTH)
    pdl.wait()
    query, key, value, step, rate = _load_inputs_at(line, head, values, dims, SIZES)
    for position in range(base, start + length):
        q, k, v = query.to(tl.float32), key.to(tl.float32), value.to(tl.float32)
        size, share = step.to(tl.float32) + step_bias, tl.sigmoid(rate.to(tl.float32))
        # Prefetch the next position's inputs.
        ahead = tl.minimum(position + 1, start + length - 1)
        line = tl.where(ahead < start, kept + ahead % KEPT * WIDTH, mixed + (row_of_0 + ahead) * WIDTH)
        query, key, value, step, rate = _load_inputs_at(line, head, values, dims, SIZES)
        size = softplus(size)
        matrix *= tl.exp(size * decay_rate)
        if skips is None:
            k *= tl.rsqrt(tl.sum(k * k, 1, keep_dims=True) + UNIT_EPS)
            matrix += (v - tl.sum(matrix * k, 1, keep_dims=True)) * share * k
            scale = tl.rsqrt((tl.sum(q * q, 1, keep_dims=True) + UNIT_EPS) * KEY_DIM)
            result = tl.sum(matrix * q, 1, keep_dims=True) * scale
        else:
            matrix += v * size * k
            result = tl.sum(matrix * q, 1, keep_dims=True) + v * tl.load(skips + head)
        if position + 1 == next_base:
            tl.store(stored, matrix, mask=inside)
        places = out + ((row_of_0 + position) * HEADS + head) * VALUE_DIM + values
        tl.store(places, result.to(out.dtype.element_ty), mask=(values < VALUE_DIM) & (position >= start))


def scan_triton(mixed: Tensor, rule: Recurrence, state: LayerState, batch: AttentionMetadata) -> Tensor:
    assert batch.runs is not None
    _, heads, value_dim, key_dim = state.matrices.shape
    out = mixed.new_empty(len(mixed), heads * value_dim)
    # float32 is for exact results, and the chunked matmuls are in 16 bits.
    is_chunked = batch.has_prompts and not batch.is_invariant and mixed.element_size() == 2
    sizes = ScanSizes(heads, value_dim, key_dim, _count_groups(mixed, rule, state), *state.scan_inputs.shape[1:])
    if is_chunked:
        scan_chunks(mixed, rule, state, batch, sizes, out)
    values, warps = _BLOCK
    _scan[(triton.cdiv(value_dim, values), heads, len(batch.runs.lengths))](
        mixed,
        *rule,
        state,
        batch.runs,
        batch.request_indices,
        batch.positions,
        out,
        CHUNKED_FROM.value if is_chunked else _NEVER,
        *sizes,
        BLOCK_VALUES=values,
        num_warps=warps,
        # It reads the state before its wait.
        launch_pdl=pdl.has_pdl(out.device) and not is_chunked,
    )
    return out


scan = by_device(scan_triton, scan_torch)

"""Standard rejection sampling (the ratio rule): accept draft d with probability p(d) / q(d), else sample max(p - q, 0).

It replaces a row's sampled token with the draft or with another token, so `accept_drafts` still only compares.

Both sets of logits are read in their own dtype, with the request's processors and filters applied at load. The head saw
no grammar mask, so none applies to q. The rule has its own noise streams.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..dispatch import by_device
from ..inputs.progress import RECENT_TOKENS, recent_token
from .noise import GROUP_LANES, stream_noise, stream_noise_torch
from .processors import Row, load, load_one, open_line, open_row, process_torch
from .row_scans import LAUNCH_OPTIONS, LOG2_E, count_lanes, kept_range, summarise_lanes
from .sample import lowest_kept_torch
from .state import DEAD, Filters, SamplingState

_ACCEPT_STREAM, _COLUMN_STREAM, _TOKEN_STREAM = tl.constexpr(2), tl.constexpr(3), tl.constexpr(4)
_TILE_LINES = tl.constexpr(4)


class DraftLogits(NamedTuple):
    """The logits that each draft was sampled from. Position p's row is at [request index, p mod depth]."""

    logits: Tensor  # [requests, depth, vocabulary]
    forced: Tensor  # int32 [requests, depth]: the token, or NOT_FORCED


def _probabilities_torch(row: Tensor, token: int | None, filters: list[float]) -> Tensor:
    temperature, log_min_p, top_k, top_p = filters
    lowest = lowest_kept_torch(row, temperature, log_min_p, int(top_k), top_p)
    lowest = lowest if token is None else torch.minimum(lowest, row[token])
    return ((row - row.max()) / temperature).masked_fill(row < lowest, -math.inf).softmax(0)


def _resample_torch(residual: Tensor, seed: int, position: int) -> int:
    """Samples a column of tokens by its mass, and then a token in it."""
    width = GROUP_LANES.value
    table = torch.nn.functional.pad(residual, (0, -len(residual) % width)).view(-1, width)
    columns, lines = (torch.arange(size, device=residual.device) for size in (width, len(table)))
    column = int((table.sum(0) / stream_noise_torch(seed, position, columns, _COLUMN_STREAM.value)).argmax())
    line = int((table[:, column] / stream_noise_torch(seed, position, lines, _TOKEN_STREAM.value)).argmax())
    return line * width + column


def apply_ratio_rule_torch(logits: Tensor, drafted: DraftLogits, state: SamplingState, sampled: Tensor) -> None:
    """Greedy rows, forced tokens and forced drafts are left to plain matching, which is exact for them."""
    kinds, request_indices, positions, forced = (field[: len(logits)].tolist() for field in state.rows[:4])
    unmasked = state._replace(rows=state.rows._replace(mask_indices=torch.full_like(state.rows.mask_indices, -1)))
    for index in range(len(logits) - 1):
        request_index, position = request_indices[index], positions[index]
        if DEAD.value in kinds[index : index + 2] or request_indices[index + 1] != request_index:
            continue
        seed, *filters = (field[request_index].item() for field in state.filters)
        place = (request_index, position % drafted.forced.shape[1])
        if filters[0] == 0 or sampled[index] < 0 or forced[index] >= 0 or drafted.forced[place] >= 0:
            continue
        draft = int(state.recent[request_index, (position + 1) % RECENT_TOKENS.value])
        target = _probabilities_torch(process_torch(logits, index, state), None, filters)
        head = _probabilities_torch(
            process_torch(drafted.logits[place].expand_as(logits), index, unmasked), draft, filters
        )
        noise = stream_noise_torch(int(seed), position + 1, sampled.new_zeros(1).long(), _ACCEPT_STREAM.value)
        if (-noise).exp() * head[draft] < target[draft]:
            sampled[index] = draft
        elif (residual := (target - head).clamp(min=0)).sum() > 0:
            sampled[index] = _resample_torch(residual, int(seed), position + 1)


class _Distribution(NamedTuple):
    max_logit: tl.tensor
    lowest: tl.tensor
    total: tl.tensor


@triton.jit
def _distribution(
    row: Row,
    surely_kept: tl.tensor,
    inv_temperature_log2: tl.tensor,
    filters: Filters,
    request_index: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> _Distribution:
    lane_maxima, masses, _count = summarise_lanes(row, inv_temperature_log2, 0.0, VOCAB, LANES, True)
    max_logit = tl.max(lane_maxima, 0)
    total = tl.sum(masses * tl.exp2((lane_maxima - max_logit) * inv_temperature_log2), 0)
    lowest, total = kept_range(
        row, lane_maxima, max_logit, total, inv_temperature_log2, surely_kept, filters, request_index, VOCAB, LANES
    )
    return _Distribution(max_logit, lowest, total)


@triton.jit
def _probability(x: tl.tensor, of: _Distribution, inv_temperature_log2: tl.tensor) -> tl.tensor:
    return tl.where(x >= of.lowest, tl.exp2((x - of.max_logit) * inv_temperature_log2) / of.total, 0.0)


@triton.jit
def _residual(tokens: tl.tensor, sides: tl.tuple, inv_temperature_log2: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    target_row, target, head_row, head = sides
    target_probability = _probability(load(target_row, tokens, VOCAB, True), target, inv_temperature_log2)
    return tl.maximum(
        target_probability - _probability(load(head_row, tokens, VOCAB, True), head, inv_temperature_log2), 0.0
    )


@triton.jit
def _resample(
    sides: tl.tuple,
    inv_temperature_log2: tl.tensor,
    seed: tl.tensor,
    position: tl.tensor,
    VOCAB: tl.constexpr,
    LINES: tl.constexpr,
) -> tl.tensor:
    """-1 if rounding has left no residual."""
    columns = tl.arange(0, GROUP_LANES)
    tile = tl.arange(0, _TILE_LINES)[:, None] * GROUP_LANES + columns[None, :]
    masses = tl.zeros([GROUP_LANES], tl.float32)
    for start in range(0, VOCAB, _TILE_LINES * GROUP_LANES):
        masses += tl.sum(_residual(start + tile, sides, inv_temperature_log2, VOCAB), 0)
    column = tl.argmax(masses / stream_noise(seed, position, columns, _COLUMN_STREAM), 0)
    lines = tl.arange(0, LINES)
    residual = _residual(lines * GROUP_LANES + column, sides, inv_temperature_log2, VOCAB)
    score, line = tl.max(residual / stream_noise(seed, position, lines, _TOKEN_STREAM), 0, return_indices=True)
    return tl.where(score > 0, line * GROUP_LANES + column, -1)


@triton.jit
def _apply_ratio_rule(
    logits: tl.tensor,
    drafted: DraftLogits,
    state: SamplingState,
    sampled: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    index, rows = tl.program_id(0), state.rows
    request_index = tl.load(rows.request_indices + index)
    is_live = (tl.load(rows.kinds + index) != DEAD) & (tl.load(rows.kinds + index + 1) != DEAD)
    if is_live & (tl.load(rows.request_indices + index + 1) == request_index):
        target_row = open_row(logits, index, state, VOCAB)
        position = target_row.position + 1
        place = request_index.to(tl.int64) * DEPTH + target_row.position % DEPTH
        temperature = tl.load(state.filters.temperature + request_index)
        is_free = (target_row.forced < 0) & (tl.load(drafted.forced + place) < 0)
        if is_free & (temperature > 0) & (tl.load(sampled + index) >= 0):
            head_row = open_line(drafted.logits + place * VOCAB, tl.full([], -1, tl.int32), index, state, VOCAB)
            inv_temperature_log2, seed = LOG2_E / temperature, tl.load(state.filters.seed + request_index)
            token = recent_token(target_row.recent, position)
            head_logit = load_one(head_row, token, VOCAB, True)
            # They must start with different values, or the compiler drops `target = head`.
            target = _Distribution(temperature, temperature, temperature)
            head = _Distribution(inv_temperature_log2, inv_temperature_log2, inv_temperature_log2)
            # The target, then the head. A loop, because a second copy of this code doubles the time to compile.
            for side in range(2):
                line = tl.where(side == 0, target_row.logits, head_row.logits)
                row = open_line(line, tl.where(side == 0, tl.load(rows.mask_indices + index), -1), index, state, VOCAB)
                surely_kept = tl.where(side == 0, float("inf"), head_logit)
                target = head
                head = _distribution(row, surely_kept, inv_temperature_log2, state.filters, request_index, VOCAB, LANES)
            uniform = tl.exp(-tl.sum(stream_noise(seed, position, tl.arange(0, 1), _ACCEPT_STREAM), 0))
            target_probability = _probability(load_one(target_row, token, VOCAB, True), target, inv_temperature_log2)
            if uniform * _probability(head_logit, head, inv_temperature_log2) >= target_probability:
                token = _resample(
                    (target_row, target, head_row, head), inv_temperature_log2, seed, position, VOCAB, LINES
                )
            tl.store(sampled + index, token, mask=token >= 0)


def apply_ratio_rule_triton(logits: Tensor, drafted: DraftLogits, state: SamplingState, sampled: Tensor) -> None:
    rows, vocab_size = logits.shape
    lines = triton.next_power_of_2(triton.cdiv(vocab_size, GROUP_LANES.value))
    sizes = (vocab_size, count_lanes(vocab_size), lines, drafted.forced.shape[1])
    # The last row has no draft after it.
    if rows > 1:
        _apply_ratio_rule[(rows - 1,)](logits, drafted, state, sampled, *sizes, **LAUNCH_OPTIONS)


apply_ratio_rule = by_device(apply_ratio_rule_triton, apply_ratio_rule_torch)

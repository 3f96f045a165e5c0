"""The classical ratio rule: accept draft d with chance p(d) / q(d), or else draw from max(p - q, 0).

It replaces a row's draw with the draft, or with a token that differs from it, so that acceptance stays a match.
Both sets of logits are read in their own dtype, and the request's processors and filters apply to each at load.
The head saw no grammar mask, so none applies to q. The rule's noise has streams of its own.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dispatch import by_device
from .draw import lowest_kept_torch
from .noise import GROUP_LANES, stream_noise, stream_noise_torch
from .processors import Row, load, load_one, open_line, open_row, process_torch
from .progress import RECENT_TOKENS, recent_token
from .row_scans import LAUNCH_OPTIONS, LOG2_E, count_lanes, kept_range, summarise
from .sampling_state import DEAD, Filters, SamplingState

_ACCEPT_STREAM, _COLUMN_STREAM, _TOKEN_STREAM = tl.constexpr(2), tl.constexpr(3), tl.constexpr(4)
_TILE_LINES = tl.constexpr(4)


class DraftLogits(NamedTuple):
    """What each draft was drawn from. That of position p's row is at [slot, p mod depth]."""

    logits: Tensor  # [slots, depth, vocabulary]
    forced: Tensor  # int32 [slots, depth]: the token, or NOT_FORCED


def _chances_torch(row: Tensor, token: int | None, filters: list[float]) -> Tensor:
    temperature, log_min_p, top_k, top_p = filters
    lowest = lowest_kept_torch(row, temperature, log_min_p, int(top_k), top_p)
    lowest = lowest if token is None else torch.minimum(lowest, row[token])
    return ((row - row.max()) / temperature).masked_fill(row < lowest, -math.inf).softmax(0)


def _resample_torch(residual: Tensor, seed: int, position: int) -> int:
    """First a column of tokens, by its mass, and then a token in it."""
    width = GROUP_LANES.value
    table = torch.nn.functional.pad(residual, (0, -len(residual) % width)).view(-1, width)
    columns, lines = (torch.arange(size, device=residual.device) for size in (width, len(table)))
    column = int((table.sum(0) / stream_noise_torch(seed, position, columns, _COLUMN_STREAM.value)).argmax())
    line = int((table[:, column] / stream_noise_torch(seed, position, lines, _TOKEN_STREAM.value)).argmax())
    return line * width + column


def apply_ratio_rule_torch(logits: Tensor, drafted: DraftLogits, state: SamplingState, drawn: Tensor) -> None:
    """Greedy rows, forced tokens and forced drafts are left to plain matching, which is exact for them."""
    kinds, slots, positions, forced = (field[: len(logits)].tolist() for field in state.rows[:4])
    unmasked = state._replace(rows=state.rows._replace(mask_lines=torch.full_like(state.rows.mask_lines, -1)))
    for index in range(len(logits) - 1):
        slot, position = slots[index], positions[index]
        if DEAD.value in kinds[index : index + 2] or slots[index + 1] != slot:
            continue
        seed, *filters = (field[slot].item() for field in state.filters)
        place = (slot, position % drafted.forced.shape[1])
        if filters[0] == 0 or drawn[index] < 0 or forced[index] >= 0 or drafted.forced[place] >= 0:
            continue
        draft = int(state.recent[slot, (position + 1) % RECENT_TOKENS.value])
        target = _chances_torch(process_torch(logits, index, state), None, filters)
        head = _chances_torch(process_torch(drafted.logits[place].expand_as(logits), index, unmasked), draft, filters)
        noise = stream_noise_torch(int(seed), position + 1, drawn.new_zeros(1).long(), _ACCEPT_STREAM.value)
        if (-noise).exp() * head[draft] < target[draft]:
            drawn[index] = draft
        elif (residual := (target - head).clamp(min=0)).sum() > 0:
            drawn[index] = _resample_torch(residual, int(seed), position + 1)


class _Distribution(NamedTuple):
    peak: tl.tensor
    lowest: tl.tensor
    total: tl.tensor


@triton.jit
def _distribution(
    row: Row,
    surely_kept: tl.tensor,
    coldness: tl.tensor,
    filters: Filters,
    slot: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> _Distribution:
    peaks, masses, _count = summarise(row, coldness, 0.0, VOCAB, LANES, True)
    peak = tl.max(peaks, 0)
    total = tl.sum(masses * tl.exp2((peaks - peak) * coldness), 0)
    lowest, total = kept_range(row, peaks, peak, total, coldness, surely_kept, filters, slot, VOCAB, LANES)
    return _Distribution(peak, lowest, total)


@triton.jit
def _chance(x: tl.tensor, of: _Distribution, coldness: tl.tensor) -> tl.tensor:
    return tl.where(x >= of.lowest, tl.exp2((x - of.peak) * coldness) / of.total, 0.0)


@triton.jit
def _residual(tokens: tl.tensor, sides: tl.tuple, coldness: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    target_row, target, head_row, head = sides
    target_chance = _chance(load(target_row, tokens, VOCAB, True), target, coldness)
    return tl.maximum(target_chance - _chance(load(head_row, tokens, VOCAB, True), head, coldness), 0.0)


@triton.jit
def _resample(
    sides: tl.tuple, coldness: tl.tensor, seed: tl.tensor, position: tl.tensor, VOCAB: tl.constexpr, LINES: tl.constexpr
) -> tl.tensor:
    """-1 if rounding has left no residual."""
    columns = tl.arange(0, GROUP_LANES)
    tile = tl.arange(0, _TILE_LINES)[:, None] * GROUP_LANES + columns[None, :]
    masses = tl.zeros([GROUP_LANES], tl.float32)
    for start in range(0, VOCAB, _TILE_LINES * GROUP_LANES):
        masses += tl.sum(_residual(start + tile, sides, coldness, VOCAB), 0)
    column = tl.argmax(masses / stream_noise(seed, position, columns, _COLUMN_STREAM), 0)
    lines = tl.arange(0, LINES)
    residual = _residual(lines * GROUP_LANES + column, sides, coldness, VOCAB)
    score, line = tl.max(residual / stream_noise(seed, position, lines, _TOKEN_STREAM), 0, return_indices=True)
    return tl.where(score > 0, line * GROUP_LANES + column, -1)


@triton.jit
def _apply_ratio_rule(
    logits: tl.tensor,
    drafted: DraftLogits,
    state: SamplingState,
    drawn: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    index, rows = tl.program_id(0), state.rows
    slot = tl.load(rows.slots + index)
    is_live = (tl.load(rows.kinds + index) != DEAD) & (tl.load(rows.kinds + index + 1) != DEAD)
    if is_live & (tl.load(rows.slots + index + 1) == slot):
        target_row = open_row(logits, index, state, VOCAB)
        position = target_row.position + 1
        place = slot.to(tl.int64) * DEPTH + target_row.position % DEPTH
        temperature = tl.load(state.filters.temperature + slot)
        is_free = (target_row.forced < 0) & (tl.load(drafted.forced + place) < 0)
        if is_free & (temperature > 0) & (tl.load(drawn + index) >= 0):
            head_row = open_line(drafted.logits + place * VOCAB, tl.full([], -1, tl.int32), index, state, VOCAB)
            coldness, seed = LOG2_E / temperature, tl.load(state.filters.seed + slot)
            token = recent_token(target_row.recent, position)
            head_logit = load_one(head_row, token, VOCAB, True)
            # They must start apart, or the compiler takes `target = head` for no change.
            target = _Distribution(temperature, temperature, temperature)
            head = _Distribution(coldness, coldness, coldness)
            # The target, then the head. A loop, because a second copy of this code doubles the time to compile.
            for side in range(2):
                line = tl.where(side == 0, target_row.logits, head_row.logits)
                row = open_line(line, tl.where(side == 0, tl.load(rows.mask_lines + index), -1), index, state, VOCAB)
                surely_kept = tl.where(side == 0, float("inf"), head_logit)
                target = head
                head = _distribution(row, surely_kept, coldness, state.filters, slot, VOCAB, LANES)
            uniform = tl.exp(-tl.sum(stream_noise(seed, position, tl.arange(0, 1), _ACCEPT_STREAM), 0))
            target_chance = _chance(load_one(target_row, token, VOCAB, True), target, coldness)
            if uniform * _chance(head_logit, head, coldness) >= target_chance:
                token = _resample((target_row, target, head_row, head), coldness, seed, position, VOCAB, LINES)
            tl.store(drawn + index, token, mask=token >= 0)


def apply_ratio_rule_triton(logits: Tensor, drafted: DraftLogits, state: SamplingState, drawn: Tensor) -> None:
    rows, vocab_size = logits.shape
    lines = triton.next_power_of_2(triton.cdiv(vocab_size, GROUP_LANES.value))
    sizes = (vocab_size, count_lanes(vocab_size), lines, drafted.forced.shape[1])
    # The last row has no draft after it.
    if rows > 1:
        _apply_ratio_rule[(rows - 1,)](logits, drafted, state, drawn, *sizes, **LAUNCH_OPTIONS)


apply_ratio_rule = by_device(apply_ratio_rule_triton, apply_ratio_rule_torch)

"""The logits processors: masks, logit bias and penalties.

They apply as a row is loaded, so logits are never written.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..inputs.progress import RECENT_TOKENS, recent_token
from .noise import GROUP_LANES
from .state import (
    BAD_SEQUENCES,
    BAD_WORD_TOKENS,
    BIAS_ENTRIES,
    BIAS_SHIFT,
    COUNT_MASK,
    COUNT_SHIFT,
    IN_PROMPT,
    IS_STOP,
    LINE_TOKENS,
    ONE_COUNT,
    PROCESSED,
    SamplingState,
)

NEG_INF = tl.constexpr(float("-inf"))


def _unpack_torch(words: Tensor, vocab_size: int) -> Tensor:
    return (words[:, None] >> torch.arange(32, device=words.device) & 1).flatten()[:vocab_size].bool()


def process_torch(logits: Tensor, index: int, state: SamplingState) -> Tensor:
    """Row `index` in float32."""
    rows, processors = state.rows, state.processors
    row = logits[index].float()
    if rows.kinds[index] != PROCESSED.value:
        return row
    request_index, position, forced = (
        int(rows.request_indices[index]),
        int(rows.positions[index]),
        int(rows.forced[index]),
    )
    if forced >= 0:
        return row.masked_fill(torch.arange(len(row), device=row.device) != forced, -math.inf)
    row = row.clone()
    if processors.has_marks[request_index]:
        marks = processors.marks[request_index].clone()
        for pending in range(int(state.counted[request_index]), position + 1):
            marks[state.recent[request_index, pending % RECENT_TOKENS.value]] += ONE_COUNT.value
        tokens = marks.nonzero().flatten()
        row[tokens] = _apply_marks_torch(row[tokens], marks[tokens], request_index, position, state)
    if processors.has_allowed[request_index]:
        row.masked_fill_(~_unpack_torch(processors.allowed[request_index], len(row)), -math.inf)
    if rows.mask_indices[index] >= 0:
        row.masked_fill_(~_unpack_torch(rows.masks[rows.mask_indices[index]], len(row)), -math.inf)
    row[processors.bad_words[request_index, rows.bans[index, : rows.num_bans[index]].long(), 0]] = -math.inf
    return row


def _apply_marks_torch(x: Tensor, marks: Tensor, request_index: int, position: int, state: SamplingState) -> Tensor:
    processors = state.processors
    counts = marks >> COUNT_SHIFT.value & COUNT_MASK.value
    x = x + processors.biases[request_index, marks >> BIAS_SHIFT.value & BIAS_ENTRIES.value - 1]
    penalty = torch.where(
        (counts > 0) | (marks & IN_PROMPT.value != 0), processors.repetition_penalty[request_index], 1.0
    )
    x = x * torch.where(x > 0, 1 / penalty, penalty)
    x = (
        x
        - processors.frequency_penalty[request_index] * counts
        - processors.presence_penalty[request_index] * (counts > 0)
    )
    return x.masked_fill(
        (marks & IS_STOP.value != 0) & (position + 1 < processors.first_stop_position[request_index]), -math.inf
    )


class Row(NamedTuple):
    """Inside a kernel: pointers to one row's tables, and its scalars."""

    logits: tl.tensor
    marks: tl.tensor
    touched: tl.tensor
    biases: tl.tensor
    allowed: tl.tensor
    mask: tl.tensor
    recent: tl.tensor
    bans: tl.tensor
    bad_words: tl.tensor
    has_marks: tl.tensor
    has_biases: tl.tensor
    has_allowed: tl.tensor
    has_mask: tl.tensor
    first_pending: tl.tensor  # tokens from here to `position` are not counted in `marks` yet
    position: tl.tensor
    num_bans: tl.tensor
    forced: tl.tensor
    banning_marks: tl.tensor
    repetition_penalty: tl.tensor
    repetition_inverse: tl.tensor
    frequency_penalty: tl.tensor
    presence_penalty: tl.tensor


@triton.jit
def open_row(logits: tl.tensor, index: tl.tensor, state: SamplingState, VOCAB: tl.constexpr) -> Row:
    line = logits + index.to(tl.int64) * VOCAB
    return open_line(line, tl.load(state.rows.mask_indices + index), index, state, VOCAB)


@triton.jit
def open_line(
    line: tl.tensor, mask_index: tl.tensor, index: tl.tensor, state: SamplingState, VOCAB: tl.constexpr
) -> Row:
    """Row `index`, with its logits at `line`. A `mask_index` of -1 means no grammar."""
    rows, processors = state.rows, state.processors
    index = index.to(tl.int64)
    request_index = tl.load(rows.request_indices + index).to(tl.int64)
    position = tl.load(rows.positions + index)
    mask_index = mask_index.to(tl.int64)
    repetition_penalty = tl.load(processors.repetition_penalty + request_index)
    return Row(
        line,
        processors.marks + request_index * VOCAB,
        processors.touched + request_index * ((VOCAB + LINE_TOKENS - 1) // LINE_TOKENS * GROUP_LANES),
        processors.biases + request_index * BIAS_ENTRIES,
        processors.allowed + request_index * ((VOCAB + 31) // 32),
        rows.masks + mask_index * ((VOCAB + 31) // 32),
        state.recent + request_index * RECENT_TOKENS,
        rows.bans + index * BAD_SEQUENCES,
        processors.bad_words + request_index * (BAD_SEQUENCES * BAD_WORD_TOKENS),
        tl.load(processors.has_marks + request_index) != 0,
        tl.load(processors.has_biases + request_index) != 0,
        tl.load(processors.has_allowed + request_index) != 0,
        mask_index >= 0,
        tl.load(state.counted + request_index),
        position,
        tl.load(rows.num_bans + index),
        tl.load(rows.forced + index),
        tl.where(position + 1 < tl.load(processors.first_stop_position + request_index), IS_STOP, 0),
        repetition_penalty,
        tl.div_rn(1.0, repetition_penalty),
        tl.load(processors.frequency_penalty + request_index),
        tl.load(processors.presence_penalty + request_index),
    )


@triton.jit
def _banned_token(row: Row, place: tl.tensor) -> tl.tensor:
    return tl.load(row.bad_words + tl.load(row.bans + place).to(tl.int32) * BAD_WORD_TOKENS)


@triton.jit
def _masked(x: tl.tensor, words: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return tl.where((tl.load(words + (tokens >> 5)) >> (tokens & 31)) & 1 != 0, x, NEG_INF)


@triton.jit
def _apply_marks(x: tl.tensor, row: Row, tokens: tl.tensor) -> tl.tensor:
    marks = tl.load(row.marks + tokens)
    for pending in range(row.first_pending, row.position + 1):
        marks += (tokens == recent_token(row.recent, pending)).to(tl.int32) << COUNT_SHIFT
    counts = (marks >> COUNT_SHIFT) & COUNT_MASK
    if row.has_biases:
        x += tl.load(row.biases + ((marks >> BIAS_SHIFT) & (BIAS_ENTRIES - 1)))
    penalised = x * tl.where(x > 0, row.repetition_inverse, row.repetition_penalty)
    x = tl.where((counts | (marks & IN_PROMPT)) != 0, penalised, x)
    # An explicit FMA, so that every load of a token gets the same bits.
    x = tl.fma(-row.frequency_penalty, counts.to(tl.float32), x) - tl.where(counts > 0, row.presence_penalty, 0.0)
    return tl.where(marks & row.banning_marks != 0, NEG_INF, x)


@triton.jit
def load(row: Row, tokens: tl.tensor, VOCAB: tl.constexpr, PROCESS: tl.constexpr) -> tl.tensor:
    """The logits of a block of any tokens, in float32; -inf beyond the vocabulary. A forced token is not applied."""
    wanted = tokens < VOCAB
    if not PROCESS:
        x = tl.load(row.logits + tokens, mask=wanted, other=NEG_INF).to(tl.float32)
    else:
        tokens = tl.minimum(tokens, VOCAB - 1)
        x = tl.where(wanted, tl.load(row.logits + tokens).to(tl.float32), NEG_INF)
        if row.has_marks:
            x = _apply_marks(x, row, tokens)
        if row.has_allowed:
            x = _masked(x, row.allowed, tokens)
        if row.has_mask:
            x = _masked(x, row.mask, tokens)
        for place in range(row.num_bans):
            x = tl.where(tokens == _banned_token(row, place), NEG_INF, x)
    return x


@triton.jit
def load_one(row: Row, token: tl.tensor, VOCAB: tl.constexpr, PROCESS: tl.constexpr) -> tl.tensor:
    return tl.sum(load(row, token + tl.arange(0, 1), VOCAB, PROCESS), 0)


@triton.jit
def _bit_of(token: tl.tensor, places: tl.tensor) -> tl.tensor:
    place = token // LINE_TOKENS * GROUP_LANES + token % GROUP_LANES
    return tl.where(places == place, 1 << (token // GROUP_LANES % 32), 0)


@triton.jit
def touched_words(row: Row, first_line: tl.tensor, VOCAB: tl.constexpr, LINES: tl.constexpr) -> tl.tensor:
    """[LINES, lanes]: one bit for each token that a mark, an earlier draft or a bad word changes."""
    lines = first_line + tl.arange(0, LINES)[:, None]
    places = lines * GROUP_LANES + tl.arange(0, GROUP_LANES)[None, :]
    words = tl.load(row.touched + places, mask=row.has_marks & (lines * LINE_TOKENS < VOCAB), other=0)
    if row.has_marks:
        for pending in range(row.first_pending, row.position + 1):
            words |= _bit_of(recent_token(row.recent, pending), places)
    for place in range(row.num_bans):
        words |= _bit_of(_banned_token(row, place), places)
    return words


@triton.jit
def allowed_tile(row: Row, start: tl.tensor, VOCAB: tl.constexpr, TILE_DEPTH: tl.constexpr) -> tl.tensor:
    """Whether the bitmasks allow each of TILE_DEPTH x 1024 consecutive tokens. It reads each mask byte once."""
    places = (
        start // 8 + tl.arange(0, TILE_DEPTH)[:, None] * (GROUP_LANES // 8) + tl.arange(0, GROUP_LANES // 8)[None, :]
    )
    wanted = places < (VOCAB + 31) // 32 * 4
    bits = tl.load(row.allowed.to(tl.pointer_type(tl.uint8)) + places, mask=wanted & row.has_allowed, other=255)
    bits &= tl.load(row.mask.to(tl.pointer_type(tl.uint8)) + places, mask=wanted & row.has_mask, other=255)
    return tl.reshape(bits.to(tl.int32)[:, :, None] & (1 << tl.arange(0, 8)), [TILE_DEPTH, GROUP_LANES]) != 0

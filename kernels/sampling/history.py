"""Prepares each row of logits from the tokens before it: penalty counts, bad words and the thinking budget.

Committed tokens are added to their request's state. Drafts are only read, so a rejected one leaves no trace.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import pdl
from ..attention.metadata import PAD_SLOT_ID
from ..dispatch import by_device
from ..inputs.progress import RECENT_TOKENS, ModelInputs, Runs, recent_token
from .noise import GROUP_LANES
from .state import BAD_SEQUENCES, BAD_WORD_TOKENS, DEAD, LINE_TOKENS, ONE_COUNT, PLAIN, PROCESSED, SamplingState
from .thinking import MAX_MARKER_TOKENS, NOT_FORCED, NOT_THINKING, Markers, count_thinking, forced_token

_MARKER_WIDTH = tl.constexpr(MAX_MARKER_TOKENS + 1)
_PAD_SLOT_ID = tl.constexpr(PAD_SLOT_ID)
_NOT_FORCED = tl.constexpr(NOT_FORCED)
_NOT_THINKING = tl.constexpr(NOT_THINKING)


def marker_table(markers: Markers | None, device: torch.device) -> Tensor:
    """One row for each thinking marker, padded with -1."""
    lines = [[*marker, *[-1] * (_MARKER_WIDTH.value - len(marker))] for marker in markers or ([], [], [])]
    return torch.tensor(lines, dtype=torch.int32, device=device)


def _recent_torch(state: SamplingState, request_index: int, position: int) -> list[int]:
    return state.recent[request_index].roll(-position - 1)[-_MARKER_WIDTH.value :].tolist()


def _count_token_torch(state: SamplingState, request_index: int, token: int) -> None:
    line, rest = divmod(token, LINE_TOKENS.value)
    bit, lane = divmod(rest, GROUP_LANES.value)
    state.processors.marks[request_index, token] += ONE_COUNT.value
    state.processors.touched[request_index, line, lane] |= torch.ones((), dtype=torch.int32) << bit


def _bans_torch(state: SamplingState, request_index: int, position: int) -> Tensor:
    processors = state.processors
    words = processors.bad_words[request_index, : processors.num_bad_words[request_index], 1:]
    places = position - torch.arange(words.shape[1], device=words.device)
    matches = (words == state.recent[request_index, places % RECENT_TOKENS.value]) & (
        places >= processors.output_start[request_index]
    )
    return (matches | (words < 0)).all(1).nonzero().flatten()


def prepare_rows_torch(
    markers: Tensor, runs: Runs, request_indices: Tensor, model_inputs: ModelInputs, state: SamplingState
) -> None:
    """Fills `state.rows` except for its masks, and adds the committed tokens to each request's state."""
    rows, processors = state.rows, state.processors
    marker_lists = Markers(*([token for token in line if token >= 0] for line in markers.tolist()))
    rows.kinds[: len(runs.rows)] = DEAD.value
    columns = (runs.rows, runs.lengths, runs.is_committed)
    for first, (first_row, length, is_committed) in enumerate(zip(*(each.tolist() for each in columns), strict=True)):
        num_live = int((model_inputs.slot_mapping[first_row : first_row + max(0, length)] != PAD_SLOT_ID).sum())
        request_index, first_position = int(request_indices[first_row]), int(model_inputs.positions[first_row])
        counted, num_thinking, budget = (
            int(field[request_index]) for field in (state.counted, processors.num_thinking, processors.thinking_budget)
        )
        for position in range(min(counted, first_position), first_position + num_live) if num_live else ():
            tokens = _recent_torch(state, request_index, position)
            if position >= counted and budget >= 0:
                num_thinking = count_thinking(marker_lists, num_thinking, budget, tokens)
            if counted <= position <= first_position and is_committed:
                processors.num_thinking[request_index], state.counted[request_index] = num_thinking, position + 1
                if processors.has_marks[request_index]:
                    _count_token_torch(state, request_index, tokens[-1])
            if position >= first_position:
                index = first + position - first_position
                has_mask = rows.mask_indices[index] >= 0
                forced = NOT_FORCED if has_mask else forced_token(marker_lists, num_thinking, budget, tokens)
                bans = (
                    _bans_torch(state, request_index, position)
                    if processors.num_bad_words[request_index]
                    else rows.bans[index, :0]
                )
                is_processed = processors.has_marks[request_index] or processors.has_allowed[request_index] or has_mask
                rows.kinds[index] = (PROCESSED if is_processed or forced >= 0 or len(bans) else PLAIN).value
                rows.request_indices[index], rows.positions[index], rows.forced[index] = request_index, position, forced
                rows.num_bans[index], rows.bans[index, : len(bans)] = len(bans), bans


class _Match(NamedTuple):
    is_whole: tl.tensor
    num_begun: tl.tensor  # tokens of the longest partial match
    length: tl.tensor


@triton.jit
def _match(marker: tl.tensor, recent: tl.tensor, position: tl.tensor) -> _Match:
    """Matches a marker against the tokens that end at `position`."""
    places = tl.arange(0, _MARKER_WIDTH)
    tokens = tl.load(marker + places)
    length = tl.sum((tokens >= 0).to(tl.int32), 0)
    # Row n compares the marker's first n tokens with the last n tokens.
    seen = recent_token(recent, position + 1 - places[:, None] + places[None, :])
    fits = tl.min(((places[None, :] >= places[:, None]) | (seen == tokens[None, :])).to(tl.int32), 1)
    is_whole = tl.sum(tl.where(places == length, fits, 0), 0) != 0
    return _Match(is_whole, tl.max(tl.where(places < length, fits * places, 0), 0), length)


@triton.jit
def _think(
    markers: tl.tensor,
    recent: tl.tensor,
    position: tl.tensor,
    num_thinking: tl.tensor,
    budget: tl.tensor,
    is_new: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The count of thinking tokens after the token at `position`, and the token that the budget forces next."""
    start = _match(markers, recent, position)
    end = _match(markers + _MARKER_WIDTH, recent, position)
    phrase = _match(markers + 2 * _MARKER_WIDTH, recent, position)
    amid_phrase = (num_thinking >= budget) & (phrase.num_begun >= end.length)
    closes = phrase.is_whole | (end.is_whole & ~amid_phrase)
    opened = tl.where(start.is_whole, 0, _NOT_THINKING)
    num_thinking = tl.where(
        is_new, tl.where(num_thinking < 0, opened, tl.where(closes, _NOT_THINKING, num_thinking + 1)), num_thinking
    )
    place = tl.where(end.num_begun > phrase.num_begun, end.num_begun, _MARKER_WIDTH + phrase.num_begun)
    return num_thinking, tl.load(markers + _MARKER_WIDTH + place, mask=num_thinking >= budget, other=_NOT_FORCED)


@triton.jit
def _list_bans(
    words: tl.tensor, num_words: tl.tensor, recent: tl.tensor, position: tl.tensor, start: tl.tensor, bans: tl.tensor
) -> tl.tensor:
    BLOCK: tl.constexpr = 32
    places = tl.arange(0, BAD_WORD_TOKENS)[None, :]
    positions = position + 1 - places
    seen = tl.where(positions >= start, recent_token(recent, positions), -1)
    num_bans = 0
    for first in range(0, num_words, BLOCK):
        indices = first + tl.arange(0, BLOCK)
        tokens = tl.load(words + indices[:, None] * BAD_WORD_TOKENS + places)
        fits = tl.min(((places == 0) | (tokens < 0) | (tokens == seen)).to(tl.int32), 1) * (indices < num_words)
        tl.store(bans + num_bans + tl.cumsum(fits, 0) - 1, indices.to(tl.uint8), mask=fits != 0)
        num_bans += tl.sum(fits, 0)
    return num_bans


@triton.jit
def _prepare_rows(
    markers: tl.tensor,
    runs: Runs,
    request_indices: tl.tensor,
    model_inputs: ModelInputs,
    state: SamplingState,
    VOCAB: tl.constexpr,
) -> None:
    pdl.wait_and_launch_next()
    rows, processors = state.rows, state.processors
    first = tl.program_id(0)
    length = tl.load(runs.lengths + first)
    first_row = tl.load(runs.rows + first)
    offsets = tl.arange(0, RECENT_TOKENS // 2)
    is_live = (
        tl.load(model_inputs.slot_mapping + first_row + offsets, mask=offsets < length, other=_PAD_SLOT_ID)
        != _PAD_SLOT_ID
    )
    tl.store(rows.kinds + first + offsets, DEAD, mask=(offsets < tl.abs(length)) & ~is_live)
    num_live = tl.sum(is_live.to(tl.int32), 0)
    if num_live > 0:
        request_index = tl.load(request_indices + first_row).to(tl.int64)
        first_position = tl.load(model_inputs.positions + first_row)
        is_committed = tl.load(runs.is_committed + first) != 0
        recent = state.recent + request_index * RECENT_TOKENS
        counted = tl.load(state.counted + request_index)
        num_thinking = tl.load(processors.num_thinking + request_index)
        budget = tl.load(processors.thinking_budget + request_index)
        num_words = tl.load(processors.num_bad_words + request_index)
        has_marks = tl.load(processors.has_marks + request_index) != 0
        is_processed = has_marks | (tl.load(processors.has_allowed + request_index) != 0)
        # Every thread must read the request's state before one of them advances it.
        tl.debug_barrier()
        for position in range(tl.minimum(counted, first_position), first_position + num_live):
            forced = tl.full([], _NOT_FORCED, tl.int32)
            if budget >= 0:
                num_thinking, forced = _think(markers, recent, position, num_thinking, budget, position >= counted)
            if is_committed & (position >= counted) & (position <= first_position):
                tl.store(processors.num_thinking + request_index, num_thinking)
                tl.store(state.counted + request_index, position + 1)
                if has_marks:
                    token = recent_token(recent, position)
                    line = request_index * ((VOCAB + LINE_TOKENS - 1) // LINE_TOKENS) + token // LINE_TOKENS
                    word = processors.touched + line * GROUP_LANES + token % GROUP_LANES
                    tl.atomic_add(processors.marks + request_index * VOCAB + token, ONE_COUNT, sem="relaxed")
                    tl.atomic_or(word, 1 << (token // GROUP_LANES % 32), sem="relaxed")
            if position >= first_position:
                index = first + position - first_position
                num_bans = 0
                if num_words > 0:
                    words = processors.bad_words + request_index * (BAD_SEQUENCES * BAD_WORD_TOKENS)
                    start = tl.load(processors.output_start + request_index)
                    num_bans = _list_bans(words, num_words, recent, position, start, rows.bans + index * BAD_SEQUENCES)
                has_mask = tl.load(rows.mask_indices + index) >= 0
                kind = tl.where(is_processed | has_mask | (forced >= 0) | (num_bans > 0), PROCESSED, PLAIN)
                tl.store(rows.kinds + index, kind)
                tl.store(rows.request_indices + index, request_index)
                tl.store(rows.positions + index, position)
                tl.store(rows.forced + index, tl.where(has_mask, _NOT_FORCED, forced))
                tl.store(rows.num_bans + index, num_bans)


def prepare_rows_triton(
    markers: Tensor, runs: Runs, request_indices: Tensor, model_inputs: ModelInputs, state: SamplingState
) -> None:
    vocab_size, has_pdl = state.processors.marks.shape[1], pdl.has_pdl(markers.device)
    _prepare_rows[(len(runs.rows),)](
        markers, runs, request_indices, model_inputs, state, vocab_size, launch_pdl=has_pdl
    )


prepare_rows = by_device(prepare_rows_triton, prepare_rows_torch)

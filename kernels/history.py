"""What each row of logits must know of the tokens before it: counts, bad words and thinking.

Committed tokens are folded into their slot's state. Drafts are only read, so a rejected one leaves no trace.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dispatch import by_device
from .noise import GROUP_LANES
from .paged import NO_CELL
from .progress import RECENT_TOKENS, LocatedRows, Runs, recent_token
from .sampling_state import (
    BAD_SEQUENCES,
    BAD_WORD_TOKENS,
    DEAD,
    LINE_TOKENS,
    ONE_COUNT,
    PLAIN,
    PROCESSED,
    SamplingState,
)
from .thinking import MAX_MARKER_TOKENS, NOT_FORCED, NOT_THINKING, Markers, count_thought, forced_token

_MARKER_WIDTH = tl.constexpr(MAX_MARKER_TOKENS + 1)
_NO_CELL = tl.constexpr(NO_CELL)
_NOT_FORCED = tl.constexpr(NOT_FORCED)
_NOT_THINKING = tl.constexpr(NOT_THINKING)


def marker_table(markers: Markers | None, device: torch.device) -> Tensor:
    """A line for each marker, padded with -1."""
    lines = [[*marker, *[-1] * (_MARKER_WIDTH.value - len(marker))] for marker in markers or ([], [], [])]
    return torch.tensor(lines, dtype=torch.int32, device=device)


def _recent_torch(state: SamplingState, slot: int, position: int) -> list[int]:
    return state.recent[slot].roll(-position - 1)[-_MARKER_WIDTH.value :].tolist()


def _fold_torch(state: SamplingState, slot: int, token: int) -> None:
    line, rest = divmod(token, LINE_TOKENS.value)
    bit, lane = divmod(rest, GROUP_LANES.value)
    state.processors.marks[slot, token] += ONE_COUNT.value
    state.processors.touched[slot, line, lane] |= torch.ones((), dtype=torch.int32) << bit


def _bans_torch(state: SamplingState, slot: int, position: int) -> Tensor:
    processors = state.processors
    words = processors.bad_words[slot, : processors.num_bad_words[slot], 1:]
    places = position - torch.arange(words.shape[1], device=words.device)
    matches = (words == state.recent[slot, places % RECENT_TOKENS.value]) & (places >= processors.output_start[slot])
    return (matches | (words < 0)).all(1).nonzero().flatten()


def prepare_rows_torch(markers: Tensor, runs: Runs, slots: Tensor, located: LocatedRows, state: SamplingState) -> None:
    """Fills `state.rows`, but for its masks, and folds in the tokens up to the first row of each committed run."""
    rows, processors = state.rows, state.processors
    marker_lists = Markers(*([token for token in line if token >= 0] for line in markers.tolist()))
    rows.kinds[: len(runs.rows)] = DEAD.value
    columns = (runs.rows, runs.lengths, runs.is_committed)
    for first, (first_row, length, is_committed) in enumerate(zip(*(each.tolist() for each in columns), strict=True)):
        num_live = int((located.cells[first_row : first_row + max(0, length)] != NO_CELL).sum())
        slot, first_position = int(slots[first_row]), int(located.positions[first_row])
        counted, thought, budget = (
            int(field[slot]) for field in (state.counted, processors.thought, processors.thinking_budget)
        )
        for position in range(min(counted, first_position), first_position + num_live) if num_live else ():
            tokens = _recent_torch(state, slot, position)
            if position >= counted and budget >= 0:
                thought = count_thought(marker_lists, thought, budget, tokens)
            if counted <= position <= first_position and is_committed:
                processors.thought[slot], state.counted[slot] = thought, position + 1
                if processors.has_marks[slot]:
                    _fold_torch(state, slot, tokens[-1])
            if position >= first_position:
                index = first + position - first_position
                has_mask = rows.mask_lines[index] >= 0
                forced = NOT_FORCED if has_mask else forced_token(marker_lists, thought, budget, tokens)
                bans = _bans_torch(state, slot, position) if processors.num_bad_words[slot] else rows.bans[index, :0]
                is_processed = processors.has_marks[slot] or processors.has_allowed[slot] or has_mask
                rows.kinds[index] = (PROCESSED if is_processed or forced >= 0 or len(bans) else PLAIN).value
                rows.slots[index], rows.positions[index], rows.forced[index] = slot, position, forced
                rows.num_bans[index], rows.bans[index, : len(bans)] = len(bans), bans


class _Match(NamedTuple):
    is_whole: tl.tensor
    num_begun: tl.tensor  # short of the whole
    length: tl.tensor


@triton.jit
def _match(marker: tl.tensor, recent: tl.tensor, position: tl.tensor) -> _Match:
    """How the tokens up to `position` end, against a marker."""
    places = tl.arange(0, _MARKER_WIDTH)
    tokens = tl.load(marker + places)
    length = tl.sum((tokens >= 0).to(tl.int32), 0)
    # Line n lays the marker's first n tokens against the last n.
    seen = recent_token(recent, position + 1 - places[:, None] + places[None, :])
    fits = tl.min(((places[None, :] >= places[:, None]) | (seen == tokens[None, :])).to(tl.int32), 1)
    is_whole = tl.sum(tl.where(places == length, fits, 0), 0) != 0
    return _Match(is_whole, tl.max(tl.where(places < length, fits * places, 0), 0), length)


@triton.jit
def _think(
    markers: tl.tensor,
    recent: tl.tensor,
    position: tl.tensor,
    thought: tl.tensor,
    budget: tl.tensor,
    is_new: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The count after the token at `position`, and the token that it forces."""
    start = _match(markers, recent, position)
    end = _match(markers + _MARKER_WIDTH, recent, position)
    phrase = _match(markers + 2 * _MARKER_WIDTH, recent, position)
    amid_phrase = (thought >= budget) & (phrase.num_begun >= end.length)
    closes = phrase.is_whole | (end.is_whole & ~amid_phrase)
    opened = tl.where(start.is_whole, 0, _NOT_THINKING)
    thought = tl.where(is_new, tl.where(thought < 0, opened, tl.where(closes, _NOT_THINKING, thought + 1)), thought)
    place = tl.where(end.num_begun > phrase.num_begun, end.num_begun, _MARKER_WIDTH + phrase.num_begun)
    return thought, tl.load(markers + _MARKER_WIDTH + place, mask=thought >= budget, other=_NOT_FORCED)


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
    markers: tl.tensor, runs: Runs, slots: tl.tensor, located: LocatedRows, state: SamplingState, VOCAB: tl.constexpr
) -> None:
    rows, processors = state.rows, state.processors
    first = tl.program_id(0)
    length = tl.load(runs.lengths + first)
    first_row = tl.load(runs.rows + first)
    offsets = tl.arange(0, RECENT_TOKENS // 2)
    is_live = tl.load(located.cells + first_row + offsets, mask=offsets < length, other=_NO_CELL) != _NO_CELL
    tl.store(rows.kinds + first + offsets, DEAD, mask=(offsets < tl.abs(length)) & ~is_live)
    num_live = tl.sum(is_live.to(tl.int32), 0)
    if num_live > 0:
        slot = tl.load(slots + first_row).to(tl.int64)
        first_position = tl.load(located.positions + first_row)
        is_committed = tl.load(runs.is_committed + first) != 0
        recent = state.recent + slot * RECENT_TOKENS
        counted = tl.load(state.counted + slot)
        thought = tl.load(processors.thought + slot)
        budget = tl.load(processors.thinking_budget + slot)
        num_words = tl.load(processors.num_bad_words + slot)
        has_marks = tl.load(processors.has_marks + slot) != 0
        is_processed = has_marks | (tl.load(processors.has_allowed + slot) != 0)
        # Every thread must have read the slot's state before one of them advances it.
        tl.debug_barrier()
        for position in range(tl.minimum(counted, first_position), first_position + num_live):
            forced = tl.full([], _NOT_FORCED, tl.int32)
            if budget >= 0:
                thought, forced = _think(markers, recent, position, thought, budget, position >= counted)
            if is_committed & (position >= counted) & (position <= first_position):
                tl.store(processors.thought + slot, thought)
                tl.store(state.counted + slot, position + 1)
                if has_marks:
                    token = recent_token(recent, position)
                    line = slot * ((VOCAB + LINE_TOKENS - 1) // LINE_TOKENS) + token // LINE_TOKENS
                    word = processors.touched + line * GROUP_LANES + token % GROUP_LANES
                    tl.atomic_add(processors.marks + slot * VOCAB + token, ONE_COUNT, sem="relaxed")
                    tl.atomic_or(word, 1 << (token // GROUP_LANES % 32), sem="relaxed")
            if position >= first_position:
                index = first + position - first_position
                num_bans = 0
                if num_words > 0:
                    words = processors.bad_words + slot * (BAD_SEQUENCES * BAD_WORD_TOKENS)
                    start = tl.load(processors.output_start + slot)
                    num_bans = _list_bans(words, num_words, recent, position, start, rows.bans + index * BAD_SEQUENCES)
                has_mask = tl.load(rows.mask_lines + index) >= 0
                kind = tl.where(is_processed | has_mask | (forced >= 0) | (num_bans > 0), PROCESSED, PLAIN)
                tl.store(rows.kinds + index, kind)
                tl.store(rows.slots + index, slot)
                tl.store(rows.positions + index, position)
                tl.store(rows.forced + index, tl.where(has_mask, _NOT_FORCED, forced))
                tl.store(rows.num_bans + index, num_bans)


def prepare_rows_triton(markers: Tensor, runs: Runs, slots: Tensor, located: LocatedRows, state: SamplingState) -> None:
    _prepare_rows[(len(runs.rows),)](markers, runs, slots, located, state, state.processors.marks.shape[1])


prepare_rows = by_device(prepare_rows_triton, prepare_rows_torch)

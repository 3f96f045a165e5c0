"""Draws one token for each row of logits, by Gumbel-max under the shared noise.

Logits are read in their own dtype and never written. The result is the argmax of logit / temperature - log(noise)
over the tokens that min-p, top-k and top-p keep, in that order. Tied logits are kept or dropped together.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dispatch import by_device
from .limits import FAILED
from .noise import LANE_SLOTS, RowNoise, lane_noise, lane_token, token_noise
from .processors import NEG_INF, Row, load, load_one, open_row, process_torch
from .row_scans import (
    LAUNCH_OPTIONS,
    LOG2_E,
    LOWEST,
    NO_TOKEN,
    bracket,
    count_lanes,
    find_boundary,
    just_above,
    mass_from,
    summarise,
)
from .sampling_state import DEAD, PLAIN, PROCESSED, Filters, SamplingState

_FAILED = tl.constexpr(FAILED)


def lowest_kept_torch(row: Tensor, temperature: float, log_min_p: float, top_k: int, top_p: float) -> Tensor:
    peak = row.max()
    lowest = peak + temperature * log_min_p
    if 0 < top_k < len(row):
        lowest = torch.maximum(lowest, row.topk(top_k).values[-1])
    if top_p < 1:
        mass = ((row - peak) / temperature).exp() * (row >= lowest)
        total = mass.sum(dtype=torch.float64)
        # Tokens this light cannot reach the nucleus even together, so they need no sorting.
        heavy = mass >= total * (1 - top_p) / (2 * len(row))
        ranked, order = row[heavy].sort(descending=True)
        ranked_mass = mass[heavy][order].double()
        lowest = ranked[max(1, int((ranked_mass.cumsum(0) - ranked_mass < top_p * total).sum())) - 1]
    return lowest


def _sample_torch(row: Tensor, lowest_kept: Tensor, temperature: float, noise: RowNoise) -> int:
    scaled = ((row - row.max()) / temperature).masked_fill(row < lowest_kept, -math.inf)
    # Any token's score is a floor for the winner's; only tokens whose lane bound reaches it need their own noise.
    bounds = scaled - noise.lane_minimum.log()[noise.lanes_of(torch.arange(len(row), device=row.device))]
    likeliest = scaled.argmax()[None]
    floor = scaled[likeliest] - noise.of(likeliest).log()
    floor = torch.cat([floor, bounds[noise.holders[noise.holders < len(row)]]]).max()
    contenders = (bounds >= floor - 1e-3).nonzero().flatten()
    return int(contenders[(scaled[contenders] - noise.of(contenders).log()).argmax()])


def draw_torch(logits: Tensor, state: SamplingState, out: Tensor) -> None:
    """Fills `out` with the token after each live row's position, or FAILED."""
    rows = zip(*(field[: len(logits)].tolist() for field in state.rows[:4]), strict=True)
    for index, (kind, slot, position, forced) in enumerate(rows):
        if kind == DEAD.value:
            continue
        seed, temperature, log_min_p, top_k, top_p = (field[slot].item() for field in state.filters)
        row = process_torch(logits, index, state)
        peak, likeliest = row.max(0)
        if forced >= 0:
            out[index] = forced
        elif not math.isfinite(peak):
            out[index] = FAILED
        elif temperature == 0:
            out[index] = likeliest
        else:
            lowest_kept = lowest_kept_torch(row, temperature, log_min_p, int(top_k), top_p)
            noise = RowNoise(int(seed), position + 1, len(row), row.device)
            out[index] = _sample_torch(row, lowest_kept, temperature, noise)


@triton.jit
def _winner(
    row: Row,
    bounds: tl.tensor,
    lowest_kept: tl.tensor,
    dropped: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    seed: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    PROCESS: tl.constexpr,
) -> tl.tensor:
    """The best-scoring token above `dropped`. Opens lanes in the order of their bounds, until none can win."""
    best_score = tl.full([], LOWEST, tl.float32)
    best_token = tl.full([], NO_TOKEN, tl.int32)
    bound, lane = tl.max(bounds, 0, return_indices=True)
    while bound >= best_score:
        tokens = lane_token(lane, tl.arange(0, LANE_SLOTS))
        x = load(row, tokens, VOCAB, PROCESS)
        scores = (x - peak) * coldness - tl.log2(token_noise(seed, row.position + 1, tokens))
        score, slot = tl.max(tl.where((x >= lowest_kept) & (x > dropped), scores, NEG_INF), 0, return_indices=True)
        token = lane_token(lane, slot)
        best_token = tl.where((score > best_score) | ((score == best_score) & (token < best_token)), token, best_token)
        best_score = tl.maximum(score, best_score)
        bounds = tl.where(tl.arange(0, LANES) == lane, NEG_INF, bounds)
        bound, lane = tl.max(bounds, 0, return_indices=True)
    return best_token


@triton.jit
def _first_peak(
    row: Row, peaks: tl.tensor, peak: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr, PROCESS: tl.constexpr
) -> tl.tensor:
    """The lowest token id that holds the row's maximum."""
    tied_lanes = tl.where(peaks == peak, tl.arange(0, LANES), LANES)
    token = tl.full([], NO_TOKEN, tl.int32)
    lane = tl.min(tied_lanes, 0)
    while (lane < LANES) & (lane_token(lane, 0) < token):
        tokens = lane_token(lane, tl.arange(0, LANE_SLOTS))
        token = tl.minimum(token, tl.min(tl.where(load(row, tokens, VOCAB, PROCESS) == peak, tokens, NO_TOKEN), 0))
        lane = tl.min(tl.where(tied_lanes > lane, tied_lanes, LANES), 0)
    return token


@triton.jit
def _sample(
    row: Row,
    peaks: tl.tensor,
    lane_masses: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    filters: Filters,
    slot: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    PROCESS: tl.constexpr,
) -> tl.tensor:
    seed = tl.load(filters.seed + slot)
    top_k = tl.load(filters.top_k + slot).to(tl.float32)
    top_p = tl.load(filters.top_p + slot)
    lowest_kept = peak + tl.load(filters.temperature + slot) * tl.load(filters.log_min_p + slot)
    peak_masses = tl.exp2((peaks - peak) * coldness)
    lane_masses *= peak_masses

    # The lanes bound what min-p and top-k keep, and its mass. The row is read again only if the bounds leave doubt.
    is_exact = (top_k == 0) & (lowest_kept == NEG_INF)
    surely_kept = peaks >= lowest_kept
    if top_k > 0:
        low, high = bracket(peaks, tl.full([LANES], 1.0, tl.float32), peak, top_k)
        lowest_kept = tl.maximum(lowest_kept, low)
        surely_kept &= (peaks > high) | (peaks == peak)
    most_nucleus = top_p * tl.sum(tl.where(peaks >= lowest_kept, lane_masses, 0.0), 0)
    least_nucleus = most_nucleus
    if not is_exact:
        least_nucleus = top_p * tl.sum(tl.where(surely_kept, peak_masses, 0.0), 0)

    lane_minimum, _holders = lane_noise(seed, row.position + 1, tl.arange(0, LANES))
    # The margin covers a bound and a score that round differently.
    bounds = (peaks - peak) * coldness - tl.log2(lane_minimum) + 1e-4

    # A winner that is not kept is dropped with all below it, and the rest compete again under the same noise.
    dropped = tl.full([], NEG_INF, tl.float32)
    token = tl.full([], -1, tl.int32)
    while token < 0:
        bounds = tl.where((peaks >= lowest_kept) & (peaks > dropped), bounds, NEG_INF)
        token = _winner(row, bounds, lowest_kept, dropped, peak, coldness, seed, VOCAB, LANES, PROCESS)
        dropped = peak
        if (top_k > 0) | (top_p < 1):
            dropped = load_one(row, token, VOCAB, PROCESS)
        if dropped < peak:
            higher = peaks > dropped
            most_above = tl.sum(tl.where(higher, lane_masses, 0.0), 0)
            least_above = tl.sum(tl.where(higher, peak_masses, 0.0), 0)
            if not is_exact:
                # Beside its peak, a lane holds no more tokens above the winner than its other mass pays for.
                others = (lane_masses * 1.0001 - peak_masses) * tl.exp2((peak - dropped) * coldness)
                most_tokens = tl.sum(tl.where(higher, 1 + tl.floor(tl.minimum(others, LANE_SLOTS)), 0.0), 0)
                is_exact = (top_k > 0) & (most_tokens >= top_k)
                is_exact |= (top_p < 1) & (most_above >= least_nucleus) & (least_above < most_nucleus)
                if is_exact & (top_k > 0):
                    lowest_kept = find_boundary(row, lowest_kept, peak, 0.0, top_k, VOCAB, PROCESS)
                if is_exact & (top_p < 1):
                    most_nucleus = top_p * mass_from(row, lowest_kept, peak, coldness, VOCAB, PROCESS)
                    least_nucleus = most_nucleus
            is_kept = dropped >= lowest_kept
            if is_kept & (top_p < 1) & (most_above >= least_nucleus):
                is_kept = least_above < most_nucleus
                if is_kept:
                    is_kept = mass_from(row, just_above(dropped), peak, coldness, VOCAB, PROCESS) < most_nucleus
            token = tl.where(is_kept, token, -1)
    return token


@triton.jit
def _draw(
    logits: tl.tensor,
    state: SamplingState,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    PROCESS: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    if tl.load(state.rows.kinds + index) == (PROCESSED if PROCESS else PLAIN):
        row = open_row(logits, index, state, VOCAB)
        token = row.forced
        if token < 0:
            slot = tl.load(state.rows.slots + index)
            temperature = tl.load(state.filters.temperature + slot)
            coldness = LOG2_E / tl.where(temperature == 0, 1.0, temperature)
            peaks, masses, _count = summarise(row, coldness, 0.0, VOCAB, LANES, PROCESS)
            peak = tl.max(peaks, 0)
            if not tl.sum(masses, 0) > 0:
                token = tl.full([], _FAILED, tl.int32)
            elif temperature == 0:
                token = _first_peak(row, peaks, peak, VOCAB, LANES, PROCESS)
            else:
                token = _sample(row, peaks, masses, peak, coldness, state.filters, slot, VOCAB, LANES, PROCESS)
        tl.store(out + index, token)


def draw_triton(logits: Tensor, state: SamplingState, out: Tensor) -> None:
    rows, vocab_size = logits.shape
    # Each variant takes its own kind of row, so that plain rows do not pay for the processors' registers.
    for process in (False, True):
        _draw[(rows,)](logits, state, out, vocab_size, count_lanes(vocab_size), process, **LAUNCH_OPTIONS)


draw = by_device(draw_triton, draw_torch)

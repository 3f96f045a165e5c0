"""Samples one token for each row of logits, by Gumbel-max under the shared noise.

Logits are read in their own dtype and never written. The result is the argmax of logit / temperature - log(noise) over
the tokens that min-p, top-k and top-p keep, in that order. Tied logits are kept or dropped together.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import pdl
from ..dispatch import by_device
from .lane_summaries import LaneSummaries, summarise_few_rows
from .limits import FAILED
from .noise import LANE_SIZE, RowNoise, lane_noise, lane_token, token_noise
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
    summarise_lanes,
)
from .state import DEAD, PLAIN, PROCESSED, Filters, SamplingState

_FAILED = tl.constexpr(FAILED)


def lowest_kept_torch(row: Tensor, temperature: float, log_min_p: float, top_k: int, top_p: float) -> Tensor:
    max_logit = row.max()
    lowest = max_logit + temperature * log_min_p
    if 0 < top_k < len(row):
        lowest = torch.maximum(lowest, row.topk(top_k).values[-1])
    if top_p < 1:
        mass = ((row - max_logit) / temperature).exp() * (row >= lowest)
        total = mass.sum(dtype=torch.float64)
        # These tokens cannot reach the top-p nucleus even together, so they need no sorting.
        heavy = mass >= total * (1 - top_p) / (2 * len(row))
        ranked, order = row[heavy].sort(descending=True)
        ranked_mass = mass[heavy][order].double()
        lowest = ranked[max(1, int((ranked_mass.cumsum(0) - ranked_mass < top_p * total).sum())) - 1]
    return lowest


def draw_torch(row: Tensor, lowest_kept: Tensor, temperature: float, noise: RowNoise) -> int:
    scaled = ((row - row.max()) / temperature).masked_fill(row < lowest_kept, -math.inf)
    # Any token's score is a lower bound for the winner's. Only tokens whose lane bound reaches it need their own noise.
    bounds = scaled - noise.lane_minimum.log()[noise.lanes_of(torch.arange(len(row), device=row.device))]
    likeliest = scaled.argmax()[None]
    floor = scaled[likeliest] - noise.of(likeliest).log()
    floor = torch.cat([floor, bounds[noise.holders[noise.holders < len(row)]]]).max()
    contenders = (bounds >= floor - 1e-3).nonzero().flatten()
    return int(contenders[(scaled[contenders] - noise.of(contenders).log()).argmax()])


def sample_tokens_torch(logits: Tensor, state: SamplingState, out: Tensor, is_draft: bool = False) -> None:
    """Fills `out` with the token after each live row's position, or FAILED.

    Only for a draft may the number of rows decide a near-tie at the edge of the top-p nucleus.
    """
    rows = zip(*(field[: len(logits)].tolist() for field in state.rows[:4]), strict=True)
    for index, (kind, request_index, position, forced) in enumerate(rows):
        if kind == DEAD.value:
            continue
        seed, temperature, log_min_p, top_k, top_p = (field[request_index].item() for field in state.filters)
        row = process_torch(logits, index, state)
        max_logit, likeliest = row.max(0)
        if forced >= 0:
            out[index] = forced
        elif not math.isfinite(max_logit):
            out[index] = FAILED
        elif temperature == 0:
            out[index] = likeliest
        else:
            lowest_kept = lowest_kept_torch(row, temperature, log_min_p, int(top_k), top_p)
            noise = RowNoise(int(seed), position + 1, len(row), row.device)
            out[index] = draw_torch(row, lowest_kept, temperature, noise)


@triton.jit
def _winner(
    row: Row,
    bounds: tl.tensor,
    lowest_kept: tl.tensor,
    dropped: tl.tensor,
    max_logit: tl.tensor,
    inv_temperature_log2: tl.tensor,
    seed: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    PROCESS: tl.constexpr,
) -> tl.tensor:
    """The best-scoring token with a logit above `dropped`.

    It reads lanes in order of their bounds, until none can win.
    """
    best_score = tl.full([], LOWEST, tl.float32)
    best_token = tl.full([], NO_TOKEN, tl.int32)
    bound, lane = tl.max(bounds, 0, return_indices=True)
    while bound >= best_score:
        tokens = lane_token(lane, tl.arange(0, LANE_SIZE))
        x = load(row, tokens, VOCAB, PROCESS)
        scores = (x - max_logit) * inv_temperature_log2 - tl.log2(token_noise(seed, row.position + 1, tokens))
        score, request_index = tl.max(
            tl.where((x >= lowest_kept) & (x > dropped), scores, NEG_INF), 0, return_indices=True
        )
        token = lane_token(lane, request_index)
        best_token = tl.where((score > best_score) | ((score == best_score) & (token < best_token)), token, best_token)
        best_score = tl.maximum(score, best_score)
        bounds = tl.where(tl.arange(0, LANES) == lane, NEG_INF, bounds)
        bound, lane = tl.max(bounds, 0, return_indices=True)
    return best_token


@triton.jit
def _argmax(
    row: Row,
    lane_maxima: tl.tensor,
    max_logit: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    PROCESS: tl.constexpr,
) -> tl.tensor:
    """The lowest token id that holds the row's maximum."""
    tied_lanes = tl.where(lane_maxima == max_logit, tl.arange(0, LANES), LANES)
    token = tl.full([], NO_TOKEN, tl.int32)
    lane = tl.min(tied_lanes, 0)
    while (lane < LANES) & (lane_token(lane, 0) < token):
        tokens = lane_token(lane, tl.arange(0, LANE_SIZE))
        token = tl.minimum(token, tl.min(tl.where(load(row, tokens, VOCAB, PROCESS) == max_logit, tokens, NO_TOKEN), 0))
        lane = tl.min(tl.where(tied_lanes > lane, tied_lanes, LANES), 0)
    return token


@triton.jit
def _sample(
    row: Row,
    lane_maxima: tl.tensor,
    lane_masses: tl.tensor,
    lane_leads: tl.tensor,
    max_logit: tl.tensor,
    inv_temperature_log2: tl.tensor,
    filters: Filters,
    request_index: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    PROCESS: tl.constexpr,
) -> tl.tensor:
    seed = tl.load(filters.seed + request_index)
    top_k = tl.load(filters.top_k + request_index).to(tl.float32)
    top_p = tl.load(filters.top_p + request_index)
    lowest_kept = max_logit + tl.load(filters.temperature + request_index) * tl.load(filters.log_min_p + request_index)
    maxima_masses = tl.exp2((lane_maxima - max_logit) * inv_temperature_log2)
    lane_masses *= maxima_masses

    # The lane summaries bound what min-p and top-k keep, and its mass. The row is read again only if that is not
    # enough.
    is_exact = (top_k == 0) & (lowest_kept == NEG_INF)
    surely_kept = lane_maxima >= lowest_kept
    if top_k > 0:
        low, high = bracket(lane_maxima, tl.full([LANES], 1.0, tl.float32), max_logit, top_k)
        lowest_kept = tl.maximum(lowest_kept, low)
        surely_kept &= (lane_maxima > high) | (lane_maxima == max_logit)
    nucleus_high = top_p * tl.sum(tl.where(lane_maxima >= lowest_kept, lane_masses, 0.0), 0)
    nucleus_low = nucleus_high
    if not is_exact:
        nucleus_low = top_p * tl.sum(tl.where(surely_kept, maxima_masses, 0.0), 0)

    if lane_leads is None:
        lane_minimum, _holders = lane_noise(seed, row.position + 1, tl.arange(0, LANES))
        leads = -tl.log2(lane_minimum)
    else:
        leads = lane_leads
    # The margin covers a bound and a score that round differently.
    bounds = (lane_maxima - max_logit) * inv_temperature_log2 + leads + 1e-4

    # If the filters drop the winner, drop every lower logit too, and let the rest compete again under the same noise.
    dropped = tl.full([], NEG_INF, tl.float32)
    token = tl.full([], -1, tl.int32)
    while token < 0:
        bounds = tl.where((lane_maxima >= lowest_kept) & (lane_maxima > dropped), bounds, NEG_INF)
        token = _winner(row, bounds, lowest_kept, dropped, max_logit, inv_temperature_log2, seed, VOCAB, LANES, PROCESS)
        dropped = max_logit
        if (top_k > 0) | (top_p < 1):
            dropped = load_one(row, token, VOCAB, PROCESS)
        if dropped < max_logit:
            higher = lane_maxima > dropped
            above_high = tl.sum(tl.where(higher, lane_masses, 0.0), 0)
            above_low = tl.sum(tl.where(higher, maxima_masses, 0.0), 0)
            if not is_exact:
                # A lane's mass beyond its maximum bounds how many more of its tokens can be above the winner.
                others = (lane_masses * 1.0001 - maxima_masses) * tl.exp2((max_logit - dropped) * inv_temperature_log2)
                max_tokens_above = tl.sum(tl.where(higher, 1 + tl.floor(tl.minimum(others, LANE_SIZE)), 0.0), 0)
                is_exact = (top_k > 0) & (max_tokens_above >= top_k)
                is_exact |= (top_p < 1) & (above_high >= nucleus_low) & (above_low < nucleus_high)
                if is_exact & (top_k > 0):
                    lowest_kept = find_boundary(row, lowest_kept, max_logit, 0.0, top_k, VOCAB, PROCESS)
                if is_exact & (top_p < 1):
                    nucleus_high = top_p * mass_from(row, lowest_kept, max_logit, inv_temperature_log2, VOCAB, PROCESS)
                    nucleus_low = nucleus_high
            is_kept = dropped >= lowest_kept
            if is_kept & (top_p < 1) & (above_high >= nucleus_low):
                is_kept = above_low < nucleus_high
                if is_kept:
                    is_kept = (
                        mass_from(row, just_above(dropped), max_logit, inv_temperature_log2, VOCAB, PROCESS)
                        < nucleus_high
                    )
            token = tl.where(is_kept, token, -1)
    return token


@triton.jit
def _sample_rows(
    logits: tl.tensor,
    state: SamplingState,
    summaries: LaneSummaries,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    PROCESS: tl.constexpr,
    IS_DRAFT: tl.constexpr,
) -> None:
    pdl.wait_and_launch_next()
    index = tl.program_id(0)
    if tl.load(state.rows.kinds + index) == (PROCESSED if PROCESS else PLAIN):
        row = open_row(logits, index, state, VOCAB)
        token = row.forced
        if token < 0:
            request_index = tl.load(state.rows.request_indices + index)
            temperature = tl.load(state.filters.temperature + request_index)
            inv_temperature_log2 = LOG2_E / tl.where(temperature == 0, 1.0, temperature)
            if summaries is None:
                lane_maxima, masses, _count = summarise_lanes(row, inv_temperature_log2, 0.0, VOCAB, LANES, PROCESS)
                leads = None
            else:
                places = index * LANES + tl.arange(0, LANES)
                lane_maxima, masses = tl.load(summaries.maxima + places), tl.load(summaries.masses + places)
                leads = tl.load(summaries.leads + places)
                # The nucleus rests on sums, which must round as they do in a larger batch.
                if not IS_DRAFT and tl.load(state.filters.top_p + request_index) < 1:
                    _maxima, masses, _count = summarise_lanes(row, inv_temperature_log2, 0.0, VOCAB, LANES, False)
            max_logit = tl.max(lane_maxima, 0)
            if not tl.sum(masses, 0) > 0:
                token = tl.full([], _FAILED, tl.int32)
            elif temperature == 0:
                token = _argmax(row, lane_maxima, max_logit, VOCAB, LANES, PROCESS)
            else:
                token = _sample(
                    row,
                    lane_maxima,
                    masses,
                    leads,
                    max_logit,
                    inv_temperature_log2,
                    state.filters,
                    request_index,
                    VOCAB,
                    LANES,
                    PROCESS,
                )
        tl.store(out + index, token)


def sample_tokens_triton(logits: Tensor, state: SamplingState, out: Tensor, is_draft: bool = False) -> None:
    rows, vocab_size = logits.shape
    options = LAUNCH_OPTIONS | {"launch_pdl": pdl.has_pdl(logits.device)}
    sizes = (vocab_size, count_lanes(vocab_size))
    # One launch for plain rows and one for rows with logits processors, which need more registers.
    for process, summaries in ((False, summarise_few_rows(logits, state)), (True, None)):
        _sample_rows[(rows,)](logits, state, summaries, out, *sizes, process, is_draft and bool(summaries), **options)


sample_tokens = by_device(sample_tokens_triton, sample_tokens_torch)

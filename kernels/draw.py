"""Draws one token for each row of logits, by Gumbel-max under the shared noise.

Logits are read in their own dtype and never written. The result is the argmax of logit / temperature - log(noise)
over the tokens that min-p, top-k and top-p keep, in that order. Tied logits are kept or dropped together.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dispatch import by_device
from .noise import GROUP_LANES, GROUP_TOKENS, LANE_SLOTS, RowNoise, lane_noise, lane_token, token_noise

# Drawn for a row that holds NaN or +inf, or nothing above -inf.
FAILED = -2
_FAILED = tl.constexpr(FAILED)
_NEG_INF = tl.constexpr(float("-inf"))
_INF = tl.constexpr(float("inf"))
_LOWEST = tl.constexpr(-3.4028234663852886e38)
_NO_TOKEN = tl.constexpr(2**31 - 1)
_SCAN_BLOCK = tl.constexpr(8192)


class SamplerState(NamedTuple):
    """One entry for each request slot."""

    seed: Tensor  # int64, all bits count
    temperature: Tensor  # float32; 0 is greedy, with the filters off
    log_min_p: Tensor  # float32; -inf is off
    top_k: Tensor  # int32; 0 is off
    top_p: Tensor  # float32; 1 is off


def _lowest_kept_torch(row: Tensor, temperature: float, log_min_p: float, top_k: int, top_p: float) -> Tensor:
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


def draw_torch(logits: Tensor, slots: Tensor, positions: Tensor, state: SamplerState) -> Tensor:
    """Row i of `logits` came from the token at `positions[i]`, and draws the next with the settings of `slots[i]`."""
    settings = zip(*(field[slots].tolist() for field in state), strict=True)
    tokens = []
    for row, position, (seed, temperature, *filters) in zip(logits, positions.tolist(), settings, strict=True):
        peak, likeliest = row.max(0)
        if not math.isfinite(peak):
            tokens.append(FAILED)
        elif temperature == 0:
            tokens.append(int(likeliest))
        else:
            row = row.float()
            noise = RowNoise(seed, position + 1, len(row), row.device)
            tokens.append(_sample_torch(row, _lowest_kept_torch(row, temperature, *filters), temperature, noise))
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


@triton.jit
def _load(row: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(row + tokens, mask=tokens < VOCAB, other=_NEG_INF).to(tl.float32)


@triton.jit
def _summarise_lanes(
    row: tl.tensor, coldness: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr, SLOTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The one full read: each lane's largest logit, with NaN as +inf, and its mass relative to that."""
    STRIDE: tl.constexpr = 8
    tokens = lane_token(tl.arange(0, LANES), 0)[None, :] + tl.arange(0, STRIDE)[:, None] * GROUP_LANES
    peaks = tl.full([LANES], _LOWEST, tl.float32)
    masses = tl.zeros([LANES], tl.float32)
    for slot in range(0, SLOTS, STRIDE):
        x = _load(row, tokens + slot * GROUP_LANES, VOCAB)
        new_peaks = tl.maximum(peaks, tl.max(tl.where(x == x, x, _INF), 0))
        masses = masses * tl.exp((peaks - new_peaks) * coldness)
        masses += tl.sum(tl.exp((x - new_peaks[None, :]) * coldness), 0)
        peaks = new_peaks
    return tl.where(masses == 0, _NEG_INF, peaks), masses


@triton.jit
def _mass_beyond(
    row: tl.tensor, level: tl.tensor, peak: tl.tensor, coldness: tl.tensor, VOCAB: tl.constexpr, TIES: tl.constexpr
) -> tl.tensor:
    """The mass of the logits above `level`, and with TIES of those at it."""
    mass = tl.zeros([_SCAN_BLOCK], tl.float32)
    for start in range(0, VOCAB, _SCAN_BLOCK):
        x = _load(row, start + tl.arange(0, _SCAN_BLOCK), VOCAB)
        mass += tl.where((x >= level) if TIES else (x > level), tl.exp((x - peak) * coldness), 0.0)
    return tl.sum(mass, 0)


@triton.jit
def _kth_largest(
    row: tl.tensor, lane_peaks: tl.tensor, peak: tl.tensor, k: tl.tensor, VOCAB: tl.constexpr
) -> tl.tensor:
    # k lanes that reach a level prove that k tokens do, and finding that level reads no logits.
    low = tl.min(tl.where(lane_peaks > _NEG_INF, lane_peaks, peak), 0)
    high = peak
    if tl.sum((lane_peaks >= low).to(tl.int32), 0) >= k:
        for _ in range(16):
            middle = low / 2 + high / 2
            enough = tl.sum((lane_peaks >= middle).to(tl.int32), 0) >= k
            low = tl.where(enough, middle, low)
            high = tl.where(enough, high, middle)
    else:
        low = tl.full([], _LOWEST, tl.float32)

    # Each read moves one end onto a real logit. The answer is usually just above `low`, so try there first.
    high = peak
    reads = 0
    while low < high:
        middle = low / 2 + high / 2
        probe = tl.where((reads < 3) | (middle >= high) | (middle < low), low, middle)
        count = tl.zeros([_SCAN_BLOCK], tl.int32)
        next_up = tl.full([_SCAN_BLOCK], _INF, tl.float32)
        next_down = tl.full([_SCAN_BLOCK], _NEG_INF, tl.float32)
        for start in range(0, VOCAB, _SCAN_BLOCK):
            x = _load(row, start + tl.arange(0, _SCAN_BLOCK), VOCAB)
            count += (x > probe).to(tl.int32)
            next_up = tl.minimum(next_up, tl.where(x > probe, x, _INF))
            next_down = tl.maximum(next_down, tl.where(x > probe, _NEG_INF, x))
        if tl.sum(count, 0) >= k:
            low = tl.min(next_up, 0)
        else:
            high = tl.max(next_down, 0)
        reads += 1
    return high


@triton.jit
def _winner(
    row: tl.tensor,
    bounds: tl.tensor,
    lowest_kept: tl.tensor,
    dropped: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    seed: tl.tensor,
    position: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """The best-scoring token above `dropped`. Opens lanes in the order of their bounds, until none can win."""
    best_score = tl.full([], _LOWEST, tl.float32)
    best_token = tl.full([], _NO_TOKEN, tl.int32)
    bound = tl.max(bounds, 0)
    while bound >= best_score:
        lane = tl.min(tl.where(bounds == bound, tl.arange(0, LANES), LANES), 0)
        tokens = lane_token(lane, tl.arange(0, LANE_SLOTS))
        x = _load(row, tokens, VOCAB)
        scores = (x - peak) * coldness - tl.log(token_noise(seed, position, tokens))
        scores = tl.where((x >= lowest_kept) & (x > dropped), scores, _NEG_INF)
        score = tl.max(scores, 0)
        if score >= best_score:
            token = tl.min(tl.where(scores == score, tokens, _NO_TOKEN), 0)
            best_token = tl.where(score > best_score, token, tl.minimum(token, best_token))
            best_score = score
        bounds = tl.where(tl.arange(0, LANES) == lane, _NEG_INF, bounds)
        bound = tl.max(bounds, 0)
    return best_token


@triton.jit
def _first_peak(
    row: tl.tensor, lane_peaks: tl.tensor, peak: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """The lowest token id that holds the row's maximum."""
    tied_lanes = tl.where(lane_peaks == peak, tl.arange(0, LANES), LANES)
    token = tl.full([], _NO_TOKEN, tl.int32)
    lane = tl.min(tied_lanes, 0)
    while lane < LANES:
        tokens = lane_token(lane, tl.arange(0, LANE_SLOTS))
        token = tl.minimum(token, tl.min(tl.where(_load(row, tokens, VOCAB) == peak, tokens, _NO_TOKEN), 0))
        lane = tl.min(tl.where(tied_lanes > lane, tied_lanes, LANES), 0)
    return token


@triton.jit
def _draw(
    logits: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    seeds: tl.tensor,
    temperatures: tl.tensor,
    log_min_ps: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * VOCAB
    slot = tl.load(slots + index)
    temperature = tl.load(temperatures + slot)
    coldness = 1 / tl.where(temperature == 0, 1.0, temperature)
    lane_peaks, lane_masses = _summarise_lanes(row, coldness, VOCAB, LANES, SLOTS)
    peak = tl.max(lane_peaks, 0)

    if (peak == _INF) | (peak == _NEG_INF):
        token = tl.full([], _FAILED, tl.int32)
    elif temperature == 0:
        token = _first_peak(row, lane_peaks, peak, VOCAB, LANES)
    else:
        seed = tl.load(seeds + slot)
        position = tl.load(positions + index) + 1
        top_k = tl.load(top_ks + slot)
        top_p = tl.load(top_ps + slot)
        lowest_kept = peak + temperature * tl.load(log_min_ps + slot)
        if (top_k > 0) & (top_k < VOCAB):
            lowest_kept = tl.maximum(lowest_kept, _kth_largest(row, lane_peaks, peak, top_k, VOCAB))
        scaled_peaks = (lane_peaks - peak) * coldness
        peak_masses = tl.exp(scaled_peaks)
        lane_masses *= peak_masses
        nucleus = top_p * tl.sum(lane_masses, 0)
        if (top_p < 1) & (lowest_kept > _NEG_INF):
            nucleus = top_p * _mass_beyond(row, lowest_kept, peak, coldness, VOCAB, True)
        lane_minimum, _holders = lane_noise(seed, position, tl.arange(0, LANES))
        # The margin covers a bound and a score that round differently.
        bounds = tl.where(lane_peaks >= lowest_kept, scaled_peaks - tl.log(lane_minimum) + 1e-4, _NEG_INF)

        # A winner outside the nucleus is dropped with all below it, and the rest compete again under the same noise.
        dropped = tl.full([], _NEG_INF, tl.float32)
        token = tl.full([], -1, tl.int32)
        while token < 0:
            bounds = tl.where(lane_peaks > dropped, bounds, _NEG_INF)
            token = _winner(row, bounds, lowest_kept, dropped, peak, coldness, seed, position, VOCAB, LANES)
            dropped = _load(row, token, VOCAB)
            higher = lane_peaks > dropped
            if (top_p < 1) & (dropped < peak) & (tl.sum(tl.where(higher, lane_masses, 0.0), 0) >= nucleus):
                mass_above = tl.sum(tl.where(higher, peak_masses, 0.0), 0)
                if mass_above < nucleus:
                    mass_above = _mass_beyond(row, dropped, peak, coldness, VOCAB, False)
                token = tl.where(mass_above < nucleus, token, -1)
    tl.store(out + index, token)


def draw_triton(logits: Tensor, slots: Tensor, positions: Tensor, state: SamplerState) -> Tensor:
    rows, vocab_size = logits.shape
    out = torch.empty(rows, dtype=torch.int32, device=logits.device)
    lanes = triton.next_power_of_2(triton.cdiv(vocab_size, GROUP_TOKENS)) * GROUP_LANES.value
    used_slots = min(LANE_SLOTS.value, triton.cdiv(vocab_size, GROUP_LANES.value))
    _draw[(rows,)](logits, slots, positions, *state, out, VOCAB=vocab_size, LANES=lanes, SLOTS=used_slots, num_warps=8)
    return out


draw = by_device(draw_triton, draw_torch)

"""Whole reads of a row of logits: the summary of its lanes, and the searches for when that does not settle a thing.

A mass is exp2((logit - peak) * coldness), so coldness is log2(e) / temperature.
"""

import triton
import triton.language as tl

from .noise import GROUP_LANES, LANE_SLOTS
from .processors import NEG_INF, Row, allowed_tile, load, touched_words
from .sampling_state import LINE_TOKENS, Filters

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.4028234663852886e38)
NO_TOKEN = tl.constexpr(2**31 - 1)
# With this many warps each thread owns 8 whole lanes, so the summary's loop needs no exchange between threads.
# The cap on registers fits three rows on a multiprocessor, so that some read while others search.
LAUNCH_OPTIONS = {"num_warps": 4, "maxnreg": 168}
_INF = tl.constexpr(float("inf"))
_TILE_SLOTS = tl.constexpr(8)
_GROUP_TOKENS = tl.constexpr(GROUP_LANES.value * LANE_SLOTS.value)


def count_lanes(vocab_size: int) -> int:
    return triton.next_power_of_2(triton.cdiv(vocab_size, _GROUP_TOKENS.value)) * GROUP_LANES.value


@triton.jit
def _scan_group(
    row: Row,
    group_start: tl.tensor,
    sums: tl.tuple,
    settings: tl.tuple,
    ABSORB: tl.constexpr,
    VOCAB: tl.constexpr,
    PROCESS: tl.constexpr,
) -> tl.tuple:
    """Passes each logit of 1024 lanes to `sums = ABSORB(x, sums, settings)`, as [slots, lanes] padded with -inf."""
    lanes, slots = tl.arange(0, GROUP_LANES), tl.arange(0, _TILE_SLOTS)[:, None]
    for line_start in range(group_start, tl.minimum(group_start + _GROUP_TOKENS, VOCAB), LINE_TOKENS):
        # Few tokens are touched. The dense read leaves them out, and they are gathered after it.
        if PROCESS:
            words = touched_words(row, line_start // LINE_TOKENS, VOCAB, 1)
        for start in range(line_start, tl.minimum(line_start + LINE_TOKENS, VOCAB), _TILE_SLOTS * GROUP_LANES):
            x = load(row, tl.multiple_of(start, GROUP_LANES) + slots * GROUP_LANES + lanes[None, :], VOCAB, False)
            if PROCESS:
                x = tl.where((words >> (start // GROUP_LANES % 32)) & (1 << slots) != 0, NEG_INF, x)
                if row.has_allowed | row.has_mask:
                    x = tl.where(allowed_tile(row, start, VOCAB, _TILE_SLOTS), x, NEG_INF)
            sums = ABSORB(x, sums, settings)
    if PROCESS:
        LINES: tl.constexpr = _GROUP_TOKENS // LINE_TOKENS
        lines = tl.arange(0, LINES)[:, None]
        left = touched_words(row, group_start // LINE_TOKENS, VOCAB, LINES)
        line = tl.min(tl.where(left != 0, lines, LINES), 0)
        while tl.min(line, 0) < LINES:
            word = tl.sum(tl.where(lines == line[None, :], left, 0), 0)
            lowest_bit = word & -word
            slot = line * 32 + ((lowest_bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255) - 127
            tokens = tl.where(line < LINES, group_start + slot * GROUP_LANES + lanes, VOCAB)
            sums = ABSORB(load(row, tokens, VOCAB, True)[None, :], sums, settings)
            left ^= tl.where(lines == line[None, :], lowest_bit[None, :], 0)
            line = tl.min(tl.where(left != 0, lines, LINES), 0)
    return sums


@triton.jit
def _add_to_summary(x: tl.tensor, sums: tl.tuple, settings: tl.tuple) -> tl.tuple:
    peaks, masses, counts = sums
    coldness, level = settings
    new_peaks = tl.maximum(peaks, tl.max(x, 0))
    masses = masses * tl.exp2((peaks - new_peaks) * coldness) + tl.sum(tl.exp2((x - new_peaks[None, :]) * coldness), 0)
    return new_peaks, masses, counts + tl.sum((x > level).to(tl.int32), 0)


@triton.jit
def summarise(
    row: Row, coldness: tl.tensor, level: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr, PROCESS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each lane's peak and its mass relative to that peak, and how many logits exceed `level`.

    NaN or +inf makes a mass NaN. The count costs nothing when it is not used.
    """
    GROUPS: tl.constexpr = LANES // GROUP_LANES
    all_peaks = tl.full([GROUPS, GROUP_LANES], NEG_INF, tl.float32)
    all_masses = tl.zeros([GROUPS, GROUP_LANES], tl.float32)
    counts = tl.zeros([GROUP_LANES], tl.int32)
    for start in range(0, VOCAB, _GROUP_TOKENS):
        sums = (tl.full([GROUP_LANES], LOWEST, tl.float32), tl.zeros([GROUP_LANES], tl.float32), counts)
        peaks, masses, counts = _scan_group(row, start, sums, (coldness, level), _add_to_summary, VOCAB, PROCESS)
        is_group = tl.arange(0, GROUPS)[:, None] == start // _GROUP_TOKENS
        all_peaks = tl.where(is_group, tl.where(masses == 0, NEG_INF, peaks)[None, :], all_peaks)
        all_masses = tl.where(is_group, masses[None, :], all_masses)
    return tl.reshape(all_peaks, [LANES]), tl.reshape(all_masses, [LANES]), tl.sum(counts, 0)


@triton.jit
def _add_mass(x: tl.tensor, sums: tl.tuple, settings: tl.tuple) -> tl.tuple:
    level, peak, coldness = settings
    return (sums[0] + tl.sum(tl.where(x >= level, tl.exp2((x - peak) * coldness), 0.0), 0),)


@triton.jit
def mass_from(
    row: Row, level: tl.tensor, peak: tl.tensor, coldness: tl.tensor, VOCAB: tl.constexpr, PROCESS: tl.constexpr
) -> tl.tensor:
    """The mass of the logits at or above `level`."""
    sums = (tl.zeros([GROUP_LANES], tl.float32),)
    for start in range(0, VOCAB, _GROUP_TOKENS):
        sums = _scan_group(row, start, sums, (level, peak, coldness), _add_mass, VOCAB, PROCESS)
    return tl.sum(sums[0], 0)


@triton.jit
def just_above(value: tl.tensor) -> tl.tensor:
    """The next normal float32."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(value == 0, 1 << 23, tl.where(value > 0, bits + 1, bits - 1)).to(tl.float32, bitcast=True)


@triton.jit
def bracket(peaks: tl.tensor, weights: tl.tensor, peak: tl.tensor, goal: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two close levels: the lane peaks from the first up weigh `goal` or more, and those above the second less.

    Both are LOWEST if all lane peaks weigh less. Reads no logits.
    """
    low = tl.min(tl.where(peaks > NEG_INF, peaks, peak), 0)
    high = peak
    if tl.sum(tl.where(peaks >= low, weights, 0.0), 0) >= goal:
        for _ in range(14):
            middle = low / 2 + high / 2
            enough = tl.sum(tl.where(peaks >= middle, weights, 0.0), 0) >= goal
            low = tl.where(enough, middle, low)
            high = tl.where(enough, high, middle)
    else:
        low = tl.full([], LOWEST, tl.float32)
        high = low
    return low, high


@triton.jit
def _add_to_probe(x: tl.tensor, sums: tl.tuple, settings: tl.tuple) -> tl.tuple:
    weight, next_up, next_down = sums
    probe, peak, coldness = settings
    weight += tl.sum(tl.where(x > probe, tl.exp2((x - peak) * coldness), 0.0), 0)
    next_up = tl.minimum(next_up, tl.min(tl.where(x > probe, x, _INF), 0))
    return weight, next_up, tl.maximum(next_down, tl.max(tl.where(x > probe, NEG_INF, x), 0))


@triton.jit
def find_boundary(
    row: Row,
    low: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    goal: tl.tensor,
    VOCAB: tl.constexpr,
    PROCESS: tl.constexpr,
) -> tl.tensor:
    """The highest level, from `low` up, that keeps a mass of `goal`. At a coldness of 0, mass counts tokens."""
    high = peak
    reads = 0
    # Each read moves one end onto a real logit. The answer is usually just above `low`, so try there first.
    while low < high:
        middle = low / 2 + high / 2
        probe = tl.where((reads < 3) | (middle >= high) | (middle < low), low, middle)
        zeros = tl.zeros([GROUP_LANES], tl.float32)
        sums = (zeros, zeros + _INF, zeros - _INF)
        for start in range(0, VOCAB, _GROUP_TOKENS):
            sums = _scan_group(row, start, sums, (probe, peak, coldness), _add_to_probe, VOCAB, PROCESS)
        if tl.sum(sums[0], 0) >= goal:
            low = tl.min(sums[1], 0)
        else:
            high = tl.max(sums[2], 0)
        reads += 1
    return low


@triton.jit
def kept_range(
    row: Row,
    peaks: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    coldness: tl.tensor,
    chosen: tl.tensor,
    filters: Filters,
    slot: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The lowest logit that the filters keep, and the mass that they keep."""
    top_k = tl.load(filters.top_k + slot).to(tl.float32)
    top_p = tl.load(filters.top_p + slot)
    lowest = peak + tl.load(filters.temperature + slot) * tl.load(filters.log_min_p + slot)
    if top_k > 0:
        low, _high = bracket(peaks, tl.full([LANES], 1.0, tl.float32), peak, top_k)
        lowest = find_boundary(row, tl.maximum(lowest, low), peak, 0.0, top_k, VOCAB, True)
    if top_p < 1:
        if lowest > NEG_INF:
            total = mass_from(row, lowest, peak, coldness, VOCAB, True)
        low, _high = bracket(peaks, tl.exp2((peaks - peak) * coldness), peak, top_p * total)
        lowest = find_boundary(row, tl.maximum(lowest, low), peak, coldness, top_p * total, VOCAB, True)
    # The draw sums in another order, and what it kept stays kept.
    lowest = tl.minimum(lowest, chosen)
    if lowest > NEG_INF:
        total = mass_from(row, lowest, peak, coldness, VOCAB, True)
    return lowest, total

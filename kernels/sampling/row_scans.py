"""Full reads of a row of logits: the summary of each lane, and the searches for top-k and top-p thresholds.

A token's mass is exp2((logit - max_logit) * inv_temperature_log2), where inv_temperature_log2 is log2(e) / temperature.
"""

import triton
import triton.language as tl

from .noise import GROUP_LANES, LANE_SIZE
from .processors import NEG_INF, Row, allowed_tile, load, touched_words
from .state import LINE_TOKENS, Filters

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.4028234663852886e38)
NO_TOKEN = tl.constexpr(2**31 - 1)
# With this many warps each thread owns 8 whole lanes, so the summary's loop needs no exchange between threads. The cap
# on registers fits three rows on one SM, so that some read while others search.
LAUNCH_OPTIONS = {"num_warps": 4, "maxnreg": 168}
_INF = tl.constexpr(float("inf"))
_TILE_DEPTH = tl.constexpr(8)
_GROUP_TOKENS = tl.constexpr(GROUP_LANES.value * LANE_SIZE.value)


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
    """Passes the logits of 1024 lanes to `sums = ABSORB(x, sums, settings)`, as [offsets, lanes] padded with -inf."""
    lanes, lane_offsets = tl.arange(0, GROUP_LANES), tl.arange(0, _TILE_DEPTH)[:, None]
    for line_start in range(group_start, tl.minimum(group_start + _GROUP_TOKENS, VOCAB), LINE_TOKENS):
        # Processors change few tokens. The dense read skips those, and they are gathered after it.
        if PROCESS:
            words = touched_words(row, line_start // LINE_TOKENS, VOCAB, 1)
        for start in range(line_start, tl.minimum(line_start + LINE_TOKENS, VOCAB), _TILE_DEPTH * GROUP_LANES):
            x = load(
                row, tl.multiple_of(start, GROUP_LANES) + lane_offsets * GROUP_LANES + lanes[None, :], VOCAB, False
            )
            if PROCESS:
                x = tl.where((words >> (start // GROUP_LANES % 32)) & (1 << lane_offsets) != 0, NEG_INF, x)
                if row.has_allowed | row.has_mask:
                    x = tl.where(allowed_tile(row, start, VOCAB, _TILE_DEPTH), x, NEG_INF)
            sums = ABSORB(x, sums, settings)
    if PROCESS:
        LINES: tl.constexpr = _GROUP_TOKENS // LINE_TOKENS
        lines = tl.arange(0, LINES)[:, None]
        left = touched_words(row, group_start // LINE_TOKENS, VOCAB, LINES)
        line = tl.min(tl.where(left != 0, lines, LINES), 0)
        while tl.min(line, 0) < LINES:
            word = tl.sum(tl.where(lines == line[None, :], left, 0), 0)
            lowest_bit = word & -word
            lane_offset = line * 32 + ((lowest_bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255) - 127
            tokens = tl.where(line < LINES, group_start + lane_offset * GROUP_LANES + lanes, VOCAB)
            sums = ABSORB(load(row, tokens, VOCAB, True)[None, :], sums, settings)
            left ^= tl.where(lines == line[None, :], lowest_bit[None, :], 0)
            line = tl.min(tl.where(left != 0, lines, LINES), 0)
    return sums


@triton.jit
def _add_to_summary(x: tl.tensor, sums: tl.tuple, settings: tl.tuple) -> tl.tuple:
    lane_maxima, masses, counts = sums
    inv_temperature_log2, level = settings
    new_maxima = tl.maximum(lane_maxima, tl.max(x, 0))
    masses = masses * tl.exp2((lane_maxima - new_maxima) * inv_temperature_log2) + tl.sum(
        tl.exp2((x - new_maxima[None, :]) * inv_temperature_log2), 0
    )
    return new_maxima, masses, counts + tl.sum((x > level).to(tl.int32), 0)


@triton.jit
def summarise_lanes(
    row: Row,
    inv_temperature_log2: tl.tensor,
    level: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    PROCESS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each lane's maximum and its mass relative to that, and how many logits exceed `level`.

    NaN or +inf makes a mass NaN. The count costs nothing when it is not used.
    """
    GROUPS: tl.constexpr = LANES // GROUP_LANES
    all_maxima = tl.full([GROUPS, GROUP_LANES], NEG_INF, tl.float32)
    all_masses = tl.zeros([GROUPS, GROUP_LANES], tl.float32)
    counts = tl.zeros([GROUP_LANES], tl.int32)
    for start in range(0, VOCAB, _GROUP_TOKENS):
        sums = (tl.full([GROUP_LANES], LOWEST, tl.float32), tl.zeros([GROUP_LANES], tl.float32), counts)
        lane_maxima, masses, counts = _scan_group(
            row, start, sums, (inv_temperature_log2, level), _add_to_summary, VOCAB, PROCESS
        )
        is_group = tl.arange(0, GROUPS)[:, None] == start // _GROUP_TOKENS
        all_maxima = tl.where(is_group, tl.where(masses == 0, NEG_INF, lane_maxima)[None, :], all_maxima)
        all_masses = tl.where(is_group, masses[None, :], all_masses)
    return tl.reshape(all_maxima, [LANES]), tl.reshape(all_masses, [LANES]), tl.sum(counts, 0)


@triton.jit
def _add_mass(x: tl.tensor, sums: tl.tuple, settings: tl.tuple) -> tl.tuple:
    level, max_logit, inv_temperature_log2 = settings
    return (sums[0] + tl.sum(tl.where(x >= level, tl.exp2((x - max_logit) * inv_temperature_log2), 0.0), 0),)


@triton.jit
def mass_from(
    row: Row,
    level: tl.tensor,
    max_logit: tl.tensor,
    inv_temperature_log2: tl.tensor,
    VOCAB: tl.constexpr,
    PROCESS: tl.constexpr,
) -> tl.tensor:
    """The mass of the logits at or above `level`."""
    sums = (tl.zeros([GROUP_LANES], tl.float32),)
    for start in range(0, VOCAB, _GROUP_TOKENS):
        sums = _scan_group(row, start, sums, (level, max_logit, inv_temperature_log2), _add_mass, VOCAB, PROCESS)
    return tl.sum(sums[0], 0)


@triton.jit
def just_above(value: tl.tensor) -> tl.tensor:
    """The next normal float32."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(value == 0, 1 << 23, tl.where(value > 0, bits + 1, bits - 1)).to(tl.float32, bitcast=True)


@triton.jit
def bracket(
    lane_maxima: tl.tensor, weights: tl.tensor, max_logit: tl.tensor, goal: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Brackets a threshold from the lane maxima alone, without reading logits.

    The maxima from the first level up weigh at least `goal`, and those above the second weigh less. Both are LOWEST if
    all the maxima weigh less.
    """
    low = tl.min(tl.where(lane_maxima > NEG_INF, lane_maxima, max_logit), 0)
    high = max_logit
    if tl.sum(tl.where(lane_maxima >= low, weights, 0.0), 0) >= goal:
        for _ in range(14):
            middle = low / 2 + high / 2
            enough = tl.sum(tl.where(lane_maxima >= middle, weights, 0.0), 0) >= goal
            low = tl.where(enough, middle, low)
            high = tl.where(enough, high, middle)
    else:
        low = tl.full([], LOWEST, tl.float32)
        high = low
    return low, high


@triton.jit
def _add_to_probe(x: tl.tensor, sums: tl.tuple, settings: tl.tuple) -> tl.tuple:
    weight, next_up, next_down = sums
    probe, max_logit, inv_temperature_log2 = settings
    weight += tl.sum(tl.where(x > probe, tl.exp2((x - max_logit) * inv_temperature_log2), 0.0), 0)
    next_up = tl.minimum(next_up, tl.min(tl.where(x > probe, x, _INF), 0))
    return weight, next_up, tl.maximum(next_down, tl.max(tl.where(x > probe, NEG_INF, x), 0))


@triton.jit
def find_boundary(
    row: Row,
    low: tl.tensor,
    max_logit: tl.tensor,
    inv_temperature_log2: tl.tensor,
    goal: tl.tensor,
    VOCAB: tl.constexpr,
    PROCESS: tl.constexpr,
) -> tl.tensor:
    """The highest threshold, from `low` up, that keeps a mass of `goal`. With a scale of 0, the mass counts tokens."""
    high = max_logit
    reads = 0
    # Each read moves one end onto a real logit. The answer is usually just above `low`, so try there first.
    while low < high:
        middle = low / 2 + high / 2
        probe = tl.where((reads < 3) | (middle >= high) | (middle < low), low, middle)
        zeros = tl.zeros([GROUP_LANES], tl.float32)
        sums = (zeros, zeros + _INF, zeros - _INF)
        for start in range(0, VOCAB, _GROUP_TOKENS):
            sums = _scan_group(
                row, start, sums, (probe, max_logit, inv_temperature_log2), _add_to_probe, VOCAB, PROCESS
            )
        if tl.sum(sums[0], 0) >= goal:
            low = tl.min(sums[1], 0)
        else:
            high = tl.max(sums[2], 0)
        reads += 1
    return low


@triton.jit
def kept_range(
    row: Row,
    lane_maxima: tl.tensor,
    max_logit: tl.tensor,
    total: tl.tensor,
    inv_temperature_log2: tl.tensor,
    chosen: tl.tensor,
    filters: Filters,
    lane_offset: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The lowest logit that the filters keep, and the mass that they keep."""
    top_k = tl.load(filters.top_k + lane_offset).to(tl.float32)
    top_p = tl.load(filters.top_p + lane_offset)
    lowest = max_logit + tl.load(filters.temperature + lane_offset) * tl.load(filters.log_min_p + lane_offset)
    if top_k > 0:
        low, _high = bracket(lane_maxima, tl.full([LANES], 1.0, tl.float32), max_logit, top_k)
        lowest = find_boundary(row, tl.maximum(lowest, low), max_logit, 0.0, top_k, VOCAB, True)
    if top_p < 1:
        if lowest > NEG_INF:
            total = mass_from(row, lowest, max_logit, inv_temperature_log2, VOCAB, True)
        low, _high = bracket(
            lane_maxima, tl.exp2((lane_maxima - max_logit) * inv_temperature_log2), max_logit, top_p * total
        )
        lowest = find_boundary(
            row, tl.maximum(lowest, low), max_logit, inv_temperature_log2, top_p * total, VOCAB, True
        )
    # The sampling kernel sums in another order, so make sure that its token is kept.
    lowest = tl.minimum(lowest, chosen)
    if lowest > NEG_INF:
        total = mass_from(row, lowest, max_logit, inv_temperature_log2, VOCAB, True)
    return lowest, total

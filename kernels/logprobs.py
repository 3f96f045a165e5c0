"""For each row of logits: the value and rank of a given token, and the likeliest tokens or those asked for.

Raw values come from the logits as they are, and processed ones from what the draw saw.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dispatch import by_device
from .draw import lowest_kept_torch
from .limits import MAX_LOGPROB_IDS
from .noise import GROUP_LANES, LANE_SLOTS, lane_token
from .processors import NEG_INF, load, load_one, open_row, process_torch
from .row_scans import LAUNCH_OPTIONS, LOG2_E, NO_TOKEN, count_lanes, kept_range, summarise
from .sampling_state import SamplingState

_LOGPROB_IDS = tl.constexpr(MAX_LOGPROB_IDS)


class LogprobMode(NamedTuple):
    is_processed: bool
    is_normalised: bool  # log-probabilities, not logits


class LogprobAsks(NamedTuple):
    """One int32 entry or line for each slot."""

    num_top: Tensor  # negative asks for nothing at all
    num_ids: Tensor  # above 0, these take the place of the top list
    ids: Tensor  # [slots, MAX_LOGPROB_IDS]


class LogprobTable(NamedTuple):
    """A line for each row. Place 0 is the given token's, with its rank for an id. An id of -1 ends a short list."""

    ids: Tensor  # int32
    scores: Tensor  # float32


def report_torch(
    logits: Tensor, tokens: Tensor, state: SamplingState, asks: LogprobAsks, mode: LogprobMode, out: LogprobTable
) -> None:
    """Skips the rows whose token is negative. A rank is 1 plus the number of larger values; ties list by id."""
    for index, token in enumerate(tokens.tolist()):
        slot = int(state.rows.slots[index])
        if token < 0 or asks.num_top[slot] < 0:
            continue
        row = _filtered_torch(logits, index, token, state) if mode.is_processed else logits[index].float()
        temperature = (float(state.filters.temperature[slot]) if mode.is_processed else 0) or 1
        values = ((row - row.max()) / temperature).log_softmax(0) if mode.is_normalised else row / temperature
        ids = asks.ids[slot, : asks.num_ids[slot]]
        out.ids[index] = -1
        if not len(ids) and (count := min(int(asks.num_top[slot]), len(row))):
            ids = ((row >= row.topk(count).values[-1]) & (row > -math.inf)).nonzero().flatten()
            ids = ids[row[ids].sort(descending=True, stable=True).indices[:count]]
        out.ids[index, 0] = 1 + (row > row[token]).sum()
        out.scores[index, 0] = math.nan if row.isnan().any() else values[token]
        out.ids[index, 1 : 1 + len(ids)], out.scores[index, 1 : 1 + len(ids)] = ids, values[ids]


def _filtered_torch(logits: Tensor, index: int, token: int, state: SamplingState) -> Tensor:
    row = process_torch(logits, index, state)
    _, temperature, log_min_p, top_k, top_p = (field[state.rows.slots[index]].item() for field in state.filters)
    if temperature == 0:
        return row
    lowest_kept = lowest_kept_torch(row, temperature, log_min_p, int(top_k), top_p)
    return row.masked_fill(row < torch.minimum(lowest_kept, row[token]), -math.inf)


@triton.jit
def _best(values: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    value = tl.max(values, 0)
    return value, tl.min(tl.where(values == value, tokens, NO_TOKEN), 0)


@triton.jit
def _lane_of(token: tl.tensor) -> tl.tensor:
    return token // (GROUP_LANES * LANE_SLOTS) * GROUP_LANES + token % GROUP_LANES


@triton.jit
def _report(
    logits: tl.tensor,
    tokens: tl.tensor,
    state: SamplingState,
    asks: LogprobAsks,
    out: LogprobTable,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
    PROCESS: tl.constexpr,
    NORMALISE: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    token = tl.load(tokens + index)
    slot = tl.load(state.rows.slots + index)
    num_top = tl.load(asks.num_top + slot, mask=token >= 0, other=-1)
    if num_top >= 0:
        row = open_row(logits, index, state, VOCAB)
        ids_out, values_out = out.ids + index * WIDTH, out.scores + index * WIDTH
        lanes = tl.arange(0, LANES)
        temperature = tl.load(state.filters.temperature + slot) if PROCESS else tl.full([], 0.0, tl.float32)
        scale = 1 / tl.where(temperature == 0, 1.0, temperature)
        coldness = scale * LOG2_E
        chosen = load_one(row, token, VOCAB, PROCESS)
        peaks, masses, num_above = summarise(row, coldness, chosen, VOCAB, LANES, PROCESS)
        peak = tl.max(peaks, 0)
        total = tl.sum(masses * tl.exp2((peaks - peak) * coldness), 0)
        lowest = tl.full([], NEG_INF, tl.float32)
        if PROCESS:
            if row.forced >= 0:
                chosen = load_one(row, token, VOCAB, False)
                peak, total, num_above, lowest = chosen, 1.0, 0, float("inf")
            elif temperature > 0:
                lowest, total = kept_range(row, peaks, peak, total, coldness, chosen, state.filters, slot, VOCAB, LANES)
        origin = peak if NORMALISE else 0.0
        shift = tl.log(total) if NORMALISE else total * 0
        chosen_value = (chosen - origin) * scale - shift
        tl.store(ids_out, num_above + 1)
        tl.store(values_out, chosen_value)

        num_ids = tl.load(asks.num_ids + slot)
        if num_ids > 0:
            places = tl.arange(0, _LOGPROB_IDS)
            asked = tl.load(asks.ids + slot * _LOGPROB_IDS + places, mask=places < num_ids, other=VOCAB)
            asked_x = load(row, asked, VOCAB, PROCESS)
            values = tl.where(asked_x >= lowest, (asked_x - origin) * scale - shift, NEG_INF)
            tl.store(ids_out + 1 + places, asked, mask=places < num_ids)
            tl.store(values_out + 1 + places, tl.where(asked == token, chosen_value, values), mask=places < num_ids)
        else:
            # A lane's entry is its best unlisted token. Until the lane is opened, its first id stands in.
            ids = lane_token(lanes, 0)
            count = 0
            if lowest == float("inf"):
                count = tl.minimum(num_top, 1)
                tl.store(ids_out + 1, token, mask=count > 0)
                tl.store(values_out + 1, chosen_value, mask=count > 0)
            value, least_id = _best(peaks, ids)
            while (count < num_top) & (value >= lowest) & (value > NEG_INF):
                lane = _lane_of(least_id)
                members = lane_token(lane, tl.arange(0, LANE_SLOTS))
                x = load(row, members, VOCAB, PROCESS)
                x = tl.where((x < value) | ((x == value) & (members >= least_id)), x, NEG_INF)
                own_value, own_id = _best(x, members)
                rival_id = tl.min(tl.where((peaks == value) & (lanes != lane), ids, NO_TOKEN), 0)
                if (own_value == value) & (own_id < rival_id):
                    count += 1
                    tl.store(ids_out + count, own_id)
                    tl.store(values_out + count, (value - origin) * scale - shift)
                    own_value, own_id = _best(tl.where(members == own_id, NEG_INF, x), members)
                peaks = tl.where(lanes == lane, own_value, peaks)
                ids = tl.where(lanes == lane, own_id, ids)
                value, least_id = _best(peaks, ids)
            num_ids = count
        tl.store(ids_out + 1 + num_ids, -1, mask=1 + num_ids < WIDTH)


def report_triton(
    logits: Tensor, tokens: Tensor, state: SamplingState, asks: LogprobAsks, mode: LogprobMode, out: LogprobTable
) -> None:
    rows, vocab_size = logits.shape
    sizes = (vocab_size, count_lanes(vocab_size), out.ids.shape[1])
    _report[(rows,)](logits, tokens, state, asks, out, *sizes, *mode, **LAUNCH_OPTIONS)


report = by_device(report_triton, report_torch)

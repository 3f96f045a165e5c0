"""For each row of logits: a given token's logprob and rank, and the top logprobs or those of chosen ids.

Raw values come from the unchanged logits. Processed values come from the distribution that was sampled.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..dispatch import by_device
from .limits import MAX_LOGPROB_IDS
from .noise import GROUP_LANES, LANE_SIZE, lane_token
from .processors import NEG_INF, load, load_one, open_row, process_torch
from .row_scans import LAUNCH_OPTIONS, LOG2_E, NO_TOKEN, count_lanes, kept_range, summarise_lanes
from .sample import lowest_kept_torch
from .state import SamplingState

_LOGPROB_IDS = tl.constexpr(MAX_LOGPROB_IDS)


class LogprobMode(NamedTuple):
    is_processed: bool
    is_normalised: bool  # log-probabilities, not logits


class LogprobSettings(NamedTuple):
    """int32, by request index."""

    num_top: Tensor  # negative for no logprobs at all
    num_ids: Tensor  # if above 0, `ids` are reported instead of the top ones
    ids: Tensor  # [requests, MAX_LOGPROB_IDS]


class LogprobTable(NamedTuple):
    """One row for each row of logits. Column 0 has the given token's rank and value. An id of -1 ends a short list."""

    ids: Tensor  # int32
    logprobs: Tensor  # float32; or logits


def compute_logprobs_torch(
    logits: Tensor,
    tokens: Tensor,
    state: SamplingState,
    settings: LogprobSettings,
    mode: LogprobMode,
    out: LogprobTable,
) -> None:
    """Skips the rows whose token is negative. A rank is 1 plus the number of larger values; ties list by id."""
    for index, token in enumerate(tokens.tolist()):
        request_index = int(state.rows.request_indices[index])
        if token < 0 or settings.num_top[request_index] < 0:
            continue
        row = _filtered_torch(logits, index, token, state) if mode.is_processed else logits[index].float()
        temperature = (float(state.filters.temperature[request_index]) if mode.is_processed else 0) or 1
        values = ((row - row.max()) / temperature).log_softmax(0) if mode.is_normalised else row / temperature
        ids = settings.ids[request_index, : settings.num_ids[request_index]]
        out.ids[index] = -1
        if not len(ids) and (count := min(int(settings.num_top[request_index]), len(row))):
            ids = ((row >= row.topk(count).values[-1]) & (row > -math.inf)).nonzero().flatten()
            ids = ids[row[ids].sort(descending=True, stable=True).indices[:count]]
        out.ids[index, 0] = 1 + (row > row[token]).sum()
        out.logprobs[index, 0] = math.nan if row.isnan().any() else values[token]
        out.ids[index, 1 : 1 + len(ids)], out.logprobs[index, 1 : 1 + len(ids)] = ids, values[ids]


def _filtered_torch(logits: Tensor, index: int, token: int, state: SamplingState) -> Tensor:
    row = process_torch(logits, index, state)
    _, temperature, log_min_p, top_k, top_p = (
        field[state.rows.request_indices[index]].item() for field in state.filters
    )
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
    return token // (GROUP_LANES * LANE_SIZE) * GROUP_LANES + token % GROUP_LANES


@triton.jit
def _compute_logprobs(
    logits: tl.tensor,
    tokens: tl.tensor,
    state: SamplingState,
    settings: LogprobSettings,
    out: LogprobTable,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
    PROCESS: tl.constexpr,
    NORMALISE: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    token = tl.load(tokens + index)
    request_index = tl.load(state.rows.request_indices + index)
    num_top = tl.load(settings.num_top + request_index, mask=token >= 0, other=-1)
    if num_top >= 0:
        row = open_row(logits, index, state, VOCAB)
        ids_out, values_out = out.ids + index * WIDTH, out.logprobs + index * WIDTH
        lanes = tl.arange(0, LANES)
        temperature = tl.load(state.filters.temperature + request_index) if PROCESS else tl.full([], 0.0, tl.float32)
        scale = 1 / tl.where(temperature == 0, 1.0, temperature)
        inv_temperature_log2 = scale * LOG2_E
        chosen = load_one(row, token, VOCAB, PROCESS)
        lane_maxima, masses, num_above = summarise_lanes(row, inv_temperature_log2, chosen, VOCAB, LANES, PROCESS)
        max_logit = tl.max(lane_maxima, 0)
        total = tl.sum(masses * tl.exp2((lane_maxima - max_logit) * inv_temperature_log2), 0)
        lowest = tl.full([], NEG_INF, tl.float32)
        if PROCESS:
            if row.forced >= 0:
                chosen = load_one(row, token, VOCAB, False)
                max_logit, total, num_above, lowest = chosen, 1.0, 0, float("inf")
            elif temperature > 0:
                lowest, total = kept_range(
                    row,
                    lane_maxima,
                    max_logit,
                    total,
                    inv_temperature_log2,
                    chosen,
                    state.filters,
                    request_index,
                    VOCAB,
                    LANES,
                )
        origin = max_logit if NORMALISE else 0.0
        shift = tl.log(total) if NORMALISE else total * 0
        chosen_value = (chosen - origin) * scale - shift
        tl.store(ids_out, num_above + 1)
        tl.store(values_out, chosen_value)

        num_ids = tl.load(settings.num_ids + request_index)
        if num_ids > 0:
            places = tl.arange(0, _LOGPROB_IDS)
            asked = tl.load(settings.ids + request_index * _LOGPROB_IDS + places, mask=places < num_ids, other=VOCAB)
            asked_x = load(row, asked, VOCAB, PROCESS)
            values = tl.where(asked_x >= lowest, (asked_x - origin) * scale - shift, NEG_INF)
            tl.store(ids_out + 1 + places, asked, mask=places < num_ids)
            tl.store(values_out + 1 + places, tl.where(asked == token, chosen_value, values), mask=places < num_ids)
        else:
            # Each lane offers its best unlisted token. Until the lane is read, its first id stands for it.
            ids = lane_token(lanes, 0)
            count = 0
            if lowest == float("inf"):
                count = tl.minimum(num_top, 1)
                tl.store(ids_out + 1, token, mask=count > 0)
                tl.store(values_out + 1, chosen_value, mask=count > 0)
            value, min_id = _best(lane_maxima, ids)
            while (count < num_top) & (value >= lowest) & (value > NEG_INF):
                lane = _lane_of(min_id)
                members = lane_token(lane, tl.arange(0, LANE_SIZE))
                x = load(row, members, VOCAB, PROCESS)
                x = tl.where((x < value) | ((x == value) & (members >= min_id)), x, NEG_INF)
                own_value, own_id = _best(x, members)
                rival_id = tl.min(tl.where((lane_maxima == value) & (lanes != lane), ids, NO_TOKEN), 0)
                if (own_value == value) & (own_id < rival_id):
                    count += 1
                    tl.store(ids_out + count, own_id)
                    tl.store(values_out + count, (value - origin) * scale - shift)
                    own_value, own_id = _best(tl.where(members == own_id, NEG_INF, x), members)
                lane_maxima = tl.where(lanes == lane, own_value, lane_maxima)
                ids = tl.where(lanes == lane, own_id, ids)
                value, min_id = _best(lane_maxima, ids)
            num_ids = count
        tl.store(ids_out + 1 + num_ids, -1, mask=1 + num_ids < WIDTH)


def compute_logprobs_triton(
    logits: Tensor,
    tokens: Tensor,
    state: SamplingState,
    settings: LogprobSettings,
    mode: LogprobMode,
    out: LogprobTable,
) -> None:
    rows, vocab_size = logits.shape
    sizes = (vocab_size, count_lanes(vocab_size), out.ids.shape[1])
    _compute_logprobs[(rows,)](logits, tokens, state, settings, out, *sizes, *mode, **LAUNCH_OPTIONS)


compute_logprobs = by_device(compute_logprobs_triton, compute_logprobs_torch)

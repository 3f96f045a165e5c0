"""Summarises the lanes of a few rows of logits on many SMs, where one program for each row would leave most idle.

It draws every token's noise, so the sampler finds the winner in the first lane that it reads.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import pdl
from .noise import GROUP_LANES, LANE_SIZE, lane_noise, lane_token, own_noise
from .processors import NEG_INF
from .row_scans import LOG2_E, LOWEST, count_lanes
from .state import PLAIN, SamplingState

# With more rows the noise costs more than it saves, and a smaller vocabulary is soon read by one program.
MAX_ROWS, MIN_VOCAB = 8, 32_000
TILE_TOKENS, _WARPS = 512, 8


class LaneSummaries(NamedTuple):
    """Float32 [rows, lanes], of the plain rows. The first two are `summarise_lanes`'s, but summed in another order."""

    maxima: Tensor
    masses: Tensor
    leads: Tensor  # the lane's best score, less that of its maximum without noise


@triton.jit
def _summarise(
    logits: tl.tensor,
    state: SamplingState,
    out: LaneSummaries,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    OFFSETS: tl.constexpr,
    BLOCK_LANES: tl.constexpr,
) -> None:
    pdl.wait_and_launch_next()
    index, lanes = tl.program_id(1), tl.program_id(0) * BLOCK_LANES + tl.arange(0, BLOCK_LANES)
    tokens = lane_token(lanes[None, :], tl.arange(0, OFFSETS)[:, None])
    # The hint keeps a thread to few lanes, since it draws the noise of each.
    x = tl.load(logits + index * VOCAB + tl.max_contiguous(tokens, [1, 1]), tokens < VOCAB, NEG_INF).to(tl.float32)
    if tl.load(state.rows.kinds + index) == PLAIN:
        request_index, position = tl.load(state.rows.request_indices + index), tl.load(state.rows.positions + index)
        temperature, seed = (
            tl.load(state.filters.temperature + request_index),
            tl.load(state.filters.seed + request_index),
        )
        maxima = tl.maximum(tl.max(x, 0), LOWEST)
        scaled = (x - maxima[None, :]) * (LOG2_E / tl.where(temperature == 0, 1.0, temperature))
        masses = tl.sum(tl.exp2(scaled), 0)
        tl.store(out.maxima + index * LANES + lanes, tl.where(masses == 0, NEG_INF, maxima))
        tl.store(out.masses + index * LANES + lanes, masses)
        if temperature != 0:
            minimum, holder = lane_noise(seed, position + 1, lanes[None, :])
            noise = minimum + tl.where(tokens == holder, 0.0, own_noise(seed, position + 1, tokens))
            tl.store(out.leads + index * LANES + lanes, tl.max(scaled - tl.log2(noise), 0))


def summarise_few_rows(logits: Tensor, state: SamplingState) -> LaneSummaries | None:
    """None where it would not pay."""
    rows, vocab_size = logits.shape
    if rows > MAX_ROWS or vocab_size < MIN_VOCAB:
        return None
    lanes = count_lanes(vocab_size)
    offsets = min(LANE_SIZE.value, triton.next_power_of_2(triton.cdiv(vocab_size, GROUP_LANES.value)))
    block_lanes = min(GROUP_LANES.value, TILE_TOKENS // offsets)
    out = LaneSummaries._make(logits.new_empty(rows, lanes, dtype=torch.float32) for _ in LaneSummaries._fields)
    options = {"num_warps": _WARPS, "launch_pdl": pdl.has_pdl(logits.device)}
    _summarise[(lanes // block_lanes, rows)](logits, state, out, vocab_size, lanes, offsets, block_lanes, **options)
    return out

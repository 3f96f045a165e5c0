"""A draft's lead over the next best token, under the shared noise. It is the confidence of a head that gives none.

The target draws under the same noise, so the draft stands unless the two models' logits differ by more than its lead.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..dispatch import by_device
from .noise import LANE_SIZE, RowNoise, lane_noise, lane_token, token_noise
from .processors import NEG_INF, load, load_one, open_row, process_torch
from .row_scans import LAUNCH_OPTIONS, count_lanes, summarise_lanes
from .sample import draw_torch
from .state import DEAD, SamplingState

MAX_GAP = tl.constexpr(16.0)


def score_gaps_torch(logits: Tensor, state: SamplingState, drawn: Tensor, out: Tensor) -> None:
    """Call it after `sample_tokens`. A score is logit / temperature - log(noise), or for a greedy row the logit.

    A token that top-k, top-p or min-p drops can make a gap negative, which is stored as 0.
    """
    rows = zip(*(field[: len(logits)].tolist() for field in state.rows[:4]), drawn.tolist(), strict=True)
    for index, (kind, request_index, position, forced, token) in enumerate(rows):
        if kind == DEAD.value or token < 0:
            continue
        row, temperature = process_torch(logits, index, state).clone(), float(state.filters.temperature[request_index])
        own, row[token] = float(row[token]), -math.inf
        gap = own - float(row.max())
        if forced >= 0:
            gap = math.inf
        elif temperature and math.isfinite(gap):
            noise = RowNoise(int(state.filters.seed[request_index]), position + 1, len(row), row.device)
            rival = draw_torch(row, row.min(), temperature, noise)
            ours, theirs = noise.of(torch.tensor([token, rival], device=row.device)).log().tolist()
            gap = (own - float(row[rival])) / temperature - ours + theirs
        out[index] = min(max(gap, 0), MAX_GAP.value)


@triton.jit
def _score_gaps(
    logits: tl.tensor, state: SamplingState, drawn: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr
) -> None:
    index = tl.program_id(0)
    token = tl.load(drawn + index)
    if (tl.load(state.rows.kinds + index) != DEAD) & (token >= 0):
        row = open_row(logits, index, state, VOCAB)
        # The best other score so far, relative to the draft's.
        rival = tl.full([], -MAX_GAP, tl.float32)
        if row.forced < 0:
            request_index = tl.load(state.rows.request_indices + index)
            seed, temperature = (
                tl.load(state.filters.seed + request_index),
                tl.load(state.filters.temperature + request_index),
            )
            scale, noisy = 1 / tl.where(temperature == 0, 1.0, temperature), (temperature != 0).to(tl.float32)
            own, own_noise = load_one(row, token, VOCAB, True), token_noise(seed, row.position + 1, token)
            lane_maxima, _masses, _count = summarise_lanes(row, scale, 0.0, VOCAB, LANES, True)
            lane_minimum, _holders = lane_noise(seed, row.position + 1, tl.arange(0, LANES))
            bounds = (lane_maxima - own) * scale - noisy * tl.log(lane_minimum / own_noise)
            bound, lane = tl.max(bounds, 0, return_indices=True)
            while (bound > rival) & (rival < 0):
                tokens = lane_token(lane, tl.arange(0, LANE_SIZE))
                noise = noisy * tl.log(token_noise(seed, row.position + 1, tokens) / own_noise)
                scores = (load(row, tokens, VOCAB, True) - own) * scale - noise
                rival = tl.maximum(rival, tl.max(tl.where(tokens == token, NEG_INF, scores), 0))
                bounds = tl.where(tl.arange(0, LANES) == lane, NEG_INF, bounds)
                bound, lane = tl.max(bounds, 0, return_indices=True)
        tl.store(out + index, tl.maximum(-rival, 0.0))


def score_gaps_triton(logits: Tensor, state: SamplingState, drawn: Tensor, out: Tensor) -> None:
    rows, vocab_size = logits.shape
    _score_gaps[(rows,)](logits, state, drawn, out, vocab_size, count_lanes(vocab_size), **LAUNCH_OPTIONS)


score_gaps = by_device(score_gaps_triton, score_gaps_torch)

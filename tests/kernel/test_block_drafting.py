"""A block drafter's kernels: its rows and masks, DFlash 2's convolution, the Markov bias, and a draft's gap."""

import random
from dataclasses import replace

import pytest
import torch

from outrider.kernels.attention.tiling import gqa_tiling
from outrider.kernels.block_convolution import convolve_blocks_torch, convolve_blocks_triton
from outrider.kernels.dispatch import is_hopper
from outrider.kernels.inputs.block_rows import BlockRows, prepare_block_torch, prepare_block_triton
from outrider.kernels.inputs.head_rows import DraftingRows, HeadBounds
from outrider.kernels.linear.token_bias import add_token_bias_torch, add_token_bias_triton
from outrider.kernels.sampling.gaps import MAX_GAP, score_gaps_torch, score_gaps_triton
from outrider.kernels.sampling.noise import RowNoise
from tests.kernel.test_head_rows import BLOCKS, make_progress
from tests.support.tensors import (
    DEVICE,
    DTYPES,
    assert_close,
    attend,
    attend_in_float32,
    filled_cache,
    ints,
    paged_batch,
    randn,
)
from tests.support.verifying import Verifying, make_new_request


def block_rows(prepare, requests, is_live, rows, max_positions=20):
    count = len(requests)
    drafting = DraftingRows(ints(range(count)), ints([rows] * count), ints(is_live))
    out = BlockRows._make(ints([7] * count * rows) for _ in BlockRows._fields)
    prepare(ints([BLOCKS] * count), HeadBounds(4, max_positions, count), 55, drafting, make_progress(requests), out)
    return [field.view(count, rows).tolist() for field in out]


@pytest.mark.parametrize("prepare", [prepare_block_torch, prepare_block_triton])
def test_a_block_ends_with_its_request_and_a_dead_one_writes_nothing(prepare):
    assert block_rows(prepare, [(10, 19, 0, []), (10, 11, 0, []), (10, -1, 0, [])], [1, 1, 0], 3) == [
        [[0, 0, 0], [1, 1, 1], [2, 2, 2]],
        [[99, 55, 55], [99, 55, 55], [0, 55, 55]],
        [[10, 11, 12], [10, 11, 11], [0, 0, 0]],
        [[14, 15, 4], [14, 15, -1], [-1, -1, -1]],
        [[12, 12, 12], [11, 11, 11], [0, 0, 0]],
        [[9, 9, 9], [9, 9, 9], [-1, -1, -1]],
    ]


def test_block_rows_equal_their_twin_on_a_ragged_batch():
    rng = random.Random(0)
    requests = [(start := rng.randrange(1, 14), rng.randrange(start + 1, 19), 0, []) for _ in range(30)]
    asked = (requests, rng.choices([0, 1, 1], k=30), 7, 15)
    assert block_rows(prepare_block_triton, *asked) == block_rows(prepare_block_torch, *asked)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("is_causal", "window", "is_fixed", "max_splits"),
    [(False, None, False, 3), (False, 70, False, 1), (False, 9, True, 3), (True, 70, True, 1)],
)
def test_a_blocks_masks_equal_their_twins(dtype, is_causal, window, is_fixed, max_splits):
    runs = [(1, 7), (60, 7), (129, 7), (260, 7)]
    tiling = gqa_tiling(7, 8, 2, 128, dtype, is_hopper(DEVICE))._replace(max_splits=max_splits, merge_cost=0)
    causal, anchors = paged_batch(runs, tiling), ints([start for start, _ in runs]).repeat_interleave(7)
    window_ends = anchors - 1 if is_fixed else causal.positions
    batch = replace(causal, last_visible=None if is_causal else anchors + 6, window_ends=window_ends)
    cache, queries = filled_cache(batch, runs, 128, dtype), randn(28, 8, 128, dtype=dtype, seed=9)
    attended = attend(batch, queries, cache, window)
    assert_close(attended, attend_in_float32(batch, queries, cache, window))
    assert not torch.allclose(attended, attend_in_float32(causal, queries, cache, window), atol=0.05)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("width", "num_taps", "block_rows"), [(1040, 2, 4), (48, 3, 2)])
def test_the_convolution_equals_its_twin(dtype, width, num_taps, block_rows):
    x, base = randn(3 * block_rows, width, dtype=dtype), randn(num_taps, width, dtype=dtype, seed=1)
    taps = randn(len(x), 2, num_taps, width // 16, dtype=dtype, seed=2)[:, 1]
    assert_close(convolve_blocks_triton(x, base, taps, block_rows), convolve_blocks_torch(x, base, taps, block_rows))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("rows", "rank", "is_picked"), [(1, 256, True), (70, 12, True), (17, 300, False)])
def test_the_token_bias_equals_its_twin(dtype, rows, rank, is_picked):
    logits, token_rows = randn(rows, 150, dtype=dtype), randn(150, rank, dtype=dtype, seed=1) / rank**0.5
    rest = (token_rows, randn(rows, rank, dtype=dtype, seed=2), ints(range(rows)).flip(0) if is_picked else None)
    assert_close(add_token_bias_triton(logits.clone(), *rest), add_token_bias_torch(logits, *rest))


@pytest.mark.parametrize("score_gaps", [score_gaps_torch, score_gaps_triton])
@pytest.mark.parametrize("vocab_size", [1003, 9000])
def test_a_gap_is_the_lead_over_the_best_other_score(score_gaps, vocab_size):
    temperatures = [0, 1e-7, 0.6, 1, 1, 2]
    settings = [{"seed": seed, "temperature": each} for seed, each in enumerate(temperatures)]
    verifying = Verifying(
        [make_new_request(n, [1] * (n + 1), setting=each) for n, each in enumerate(settings)], vocab_size
    )
    logits = 3 * randn(len(settings), vocab_size)
    logits[4, :-1] = -torch.inf
    drawn, state, gaps = ints(verifying.draft(logits)), verifying._sampler.state, torch.zeros(6, device=DEVICE)
    state = state._replace(rows=state.rows._replace(mask_indices=ints([-1] * 6)))
    score_gaps(logits, state, drawn, gaps)
    for row, temperature in enumerate(temperatures):
        noise = RowNoise(row, row + 1, vocab_size, DEVICE).of(torch.arange(vocab_size, device=DEVICE))
        best, second = (logits[row].double() / (temperature or 1) - noise.log() * bool(temperature)).topk(2).values
        assert float(gaps[row]) == pytest.approx(min(float(best - second), MAX_GAP.value), abs=1e-3)

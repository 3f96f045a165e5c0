import math
import random
from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from scipy import stats

from outrider.kernels.sampling import lane_summaries
from outrider.kernels.sampling.limits import FAILED
from outrider.kernels.sampling.noise import RowNoise, token_noise
from outrider.kernels.sampling.sample import sample_tokens_torch, sample_tokens_triton
from tests.support.reference import assert_distributed, reference_draw
from tests.support.tensors import DEVICE, ON_GPU, ints, plain_state, randn

# Overflow and inf - inf are part of these cases, and the interpreter's numpy warns of them.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
both = pytest.mark.parametrize("draw", [sample_tokens_triton, sample_tokens_torch], ids=["kernel", "twin"])
# Each size and each dtype also occurs in a quicker case.
REPEATS = [(1003, torch.float16), (1003, torch.bfloat16), (20_000, torch.float16)]
LOGIT_DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """The interpreter is slow for each program, whatever its size."""
    if not ON_GPU:
        monkeypatch.setattr(lane_summaries, "TILE_TOKENS", 2**16)


def run(draw, logits, settings):
    """Row i samples for position i + 1."""
    out = ints([0] * len(logits))
    draw(logits.to(DEVICE).contiguous(), plain_state(settings), out)
    return out.tolist()


def draw_many(row, count, **setting):
    """Statistics need many samples: the kernel makes them on a GPU, and its twin elsewhere."""
    return run(sample_tokens_triton if ON_GPU else sample_tokens_torch, row.expand(count, -1), [setting] * count)


def assert_draws_as_defined(draw, logits, settings):
    untouched = logits.clone()
    expected = [reference_draw(row, index + 1, settings[index]) for index, row in enumerate(logits)]
    assert run(draw, logits, settings) == expected
    assert torch.equal(logits, untouched)


@triton.jit
def _read_noise(seeds, positions, tokens, out):
    index = tl.program_id(0)
    token = tl.load(tokens + index + tl.arange(0, 1))
    tl.store(out + index + tl.arange(0, 1), token_noise(tl.load(seeds + index), tl.load(positions + index), token))


PINNED_NOISE = [
    (0, 0, 0, 0.7310531),
    (7, 3, 9, 0.08015672),
    (7, 3, 27657, 0.003598204),
    (7, 4, 9, 4.981565),
    (4294967303, 3, 9, 2.154381),
    (-1, 131071, 131072, 0.05768841),
    (-9223372036854775808, 1, 400000, 0.7079016),
]


def test_the_noise_is_frozen():
    seeds, positions, tokens, expected = zip(*PINNED_NOISE, strict=True)
    twin = [RowNoise(s, p, 2**19, DEVICE).of(torch.tensor([t], device=DEVICE)).item() for s, p, t, _ in PINNED_NOISE]
    out = torch.empty(len(seeds), device=DEVICE)
    _read_noise[(len(seeds),)](torch.tensor(seeds, device=DEVICE), ints(positions), ints(tokens), out)
    assert twin == pytest.approx(expected, rel=1e-5)
    assert out.tolist() == pytest.approx(expected, rel=1e-5)


def test_the_noise_is_exponential_and_independent_within_a_lane():
    noise = RowNoise(3, 5, 2**18, torch.device("cpu")).of(torch.arange(2**18))
    assert stats.kstest(noise, "expon").pvalue > 1e-3
    # Only independent exponentials sum to a gamma variable.
    assert stats.kstest(noise.view(2, 128, 1024).sum(1).flatten(), stats.gamma(128).cdf).pvalue > 1e-3


@both
@pytest.mark.parametrize("dtype", LOGIT_DTYPES, ids=str)
@pytest.mark.parametrize(("vocab_size", "rows"), [(7, 12), (1003, 24), (20_000, 12), (151_936, 4)])
@pytest.mark.slow_on_cpu(when=lambda dtype, vocab_size, **_: (vocab_size, dtype) in REPEATS)
def test_any_mix_of_settings_samples_as_defined(draw, dtype, vocab_size, rows):
    rng, rows = random.Random(vocab_size + dtype.itemsize), rows * (10 if ON_GPU else 1)
    choices = {"top_k": [1, 3, 50, 2000], "top_p": [0.05, 0.5, 0.9, 0.99], "min_p": [0.01, 0.3, 1.0]}
    settings = [
        {"seed": rng.getrandbits(64) - 2**63, "temperature": rng.choice([0, 0.01, 0.7, 1.0, 1.0, 2.0])}
        | {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.45}
        for _ in range(rows)
    ]
    logits = randn(rows, vocab_size, seed=vocab_size)
    logits[::2] *= 4
    logits[::3, ::5] = -math.inf
    assert_draws_as_defined(draw, logits.to(dtype), settings)


@both
def test_top_k_among_few_lanes_and_few_finite_logits(draw):
    logits = torch.full((6, 20_480), -math.inf)
    logits[:, 5::1024] = randn(6, 20).cpu()
    assert_draws_as_defined(draw, logits, [{"top_k": k, "temperature": 9.0} for k in (2, 7, 12, 19, 20, 21)])


@both
def test_greedy_takes_the_lowest_of_tied_ids(draw):
    logits = torch.zeros(1, 5000)
    logits[0, [1030, 900, 2049]] = 1
    assert run(draw, logits, [{"temperature": 0}]) == [900]


@both
@pytest.mark.parametrize("vocab_size", [8192, 129_280])
@pytest.mark.slow_on_cpu(when=lambda draw, vocab_size: draw is sample_tokens_triton and vocab_size == 8192)
def test_the_nucleus_of_a_bfloat16_ramp(draw, vocab_size):
    rows = 200 if ON_GPU else 12 if vocab_size == 8192 else 4
    logits = torch.linspace(-4, 4, vocab_size).bfloat16().repeat(rows, 1)
    assert_draws_as_defined(draw, logits, [{"top_p": 0.9, "seed": 1}] * rows)


@both
@pytest.mark.parametrize("rows", [1, 64, 65])
@pytest.mark.parametrize(("value", "dtype"), [(1e9, torch.float32), (1e9 / 0.6, torch.bfloat16), (65504, torch.half)])
def test_a_huge_logit_is_sampled(draw, rows, value, dtype):
    logits = randn(rows, 1003, dtype=dtype)
    logits[:, 77] = value
    assert run(draw, logits, [{"top_p": 0.95, "temperature": 0.6}] * rows) == [77] * rows


@both
@pytest.mark.parametrize("setting", [{"temperature": 0}, {"top_p": 0.9, "top_k": 5}])
def test_a_row_that_is_not_finite_fails_alone(draw, setting):
    logits = randn(5, 1003)
    healthy = run(draw, logits, [setting] * 5)
    logits[1, 1002], logits[2], logits[3, 4] = math.nan, -math.inf, math.inf
    assert run(draw, logits, [setting] * 5) == [healthy[0], FAILED, FAILED, FAILED, healthy[4]]


@both
@pytest.mark.slow_on_cpu(when=lambda draw: draw is sample_tokens_triton)
def test_padding_the_vocabulary_changes_no_token(draw):
    logits, settings = randn(3, 1003), [{"seed": 5}, {"seed": 6, "top_p": 0.8}, {"seed": 7, "top_k": 9}]
    padded = torch.nn.functional.pad(logits, (0, 140_000), value=-math.inf)
    assert run(draw, padded, settings) == run(draw, logits, settings)


def test_min_p_keeps_the_first_two():
    tokens = draw_many(torch.tensor([0.5, 0.3, 0.15, 0.05]).log(), 3000, min_p=0.4)
    assert_distributed(tokens, {0: 0.625, 1: 0.375})


@pytest.mark.parametrize("count", [3000, pytest.param(50_000, marks=pytest.mark.slow)])
def test_draws_follow_the_target(count):
    # What is committed is always the target's own sample, so this holds for any drafter.
    probabilities = [0.4, 0.4, 0.1, 0.1]
    assert_distributed(draw_many(torch.tensor(probabilities).log(), count, seed=11), dict(enumerate(probabilities)))


@pytest.mark.slow_on_cpu
def test_rare_tokens_beyond_the_first_group_of_lanes():
    # 5, 1029 and 131077 share their low bits, and the first two a lane.
    probabilities = {5: 0.5, 1029: 0.4, 131_077: 0.04, 200_000: 0.03, 262_143: 0.03}
    row = torch.full((262_144,), -math.inf)
    row[list(probabilities)] = torch.tensor(list(probabilities.values())).log()
    assert_distributed(draw_many(row, 1000), probabilities)


@pytest.mark.parametrize("is_draft", [False, True])
@pytest.mark.parametrize("vocab_size", [2500, *([49_152, 151_936] if ON_GPU else [])])
def test_a_few_rows_sample_from_their_summaries_as_defined(monkeypatch, vocab_size, is_draft):
    monkeypatch.setattr(lane_summaries, "MIN_VOCAB", 0)
    draw, rows = partial(sample_tokens_triton, is_draft=is_draft), lane_summaries.MAX_ROWS
    filters = [
        {},
        {"temperature": 0},
        {"top_p": 0.6},
        {"top_k": 9},
        {"min_p": 0.2},
        {"top_k": 40, "top_p": 0.9},
        {},
        {},
    ]
    for seed in range(40 if ON_GPU else 1):
        logits = randn(rows, vocab_size, seed=seed).bfloat16() * (1 + seed % 4)
        logits[6, ::2] = -math.inf
        assert_draws_as_defined(
            draw, logits, settings := [{"seed": seed, "temperature": 0.8} | each for each in filters]
        )
    logits[0, -1], logits[1], logits[2, 4] = math.nan, -math.inf, math.inf
    assert run(draw, logits[:3], settings[:3]) == [FAILED] * 3


def test_a_row_gives_one_token_among_few_rows_and_among_many(monkeypatch):
    monkeypatch.setattr(lane_summaries, "MIN_VOCAB", 0)
    (rows, vocab_size), few, rng = (4096, 49_152) if ON_GPU else (12, 2500), lane_summaries.MAX_ROWS, random.Random(0)
    filters = [{}, {"top_p": 0.9}, {"top_p": 0.8, "top_k": 20}, {"min_p": 0.05}]
    settings = [{"seed": rng.getrandbits(60), "temperature": 0.7} | rng.choice(filters) for _ in range(rows)]
    logits, state, out = 3 * randn(rows, vocab_size, dtype=torch.bfloat16), plain_state(settings), ints([0] * rows)
    for first in range(0, rows, few):
        own = state._replace(rows=state.rows._make(field[first : first + few] for field in state.rows))
        sample_tokens_triton(logits[first : first + few], own, out[first : first + few])
    assert out.tolist() == run(sample_tokens_triton, logits, settings)

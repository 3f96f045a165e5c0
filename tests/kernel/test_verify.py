"""The whole verify call against a float64 reference that knows nothing of drafts."""

import math
import random

import pytest
import torch

from outrider.engine.requests.types import LogitsProcessing, LogprobsRequest
from outrider.kernels import dispatch
from outrider.kernels.sampling.limits import FAILED
from outrider.kernels.sampling.thinking import Markers
from tests.support.reference import RandomRequest, reference_scores
from tests.support.tensors import DEVICE, ON_GPU
from tests.support.verifying import Verifying, make_new_request

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
MODES = ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]


@pytest.fixture(params=["kernel", "twin"])
def is_kernel(request, monkeypatch):
    monkeypatch.setattr(dispatch, "runs_triton", lambda _: request.param == "kernel")
    return request.param == "kernel"


def check_a_random_mix(seed, vocab_size, dtype, mode, num_requests, num_steps):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    # Some share a lane, and one is the last token.
    likely = list({*rng.sample(range(vocab_size), 5), 3, (3 + 1024) % vocab_size, vocab_size - 1})
    markers = Markers(likely[:1], likely[1:3], [likely[4], likely[5], *likely[1:3], likely[3]])
    requests = [RandomRequest(rng, likely, vocab_size) for _ in range(num_requests)]
    verifying = Verifying(
        [each.join(request_index) for request_index, each in enumerate(requests)], vocab_size, markers, mode
    )
    for _ in range(num_steps):
        rows, all_drafts, masks, expected = [], [], {}, []
        for request_index, request in enumerate(requests):
            drafts, steps, is_accepted = [], [], True
            for _ in range(rng.randint(1, 4)):
                row = torch.randn(vocab_size, generator=generator)
                row[likely] += rng.choice([0, 3, math.log(vocab_size) + 2, 25])
                rows.append(row := row.to(dtype))
                mask = torch.rand(vocab_size, generator=generator) < 0.6 if request.has_grammar else None
                if request.has_grammar:
                    masks.setdefault(request_index, []).append(mask)
                token = None
                if is_accepted:
                    token, processed = request.next_token(row, request.output + drafts, markers, mask)
                    steps.append((token, row, processed))
                drafts.append(token if is_accepted and token >= 0 and rng.random() < 0.8 else rng.choice(likely))
                is_accepted = drafts[-1] == token
            all_drafts.append(drafts[:-1])
            expected.append(steps)
        logits = torch.stack([*rows, rows[0]]).to(DEVICE)  # the last row is padding
        untouched = logits.clone()
        runs, scores = verifying.step(logits, all_drafts, masks)
        assert torch.equal(logits.view(torch.uint8), untouched.view(torch.uint8))

        for request_index, (request, steps) in enumerate(zip(requests, expected, strict=True)):
            assert runs[request_index] == [token for token, _, _ in steps], (request_index, vars(request))
            assert (request_index in scores) == (request.logprobs.num_top >= 0)
            for got, (token, raw, processed) in zip(scores.get(request_index, ()), steps, strict=False):
                value, rank, ids, values = reference_scores(
                    raw, processed, token, request.setting, mode, request.logprobs
                )
                assert (got.rank, got.token_ids) == (rank, ids), (request_index, vars(request))
                assert [got.value, *got.values] == pytest.approx([value, *values], abs=1e-4)
            request.output += runs[request_index]
            if runs[request_index][-1] == FAILED:
                requests[request_index] = RandomRequest(rng, likely, vocab_size)
            # A request that joins again, as after a preemption, must not notice.
            if runs[request_index][-1] == FAILED or rng.random() < 0.2:
                verifying.join([requests[request_index].join(request_index)])


@pytest.mark.parametrize(
    ("vocab_size", "dtype", "mode"),
    [
        (1003, torch.float32, "raw_logits"),
        (1003, torch.float16, "processed_logprobs"),
        (4096, torch.bfloat16, "processed_logits"),
        (151_936, torch.bfloat16, "raw_logprobs"),
        *([(151_936, torch.bfloat16, "processed_logprobs")] if ON_GPU else []),
    ],
    ids=str,
)
@pytest.mark.slow_on_cpu(when=lambda dtype, **_: dtype == torch.float16)
def test_any_mix_of_options_is_as_defined(is_kernel, vocab_size, dtype, mode):
    is_large, is_interpreted = vocab_size > 10_000, is_kernel and not ON_GPU
    num_requests = (2 if is_large else 6) if is_interpreted else (8 if is_large else 40)
    for seed in range(3 if ON_GPU and is_kernel and not is_large else 1):
        check_a_random_mix(seed + vocab_size, vocab_size, dtype, mode, num_requests, 2 if is_interpreted else 6)


def constant_logits(rows, values, vocab_size=1003, dtype=torch.float32):
    logits = torch.full((rows, vocab_size), -20.0)
    logits[:, list(values)] = torch.tensor(list(values.values()), dtype=torch.float32)
    return logits.to(DEVICE, dtype)


def test_a_penalty_sees_the_drafts_and_forgets_the_rejected(is_kernel):
    a, b, output = 10, 20, []
    verifying = Verifying([make_new_request(0, [1], processing=LogitsProcessing(frequency_penalty=0.6))], 1003)
    while len(output) < 7:
        output += verifying.step(constant_logits(4, {a: 5, b: 4}), [[a] * 3])[0][0]
    assert output[:7] == [a, a, b, a, b, a, b]


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
@pytest.mark.parametrize(("value", "dtype"), [(1e9 / 0.6, torch.float32), (65504, torch.float16)], ids=str)
def test_a_huge_logit_has_a_logprob_of_zero(is_kernel, mode, value, dtype):
    new_request = make_new_request(0, [1], setting={"temperature": 0.6, "top_p": 0.95}, logprobs=LogprobsRequest(2))
    runs, scores = Verifying([new_request], 1003, mode=mode).step(constant_logits(1, {77: value}, dtype=dtype), [[]])
    assert runs == [[77]]
    assert (scores[0][0].value, scores[0][0].rank) == (0, 1)
    assert all(map(math.isfinite, scores[0][0].values))


def test_a_wholly_masked_row_fails_alone(is_kernel):
    nothing_left = LogitsProcessing(allowed_ids=[5], min_tokens=3, early_stop_ids=[5])
    new_requests = [
        make_new_request(0, [1]),
        make_new_request(1, [1], processing=nothing_left),
        make_new_request(2, [1]),
    ]
    masks = {2: [torch.zeros(1003, dtype=torch.bool)]}
    assert Verifying(new_requests, 1003).step(constant_logits(3, {7: 1}), [[]] * 3, masks)[0] == [
        [7],
        [FAILED],
        [FAILED],
    ]


def test_a_bad_word_does_not_begin_in_the_prompt(is_kernel):
    new_request = make_new_request(0, [7], processing=LogitsProcessing(bad_words=[[7, 7]]))
    assert Verifying([new_request], 1003).step(constant_logits(3, {7: 2, 8: 1}), [[7, 8]])[0] == [[7, 8, 7]]


def test_the_deepest_run_with_the_longest_marker(is_kernel):
    marker = list(range(100, 163))
    new_request = make_new_request(
        0, [1] * 250, processing=LogitsProcessing(thinking_budget=1, prompt_thinking_tokens=0)
    )
    verifying = Verifying([new_request], 1003, Markers([2], marker[-2:], marker))
    assert verifying.step(constant_logits(65, {7: 2}), [[7, *marker]])[0] == [[7, *marker, 7]]

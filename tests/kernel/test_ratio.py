"""The ratio rule against its definition in float64, and the distribution that it must keep."""

import math
import random

import pytest
import torch

from outrider.kernels import dispatch
from outrider.kernels.sampling.noise import stream_noise_torch
from outrider.kernels.sampling.rejection_sample import DraftLogits
from outrider.kernels.sampling.thinking import Markers
from tests.support.reference import RandomRequest, assert_distributed, reference_kept
from tests.support.tensors import DEVICE, ON_GPU, ints, randn
from tests.support.verifying import Verifying, make_new_request

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
DEPTH = 3


def chances(row, setting):
    return (row / setting["temperature"]).masked_fill(~reference_kept(row, **setting), -math.inf).softmax(0)


def by_definition(target, head, draft, seed, position):
    def noise(count, stream):
        return stream_noise_torch(seed, position, torch.arange(count), stream).double()

    if (-noise(1, 2)).exp() < target[draft] / head[draft]:
        return draft
    residual = (target - head).clamp(min=0)
    column = int((torch.stack([residual[first::1024].sum() for first in range(1024)]) / noise(1024, 3)).argmax())
    return column + 1024 * int((residual[column::1024] / noise(len(residual[column::1024]), 4)).argmax())


@pytest.mark.parametrize("is_kernel", [True, False], ids=["kernel", "twin"])
@pytest.mark.parametrize(("vocab_size", "dtype"), [(1003, torch.float32), (5000, torch.bfloat16)], ids=str)
@pytest.mark.slow_on_cpu(when=lambda dtype, **_: dtype == torch.float32)
def test_any_mix_of_options_is_as_defined(monkeypatch, is_kernel, vocab_size, dtype):
    monkeypatch.setattr(dispatch, "runs_triton", lambda _: is_kernel)
    rng, generator = random.Random(vocab_size), torch.Generator().manual_seed(0)
    likely = [*rng.sample(range(5, vocab_size - 1), 5), 3, vocab_size - 1]
    markers = Markers(likely[:1], likely[1:3], likely[1:3])
    requests = [RandomRequest(rng, likely, vocab_size) for _ in range(6 if is_kernel and not ON_GPU else 120)]
    head_logits = torch.zeros(len(requests), DEPTH, vocab_size, dtype=dtype)
    rows, all_drafts, masks, expected, outcomes = [], [], {}, [], set()
    for request_index, request in enumerate(requests):
        drafts, run = [], []
        for offset in range(DEPTH + 1):
            position, setting = len(request.prompt) + offset, request.setting
            row = torch.randn(vocab_size, generator=generator)
            row[likely] += rng.choice([3, 9])
            rows.append(row.to(dtype))
            mask = torch.rand(vocab_size, generator=generator) < 0.8 if request.has_grammar else None
            if request.has_grammar:
                masks.setdefault(request_index, []).append(mask)
            token, processed = request.next_token(rows[-1], drafts, markers, mask)
            is_reached = run == drafts
            if offset < DEPTH:
                row = row + 0.7 * torch.randn(vocab_size, generator=generator)
                head_logits[request_index, (position - 1) % DEPTH] = row
                draft, head = request.next_token(row.to(dtype), drafts, markers, None)
                if setting["temperature"] and min(token, draft) >= 0 and is_reached:
                    token = by_definition(
                        chances(processed, setting), chances(head, setting), draft, setting["seed"], position
                    )
                    outcomes.add(token == draft)
                drafts.append(max(0, draft))
            run += [token] if is_reached else []
        all_drafts.append(drafts)
        expected.append(run)
    verifying = Verifying(
        [each.join(request_index) for request_index, each in enumerate(requests)], vocab_size, markers
    )
    drafted = DraftLogits(head_logits.to(DEVICE), ints([[-1] * DEPTH] * len(requests)))
    assert verifying.step(torch.stack(rows).to(DEVICE), all_drafts, masks, drafted)[0] == expected
    assert outcomes == {True, False}


@pytest.mark.parametrize("is_kernel", [True, False], ids=["kernel", "twin"])
def test_a_forced_draft_is_only_matched(monkeypatch, is_kernel):
    monkeypatch.setattr(dispatch, "runs_triton", lambda _: is_kernel)
    new_requests = [
        make_new_request(request_index, [1], setting={"seed": request_index, "temperature": 1})
        for request_index in range(2)
    ]
    logits = randn(1, 24).repeat(4, 1)
    runs = [
        Verifying(new_requests, 24).step(logits, [[7]] * 2, draft_logits=drafted)[0]
        for drafted in (None, *(DraftLogits(logits[:2, None], ints([[forced]] * 2)) for forced in (7, -1)))
    ]
    assert runs[0] == runs[1]
    assert [run[0] for run in runs[2]] == [7] * 2 != [run[0] for run in runs[0]]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("count", [1000, pytest.param(50_000, marks=pytest.mark.slow)])
def test_tokens_follow_the_target_and_acceptance_is_the_best_possible(count):
    target, head = (torch.tensor(each, device=DEVICE).log() for each in ([0.4, 0.4, 0.1, 0.1], [0.3, 0.02, 0.6, 0.08]))
    size, runs = 250, []
    drafted = DraftLogits(head.repeat(size, 1, 1), ints([[-1]] * size))
    for first in range(0, count, size):
        new_requests = [
            make_new_request(request_index, [1], setting={"seed": first + request_index, "temperature": 1})
            for request_index in range(size)
        ]
        verifying = Verifying(new_requests, 4)
        drafts = verifying.draft(drafted.logits[:, 0])
        runs += verifying.step(target.repeat(2 * size, 1), [[draft] for draft in drafts], draft_logits=drafted)[0]
    assert_distributed([run[0] for run in runs], {0: 0.4, 1: 0.4, 2: 0.1, 3: 0.1})
    assert_distributed([len(run) for run in runs], {1: 0.5, 2: 0.5})

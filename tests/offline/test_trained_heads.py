"""Speculation with a head never changes the answer. The heads are trained, so drafts are both accepted and rejected."""

from functools import partial

import pytest
import torch
from scipy import stats

from outrider.engine import SamplingParams
from outrider.engine.scheduling.depths import DepthController
from tests.support.engines import (
    GRAMMARS,
    OPTIONS,
    RATIO_RULE,
    THINKING,
    assert_same_logprobs,
    generate_counted,
    make_llm,
    mixed_batch,
    option_batch,
    random_prompt,
    tokens_of,
)
from tests.support.head_references import load_target

SAMPLED = SamplingParams(seed=7, temperature=0.7, max_tokens=24, ignore_eos=True)


@pytest.fixture(scope="module", params=["mtp", "eagle3", "dspark"])
def make(request, trained, drafter_for_trained):
    return partial(make_llm, trained[0], drafter_for_trained(request.param))


@pytest.fixture(scope="module")
def plain(trained):
    return make_llm(trained[0], async_scheduling=False, enable_prefix_caching=False, enforce_eager=True, **THINKING)


@pytest.fixture(scope="module")
def mixed_tokens(plain):
    return tokens_of(plain.generate(*mixed_batch(7)))


def assert_mixed(counts):
    assert 0 < counts["accepted_tokens"] < counts["draft_tokens"]


@pytest.mark.parametrize(
    ("depth", "run_ahead", "most_rows"), [(1, True, 256), (2, False, 256), (8, True, 256), (3, True, 7)]
)
def test_a_seed_gives_the_same_tokens(make, mixed_tokens, depth, run_ahead, most_rows):
    llm = make(depth, async_scheduling=run_ahead, max_num_batched_tokens=most_rows)
    results, counts = generate_counted(llm, *mixed_batch(7))
    assert tokens_of(results) == mixed_tokens
    assert_mixed(counts)


@pytest.mark.slow_on_cpu(when=lambda make: make == "mtp")
def test_acceptance_is_far_above_chance_and_rises_with_the_draft_method(make, mixed_tokens):
    rates = {}
    for name, method in {"greedy": {"rejection_sample_method": "standard"}, "coupled": {}, "ratio": RATIO_RULE}.items():
        llm, params = make(2, method), SamplingParams(seed=0, max_tokens=40, ignore_eos=True, n=16)
        _, counts = generate_counted(llm, random_prompt(5), params)
        rates[name] = counts["accepted_tokens_per_pos/0"] / counts["drafts"]
        assert counts["accepted_tokens_per_pos/1"] > 0
        assert (tokens_of(llm.generate(*mixed_batch(7))) == mixed_tokens) == (name != "ratio")
    assert 0.2 < rates["greedy"] < rates["coupled"] < rates["ratio"] < 0.95, rates


def test_every_option_and_grammar_gives_the_same_tokens_under_preemption(make, plain):
    batch = option_batch(OPTIONS + GRAMMARS)
    results, counts = generate_counted(make(4, max_model_len=64, num_gpu_blocks_override=9, **THINKING), *batch)
    assert tokens_of(results) == tokens_of(plain.generate(*batch))
    assert (counts["num_preemptions"] > 0, counts["kv_cache_usage_perc"]) == (True, 0)
    assert_mixed(counts)


@pytest.mark.parametrize("mode", ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"])
def test_logprobs_are_those_of_plain_decoding(trained, drafter_for_trained, mode):
    params = SamplingParams(seed=5, top_k=30, top_p=0.9, frequency_penalty=1, ignore_eos=True, logprobs=3)
    prompt = random_prompt(20)
    [expected] = make_llm(trained[0], logprobs_mode=mode).generate(prompt, params)
    for draft in map(drafter_for_trained, ("mtp", "eagle3", "dspark", "model")):
        [result], counts = generate_counted(make_llm(trained[0], draft, logprobs_mode=mode), prompt, params)
        assert_same_logprobs(result.outputs[0], expected.outputs[0])
        assert counts["accepted_tokens"] > 0


def test_output_ends_at_the_context_limit(make, plain):
    prompts = [random_prompt(length, length) for length in range(56, 64)]
    results = make(5, max_model_len=64).generate(prompts, SAMPLED)
    unlimited = tokens_of(plain.generate(prompts, SAMPLED))
    assert tokens_of(results) == [tokens[: 8 - index] for index, tokens in enumerate(unlimited)]
    assert {result.outputs[0].finish_reason for result in results} == {"length"}


def test_a_head_with_fewer_positions_stops_drafting_there(make, plain):
    llm, prompts = make(3, {"max_model_len": 32}), [random_prompt(length, length) for length in (20, 31, 32, 33, 100)]
    results, counts = generate_counted(llm, prompts, SAMPLED)
    assert results == plain.generate(prompts, SAMPLED)
    assert counts["accepted_tokens"] > 0
    assert [generate_counted(llm, prompt, SAMPLED)[1]["draft_tokens"] for prompt in prompts[1:]] == [1, 0, 0, 0]


def test_chunks_cache_hits_and_neighbours_change_no_acceptance(make):
    prompts = [[*random_prompt(64), last] for last in (5, 6)]
    alone = [generate_counted(make(), prompt, SAMPLED) for prompt in prompts]
    num_accepted = sum(counts["accepted_tokens"] for _, counts in alone)
    llm = make(max_num_batched_tokens=8)
    llm.generate(prompts[0], SamplingParams(speculation={"max_draft_tokens": 0}))
    for engine, num_cached in ((llm, 64), (make(), 0)):
        results, counts = generate_counted(engine, prompts, SAMPLED)
        assert [result.outputs for result in results] == [result.outputs for [result], _ in alone]
        assert (results[1].num_cached_tokens, counts["accepted_tokens"]) == (num_cached, num_accepted)
    assert num_accepted > 0


def test_acceptance_returns_after_steps_at_depth_zero(make, plain, monkeypatch):
    """Once a pause is over, the drafts are those of a request that starts there."""
    llm, prompt = make(4, async_scheduling=False, enable_prefix_caching=False), random_prompt(5)
    params = SAMPLED.model_copy(update={"max_tokens": 40})
    [output] = tokens_of(plain.generate(prompt, params))
    _, fresh = generate_counted(llm, prompt + output[:15], params.model_copy(update={"max_tokens": 25}))
    _, early = generate_counted(llm, prompt, params.model_copy(update={"max_tokens": 6}))
    for_head = DepthController.for_head

    def with_pause(self, sequence, is_prefill=False):
        return 0 if 5 < len(sequence.token_ids) < 20 else for_head(self, sequence, is_prefill)

    monkeypatch.setattr(DepthController, "for_head", with_pause)
    results, paused = generate_counted(llm, prompt, params)
    assert tokens_of(results) == [output]
    assert paused["drafts"] == 1 + fresh["drafts"]
    assert (
        0 < fresh["accepted_tokens"] <= paused["accepted_tokens"] <= fresh["accepted_tokens"] + early["accepted_tokens"]
    )


@pytest.mark.parametrize("asked", [0, 1, 2])
def test_a_request_caps_its_own_depth(make, plain, asked):
    params = SamplingParams(seed=7, max_tokens=31, ignore_eos=True, speculation={"max_draft_tokens": asked})
    results, counts = generate_counted(make(4), [9], params)
    assert results == plain.generate([9], params)
    assert [counts[f"accepted_tokens_per_pos/{place}"] > 0 for place in range(4)] == [
        place < asked for place in range(4)
    ]


@pytest.mark.slow_on_cpu(when=lambda make: make != "mtp")
def test_the_ratio_rule_keeps_the_distribution_of_a_real_step(make, trained):
    prompt, allowed, size = random_prompt(6), list(range(40, 52)), 128
    llm = make(2, RATIO_RULE, max_num_seqs=size, max_num_batched_tokens=1024)
    params = SamplingParams(seed=0, n=size, max_tokens=4, allowed_token_ids=allowed, presence_penalty=1)
    results, counts = generate_counted(
        llm, [prompt] * 3, [params.model_copy(update={"seed": size * i}) for i in range(3)]
    )
    outputs = torch.tensor([output.token_ids for result in results for output in result.outputs])
    text = torch.cat([torch.tensor(prompt).expand(len(outputs), -1), outputs], 1)
    logits = load_target(trained[0])(text).logits.detach()[:, len(prompt) - 1 : -1, allowed]
    is_drawn = outputs[..., None] == torch.tensor(allowed)
    chances = (logits - 1.0 * (is_drawn.cumsum(1) > is_drawn)).softmax(2)[:, 1:3]
    # Under the right distribution, a sample's rank in it, with the likeliest first, is uniform.
    own = (chances * is_drawn[:, 1:3]).sum(2, keepdim=True)
    spread = torch.rand(own.shape, generator=torch.Generator().manual_seed(0))
    places = (chances * (chances > own)).sum(2, keepdim=True) + spread * own
    assert stats.kstest(places.flatten(), "uniform").pvalue > 1e-3
    assert_mixed(counts)


def test_the_ratio_rule_leaves_greedy_requests_alone_and_obeys_every_option(make, plain):
    prompts, params = option_batch(OPTIONS + GRAMMARS)
    params = [each.model_copy(update={"logprobs": 0}) for each in params]
    results = make(3, RATIO_RULE, logprobs_mode="processed_logits", **THINKING).generate(prompts, params)
    assert tokens_of(results)[::2] == tokens_of(plain.generate(prompts[::2], params[::2]))
    for output in (result.outputs[0] for result in results):
        assert output.finish_reason != "error"
        assert all(table[token].logprob > -9999 for token, table in zip(output.token_ids, output.logprobs, strict=True))

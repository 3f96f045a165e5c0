"""Speculation never changes the answer. A broken drafter leaves the text right, so acceptance is checked too."""

import pytest
from msgspec.structs import replace

from outrider.engine import SamplingParams
from outrider.engine.drafting.draft_model import ModelDrafter
from tests.support.checkpoints import save_random
from tests.support.engines import generate_counted, make_llm, mixed_batch, random_prompt, tokens_of

SAMPLED = SamplingParams(seed=7, max_tokens=24, ignore_eos=True)


@pytest.fixture(scope="module")
def plain(tiny):
    return make_llm(tiny, async_scheduling=False, enable_prefix_caching=False, enforce_eager=True)


@pytest.fixture(scope="module")
def each_alone(plain):
    return [tokens_of(plain.generate(prompt, params))[0] for prompt, params in zip(*mixed_batch(), strict=True)]


def assert_perfect(counts):
    assert counts["accepted_tokens"] == counts["draft_tokens"] > 0


@pytest.mark.parametrize("run_ahead", [True, False])
@pytest.mark.parametrize("depth", [1, 2, 5, 8])
@pytest.mark.parametrize("drafter", ["ngram", "close", "perfect"])
@pytest.mark.slow_on_cpu(when=lambda depth, run_ahead, **_: (depth, run_ahead) in ((5, True), (8, False)))
def test_a_seed_gives_the_same_tokens(tiny, tiny_draft, each_alone, drafter, depth, run_ahead):
    draft = {"ngram": "ngram", "close": tiny_draft, "perfect": tiny}[drafter]
    results, counts = generate_counted(make_llm(tiny, draft, depth, async_scheduling=run_ahead), *mixed_batch())
    assert tokens_of(results) == each_alone
    if drafter == "perfect":
        assert_perfect(counts)
        assert counts[f"accepted_tokens_per_pos/{depth - 1}"] > 0
    else:
        assert 0 < counts["accepted_tokens"] < counts["draft_tokens"]


def test_a_draft_model_can_draft_greedily(tiny, each_alone):
    results, counts = generate_counted(make_llm(tiny, tiny, 3, {"rejection_sample_method": "standard"}), *mixed_batch())
    assert tokens_of(results) == each_alone
    assert 0 < counts["accepted_tokens"] < counts["draft_tokens"]


def test_a_plain_batch_equals_each_request_alone(tiny, each_alone):
    assert tokens_of(make_llm(tiny).generate(*mixed_batch())) == each_alone


def test_every_bit_of_a_seed_counts_and_the_engine_seed_stands_in(tiny, plain):
    seeds = [SAMPLED.model_copy(update={"seed": seed}) for seed in (7, 8, 7 + 2**32, 7 + 2**63, -7)]
    assert len(set(map(tuple, tokens_of(plain.generate([[5]] * 5, seeds))))) == 5
    first, second = (tokens_of(make_llm(tiny, seed=1).generate([[5], [5]])) for _ in range(2))
    assert first == second
    assert first[0] != first[1]


@pytest.mark.parametrize("caching", [True, False])
def test_preemption_changes_nothing(tiny, plain, caching):
    prompts = [random_prompt(10, seed) for seed in range(8)]
    params = SamplingParams(seed=7, max_tokens=50, ignore_eos=True)
    llm = make_llm(tiny, tiny, max_model_len=64, num_gpu_blocks_override=8, enable_prefix_caching=caching)
    results, counts = generate_counted(llm, prompts, params)
    assert tokens_of(results) == tokens_of(plain.generate(prompts, params))
    assert counts["num_preemptions"] > 0
    assert counts["kv_cache_usage_perc"] == 0
    assert_perfect(counts)


def test_chunking_changes_neither_text_nor_acceptance(tiny, tiny_draft):
    (small, small_counts), (large, large_counts) = (
        generate_counted(make_llm(tiny, tiny_draft, max_num_batched_tokens=rows), random_prompt(40), SAMPLED)
        for rows in (8, 64)
    )
    assert small == large
    assert small_counts["accepted_tokens"] == large_counts["accepted_tokens"] > 0
    assert small_counts["steps"] == large_counts["steps"] + 4


def test_a_row_budget_below_the_batch_changes_nothing(tiny, each_alone):
    results, counts = generate_counted(make_llm(tiny, tiny, max_num_batched_tokens=7), *mixed_batch())
    assert tokens_of(results) == each_alone
    assert_perfect(counts)


def test_a_cached_prompt_drafts_as_well_as_a_cold_one(tiny, tiny_draft):
    llm = make_llm(tiny, tiny_draft)
    ([cold], cold_counts), ([warm], warm_counts) = (generate_counted(llm, random_prompt(64), SAMPLED) for _ in range(2))
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, 48)
    assert warm.outputs == cold.outputs
    assert warm_counts["accepted_tokens"] == cold_counts["accepted_tokens"] > 0
    salted = SAMPLED.model_copy(update={"cache_salt": "another tenant"})
    assert llm.generate(random_prompt(64), salted)[0].num_cached_tokens == 0


def test_requests_that_share_64_tokens_accept_what_they_would_alone(tiny, tiny_draft):
    prompts = [[*random_prompt(64), last] for last in (5, 6)]
    alone = [generate_counted(make_llm(tiny, tiny_draft), prompt, SAMPLED)[1]["accepted_tokens"] for prompt in prompts]
    llm = make_llm(tiny, tiny_draft)
    for _ in ("cold", "cached"):
        assert generate_counted(llm, prompts, SAMPLED)[1]["accepted_tokens"] == sum(alone)


@pytest.mark.parametrize("first_drafts", [0, 3])
def test_blocks_cached_from_an_output_are_whole_for_the_draft_model(tiny, first_drafts):
    llm = make_llm(tiny, tiny, block_size=4)
    for length in range(5, 14):
        prompt = random_prompt(4, seed=length)
        first = SamplingParams(
            seed=1, max_tokens=length, ignore_eos=True, speculation={"max_draft_tokens": first_drafts}
        )
        [output] = tokens_of(llm.generate(prompt, first))
        [result], counts = generate_counted(llm, prompt + output, SAMPLED)
        assert result.num_cached_tokens == ((length + 2) // 4 * 4 if first_drafts else 0)
        assert_perfect(counts)


@pytest.mark.parametrize("drafter", ["ngram", "perfect"])
def test_output_ends_at_the_context_limit(tiny, drafter):
    prompts = [random_prompt(length, length) for length in range(56, 64)]
    params = SamplingParams(seed=3, max_tokens=100, ignore_eos=True)
    llm = make_llm(tiny, tiny if drafter == "perfect" else drafter, depth=5, max_model_len=64)
    results = llm.generate(prompts, params)
    assert results == make_llm(tiny, max_model_len=64).generate(prompts, params)
    assert [len(tokens) for tokens in tokens_of(results)] == list(range(8, 0, -1))
    assert {result.outputs[0].finish_reason for result in results} == {"length"}


def test_a_drafter_with_fewer_positions_stops_drafting_there(tiny, plain, tmp_path):
    llm = make_llm(tiny, save_random(tmp_path, max_position_embeddings=32))
    prompts = [random_prompt(length, length) for length in (20, 31, 32, 33, 100)]
    results, counts = generate_counted(llm, prompts, SAMPLED)
    assert results == plain.generate(prompts, SAMPLED)
    assert_perfect(counts)
    assert generate_counted(llm, prompts[2:], SAMPLED)[1]["drafts"] == 0


def test_acceptance_returns_after_steps_at_depth_zero(tiny, monkeypatch):
    propose = ModelDrafter.propose

    def pausing(self, wanted):
        return propose(self, {} if 10 < len(self._states[0].request.token_ids) < 20 else wanted)

    monkeypatch.setattr(ModelDrafter, "propose", pausing)
    params = SamplingParams(seed=7, max_tokens=39, ignore_eos=True)
    _, counts = generate_counted(make_llm(tiny, tiny, depth=4), [9], params)
    assert (counts["drafts"], counts["draft_tokens"], counts["accepted_tokens"]) == (6, 24, 24)


@pytest.mark.parametrize(("asked", "depth"), [(0, 0), (1, 1), (2, 2), (50, 4)])
def test_a_request_caps_its_own_depth(tiny, plain, asked, depth):
    params = SamplingParams(seed=7, max_tokens=31, ignore_eos=True, speculation={"max_draft_tokens": asked})
    results, counts = generate_counted(make_llm(tiny, tiny, depth=4), [9], params)
    assert results == plain.generate([9], params)
    assert counts["accepted_tokens"] == 30 * depth // (depth + 1)


@pytest.mark.parametrize(
    ("imposed", "rates"),
    [
        ({"synthetic_acceptance_length": 3}, [1, 1, 0]),
        ({"synthetic_acceptance_length": 1.5}, [0.5, 0, 0]),
        ({"synthetic_acceptance_rates": [0.8, 0.5, 0.2]}, [0.8, 0.5, 0.2]),
    ],
)
def test_synthetic_acceptance_is_as_imposed(tiny, always_wrong, imposed, rates):
    llm = make_llm(tiny, always_wrong, draft_options={"rejection_sample_method": "synthetic", **imposed})
    _, counts = generate_counted(llm, [[9]] * 16, SamplingParams(temperature=0, max_tokens=100, ignore_eos=True))
    measured = [counts[f"accepted_tokens_per_pos/{position}"] / counts["drafts"] for position in range(3)]
    assert measured == pytest.approx(rates, abs=0.06)


def test_a_request_resumes_from_any_point(tiny, tiny_draft):
    llm = make_llm(tiny, tiny_draft)
    [request] = llm._factory.make(random_prompt(9), SAMPLED, None)
    [whole] = llm._run([request]).values()
    for cut in (1, 2, 11, 23):
        [rest] = llm._run([replace(request, resume_output_ids=whole.token_ids[:cut])]).values()
        assert (rest.token_ids, rest.finish_reason) == (whole.token_ids[cut:], "length")
        assert whole.text.endswith(rest.text)

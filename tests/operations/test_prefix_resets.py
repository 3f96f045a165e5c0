"""A reset of the prefix cache, and the series of a request's lengths and phases."""

import pytest

from outrider.deploy.api.server.tenants import Tenant
from outrider.engine import SamplingParams
from outrider.engine.config.parallel import SCHEDULER, ActorId
from tests.support.engines import generate_counted, make_llm, random_prompt

ALICE, BOB = Tenant("a" * 64), Tenant("b" * 64)
PARAMS = SamplingParams(seed=1, max_tokens=30, ignore_eos=True)
PROMPT = random_prompt(40)


def submit(llm, tenant):
    llm._engine.submit(*tenant.claim(llm._factory.make(PROMPT, PARAMS, None)))


def finish(llm):
    """The tokens, how many of the prompt's were cached, and the drafts that were accepted."""
    outputs = []
    while llm._engine.is_busy:
        outputs += llm._engine.advance()
    tokens = [token for each in outputs for token in each.token_ids]
    return tokens, outputs[0].num_cached_tokens, sum(each.draft_counts.accepted for each in outputs)


def answer(llm, tenant):
    submit(llm, tenant)
    return finish(llm)


def reset(llm, tenant):
    llm._engine.roles[ActorId(SCHEDULER)].reset_prefix_cache(tenant.id)


def test_a_reset_hides_blocks_and_suffix_drafts_from_its_tenant_alone(tiny):
    llm = make_llm(tiny, "suffix")
    cold, warm, _ = answer(llm, ALICE), answer(llm, ALICE), answer(llm, BOB)
    assert (cold[1], warm[1]) == (0, 32) and warm[2] > cold[2]
    for _ in range(2):
        reset(llm, ALICE)
        assert [answer(llm, each) for each in (ALICE, ALICE, BOB)] == [cold, warm, warm]


@pytest.mark.parametrize("num_turns", [1, 4, 12])
def test_a_running_request_outlives_a_reset_and_leaves_nothing_to_find(tiny, tiny_draft, num_turns):
    llm = make_llm(tiny, tiny_draft, max_num_batched_tokens=16)
    submit(llm, Tenant())
    early = [token for _ in range(num_turns) for each in llm._engine.advance() for token in each.token_ids]
    reset(llm, Tenant())
    late, *_ = finish(llm)
    assert answer(llm, Tenant())[:2] == (early + late, 0)


def test_lengths_and_phases_add_up(tiny):
    _, rise = generate_counted(make_llm(tiny, "ngram"), [PROMPT, PROMPT[:7]], PARAMS)
    assert [rise[f"request_prompt_tokens_bucket/{limit}.0"] for limit in (5, 10, 20, 50)] == [0, 1, 1, 2]
    assert rise["request_prompt_tokens_sum"] == rise["prompt_tokens"] == 47
    assert rise["request_generation_tokens_sum"] == rise["request_params_max_tokens_sum"] == 60
    prefill, decode, both = (rise[f"request_{name}_time_seconds_sum"] for name in ("prefill", "decode", "inference"))
    assert min(prefill, decode) > 0 and prefill + decode == pytest.approx(both)
    assert rise["request_decode_time_seconds_count"] == 2

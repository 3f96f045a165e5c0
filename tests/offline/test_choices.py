"""The `n` choices of a prompt share its prefill, and give the tokens that each would give alone."""

import pytest

from outrider.engine import SamplingParams
from tests.support.engines import generate_counted, make_llm, random_prompt, tokens_of

PROMPT, LAST_BLOCK = random_prompt(100), 100 % 16


@pytest.mark.parametrize(
    ("drafter", "options", "fields", "computed"),
    [
        (None, {}, {}, 100 + 3 * LAST_BLOCK),
        (None, {"max_num_batched_tokens": 32}, {}, 100 + 3 * LAST_BLOCK),
        (None, {}, {"max_tokens": 1}, 100 + 3 * LAST_BLOCK),
        # A head needs one cached position's hidden state.
        ("mtp", {}, {}, 100 + 3 * (LAST_BLOCK + 1)),
        (None, {"enable_prefix_caching": False}, {}, 400),
        (None, {}, {"prompt_logprobs": 1}, 400),
    ],
)
def test_a_long_prompt_is_computed_once(trained, drafter, options, fields, computed):
    llm, fields = make_llm(trained[0], drafter, **options), {"max_tokens": 8, "ignore_eos": True} | fields
    [result], risen = generate_counted(llm, [PROMPT], SamplingParams(n=4, seed=5, **fields))
    assert risen["prefill_tokens"] == computed and result.num_cached_tokens == 0
    alone = [SamplingParams(seed=5 + index, cache_salt=str(index), **fields) for index in range(4)]
    assert [each.token_ids for each in result.outputs] == tokens_of(llm.generate([PROMPT] * 4, alone))

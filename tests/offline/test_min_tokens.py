"""`min_tokens` beside a grammar: it holds while the grammar can go on, and then yields."""

import pytest

from outrider.engine import SamplingParams
from tests.support.checkpoints import EOS, encode
from tests.support.engines import make_llm

THINKING = {"reasoning_config": {"reasoning_start_str": "<", "reasoning_end_str": ">"}}


@pytest.fixture(scope="module")
def engines(tiny, always_wrong):
    return [
        make_llm(tiny, **THINKING),
        make_llm(tiny, tiny, 4, **THINKING),
        make_llm(tiny, always_wrong, 3, **THINKING),
    ]


def answers(engines, prompt, **fields):
    params = SamplingParams(seed=3, max_tokens=30, **fields)
    plain, *drafted = (llm.generate(prompt, params)[0].outputs[0] for llm in engines)
    assert drafted == [plain] * 2
    return plain


@pytest.mark.parametrize(
    ("regex", "min_tokens", "length"),
    [("a{3}", 8, 3), ("a{2,5}", 8, 5), ("a+", 8, 8), ("a{2,9}", 0, 2), ("a*", 1, 1), ("a{2,9}", 7, 7)],
)
def test_a_model_that_wants_to_stop(engines, regex, min_tokens, length):
    asked = {"structured_outputs": {"regex": regex}, "logit_bias": {EOS: 100}}
    output = answers(engines, "<x>", min_tokens=min_tokens, **asked)
    assert (output.text, output.finish_reason) == ("a" * length, "stop")


def test_stop_tokens_wait_too(engines):
    [b] = encode("b")
    asked = {"structured_outputs": {"regex": "[ab]+"}, "logit_bias": {b: 100}, "stop_token_ids": [b]}
    assert answers(engines, "<x>", min_tokens=5, **asked).token_ids == encode("aaaaab")


def test_it_holds_in_the_thinking(engines):
    output = answers(
        engines, "<", min_tokens=6, structured_outputs={"regex": "a"}, logit_bias={EOS: 100, encode(">")[0]: -100}
    )
    assert output.token_ids.index(EOS) == 6

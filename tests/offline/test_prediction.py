"""A request's own guess at its reply, as a source of drafts."""

import random
from array import array

import pytest

from outrider.engine import RequestError, SamplingParams
from outrider.engine.drafting.prediction import Prediction
from tests.support.checkpoints import COUNTING, encode
from tests.support.engines import RATIO_RULE, generate_counted, make_llm, mixed_batch, tokens_of
from tests.support.threaded import ids_of, layout, threaded

PROMPT = [7, 8, 9]


def misses(predicted, output):
    """The places in `output` where the prediction did not offer the right token."""
    prediction, missed = Prediction(predicted, len(PROMPT)), []
    for place, token in enumerate(output):
        prediction.follow(array("i", PROMPT + output[:place]))
        missed += [place] if prediction.next_tokens(1) != [token] else []
    return missed


def predicting(text, **fields):
    return SamplingParams(temperature=0, prediction={"type": "content", "content": text}, **fields)


@pytest.mark.parametrize("seed", range(50))
def test_an_edit_costs_its_own_tokens_and_one_more(seed):
    rng = random.Random(seed)
    predicted = rng.sample(range(100, 70_000), 80)
    start, num_cut, num_new = rng.randrange(50), rng.randrange(20), rng.randrange(1, 9)
    output = predicted[:start] + [5] * num_new + predicted[start + num_cut :]
    assert misses(predicted, output) == list(range(start, start + num_new + 1))


def test_of_equal_lines_it_takes_the_one_that_comes_next():
    lines = [[1, 2, 3, 4, 5, 6, 100 + number, 200 + number] for number in range(5)]
    predicted = [token for line in lines for token in line]
    assert misses(predicted, [*predicted[:26], 99, *predicted[27:]]) == [26, 27]


def test_text_that_was_moved_is_found_behind():
    assert misses(list(range(100, 140)), [*range(120, 140), *range(100, 120)]) == [0, 20]


def test_the_bytes_of_two_tokens_are_not_a_third():
    assert misses([0x01000000, 0x0200, 50, 0x020001, 60], [0x020001, 60]) == [0]


@pytest.mark.parametrize("drafter", ["ngram", "wrong model", "wrong mtp", "wrong eagle3", "wrong dspark"])
def test_it_drafts_where_the_servers_drafter_fails(scripted_with, drafter):
    llm, length = make_llm(*scripted_with(drafter), 4), len(encode(COUNTING))
    [result], counts = generate_counted(llm, ">", predicting(COUNTING, max_tokens=11))
    # The first token comes with the prompt, and each run ends in one of the target's own.
    assert result.outputs[0].token_ids == encode(COUNTING)[:11] and counts["accepted_tokens"] == 8
    for text in (COUNTING.replace("four", "lots more"), COUNTING.replace(" three four", "")):
        [result], edited = generate_counted(llm, ">", predicting([{"type": "text", "text": text}]))
        assert result.outputs[0].text == COUNTING and length / 2 <= edited["accepted_tokens"]
    for unused in (predicting(""), predicting(COUNTING, speculation={"max_draft_tokens": 0})):
        assert not generate_counted(llm, ">", unused)[1]["accepted_tokens"]


def test_the_adaptive_policy_gives_it_rows_though_the_head_gets_none(scripted_with):
    llm = make_llm(*scripted_with("wrong mtp"), 4, {"enable_adaptive_verification": True})
    llm.generate("~", SamplingParams(temperature=0, max_tokens=60))
    [result], counts = generate_counted(llm, "~", predicting("~" * 100, max_tokens=100))
    assert result.outputs[0].text == "~" * 100 and counts["accepted_tokens"] > 0


def with_edited_answers(model, count):
    prompts, params = mixed_batch(count, 40)
    plain = make_llm(model).generate(prompts, params)
    texts = [each.outputs[0].text for each in plain]
    guesses = [{"prediction": {"content": text[:9] + "edit" + text[14:]}} for text in texts]
    params = [SamplingParams(**one.model_dump() | guess) for one, guess in zip(params, guesses, strict=True)]
    return prompts, params, tokens_of(plain)


@pytest.mark.parametrize("drafter", ["model", "mtp", "suffix"])
def test_it_changes_no_answer_under_preemption(trained, drafter):
    prompts, params, expected = with_edited_answers(trained[0], 10)
    llm = make_llm(trained[0], trained[0] if drafter == "model" else drafter, num_gpu_blocks_override=8)
    results, counts = generate_counted(llm, prompts, params)
    assert tokens_of(results) == expected and counts["num_preemptions"] > 0


def test_one_group_may_have_predictions_while_another_has_none(trained):
    prompts, params, expected = with_edited_answers(trained[0], 4)
    params[1:] = mixed_batch(4, 40)[1][1:]
    with threaded(trained[0], "mtp", 3, **layout(tp=2, dp=2, ep=True)) as engine:
        assert ids_of(engine.generate(prompts, params)) == expected


def test_the_ratio_rule_refuses_it(trained):
    with pytest.raises(RequestError, match="ratio rule"):
        make_llm(trained[0], "mtp", 2, RATIO_RULE).generate("a", predicting("a"))

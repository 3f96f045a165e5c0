"""Tokens that a grammar forces are drafted with any drafter, and change no reply."""

import pytest

from outrider.engine import SamplingParams
from tests.support.checkpoints import COUNTING, encode
from tests.support.engines import RATIO_RULE, generate_counted, make_llm, tokens_of
from tests.support.threaded import ids_of, layout, threaded

# The scripted model would count on after these words, so no drafter of it guesses them.
FIXED = "ABCDEFGHIJKL"


def constrained(regex, **fields):
    return SamplingParams(structured_outputs={"regex": regex}, **{"temperature": 0, "max_tokens": 60} | fields)


@pytest.mark.parametrize("drafter", ["ngram", "wrong model", "wrong mtp", "wrong eagle3", "wrong dspark"])
@pytest.mark.parametrize("run_ahead", [False, True])
def test_a_wrong_drafter_gets_every_forced_token_for_free(scripted_with, drafter, run_ahead):
    llm = make_llm(*scripted_with(drafter), 3, async_scheduling=run_ahead)
    [result], counts = generate_counted(llm, ">", constrained(FIXED))
    # The first token comes with the prompt. Then each step takes three drafts and a token of the target's own.
    assert result.outputs[0].text == FIXED and (counts["drafts"], counts["accepted_tokens"]) == (3, 9)


def test_a_draft_model_goes_on_after_them(scripted_with):
    llm = make_llm(*scripted_with("model"), 8)
    [result], counts = generate_counted(llm, "#", constrained("AB>[a-z ]+"))
    assert result.outputs[0].text == f"AB>{COUNTING}"
    assert counts["accepted_tokens"] == counts["draft_tokens"] and counts["drafts"] == 2


@pytest.mark.parametrize("kind", ["mtp", "dspark"])
def test_a_head_keeps_its_later_drafts(scripted_with, kind):
    """The head guesses the forced bytes too, and goes on to the end of their script."""
    [result], counts = generate_counted(make_llm(*scripted_with(kind), 8), "#", constrained("a한[^a]*"))
    assert result.outputs[0].token_ids[:10] == encode("a한🙂é")
    assert counts["accepted_tokens_per_pos/7"] == 1


def test_a_head_that_made_fewer_drafts_than_are_forced(scripted_with):
    llm = make_llm(*scripted_with("wrong dspark"), 6, {"max_model_len": 4})
    [result], counts = generate_counted(llm, ">", constrained(f"ABCD[EF]{FIXED}"))
    assert result.outputs[0].text == f"ABCDE{FIXED}" and counts["accepted_tokens"] >= 12


@pytest.mark.parametrize("head", ["dspark", "model"])
def test_seeded_replies_and_acceptance_are_the_same_on_several_ranks(trained, drafter_for_trained, head):
    params = [constrained(f"([a-m]{{2}}{FIXED[:size]}){{4}}", temperature=1, seed=size) for size in (1, 2, 5, 9)]
    prompts, drafter = [[5 + number] for number in range(4)], drafter_for_trained(head)
    results, alone = generate_counted(make_llm(trained[0], drafter, 4, device="cpu"), prompts, params)
    assert tokens_of(results) == tokens_of(make_llm(trained[0]).generate(prompts, params))
    with threaded(trained[0], drafter, 4, **layout(tp=2)) as engine:
        assert ids_of(engine.generate(prompts, params)) == tokens_of(results)
        assert engine.metrics()["accepted_tokens"] == alone["accepted_tokens"] > 30


def test_the_adaptive_policy_gives_them_rows_though_the_head_gets_none(scripted_with, monkeypatch):
    monkeypatch.setattr(
        "outrider.engine.drafting.adaptive.cost_model.CostModel.step_s", lambda _, x: 9.0 + x.rows + 9 * x.passes
    )
    llm = make_llm(*scripted_with("wrong mtp"), 4, {"enable_adaptive_verification": True})
    [result], counts = generate_counted(llm, ">", constrained(FIXED * 9, max_tokens=120))
    assert result.outputs[0].text == FIXED * 9 and counts["accepted_tokens"] > 60


@pytest.mark.parametrize(("keys", "fields"), [(RATIO_RULE, {}), ({}, {"speculation": {"max_draft_tokens": 0}})])
def test_the_ratio_rule_and_a_request_without_drafts_get_none(scripted_with, keys, fields):
    llm = make_llm(*scripted_with("wrong mtp"), 3, keys)
    [result], counts = generate_counted(llm, ">", constrained(FIXED, **fields))
    assert (result.outputs[0].text, counts["accepted_tokens"]) == (FIXED, 0)

"""The thinking budget, and grammars that start when the thinking ends."""

import random
from itertools import pairwise

import pytest

from outrider.engine import SamplingParams
from outrider.engine.text.reasoning import ReasoningSplitter
from tests.support.checkpoints import EOS, encode
from tests.support.engines import RATIO_RULE, generate_counted, make_llm
from tests.support.newer_families import save_scripted_with_head

START, END, PHRASE = "([", "</)", "So: "
# After START it thinks for ever; after `%`, for four tokens. After `@` it opens the thinking itself.
SCRIPTS = ("@" + START + "~~", "%abcd" + END + "XYZ", '{"k')
SCHEMA = {"type": "object", "properties": {"k": {"enum": [1]}}, "required": ["k"], "additionalProperties": False}
COMPACT = {"json": SCHEMA | {"x-guidance": {"whitespace_flexible": False}}}
SAMPLED = {"temperature": 0.6, "top_p": 0.95, "seed": 1, "max_tokens": 60}

DRAFTERS = [("plain", 0), ("model", 3), ("model", 8), ("wrong model", 3), ("ngram", 5), ("mtp", 8), ("eagle3", 3)]
DRAFTERS += [("trained dspark", 7)]


@pytest.fixture(scope="module", params=DRAFTERS, ids=str)
def make(request, scripted_with):
    drafter, depth = request.param
    thinker, draft = scripted_with(drafter, SCRIPTS)

    def with_end(forced_end):
        return make_llm(
            thinker, draft, depth, reasoning_config={"reasoning_start_str": START, "reasoning_end_str": forced_end}
        )

    return with_end


@pytest.fixture(autouse=True)
def known_marker(monkeypatch):
    monkeypatch.setattr("outrider.engine.text.reasoning.REASONING_PARSERS", {"test": (START, END)})


def texts(llm, prompt, budgets, **params):
    each = [SamplingParams(**SAMPLED, thinking_token_budget=budget, **params) for budget in budgets]
    return [result.outputs[0].text for result in llm.generate([prompt] * len(each), each)]


def test_the_budget_is_exact_and_the_marker_whole(make):
    llm = make(END)
    assert texts(llm, START, range(10)) == ["~" * budget + END + "XYZ" for budget in range(10)]
    assert texts(llm, "@", range(10)) == [START + "~" * budget + END + "XYZ" for budget in range(10)]
    assert texts(llm, START, [-1]) == ["~" * 60]
    assert texts(llm, START + "~~~", [2, 3, 5]) == [END + "XYZ", END + "XYZ", "~~" + END + "XYZ"]


def test_nemotron_with_five_drafts_closes_at_the_budget_and_answers(tmp_path):
    markers = {"reasoning_start_str": START, "reasoning_end_str": END}
    llm = make_llm(save_scripted_with_head("nemotron", tmp_path, SCRIPTS), "mtp", 5, reasoning_config=markers)
    asked = [SamplingParams(**SAMPLED, thinking_token_budget=budget) for budget in range(8)]
    results, counts = generate_counted(llm, [START] * 8, asked)
    assert [each.outputs[0].text for each in results] == ["~" * budget + END + "XYZ" for budget in range(8)]
    assert counts["accepted_tokens_per_pos/4"] > 0


def test_a_phrase_is_forced_only_if_the_model_has_not_begun_to_end(make):
    # The prompt's `%` is the first thinking token.
    cut_short = ["abcd"[: budget - 1] + PHRASE + END + "XYZ" for budget in range(1, 6)]
    assert texts(make(PHRASE + END), START + "%", range(1, 12)) == cut_short + ["abcd" + END + "XYZ"] * 6


def test_what_follows_the_marker_in_the_forced_end_is_forced_too(make):
    assert texts(make(END + "\nY"), START + "%", [2, 9]) == ["a" + END + "\nYZ", "abcd" + END + "XYZ"]


def test_only_the_last_turn_of_the_prompt_can_open_the_thinking(make):
    llm = make(END)
    assert texts(llm, [*encode(START), EOS, *encode("~")], [0]) == ["~" * 60]
    assert texts(llm, START + END + "~", [0]) == ["~" * 60]


@pytest.mark.slow_on_cpu(when=lambda make: make[1] == 8)
def test_a_schema_applies_once_the_thinking_ends(make):
    llm, answer = make(PHRASE + END), '{"k":1}'
    expected = ["~" * budget + PHRASE + END + answer for budget in range(10)]
    assert texts(llm, START, range(10), structured_outputs=COMPACT) == expected
    assert texts(llm, "@", range(10), structured_outputs=COMPACT) == [START + text for text in expected]
    assert texts(llm, START + "%", [-1], structured_outputs=COMPACT) == ["abcd" + END + answer]
    # A model that does not think is bound from its first token, and so is one whose prompt has closed the thinking.
    assert texts(llm, "X", [-1], structured_outputs=COMPACT, logit_bias={encode("(")[0]: -9}) == [answer]
    assert texts(llm, START + END + "@", [-1], structured_outputs=COMPACT) == [answer]


def test_an_answer_may_begin_like_the_start_marker_and_hold_it(make):
    llm = make(END)
    only = {"logit_bias": {encode("[")[0]: -100}, "structured_outputs": {"choice": ["(a)"]}}
    assert texts(llm, "@", [0], **only) == ["(a)"]
    assert texts(llm, "X", [0], logit_bias={encode("(")[0]: -9}, structured_outputs={"choice": ["a([b"]}) == ["a([b"]


@pytest.mark.parametrize(
    ("kind", "rule"), [("model", {}), ("mtp", {}), ("eagle3", {}), ("eagle3", RATIO_RULE), ("trained dspark", {})]
)
def test_a_drafter_knows_the_forced_tokens(scripted_with, kind, rule):
    llm = make_llm(
        *scripted_with(kind, SCRIPTS),
        8,
        rule,
        reasoning_parser="test",
        reasoning_config={"reasoning_end_str": PHRASE + END},
    )
    _, counts = generate_counted(llm, START, SamplingParams(**SAMPLED, thinking_token_budget=3))
    assert counts["accepted_tokens"] == counts["draft_tokens"] > 8


@pytest.mark.parametrize(
    ("text", "is_open", "parts"),
    [
        ("\n<think>a</b</think>\nc</think>", False, ("a</b", "\nc</think>")),
        ("a</think>b", True, ("a", "b")),
        ("<think>a</thi", False, ("a</thi", "")),
        (" <thin", False, ("", " <thin")),
        ("a<think>b</think>", False, ("", "a<think>b</think>")),
    ],
)
def test_the_thinking_is_split_off_wherever_the_text_is_cut(text, is_open, parts):
    rng = random.Random(0)
    for _ in range(30):
        cuts = [0, *sorted(rng.choices(range(len(text)), k=rng.randrange(8))), len(text)]
        splitter = ReasoningSplitter("<think>", "</think>", is_open)
        pieces = [splitter.add(text[start:end], end == len(text)) for start, end in pairwise(cuts)]
        assert tuple(map("".join, zip(*pieces, strict=True))) == parts

"""Stops and other events among accepted drafts. With depths 1 to 8 and several starts, each meets every position."""

import math
import shutil

import pytest

from outrider.engine import SamplingParams
from tests.support.checkpoints import COUNTING, EOS, POISON, encode
from tests.support.engines import generate_counted, make_llm
from tests.support.heads import edit_weights, save_scripted_eagle3

WORDS = COUNTING.split()
KINDS = ["model", "mtp", "eagle3", "dspark"]
DRAFTERS = [("plain", 0), *((f"wrong {kind}", 3) for kind in KINDS), *(("model", depth) for depth in range(1, 9))]
DRAFTERS += [
    ("mtp", 2),
    ("mtp", 8),
    ("eagle3", 1),
    ("eagle3", 8),
    ("dspark", 8),
    ("trained dspark", 3),
    ("trained dspark", 8),
]


@pytest.fixture(scope="module", params=DRAFTERS, ids=str)
def llm(request, scripted_with):
    drafter, depth = request.param
    return make_llm(*scripted_with(drafter), depth)


def complete(llm, prompt=">", **params):
    output = llm.generate(prompt, SamplingParams(**{"temperature": 0, "max_tokens": 50, **params}))[0].outputs[0]
    return output.text, output.token_ids, output.finish_reason, output.stop_reason


def first_words(count):
    return " ".join(WORDS[:count])


def test_a_stop_string_at_every_slot(llm):
    for count in range(1, 12):
        stop = f" {WORDS[count]}"
        assert complete(llm, stop=stop) == (first_words(count), encode(first_words(count + 1)), "stop", stop)


def test_a_stop_string_across_tokens_and_inside_one(llm):
    assert complete(llm, stop=["ree fo", "five"])[::3] == ("one two th", "ree fo")
    assert complete(llm, stop="ree fo", include_stop_str_in_output=True)[0] == "one two three fo"
    assert complete(llm, stop=["three", "hr"])[::3] == ("one two t", "hr")
    assert complete(llm, stop=["two threx", "twelve!"])[::2] == (COUNTING, "stop")
    assert complete(llm, stop="two threx", max_tokens=2)[::2] == ("one two", "length")


def test_a_stop_token_at_every_slot(llm):
    for count in range(1, 12):
        tokens = encode(first_words(count + 1))
        assert complete(llm, stop_token_ids=tokens[-1:]) == (first_words(count), tokens, "stop", tokens[-1])


def test_a_stop_just_before_and_just_after_max_tokens(llm):
    for count in range(2, 12):
        stop = WORDS[count - 1]
        assert complete(llm, stop=stop, max_tokens=count)[1:3] == (encode(first_words(count)), "stop")
        assert complete(llm, stop=stop, max_tokens=count - 1)[1:3] == (encode(first_words(count - 1)), "length")


def test_eos_just_before_and_just_after_max_tokens(llm):
    tokens = encode(COUNTING)
    for start in range(9):
        rest = tokens[start + 1 :]
        assert complete(llm, [tokens[start]], max_tokens=len(rest) + 1)[1:] == ([*rest, EOS], "stop", None)
        assert complete(llm, [tokens[start]], max_tokens=len(rest))[1:] == (rest, "length", None)


def test_eos_can_be_ignored_and_shown(llm):
    assert complete(llm, ignore_eos=True, max_tokens=14)[::2] == (COUNTING, "length")
    assert complete(llm, ignore_eos=True, max_tokens=14, skip_special_tokens=False)[0] == COUNTING + "<eos><eos>"


def test_byte_tokens_join_to_their_characters(llm):
    text, tokens, _, _ = complete(llm, "#")
    assert (text, len(tokens)) == ("a한🙂é", 11)
    assert complete(llm, "#", max_tokens=5)[0] == "a한\ufffd"


def test_a_nan_row_fails_its_request_alone_and_poisons_no_block(llm):
    params = SamplingParams(temperature=0)
    results, counts = generate_counted(llm, [">", POISON * 20, "#"], params)
    before, failed, after = (result.outputs[0] for result in results)
    assert (before.text, after.text) == (COUNTING, "a한🙂é")
    assert (failed.finish_reason, failed.token_ids) == ("error", [])
    assert "not finite" in failed.stop_reason
    assert counts["corrupted_requests"] == 1
    assert {result.outputs[0].text for result in llm.generate([">"] * 8, params)} == {COUNTING}


def test_a_head_that_gives_nan_costs_only_speed(scripted, tmp_path):
    head = edit_weights(save_scripted_eagle3(tmp_path), lambda tensors: tensors["fc.weight"].fill_(math.nan))
    [result], counts = generate_counted(make_llm(scripted, head), ">", SamplingParams(temperature=0))
    assert (result.outputs[0].text, counts["draft_tokens"]) == (COUNTING, 0)


def test_a_draft_model_that_gives_nan_costs_only_speed(tiny, scripted):
    params = SamplingParams(temperature=0)
    results, counts = generate_counted(make_llm(tiny, scripted), POISON, params)
    assert results == make_llm(tiny).generate(POISON, params)
    assert counts["draft_tokens"] == 0


@pytest.mark.parametrize("kind", [*KINDS, "trained dspark"])
def test_a_run_cut_by_eos_counts_only_what_was_committed(scripted_with, kind):
    # The prompt's step gives " ten"; the next accepts " eleven", " twelve", EOS and three more.
    _, counts = generate_counted(make_llm(*scripted_with(kind), depth=5), " nine", SamplingParams(temperature=0))
    assert counts["generation_tokens"] == 1 + 3
    assert 1 + counts["accepted_tokens"] / counts["drafts"] == 3
    assert counts["draft_tokens"] == counts["accepted_tokens"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_wrong_drafter_is_never_accepted(scripted_with, kind):
    _, counts = generate_counted(make_llm(*scripted_with(f"wrong {kind}")), ">", SamplingParams(temperature=0))
    assert (counts["drafts"], counts["accepted_tokens"]) == (12, 0)


def test_the_step_ahead_of_a_failed_draw_writes_to_no_cached_block(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "poisoned")
    [poison] = encode(POISON)
    edit_weights(folder, lambda tensors: tensors["model.embed_tokens.weight"][poison].fill_(math.nan))
    llm, prompt, params = make_llm(folder), list(range(50, 67)), SamplingParams(seed=1, max_tokens=40)
    [cold] = llm.generate(prompt, params)
    # This leaves the request's progress at a position inside the cached block.
    llm.generate(list(range(5, 19)), SamplingParams(seed=1, max_tokens=1))
    assert llm.generate(prompt + encode(POISON), params)[0].outputs[0].finish_reason == "error"
    [warm] = llm.generate(prompt, params)
    assert (warm.num_cached_tokens, warm.outputs) == (16, cold.outputs)

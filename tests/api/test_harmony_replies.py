"""Harmony replies, token by token, and what the Harmony library's parser makes of the same tokens."""

import random
from itertools import pairwise
from types import SimpleNamespace

import pytest
from openai_harmony import Role
from tokenizers import AddedToken, Tokenizer

from outrider.deploy.api.chat.answer_parser import AnswerParser
from outrider.engine.requests.merging import merge_outputs
from outrider.engine.requests.types import Grammar, Output, Request, Sampling, StopRules
from outrider.engine.text.harmony.tokens import THINKING_MARKERS, find_harmony
from outrider.engine.text.tools.parser import joined
from outrider.engine.verification.output import CommittedOutput
from tests.support import checkpoints
from tests.support.answers import chat_with
from tests.support.harmony import reference, tokens_of

CONTROLS = [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call", "return")]
# Its tokens are mostly bytes, so each word of a header comes in pieces.
TOKENIZER = Tokenizer.from_str(checkpoints.tokenizer().backend_tokenizer.to_str())
TOKENIZER.add_special_tokens([AddedToken(each) for each in CONTROLS])
HARMONY = find_harmony(TOKENIZER)
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm, é🙂.{NEXT}"
FINAL = "<|channel|>final<|message|>"
CALL = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>'


def encode(text):
    return TOKENIZER.encode(text).ids


def read(reply, prompt="<|start|>assistant", stop=(), grammar=None, **fields):
    """Through the engine's stop rules and the parser. The pieces must not depend on how steps group the tokens."""
    tokens, prompt_ids, results = encode(reply) if isinstance(reply, str) else reply, encode(prompt), []
    stops = StopRules(list(stop), thinking_markers=THINKING_MARKERS)
    request = Request("a", prompt_ids, len(prompt_ids) + len(tokens), Sampling(0), stops, grammar=grammar)
    options = SimpleNamespace(tool_call_parser=None, reasoning_parser=None)
    committed, outputs = CommittedOutput(request, TOKENIZER, HARMONY.stop_ids), []
    for token in tokens:
        if not committed.finish_reason:
            outputs.append(Output("a", *committed.commit([token]), committed.finish_reason, committed.stop_reason))
    for size in (1, 3, len(outputs)):
        parser = AnswerParser(chat_with({"f": {}}, **fields), request, options, HARMONY)
        steps = [merge_outputs(outputs[a:b]) for a, b in pairwise([*range(0, len(outputs), size), len(outputs)])]
        results.append([tuple(each) for each in joined([piece for step in steps for piece in parser.add(step)])])
    assert results[0] == results[1] == results[2]
    return results[0]


@pytest.mark.parametrize(
    "reply",
    [
        f"{THOUGHT}{FINAL} Hello\n<|return|>",
        f"{FINAL}final<|return|>",
        f"{THOUGHT}{CALL}",
        f"{THOUGHT}<|channel|>commentary<|message|>Let me look.{NEXT}{CALL}",
        ' to=functions.f<|channel|>commentary json<|message|>{"a": 1}<|call|>',
        '<|channel|>analysis to=functions.other.name-2<|constrain|>json<|message|>{"a": 1}<|call|>',
    ],
)
def test_a_reply_has_the_messages_that_the_library_finds(reply):
    expected = []
    for message in reference().parse_messages_from_completion_tokens(tokens_of(reply), Role.ASSISTANT):
        text = message.content[0].text
        if message.recipient:
            expected += [("call", message.recipient.removeprefix("functions.")), ("arguments", text)]
        else:
            expected.append(("reasoning" if message.channel == "analysis" else "content", text))
    assert read(reply) == expected


def test_a_reply_that_is_cut_off_anywhere_shows_its_text_and_no_part_of_a_header():
    tokens = encode(f"<|channel|>analysis<|message|>Hm{NEXT}<|channel|>commentary<|message|>Wait{NEXT}{CALL}")
    whole, seen = dict(read(tokens)), set()
    for count in range(1, len(tokens)):
        pieces = dict(read(tokens[:count]))
        assert all(whole[kind].startswith(text) for kind, text in pieces.items()), count
        assert pieces.get("call", "f") == "f"
        seen |= pieces.items()
    assert {("reasoning", "H"), ("content", "Wai"), ("arguments", '{"a"')} <= seen


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("No header at all.<|return|>", [("content", "No header at all.")]),
        ("hello", [("content", "hello")]),
        ("final words " * 99, [("content", "final words " * 99)]),
        ("<|channel|>final code is fun<|return|>", [("content", "code is fun")]),
        ("<|channel|>analysis I wonder<|end|>", [("reasoning", "I wonder")]),
        (f"Sure. {FINAL}Yes<|return|>", [("content", "Sure. Yes")]),
        ("<|channel|>final <|constrain|>json<|message|>{}<|return|>", [("content", "{}")]),
        ("<|channel|>comment<|message|>Yes<|return|>", [("content", "Yes")]),
        ("<|message|>a<|message|>b<|constrain|>c<|return|>", [("content", "abc")]),
        (f"<|channel|>analysis<|message|>Hm{FINAL}Yes<|return|>", [("reasoning", "Hm"), ("content", "Yes")]),
        ('<|channel|>commentary to=functions.f json{"a": 1}<|call|>', [("call", "f"), ("arguments", '{"a": 1}')]),
        ("<|channel|>commentary to=f<|channel|>commentary<|message|><|call|>", [("call", "f"), ("arguments", "{}")]),
        ("<|channel|>analysis to=python code<|message|>1+1<|call|>", [("reasoning", "1+1")]),
        ("<|channel|>commentary to=functions.<|message|>{}<|call|>", [("content", "{}")]),
        (f"{FINAL}a{NEXT}{FINAL}b<|return|>", [("content", "a"), ("break", "content"), ("content", "b")]),
    ],
)
def test_a_malformed_reply_keeps_its_text(reply, expected):
    assert read(reply) == expected


def test_no_order_of_tokens_loses_text():
    rng, words = random.Random(0), [*CONTROLS[:5], "assistant", "final", "analysis", " to=functions.f ", " json"]
    for _ in range(300):
        parts = [rng.choice([*words, " X Y "]) for _ in range(12)]
        pieces = read("".join(parts) + "<|return|>")
        assert "".join(text for _, text in pieces).count("Y") == parts.count(" X Y "), parts
        assert all(before[0] == "call" for before, (kind, _) in pairwise([("",), *pieces]) if kind == "arguments")


def test_a_control_token_that_the_model_spells_out_is_text():
    spelt = checkpoints.encode(text := f"Type {NEXT}{CALL}.")
    assert read([*encode(FINAL), *spelt, HARMONY.return_]) == [("content", text)]


def test_under_a_grammar_no_answer_begins_inside_the_analysis():
    pieces = read(f"<|channel|>analysis<|message|>Hm {FINAL} words<|return|>", grammar=Grammar(""))
    assert pieces == [("reasoning", "Hm final words")]


def test_stop_strings_apply_only_to_the_content():
    reply = f"{THOUGHT}{FINAL}In the final analysis, yes<|return|>"
    assert read(reply, stop=["Hm", "assistant", "analysis"]) == [
        ("reasoning", "Hm, é🙂."),
        ("content", "In the final "),
    ]
    assert read("<|channel|>final to=user<|message|>Yes. No<|return|>", stop=["."]) == [("content", "Yes")]
    assert read(reply, stop=["finalIn", "yes!"]) == read(reply)
    assert read(f"{FINAL}a{NEXT}{CALL}", stop=["a{", "1"]) == read(f"{FINAL}a{NEXT}{CALL}")


def test_a_reply_goes_on_with_the_message_that_the_prompt_left_open():
    assert read("lo<|return|>", prompt=f"<|start|>assistant{FINAL}Hel") == [("content", "lo")]
    pieces = read(f"m{NEXT}{FINAL}Yes", prompt="<|start|>assistant<|channel|>analysis<|message|>H")
    assert pieces == [("reasoning", "m"), ("content", "Yes")]


def test_the_request_decides_on_reasoning_and_calls():
    assert read(f"{THOUGHT}{THOUGHT}{CALL}", include_reasoning=False) == [("call", "f"), ("arguments", '{"a": 1}')]
    assert read(CALL, tool_choice="none") == [("content", '{"a": 1}')]

# ruff: noqa: RUF001
"""Arguments with a tag missing or quoted, or with values that are not JSON."""

import json
import random

import pytest

from outrider.engine.config.tool_parsers import TOOL_PARSERS
from outrider.engine.text.tools.parser import ToolParser
from outrider.engine.text.tools.reader import Reader
from tests.support.answers import calls_of, chat_with, pieces_of, text_of

TEXT = {"type": "string"}
TOOLS = {"write": {"properties": {"path": TEXT, "text": TEXT, "size": {"type": "integer"}}}, "now": {}}
CHAT = chat_with(TOOLS)
# A call's start, an argument's start, its end, and the call's end.
SHAPES = {
    "qwen3_coder": (
        "<tool_call>\n<function={}>\n",
        "<parameter={}>\n",
        "\n</parameter>\n",
        "</function>\n</tool_call>",
    ),
    "glm45": ("<tool_call>{}\n", "<arg_key>{}</arg_key>\n<arg_value>", "</arg_value>\n", "</tool_call>"),
    "glm47": ("<tool_call>{}", "<arg_key>{}</arg_key><arg_value>", "</arg_value>", "</tool_call>"),
    "deepseek_v32": (
        '<｜DSML｜invoke name="{}">\n',
        '<｜DSML｜parameter name="{}" string="true">',
        "</｜DSML｜parameter>\n",
        "</｜DSML｜invoke>",
    ),
}
TAGGED = pytest.mark.parametrize("parser", SHAPES)


def written(parser, name, arguments, left_open=(), is_closed=True):
    call, start, end, call_end = SHAPES[parser]
    gap = "\n" * end.endswith("\n")
    parts = (f"{start.format(key)}{value}{gap if key in left_open else end}" for key, value in arguments.items())
    return call.format(name) + "".join(parts) + call_end * is_closed


@TAGGED
@pytest.mark.parametrize("left_open", [["path"], ["size"], ["text"], ["path", "size", "text"]], ids="-".join)
def test_a_value_without_its_closing_tag_ends_at_the_next_part(parser, left_open):
    arguments = {"path": "a.txt", "size": 12, "text": "one\n  two"}
    text = written(parser, "write", arguments, left_open)
    assert calls_of(pieces_of(text, CHAT, parser)) == [("write", arguments)]
    assert calls_of(pieces_of(f"{text}\n{text}", CHAT, parser)) == [("write", arguments)] * 2


@TAGGED
@pytest.mark.parametrize("left_open", [[], ["path"]])
def test_a_call_without_its_closing_tags_ends_at_the_next(parser, left_open):
    text = written(parser, "write", {"path": "a"}, left_open, is_closed=False) + written(parser, "now", {})
    assert calls_of(pieces_of(text, CHAT, parser)) == [("write", {"path": "a"}), ("now", {})]


@TAGGED
def test_a_call_is_closed_by_the_models_stop_and_not_by_a_limit(parser):
    text, closer = written(parser, "write", {"path": "a"}, is_closed=False), TOOL_PARSERS[parser].closers[0]
    assert calls_of(pieces_of(text, CHAT, parser)) == [("write", {"path": "a"})]
    assert calls_of(pieces_of(text, CHAT, parser, stop=closer)) == [("write", {"path": "a"})]
    assert calls_of(pieces_of(written(parser, "now", {}, is_closed=False), CHAT, parser)) == [("now", {})]
    for cut in ({"finish": "length"}, {"stop": "two"}):
        assert text_of(pieces_of(text, CHAT, parser, **cut), "arguments") == '{"path": "a"'


@TAGGED
def test_a_value_may_quote_any_tag(parser):
    _, _, end, call_end = SHAPES[parser]
    whole = written(parser, "write", {"path": "b"})
    for tag in (end.strip(), *TOOL_PARSERS[parser].closers, *TOOL_PARSERS[parser].openers, end + call_end, whole):
        for value in (f"type {tag} to finish", f"{tag} first", f"last {tag}", f"a\n{tag}\nb", f"`{tag}`, `{tag}`"):
            for arguments in ({"text": value, "path": "a"}, {"path": "a", "text": value}):
                pieces = pieces_of(written(parser, "write", arguments), CHAT, parser, num_cuttings=1)
                assert (calls_of(pieces), text_of(pieces)) == ([("write", arguments)], ""), value


DEFINED = {"$defs": {"count": {"type": "integer"}, "a/b": {"anyOf": [{"$ref": "#/$defs/count"}, {"type": "null"}]}}}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "integer"}, "007", 7),
        ({"type": "integer"}, "-012", -12),
        ({"type": "integer"}, "1_000", 1000),
        ({"type": "integer"}, "0x1F", 31),
        ({"type": "integer"}, "0" + "9" * 30, int("9" * 30)),
        ({"type": "number"}, "+00.50", 0.5),
        ({"type": "number"}, ".5e1", 5.0),
        ({"type": "string"}, "007", "007"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": ["integer", "null"]}, "007", 7),
        ({"type": ["integer", "null"]}, "None", None),
        ({"anyOf": [{"type": "null"}, {"type": "number"}]}, "007", 7),
        ({"allOf": [{"$ref": "#/$defs/count"}]}, "007", 7),
        ({"$ref": "#/$defs/a~1b"}, "007", 7),
        ({"enum": [7, 8]}, "007", 7),
        ({"type": "boolean"}, "False", False),
        ({"type": "boolean"}, "TRUE", True),
        ({"type": "array"}, "['red', \"it's\", 'a\\'b\\n', None,]", ["red", "it's", "a'b\n", None]),
        ({"type": "array"}, "(1, (2,))", [1, [2]]),
        ({"type": "object"}, "{'on': True, 1: {'x': ['True']}}", {"on": True, "1": {"x": ["True"]}}),
        ({}, "['a']", ["a"]),
    ],
)
def test_a_value_is_read_by_its_schema_in_every_format(schema, text, value):
    chat = chat_with({"set": {"properties": {"key": schema}, **DEFINED}})
    samples = {parser: written(parser, "set", {"key": text}) for parser in SHAPES}
    if not isinstance(value, str):
        samples["deepseek_v32"] = samples["deepseek_v32"].replace('string="true"', 'string="false"')
    samples["hermes"] = f'<tool_call>{{"name": "set", "arguments": {{"key": {text}}}}}</tool_call>'
    samples["pythonic"] = f"[set(key={text})]"
    for parser, sample in samples.items():
        assert json.dumps(calls_of(pieces_of(sample, chat, parser))) == json.dumps([("set", {"key": value})]), parser


@pytest.mark.parametrize("text", ["['a']", "True", "None", "{'a': 1}", "12"])
def test_text_stays_text_where_the_schema_asks_for_it(text):
    for parser in SHAPES:
        assert calls_of(pieces_of(written(parser, "write", {"text": text}), CHAT, parser)) == [
            ("write", {"text": text})
        ]


def random_value(rng, depth=0):
    if depth < 3 and rng.random() < 0.4:
        items = [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
        return rng.choice([items, tuple(items), {repr(each): each for each in items}])
    text = "".join(rng.choices("a '\"\\\n\t\0)]},=<é🙂\x7f\u2028\U000e0001", k=rng.randrange(6)))
    return rng.choice([None, True, False, rng.randrange(-99, 99), rng.random() * 10 ** rng.randrange(-20, 20), text])


def test_what_python_prints_is_read_as_python_would():
    rng, chat = random.Random(0), chat_with({"set": {"properties": {"key": {"type": "array"}}}})
    for _ in range(150):
        value = [random_value(rng)]
        samples = {
            "pythonic": f"[set(key={value!r})]",
            "hermes": f"<tool_call>{ {'name': 'set', 'arguments': {'key': value}}!r}</tool_call>",
            "qwen3_coder": written("qwen3_coder", "set", {"key": repr(value)}),
        }
        for parser, sample in samples.items():
            expected = [("set", {"key": json.loads(json.dumps(value))})]
            assert calls_of(pieces_of(sample, chat, parser, num_cuttings=1)) == expected, sample


@pytest.mark.parametrize("text", ["[1, 2]", "[see(above)]", "[write](a link)", "[write('a')]", "So [now()]", "[]"])
def test_a_list_that_is_no_python_call_stays_text(text):
    assert pieces_of(text, CHAT, "pythonic") == [("content", text)]


def test_python_that_is_no_literal_is_not_passed_off_as_whole():
    assert text_of(pieces_of("[write(size=1 + 2)]", CHAT, "pythonic"), "arguments") == '{"size": 1'


@TAGGED
def test_the_text_is_read_a_bounded_number_of_times(parser, monkeypatch):
    call, start, end, call_end = SHAPES[parser]
    take, counts = Reader.take, []
    monkeypatch.setattr(Reader, "take", lambda self, count: counts.append(count + 1) or take(self, count))

    def cost(part, count):
        counts.clear()
        ToolParser(TOOL_PARSERS[parser], TOOLS).add(call.format("write") + start.format("text") + part * count, True)
        return sum(counts)

    parts = [call.format("write"), call.format("other"), start.format("path"), end, call_end, "x"]
    for part in [first + second for first in parts for second in parts]:
        assert cost(part, 160) < 5 * cost(part, 40), part

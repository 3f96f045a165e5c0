# ruff: noqa: RUF001
"""Each family's calls, as its chat template writes them, and however the text is cut."""

import json
import random
from itertools import pairwise
from pathlib import Path

import pytest

from outrider.engine.config.tool_parsers import ENFORCED, TOOL_PARSERS, Tags, ToolFormat
from outrider.engine.text.tools.parser import ToolParser
from outrider.engine.text.tools.parser import joined as joined_pieces
from outrider.engine.text.tools.values import as_json, types_of

PROPERTIES = {"text": {"type": "string"}, "zip": {"type": "string"}, "days": {"type": "integer"}, "more": {}}
TOOLS = {"note": {"properties": PROPERTIES}, "now": {}}
FIRST = {"text": ' a "b" \\ {[<é🙂\n', "zip": "123", "days": 3, "more": {"x": [1, None, "}"]}}
CALLS = [("note", FIRST), ("now", {})]


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def objects(key="arguments"):
    return [dumps({"name": name, key: arguments}) for name, arguments in CALLS]


def tagged(call, argument):
    def written(key, value):
        is_text = isinstance(value, str)
        return argument.format(key=key, value=value if is_text else dumps(value), is_text=dumps(is_text))

    return "".join(call.format(name, "".join(written(*pair) for pair in each.items())) for name, each in CALLS)


HERMES = "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects())
QWEN = tagged("<tool_call>\n<function={}>\n{}</function>\n</tool_call>\n", "<parameter={key}>\n{value}\n</parameter>\n")
DEEPSEEK = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{}\n```json\n{}\n```<｜tool▁call▁end｜>"
DSML = tagged(
    '<｜DSML｜invoke name="{}">\n{}</｜DSML｜invoke>\n',
    '<｜DSML｜parameter name="{key}" string="{is_text}">{value}</｜DSML｜parameter>\n',
)
V31 = "".join(f"<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{dumps(each)}<｜tool▁call▁end｜>" for name, each in CALLS)
KIMI = "".join(
    f"<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>{dumps(each)}<|tool_call_end|>"
    for index, (name, each) in enumerate(CALLS)
)
PYTHON = f"[note({', '.join(f'{key}={value!r}' for key, value in FIRST.items())}), now()]"
GEMMA = "<start_function_call>call:{}<end_function_call>"
ESCAPED = ("note{text:~" + FIRST["text"] + "~,zip:~123~,days:3,more:{x:[1,None,~}~]}}").replace("~", "<escape>")
WRITTEN = [
    ("hermes", HERMES),
    ("ernie45", f"\n\n{HERMES}\n"),
    ("longcat", HERMES.replace("tool_call", "longcat_tool_call")),
    ("granite", f"<|tool_call|>[{', '.join(objects())}]"),
    ("granite", f"<tool_call> [{', '.join(objects())}]"),
    ("llama3_json", "<|python_tag|>" + "; ".join(objects("parameters"))),
    ("mistral", f"[TOOL_CALLS] [{', '.join(objects())}]"),
    ("mistral", "".join(f"[TOOL_CALLS]{name}[ARGS]{dumps(each)}" for name, each in CALLS)),
    ("mistral", "".join(f"[TOOL_CALLS]{name}{dumps(each)}" for name, each in CALLS)),
    (
        "deepseek_v3",
        "<｜tool▁calls▁begin｜>" + "\n".join(DEEPSEEK.format(n, dumps(a)) for n, a in CALLS) + "<｜tool▁calls▁end｜>",
    ),
    ("deepseek_v32", f"\n\n<｜DSML｜function_calls>\n{DSML}</｜DSML｜function_calls>"),
    ("glm45", tagged("\n<tool_call>{}\n{}</tool_call>", "<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n")),
    ("glm47", tagged("<tool_call>{}{}</tool_call>", "<arg_key>{key}</arg_key><arg_value>{value}</arg_value>")),
    ("qwen3_coder", QWEN),
    ("seed_oss", QWEN.replace("tool_call", "seed:tool_call")),
    ("deepseek_v4", f"\n\n<｜DSML｜tool_calls>\n{DSML}</｜DSML｜tool_calls>"),
    ("deepseek_v31", f"<｜tool▁calls▁begin｜>{V31}<｜tool▁calls▁end｜>"),
    ("kimi_k2", f"<|tool_calls_section_begin|>{KIMI}<|tool_calls_section_end|>"),
    ("pythonic", f"<|python_start|>{PYTHON}<|python_end|>"),
    ("qwen3_xml", QWEN.replace("<tool_call>\n", "")),
    ("phi4_mini_json", f"functools[{', '.join(objects())}]"),
    ("functiongemma", GEMMA.format(ESCAPED) + GEMMA.format("now{}") + "<start_function_response>"),
    (
        "gemma4",
        "".join(f"<|tool_call>call:{each}<tool_call|>" for each in (ESCAPED.replace("<escape>", '<|"|>'), "now{}"))
        + "<|tool_response>",
    ),
]
EACH_FORMAT = pytest.mark.parametrize(("name", "text"), WRITTEN, ids=[name for name, _ in WRITTEN])


def parse(name, text, cuts=()):
    """The pieces, with neighbours of one kind joined."""
    parser, joined = ToolParser(TOOL_PARSERS.get(name, ENFORCED), TOOLS), []
    deltas = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
    for index, delta in enumerate(deltas):
        for kind, piece in parser.add(delta, index == len(deltas) - 1):
            assert piece
            if joined and joined[-1][0] == kind != "call":
                piece = joined.pop()[1] + piece
            joined.append((kind, piece))
    return joined


def calls_in(pieces):
    pieces = [each for each in pieces if each[0] != "content"]
    return [(name, json.loads(arguments)) for (_, name), (_, arguments) in zip(pieces[::2], pieces[1::2], strict=True)]


def test_every_parser_has_a_sample():
    assert {TOOL_PARSERS[name] for name, _ in WRITTEN} == set(TOOL_PARSERS.values()) - {TOOL_PARSERS["openai"]}


@EACH_FORMAT
def test_calls_are_found_after_text(name, text):
    pieces = parse(name, "I will <look>. " + text)
    assert pieces[0] == ("content", "I will <look>.") and len(pieces) == 5
    assert calls_in(pieces) == CALLS


@EACH_FORMAT
def test_no_cut_changes_the_result(name, text):
    """Whole, broken off, and with parts missing or repeated."""
    rng = random.Random(name)
    text = f" Sure. {text} Done. "
    whole = parse(name, text)
    assert all(parse(name, text, [cut]) == whole for cut in range(len(text) + 1))
    for _ in range(150):
        damaged = text[rng.choice([0, 7]) : rng.randrange(len(text))] + text[rng.randrange(2 * len(text)) :]
        expected = parse(name, damaged)
        assert parse(name, damaged, range(len(damaged) + 1)) == expected, damaged
        assert parse(name, damaged, sorted(rng.choices(range(len(damaged) + 1), k=8))) == expected, damaged


@EACH_FORMAT
def test_arguments_come_before_the_call_ends_and_stay_unclosed_if_it_breaks_off(name, text):
    begun = text[: text.index("🙂") + 1]
    pieces = ToolParser(TOOL_PARSERS[name], TOOLS).add(begun, is_last=False)
    assert "".join(piece for kind, piece in pieces if kind == "arguments").endswith("é🙂")
    assert parse(name, begun)[-1][1].endswith("é🙂")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", " Use the <tool_call> tag, then </tool_call>.\n"),
        ("hermes", '<tool_call>{"city": "Oslo"}</tool_call>'),
        ("hermes", 'It ends with <tool_call>\n{"na'),
        ("glm47", "The <tool_call> tag opens it <tool_"),
        ("llama3_json", '{"name": "Ada", "parameters": {}}'),
        ("llama3_json", '\n{"age": 3}'),
        ("granite", "[1] is a footnote"),
        ("phi4_mini_json", "import functools\n\n[1, 2] and functools.cache, or functools {}"),
        ("enforced", '[{"city": "Oslo"}]'),
    ],
)
def test_what_is_no_call_stays_text_to_the_letter(name, text):
    assert parse(name, text) == parse(name, text, range(len(text))) == [("content", text)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama3_json", ' {"type": "function", "name": "note", "parameters": {"days": 1}}'),
        ("enforced", '[{"name": "note", "arguments": {"days": 1}}]'),
        ("hermes", '<tool_call>{"arguments": {"days": 1}, "id": 7, "name": "note"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "note", "arguments": "{\\"days\\": 1}"}'),
        ("hermes", '<tool_call>{"name": "note", "arguments": {"days": 1}\n</tool_call>'),
        ("qwen3_coder", '<tool_call>{"name": "note", "arguments": {"days": 1}}</tool_call>'),
    ],
)
def test_a_models_usual_liberties(name, text):
    assert parse(name, text) == [("call", "note"), ("arguments", '{"days": 1}')]


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("days:<escape>3<escape>,zip:<escape>3<escape>,more:<escape>3<escape>", {"days": 3, "zip": "3", "more": "3"}),
        ("<escape>days<escape>:<escape>soon<escape>", {"days": "soon"}),
        ("more:{$ref:true, first name :<escape><escape>}", {"more": {"$ref": True, "first name": ""}}),
        ("text:<escape>a\\n<end_function_call><escape>", {"text": "a\\n<end_function_call>"}),
    ],
)
def test_functiongemmas_values_and_keys(written, arguments):
    text = GEMMA.format(f"note{{{written}}}")
    assert calls_in(parse("functiongemma", text, range(len(text)))) == [("note", arguments)]


def test_ernies_answer_loses_its_wrapper():
    assert parse("ernie45", "<response>\nHello.\n</response>\n")[0][1].rstrip() == "Hello."


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "integer"}, "three", "three"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "7", "7"),
        ({"$ref": "#/properties/key"}, "7", 7),
        ({"type": {"not": "a type"}, "anyOf": 3}, "[1]", [1]),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(schema, text, value):
    parameters = {"properties": {"key": schema}, "$defs": {"code": {"type": "string"}}}
    assert json.loads(as_json(text, types_of(parameters, "key"))) == value


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ('<call>{"name": "f", "arguments": {"x": 1}}</call>', {}),
        ('<call>f {"x": 1}</call>', {}),
        ('<call>function:f<args>{"x": 1}</call>', {"before_name": ("function:",), "after_name": ("<args>",)}),
        ("<call>f<key>x</key>1</value></call>", {"tags": Tags("<key>", "</key>", "</value>")}),
    ],
)
def test_the_formats_that_contributing_shows(text, fields):
    assert f"`{text}`" in (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text()
    form = ToolFormat(openers=("<call>",), closers=("</call>",), **fields)
    pieces = ToolParser(form, {"f": {"properties": {"x": {"type": "integer"}}}}).add(text, True, is_cut_short=False)
    assert [(each.kind, each.text) for each in joined_pieces(pieces)] == [("call", "f"), ("arguments", '{"x": 1}')]

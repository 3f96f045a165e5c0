"""Schemas as pydantic and zod write them. Random walks through each grammar are judged by pydantic or jsonschema."""

import datetime
import decimal
import enum
import json
import pathlib
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field

from outrider.engine import RequestError
from outrider.engine.requests.grammars import grammar_source
from outrider.engine.requests.params import StructuredOutputs
from outrider.engine.text.tools.grammar import calls_grammar

BYTES = LLTokenizer("byte")
# A walk is drawn towards what ends a value, and towards the comma that may lead nowhere.
PULL = np.ones(255)
PULL[list(b'"]}')], PULL[ord(",")] = 40, 20


def matcher_for(asked, is_compact=False):
    source = grammar_source(StructuredOutputs(**asked), BYTES, "schema", is_compact)
    matcher = LLMatcher(BYTES, source, log_level=0)
    matcher.compute_bitmask()
    return matcher


def walks(asked, count=8, pull=PULL):
    start, random, texts = matcher_for(asked), np.random.default_rng(0), []
    assert not start.get_error()
    for _ in range(count):
        matcher, text = start.deep_copy(), bytearray()
        while not matcher.is_stopped() and len(text) < 300:
            odds = pull * np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")[:255]
            assert odds.any(), f"no way on after {bytes(text)}"
            text.append(random.choice(255, p=odds / odds.sum()))
            matcher.consume_token(text[-1])
        texts += [text.decode()] if matcher.is_accepting() else []
    assert texts
    return texts


def admits(schema, value, **layout):
    matcher = matcher_for({"json": schema})
    return matcher.consume_tokens(list(json.dumps(value, **layout).encode())) and matcher.is_accepting()


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Circle(BaseModel):
    shape: Literal["circle"] = "circle"
    size: int = 1


class Square(BaseModel):
    shape: Literal["square", "box"] = "square"
    is_round: Literal[0] = 0


class RoundSquare(BaseModel):
    shape: Literal["square", "box"] = "square"
    is_round: Literal[1] = 1


class Framed(BaseModel):
    shape: Literal["framed"] = "framed"
    inner: "Annotated[Framed | Circle, Field(discriminator='shape')]"


class Named(BaseModel):
    name: bool


class Sized(BaseModel):
    size: bool


def tagged(union, key="shape"):
    return Annotated[union, Field(discriminator=key)]


BY_KEY = Annotated[
    Annotated[Named, pydantic.Tag("name")] | Annotated[Sized, pydantic.Tag("size")],
    pydantic.Discriminator(lambda value: "name" if isinstance(value, Named) or "name" in value else "size"),
]
PYDANTIC = {
    "default tags": (tagged(Circle | Square), [Circle(size=2), Square(shape="box")]),
    "optional union": (tagged(Circle | Square) | None, [None, Circle()]),
    "nested unions": (tagged(Circle | tagged(Square | RoundSquare, "is_round")), [RoundSquare(), Square(), Circle()]),
    "recursive union": (Framed, [Framed(inner=Framed(inner=Circle()))]),
    "union by a function": (BY_KEY, [Named(name=True), Sized(size=False)]),
    "enum keys": (dict[Colour, bool], [{}, {Colour.BLUE: True}]),
    "literal keys": (dict[Literal["a", "b"], bool], [{"a": True, "b": False}]),
    "long keys": (dict[Annotated[str, Field(min_length=2, max_length=3)], bool], [{"ab": True, "c\n.": False}]),
    "uuid keys": (dict[uuid.UUID, bool], [{uuid.UUID(int=7): True}]),
    "date keys": (dict[datetime.date, bool], [{datetime.date(2024, 2, 29): True, datetime.date(1999, 12, 31): True}]),
    "uuid4": (pydantic.UUID4, [uuid.UUID(int=7, version=4)]),
    "any address": (pydantic.IPvAnyAddress, ["10.0.0.1", "::1"]),
    "path": (pathlib.Path, ["a/b"]),
    "bytes": (bytes, [b"abc"]),
    "decimal": (decimal.Decimal, ["-1.50"]),
}


@pytest.mark.parametrize("name", PYDANTIC)
def test_pydantic_parses_what_its_schema_admits(name):
    kind, examples = PYDANTIC[name]
    model = pydantic.create_model("Answer", value=(kind, ...))
    schema = model.model_json_schema()
    assert all(admits(schema, model(value=each).model_dump(mode="json")) for each in examples)
    for text in walks({"json": schema}):
        jsonschema.validate(json.loads(text), schema)
        if name != "decimal":  # some versions of pydantic admit any text for it
            model.model_validate_json(text)


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def record(keys, **others):
    return {"type": "object", "propertyNames": keys, "additionalProperties": {"type": "boolean"}, **others}


def text(**keywords):
    return {"type": "string", **keywords}


YES = {"type": "boolean"}
SCHEMAS = {
    "any key": (record(text()), {"x y": True}),
    "keys by pattern": (record(text(pattern=r"^k\d$")), {"k1": True, "k2": False}),
    "keys by name or pattern": (record({"anyOf": [{"const": "a"}, text(pattern="^b$")]}), {"a": True, "b": True}),
    "required keys": (record(text(enum=["a", "b"]), required=["a", "b"]), {"a": True, "b": True}),
    "a named key that the rule forbids": (record({"pattern": "^[ab]$"}, properties={"a": YES, "z": YES}), {"b": True}),
    "a rule that the named keys use up": (record({"pattern": "^[ab]$"}, properties={"a": YES, "b": YES}), {"b": True}),
    "no key": (record(False), {}),
    "a spent pattern": (closed(age={}) | {"patternProperties": {"^age$": YES}}, {"age": True}),
    "spent and open patterns": (
        closed(a=YES, é=YES) | {"patternProperties": {"^(a|é)$": YES, "^x$": {"type": "null"}}},
        {"a": True, "é": True, "x": None},
    ),
    "a pattern spent on a required key": (
        {"type": "object", "required": ["a"], "patternProperties": {"^a$": YES}, "additionalProperties": False},
        {"a": False},
    ),
    "numeric tags": ({"oneOf": [closed(t={"const": 1}), closed(t={"enum": [2, 3]})]}, {"t": 3}),
    "a pointer into a union": (
        closed(a={"oneOf": [closed(t={"const": 1}), YES]}, b={"$ref": "#/properties/a/oneOf/0"}),
        {"a": True, "b": {"t": 1}},
    ),
    "anchors and ids": (
        closed(a={"$ref": "#yes"}, b={"$ref": "other#/$defs/a~1b%20c"})
        | {"$id": "https://example.com/root"}
        | {"$defs": {"y": YES | {"$anchor": "yes"}, "o": {"$id": "other", "$defs": {"a/b c": {"type": "null"}}}}},
        {"a": True, "b": None},
    ),
    "keys named like keywords": (
        closed(format=YES, propertyNames={"const": {"format": "x", "$ref": "y"}}, **{"not": YES}),
        {"format": True, "propertyNames": {"format": "x", "$ref": "y"}, "not": True},
    ),
    "never": (closed(a={"anyOf": [{"not": {}}, YES]}), {"a": True}),
    "an unknown format": (text(format="cuid2", pattern="^[a-z]{3}$"), "abc"),
    "leading lookaheads": (text(pattern=r"^(?=.*[)a])(?=.*\d)[a-c1]{3}$"), "b1a"),
    "an email": (text(format="email", pattern=r"^(?!\.)(?!.*\.\.)[a.]{1,4}@b\.cd$"), "a.a@b.cd"),
    "a decimal": (text(pattern=r"^(?!^[-+.]*$)[+-]?\d?\.?\d?$"), "-.5"),
    "an escaped bracket": (text(pattern=r"^\<a\>$"), "<a>"),
    "a float's bounds": (closed(a={"type": "number", "minimum": -1.79e308, "maximum": 1.79e308}), {"a": -2.5}),
    "keywords that forbid nothing": (
        closed(a={"type": "array", "items": YES, "uniqueItems": False, "minContains": 1}, b=YES | {"uniqueItems": True})
        | {"dependentRequired": {}, "unevaluatedProperties": {}, "if": YES, "deprecated": True, "x-order": 1},
        {"a": [True, True], "b": True},
    ),
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_grammar_admits_only_what_its_schema_does(name):
    schema, example = SCHEMAS[name]
    validator, before = jsonschema.Draft202012Validator(schema), json.dumps(schema)
    assert validator.is_valid(example) and admits(schema, example, ensure_ascii=False)
    for answer in walks({"json": schema}):
        validator.validate(json.loads(answer))
    if schema.get("type") == "object":
        for calls in walks({"grammar": calls_grammar({"f": schema}, False, None)}, 3):
            validator.validate(json.loads(calls)[0]["arguments"])
    assert json.dumps(schema) == before, "the template shows the client's own schema"


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "the keyword uniqueItems"),
        ({"if": YES, "then": False}, "the keyword if"),
        ({"not": YES}, "the keyword not"),
        (record({"pattern": "a", "maxLength": 3}), "propertyNames can be"),
        (record({"$ref": "#/propertyNames"}), "propertyNames can be"),
        ({"$ref": "#/$defs/missing"}, "points to nothing"),
        ({"$ref": "https://example.com/schema"}, "points to nothing"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"oneOf": [closed(a=YES), {"type": "object", "properties": {"b": YES}}]}, "oneOf"),
        ({"oneOf": [{"$ref": "#"}, {"$ref": "#"}]}, "oneOf"),
        (text(pattern="^(?=a)b|c"), "look-around"),
    ],
)
def test_what_cannot_be_enforced_is_refused(schema, cause):
    try:
        error = matcher_for({"json": schema}).get_error()
    except RequestError as raised:
        error = str(raised)
    assert cause in error


def test_a_malformed_schema_is_an_error_and_no_crash():
    keywords = "type enum const required properties patternProperties propertyNames oneOf anyOf allOf $ref $id"
    keywords = [*keywords.split(), "discriminator", "format", "pattern", "not", "items", "minLength", "maximum"]
    leaves, random = [None, True, False, 1, "#", "object", "^a$", "uuid", [], {}], np.random.default_rng(1)

    def draw(depth):
        if not depth or random.random() < 0.25:
            return leaves[random.integers(len(leaves))]
        if random.random() < 0.3:
            return [draw(depth - 1) for _ in range(2)]
        return {str(keyword): draw(depth - 1) for keyword in random.choice([*keywords, "propertyName"], 3)}

    outcomes = set()
    for schema in (each for _ in range(3000) if isinstance(each := draw(3), dict)):
        try:
            outcomes.add(bool(grammar_source(StructuredOutputs(json=schema), BYTES, "schema")))
        except RequestError:
            outcomes.add(False)
    assert outcomes == {True, False}


def test_copies_of_a_model_cannot_outgrow_the_limit():
    unions = {
        f"u{n}": {"oneOf": [{"$ref": "#/$defs/big"}], "discriminator": {"propertyName": f"{n}"}} for n in range(99)
    }
    with pytest.raises(RequestError, match="more than 1048576 characters"):
        matcher_for({"json": closed(**unions) | {"$defs": {"big": closed(a={"const": "x" * 20_000})}}})


@pytest.mark.parametrize("blank", " \t\n\r")
def test_white_space_is_bounded(blank):
    pull, schema = PULL.copy(), closed(a=YES)
    pull[ord(blank)] = 1e9
    grammar = calls_grammar({"f": schema}, False, schema)
    for asked in ({"json": schema}, {"json_object": True}, {"grammar": grammar}):
        assert (
            max(len(run) for each in walks(asked, 30, pull) for run in re.findall(r"\s*", re.sub('".*?"', "", each)))
            < 46
        )


@pytest.mark.parametrize("layout", [{"separators": ",:"}, {}, {"indent": 4}, {"indent": "\t"}])
def test_the_usual_layouts_fit(layout):
    nested = json.loads('{"a": [' * 5 + "1, 2" + "]}" * 5)
    assert admits({"type": "object"}, nested, **layout)


def test_compact_json_has_no_white_space():
    matcher = matcher_for({"json_object": True}, is_compact=True)
    assert [matcher.validate_tokens(list(each)) for each in (b'{"a":1}', b'{"a": 1}')] == [7, 5]

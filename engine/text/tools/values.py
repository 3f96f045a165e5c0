"""The JSON for an argument that a model wrote as bare text, going by the tool's schema."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from pydantic_core import from_json

from .literals import PYTHON_WORDS, json_word, quoted, read_literal
from .reader import Reader

_JSON_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    str: {"string"},
}
ALL_BUT_TEXT = {"null", "boolean", "integer", "number", "array", "object"}
# A schema comes from a client. It may be any JSON, and its references may form a cycle.
_MAX_SUBSCHEMAS = 256


def _child(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, dict) else None


def _items(value: Any) -> list[Any]:
    return value[:_MAX_SUBSCHEMAS] if isinstance(value, list) else []


def _target(root: Any, reference: str) -> Any:
    for step in unquote(reference[:1024]).split("/")[1:]:
        if isinstance(root, list):
            root = root[int(step)] if step.isdecimal() and int(step) < len(root) else None
        else:
            root = _child(root, step.replace("~1", "/").replace("~0", "~"))
    return root


def _branches(root: dict[str, Any], schemas: list[Any]) -> Iterator[dict[str, Any]]:
    """These schemas, and those that they combine or refer to."""
    waiting, seen = list(schemas), set[int]()
    while waiting and len(seen) < _MAX_SUBSCHEMAS:
        if isinstance(schema := waiting.pop(), dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            waiting += [each for word in ("anyOf", "oneOf", "allOf") for each in _items(schema.get(word))]
            if isinstance(reference := schema.get("$ref"), str):
                waiting.append(_target(root, reference))


def _declared(parameters: dict[str, Any], key: str) -> list[Any]:
    found = (_child(each.get("properties"), key) for each in _branches(parameters, [parameters]))
    return [each for each in found if each is not None]


def takes(parameters: dict[str, Any], key: str) -> bool:
    """Whether the tool names this argument, or names none."""
    names_any = any(each.get("properties") for each in _branches(parameters, [parameters]))
    return not names_any or bool(_declared(parameters, key))


def types_of(parameters: dict[str, Any], key: str) -> set[str]:
    """Empty if the schema does not say."""
    others = [each.get("additionalProperties") for each in _branches(parameters, [parameters])]
    types: set[str] = set()
    for schema in _branches(parameters, _declared(parameters, key) or others):
        named = schema.get("type")
        types.update(each for each in [named, *_items(named)] if isinstance(each, str))
        values = [schema["const"]] if "const" in schema else _items(schema.get("enum"))
        types.update(name for value in values for name in _JSON_TYPES[type(value)])
        if named and schema.get("nullable") is True:
            types.add("null")
    return types


def kinds_of(written: str) -> set[str]:
    """The types that this JSON has. What is not JSON has none."""
    try:
        return _JSON_TYPES[type(from_json(written, allow_inf_nan=False))]
    except ValueError:
        return set()


def _from_python(text: str, types: set[str]) -> str:
    if text.startswith(("[", "{")) or (text.startswith("(") and "array" in types):
        reader, parts = Reader(), list[str]()
        reader.feed(text, is_last=True)
        next(read_literal(reader, parts.append, lambda word, _: json_word(word) or word), None)
        return "".join(parts) if reader.position == len(text) else text
    # Where text would do, 007 and "none" are text.
    if not types or "string" in types:
        return PYTHON_WORDS.get(text, text) if types else text
    return json_word(text) or json_word(text.lower()) or json_word(text.title()) or text


def as_json(text: str, types: set[str]) -> str:
    """Text that is not a JSON or Python literal of a fitting type becomes a string."""
    if not (kinds := kinds_of(written := text.strip())):
        kinds = kinds_of(written := _from_python(written, types))
    return quoted(text) if not kinds or ("string" in types and not kinds & (types - {"string"})) else written


def word_as_json(word: str, parameters: dict[str, Any], key: str | None) -> str:
    """For an unquoted word inside JSON or Python. The schema decides only where the word is not JSON."""
    written = json_word(word)
    if written != word and key is not None and (types := types_of(parameters, key)):
        return "null" if written == "null" else as_json(word, types)
    return written or quoted(word)

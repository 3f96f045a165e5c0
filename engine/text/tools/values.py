"""The JSON for an argument that a model wrote as bare text, going by the tool's schema."""

import json
from typing import Any

from pydantic_core import from_json

_JSON_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    str: {"string"},
}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_MOST_SUBSCHEMAS = 256


def types_of(parameters: dict[str, Any], key: str) -> set[str]:
    """Empty if the schema does not say. It comes from a client, and may be any JSON."""
    types: set[str] = set()
    waiting = [_child(_child(parameters, "properties"), key)]
    for _ in range(_MOST_SUBSCHEMAS):
        if not waiting:
            break
        schema = waiting.pop()
        named = _child(schema, "type")
        types.update(each for each in [named, *_items(named)] if isinstance(each, str))
        types.update(name for value in _items(_child(schema, "enum")) for name in _JSON_TYPES[type(value)])
        waiting += [each for word in ("anyOf", "oneOf", "allOf") for each in _items(_child(schema, word))]
        if isinstance(reference := _child(schema, "$ref"), str):
            target = parameters
            for step in reference.split("/")[1:]:
                target = _child(target, step)
            waiting.append(target)
    return types


def _child(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, dict) else None


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def as_json(text: str, types: set[str]) -> str:
    """What is not JSON of a fitting type is a string."""
    written = _PYTHON_WORDS.get(text.strip(), text.strip()) if types else text.strip()
    try:
        kinds = _JSON_TYPES[type(from_json(written, allow_inf_nan=False))]
    except ValueError:
        return quoted(text)
    return quoted(text) if "string" in types and not kinds & (types - {"string"}) else written

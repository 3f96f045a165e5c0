"""Rules for an object's keys: `propertyNames` and `patternProperties`."""

import json
from collections.abc import Callable, Collection
from functools import cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from .references import Node, References
from .strings import ENFORCED_FORMATS, string_rules
from .unions import finite_values

_HEX = "[0-9a-fA-F]"
_MONTH_AND_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
# llguidance takes only a pattern for keys.
_KEY_FORMATS = {
    "uuid": f"^{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    "date": f"^(?:[1-9][0-9]{{3}}-{_MONTH_AND_DAY}|20(?:[02468][048]|[13579][26])-02-29)$",
}
_NOT_FOR_KEYS = frozenset({"not", "if", "allOf", "oneOf"})
_MAX_DEPTH = 16
# These patterns are compiled in the caller's process, where a longer one could take too much memory.
_MAX_PROBED_CHARACTERS = 1024
_PROBE_COST = 2048

Spend = Callable[[int], None]


def _unenforceable() -> ValueError:
    return ValueError("propertyNames can be a list of names, a pattern, lengths, a uuid or a date, but not a mix.")


def _key_pattern(node: Node) -> str:
    """Empty if any key will do."""
    patterns = [rule["pattern"] for rule in string_rules(node) if "pattern" in rule]
    if not patterns and (name := node.get("format")) in ENFORCED_FORMATS:
        patterns = [_KEY_FORMATS.get(name)]
    if node.get("minLength") or "maxLength" in node:
        patterns.append(rf"^[\s\S]{{{node.get('minLength', 0)},{node.get('maxLength', '')}}}$")
    if len(patterns) > 1 or not all(isinstance(each, str) for each in patterns):
        raise _unenforceable()
    return patterns[0] if patterns else ""


def _allowed_keys(schema: Any, references: References, spend: Spend, depth: int) -> tuple[list[str], list[str]]:
    """Names, and patterns."""
    if not isinstance(schema, dict):
        return [], [] if schema is False else [""]
    spend(len(json.dumps(schema)))
    pattern, values = _key_pattern(schema), finite_values(schema)
    ways = [keyword for keyword in ("$ref", "anyOf", "const", "enum") if keyword in schema]
    if depth > _MAX_DEPTH or not _NOT_FOR_KEYS.isdisjoint(schema) or len(ways) + bool(pattern) > 1:
        raise _unenforceable()
    if values is not None:
        # JSON has only text keys, and pydantic lists a numeric enum's as numbers.
        return [each if isinstance(each, str) else json.dumps(each) for each in values], []
    if not ways:
        return [], [pattern]
    parts = [references.target(schema)] if "$ref" in schema else schema.get("anyOf")
    if not isinstance(parts, list):
        raise _unenforceable()
    found = [_allowed_keys(part, references, spend, depth + 1) for part in parts]
    return [name for names, _ in found for name in names], [each for _, patterns in found for each in patterns]


def key_rule(property_names: Any, references: References, spend: Spend) -> Node | None:
    """A schema that allows the same objects as this `propertyNames`, unless that allows all."""
    names, patterns = _allowed_keys(property_names, references, spend, 0)
    if "" in patterns:
        return None
    rule = {"properties": dict.fromkeys(names, True), "additionalProperties": False}
    return rule | {"patternProperties": {"|".join(f"(?:{each})" for each in patterns): True}} if patterns else rule


@cache
def _bytes_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


def _matcher(schema: Node) -> LLMatcher:
    return LLMatcher(_bytes_tokenizer(), LLMatcher.grammar_from_json_schema(json.dumps(schema)), log_level=0)


def _names_if_spent(pattern: str, names: Collection[str]) -> list[str] | None:
    """The names that match, if no other key does."""
    keys = _matcher({"type": "string", "pattern": pattern})
    if keys.is_error():
        return None  # the grammar's own compile says why
    texts = {name: list(json.dumps(name, ensure_ascii=False).encode()) for name in names}
    matched = [name for name, text in texts.items() if keys.validate_tokens(text) == len(text)]
    others = _matcher(
        {"properties": dict.fromkeys(matched, False), "patternProperties": {pattern: {}}, "additionalProperties": False}
    )
    return matched if others.validate_tokens(list(b'{"')) < 2 else None


def without_spent_patterns(node: Node, names: Collection[str], spend: Spend) -> Node:
    """Drops patterns that match only named keys. llguidance would allow a comma for one, and then be stuck."""
    patterns, properties = node.get("patternProperties"), node.get("properties", {})
    if not isinstance(patterns, dict) or not isinstance(properties, dict):
        return node
    kept, properties = {}, dict(properties)
    for pattern, schema in patterns.items():
        matched = None
        if names and "$" in pattern and len(pattern) <= _MAX_PROBED_CHARACTERS:
            spend(_PROBE_COST + sum(map(len, names)))
            matched = _names_if_spent(pattern, names)
        if matched is None:
            kept[pattern] = schema
        for name in matched or ():
            spend(len(json.dumps(schema)))
            properties[name] = {"allOf": [properties[name], schema]} if name in properties else schema
    return node if len(kept) == len(patterns) else node | {"properties": properties, "patternProperties": kept}

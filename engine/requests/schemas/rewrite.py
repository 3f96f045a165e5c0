"""Rewrites a schema for llguidance. The result admits no value that the original refuses."""

import json
from typing import Any

from .keys import key_rule, without_spent_patterns
from .references import NAMED_SUBSCHEMAS, SUBSCHEMAS, Node, References
from .strings import string_rules
from .unions import Narrowing, UnionProver, delegating_keyword

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_ENFORCED = frozenset(
    {"type", "const", "enum", "required", "multipleOf", *_BOUNDS}
    | {f"{side}{what}" for side in ("min", "max") for what in ("Length", "Items", "Properties")}
)
# llguidance refuses these, so they are dropped where they forbid nothing: at this value, or for another type.
_UNENFORCED: dict[str, tuple[Any, str | None]] = {
    "uniqueItems": (False, "array"),
    "contains": (None, "array"),
    "unevaluatedItems": (True, "array"),
    "unevaluatedProperties": (True, "object"),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({}, "object")),
    "not": (False, None),
    **dict.fromkeys(("$dynamicRef", "$recursiveRef"), (None, None)),
}
# zod bounds a float by the largest one, and llguidance takes only what fits in 64-bit integers.
_LARGEST_BOUND = 9 * 10**18


def _applies_to(node: Node, kind: str | None) -> bool:
    given = node.get("type", kind)
    return kind is None or given == kind or (isinstance(given, list) and kind in given)


def _is_unenforced(node: Node, keyword: str) -> bool:
    if keyword == "if":
        return "then" in node or "else" in node
    if keyword not in _UNENFORCED or (keyword == "uniqueItems" and node.get("maxItems") in (0, 1)):
        return False
    idle_value, kind = _UNENFORCED[keyword]
    value = True if node[keyword] == {} and idle_value is True else node[keyword]
    return value != idle_value and _applies_to(node, kind)


def _clamped(keyword: str, value: Any) -> Any:
    if keyword not in _BOUNDS or not isinstance(value, int | float) or abs(value) <= 2**63:
        return value
    return max(value, -_LARGEST_BOUND) if keyword.endswith("inimum") else min(value, _LARGEST_BOUND)


class _Rewriter:
    """Each target of a `$ref` moves to `$defs`, since a pointer into the rewritten schema might miss."""

    def __init__(self, root: Node, max_characters: int) -> None:
        self._references, self._max_characters = References(root), max_characters
        self._prover, self._characters_left = UnionProver(self._references), max_characters
        self._numbers: dict[tuple[int, Narrowing], int] = {}
        self._targets: list[tuple[Any, Narrowing]] = []

    def document(self, root: Node) -> Node:
        rewritten, definitions = self._schema(root, Narrowing()), list[Any]()
        while len(definitions) < len(self._targets):
            definitions.append(self._schema(*self._targets[len(definitions)]))
        rewritten = rewritten if isinstance(rewritten, dict) else {"allOf": [rewritten]}
        return rewritten | {"$defs": dict(enumerate(definitions))} if definitions else rewritten

    def _spend(self, characters: int) -> None:
        self._characters_left -= characters
        if self._characters_left < 0:
            raise ValueError(f"it has more than {self._max_characters} characters. Shorten it.")

    def _schema(self, node: Any, narrowing: Narrowing) -> Any:
        self._spend(1)
        if isinstance(node, list):
            return [self._schema(each, narrowing) for each in node]
        if not isinstance(node, dict):
            return node
        if node.get("not") in ({}, True):
            return False
        delegate = delegating_keyword(node)
        result: Node = {}
        rules = string_rules(node)
        for keyword, value in (node if delegate else narrowing.apply(node)).items():
            inner = narrowing if keyword == delegate else Narrowing()
            if keyword == "$ref":
                result[keyword] = self._reference(node, inner)
            elif keyword == "oneOf" and isinstance(value, list):
                union = self._one_of(node, inner)
                if "anyOf" in node:
                    rules.append(union)
                else:
                    result |= union
            elif keyword in SUBSCHEMAS:
                result[keyword] = self._schema(value, inner)
            elif keyword in NAMED_SUBSCHEMAS and isinstance(value, dict):
                self._spend(sum(map(len, value)))
                result[keyword] = {name: self._schema(each, Narrowing()) for name, each in value.items()}
            elif keyword in _ENFORCED or keyword in NAMED_SUBSCHEMAS:
                self._spend(len(json.dumps(value)))
                result[keyword] = _clamped(keyword, value)
            elif _is_unenforced(node, keyword):
                raise ValueError(f"a grammar cannot enforce the keyword {keyword}. Remove it, and check it yourself.")
        self._spend(len(node) + (len(json.dumps(rules)) if rules else 0))
        return self._with_rules(node, result, rules)

    def _with_rules(self, node: Node, result: Node, rules: list[Node]) -> Node:
        declared = [each for key in ("properties", "required") if isinstance(each := result.get(key), dict | list)]
        names = dict.fromkeys(name for each in declared for name in each if isinstance(name, str))
        result = without_spent_patterns(result, names, self._spend)
        if "propertyNames" in node and (rule := key_rule(node["propertyNames"], self._references, self._spend)):
            rules.append(without_spent_patterns(rule, names | rule["properties"], self._spend))
        for rule in rules:
            if rule.keys() <= {"format", "pattern"} - result.keys():
                result |= rule
            elif isinstance(others := result.setdefault("allOf", []), list):
                others.append(rule)
        return result

    def _reference(self, node: Node, narrowing: Narrowing) -> str:
        target = self._references.target(node)
        if (key := (id(target), narrowing)) not in self._numbers:
            self._numbers[key] = len(self._targets)
            self._targets.append((target, narrowing))
        return f"#/$defs/{self._numbers[key]}"

    def _one_of(self, node: Node, narrowing: Narrowing) -> Node:
        # The client picks the branch by this key, so it must be written though it has a default.
        tag = node["discriminator"].get("propertyName") if isinstance(node.get("discriminator"), dict) else None
        if isinstance(tag, str) and tag not in narrowing.tags:
            narrowing = narrowing._replace(tags=(*narrowing.tags, tag))
        separating = self._prover.separate(node["oneOf"], narrowing)
        # Closing a branch would forbid the keys that stand beside the union.
        if separating is None or (separating != narrowing and delegating_keyword(node) != "oneOf"):
            return {"oneOf": self._schema(node["oneOf"], narrowing)}
        return {"anyOf": self._schema(node["oneOf"], separating)}


def rewrite_schema(schema: Node, max_characters: int) -> Node:
    """Raises a `ValueError` that names what cannot be enforced."""
    try:
        return _Rewriter(schema, max_characters).document(schema)
    except RecursionError:
        raise ValueError("it is nested beyond about 125 levels. Flatten it, or use $ref.") from None

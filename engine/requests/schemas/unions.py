"""A grammar can say "any of" but not "exactly one of", so a `oneOf` needs branches that share no value."""

from itertools import permutations
from typing import Any, NamedTuple

from .references import Node, References

_TYPE_NAMES = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string", list: "array"}
_ALL_TYPES = frozenset({*_TYPE_NAMES.values(), "object"})
_APPLICATORS = ("$ref", "oneOf", "anyOf", "allOf")
# Enough for a union of about 300 models. Beyond these limits, llguidance decides by its own simpler proof.
_MAX_STEPS, _MAX_DEPTH = 1_000_000, 16


class Narrowing(NamedTuple):
    """What is asked of a union's objects beyond their own schemas, so that they can be told apart."""

    tags: tuple[str, ...] = ()  # required, though they may have a default
    is_closed: bool = False  # no other keys, and every constant

    def apply(self, node: Node) -> Node:
        properties, required = node.get("properties", {}), node.get("required", [])
        if self == Narrowing() or not (isinstance(properties, dict) and isinstance(required, list)):
            return node
        if node.get("type", "object" if properties else None) != "object":
            return node
        narrowed, tags = {"type": "object", **node}, list(self.tags)
        if self.is_closed and properties and not any(keyword in node for keyword in _APPLICATORS):
            tags += [name for name, each in properties.items() if len(finite_values(each) or ()) == 1]
            narrowed.setdefault("additionalProperties", False)
        return narrowed | {"required": required + tags}


def finite_values(schema: Any) -> list[Any] | None:
    if not isinstance(schema, dict):
        return None
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def delegating_keyword(node: Node) -> str | None:
    """The keyword that leads to the schemas which describe this node's objects, if the node does not itself."""
    if "properties" in node or "required" in node:
        return None
    if isinstance(parts := node.get("allOf"), list) and len(parts) == 1:
        return "allOf"
    return next((keyword for keyword in ("$ref", "oneOf", "anyOf") if keyword in node), None)


class _Shape(NamedTuple):
    """Admits at least what its schema admits."""

    types: frozenset[str]
    values: frozenset[Any] | None
    required: frozenset[str]
    node: Node

    def property(self, name: str) -> Any:
        if isinstance(properties := self.node.get("properties"), dict) and name in properties:
            return properties[name]
        return "patternProperties" in self.node or self.node.get("additionalProperties", True)


def _texts(given: Any) -> frozenset[str]:
    return frozenset(each for each in (given if isinstance(given, list) else [given]) if isinstance(each, str))


def _shape_of(node: Node) -> _Shape:
    types = frozenset("number" if each == "integer" else each for each in _texts(node.get("type"))) or _ALL_TYPES
    scalars = None
    if (values := finite_values(node)) is not None:
        types &= {_TYPE_NAMES.get(type(value), "object") for value in values}
        scalars = frozenset(values) if types.isdisjoint(("array", "object")) and all(map(_is_scalar, values)) else None
    return _Shape(types, scalars, _texts(node.get("required")), node)


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, list | dict)


class UnionProver:
    def __init__(self, references: References) -> None:
        self._references, self._steps_left = references, _MAX_STEPS
        self._shapes: dict[tuple[int, Narrowing], list[_Shape]] = {}

    def separate(self, branches: list[Any], least: Narrowing) -> Narrowing | None:
        """A narrowing under which a value of one branch fits no other, if one is found."""
        for narrowing in (least, least._replace(is_closed=True)):
            if all(self._are_disjoint(one, narrowing, other, 0) for one, other in permutations(branches, 2)):
                return narrowing
        return None

    def _are_disjoint(self, one: Any, narrowing: Narrowing, other: Any, depth: int) -> bool:
        ours, theirs = self._alternatives(one, narrowing, 0), self._alternatives(other, Narrowing(), 0)
        self._steps_left -= 1 + len(ours) * len(theirs)
        if self._steps_left < 0 or depth > _MAX_DEPTH:
            return False
        return all(self._shapes_differ(first, second, depth) for first in ours for second in theirs)

    def _shapes_differ(self, one: _Shape, other: _Shape, depth: int) -> bool:
        if one.values is not None and other.values is not None:
            self._steps_left -= min(len(one.values), len(other.values)) // 16
            return one.values.isdisjoint(other.values)
        if (common := one.types & other.types) != {"object"}:
            return not common
        self._steps_left -= len(one.required) + len(other.required)
        pairs = [(one.property(name), other.property(name)) for name in sorted(one.required | other.required)]
        # Tags first: they settle it at once, where a nested model could use up the steps.
        pairs.sort(key=lambda pair: finite_values(pair[0]) is None)
        return any(self._are_disjoint(ours, Narrowing(), theirs, depth + 1) for ours, theirs in pairs)

    def _alternatives(self, schema: Any, narrowing: Narrowing, depth: int) -> list[_Shape]:
        if not isinstance(schema, dict) or depth > _MAX_DEPTH or self._steps_left < 0:
            return [] if schema is False else [_shape_of({})]
        if (key := (id(schema), narrowing)) not in self._shapes:
            keyword = delegating_keyword(schema)
            parts = [self._references.target(schema)] if keyword == "$ref" else keyword and schema[keyword]
            shapes = []
            if isinstance(parts, list):
                for part in parts:
                    shapes += (found := self._alternatives(part, narrowing, depth + 1))
                    self._steps_left -= len(found)
            else:
                shapes = [shape := _shape_of(narrowing.apply(schema))]
                self._steps_left -= len(shape.values or ()) + len(shape.required)
            self._shapes[key] = shapes
        return self._shapes[key]

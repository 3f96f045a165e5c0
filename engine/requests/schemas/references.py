"""What each `$ref` of a schema points to."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urljoin

Node = dict[str, Any]

# Keywords by what they hold: one schema or a list of them, or schemas by name.
SUBSCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
NAMED_SUBSCHEMAS = ("properties", "patternProperties")
_MAX_ID_CHARACTERS = 1024


def _children(node: Node) -> Iterator[Any]:
    for keyword, value in node.items():
        if keyword in (*NAMED_SUBSCHEMAS, "$defs", "definitions") and isinstance(value, dict):
            yield from value.values()
        elif keyword in (*SUBSCHEMAS, "propertyNames"):
            yield from value if isinstance(value, list) else [value]


def _absolute(base: str, reference: str) -> tuple[str, str]:
    """The document and the fragment."""
    document, _, fragment = reference.partition("#")
    return urljoin(base, document) if document else base, unquote(fragment)


class References:
    """Nothing outside the schema is ever fetched."""

    def __init__(self, root: Node) -> None:
        self._named: dict[tuple[str, str], Node] = {("", ""): root}
        self._bases: dict[int, str] = {}
        waiting = [(root, "")]
        while waiting:
            node, base = waiting.pop()
            if isinstance(name := node.get("$id", node.get("id") if node is root else None), str):
                base, fragment = _absolute(base, name)
                if len(base) > _MAX_ID_CHARACTERS:
                    raise ValueError(f"an $id has more than {_MAX_ID_CHARACTERS} characters. Shorten it.")
                self._named[base, fragment] = node
            if isinstance(anchor := node.get("$anchor"), str):
                self._named[base, anchor] = node
            self._bases[id(node)] = base
            waiting += [(child, base) for child in _children(node) if isinstance(child, dict)]
        self._root_base = self._bases[id(root)]

    def target(self, node: Node) -> Any:
        if not isinstance(reference := node["$ref"], str):
            raise ValueError("a $ref must be text.")
        document, fragment = _absolute(self._bases.get(id(node), self._root_base), reference)
        try:
            if not fragment.startswith("/"):
                return self._named[document, fragment]
            found: Any = self._named[document, ""]
            for step in fragment[1:].split("/"):
                found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"the $ref {reference[:200]!r} points to nothing in the schema.") from None
        return found

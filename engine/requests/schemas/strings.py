"""A string's `format` and `pattern`, in the forms that llguidance takes."""

import re

from .references import Node

ENFORCED_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")
_HEX = "[0-9a-fA-F]"
# Those that pydantic checks and gives no pattern for. Any other format is only a note, as the standard has it.
_PYDANTIC_FORMATS: dict[str, Node] = {
    **{
        f"uuid{version}": {
            "pattern": f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
        }
        for version in range(1, 9)
    },
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}
# zod's lookaheads that ask for nothing beyond the format beside them.
_IMPLIED_BY_FORMAT = {"email": (r"(?!\.)(?!.*\.\.)",), "duration": (r"(?!.*W)", r"(?=\d|T\d)", r"(?=\d)")}
# pydantic's Decimal must hold more than signs and points.
_DECIMAL_LOOKAHEAD = ("^(?!^[-+.]*$)", "^(?=.*[^-+.])")
# JavaScript's spellings that mean something else in Rust.
_RESPELT = {r"\<": "<", r"\>": ">", "[^]": r"[\s\S]"}
_PIECE = re.compile(r"\\.|\[\^\]|\[(?:\\.|[^\\\]])*+\]?|.", re.DOTALL)


def _conjuncts(pattern: str) -> list[str]:
    """`^(?=A)(?=B)C` matches what `^A`, `^B` and `^C` all match, and llguidance can intersect those."""
    pieces = [_RESPELT.get(piece, piece) for piece in _PIECE.findall(pattern)]
    whole = ["".join(pieces)]
    if not pattern.startswith("^(?="):
        return whole
    found, start, depth = [], 1, 0
    for index, piece in enumerate(pieces):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            return whole
        if piece == ")" and not depth and pieces[start : start + 3] == ["(", "?", "="]:
            found.append(f"^(?:{''.join(pieces[start + 3 : index])})")
            start = index + 1
    return [*found, "^" + "".join(pieces[start:])]


def string_rules(node: Node) -> list[Node]:
    """Schemas that together say what the node's `format` and `pattern` say."""
    name, pattern, rules = node.get("format"), node.get("pattern"), list[Node]()
    if name in ENFORCED_FORMATS:
        rules.append({"format": name})
    elif isinstance(name, str) and name in _PYDANTIC_FORMATS:
        rules.append(_PYDANTIC_FORMATS[name])
    if not isinstance(pattern, str):
        return rules if pattern is None else [{"pattern": pattern}]
    for implied in _IMPLIED_BY_FORMAT.get(str(name), ()):
        pattern = pattern.replace(implied, "")
    return rules + [{"pattern": each} for each in _conjuncts(pattern.replace(*_DECIMAL_LOOKAHEAD))]

"""Request bodies made from an SDK's own types. Each is the smallest that holds one field, or one branch of a union."""

import collections.abc
import types
from datetime import datetime
from functools import cache
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin

from typing_extensions import TypeAliasType, get_type_hints, is_typeddict

_PLAIN = {str: "a", int: 1, float: 0.5, bool: False, object: {}, Any: {}, datetime: "2026-01-01T00:00:00Z"}


@cache
def _fields(kind):
    """Each one's type, and whether it is required."""
    hints = get_type_hints(kind, include_extras=True)
    return {name: (_bare(hint), _is_required(hint)) for name, hint in hints.items()}


def _is_required(hint):
    return get_origin(hint) is Required or (get_origin(hint) is Annotated and _is_required(get_args(hint)[0]))


def _bare(hint):
    while get_origin(hint) in (Required, NotRequired, Annotated):
        hint = get_args(hint)[0]
    return _bare(hint.__value__) if isinstance(hint, TypeAliasType) else hint


def samples(hint, outer=()):
    """Yields (path, value), the smallest first."""
    hint = _bare(hint)
    origin, arguments = get_origin(hint), get_args(hint)
    if hint in outer:
        return
    if is_typeddict(hint):
        yield from _objects(hint, (*outer, hint))
    elif origin in (Union, types.UnionType):
        for branch in arguments:
            yield from samples(branch, outer)
    elif origin is Literal:
        yield from (("", value) for value in arguments)
    elif origin is dict:
        yield "", {}
    elif origin in (list, collections.abc.Iterable, collections.abc.Sequence) or "SequenceNotStr" in str(origin):
        yield from ((path, [value]) for path, value in samples(arguments[0], outer))
    elif hint in _PLAIN:
        yield "", _PLAIN[hint]


def _objects(kind, outer):
    all_values = {name: list(samples(hint, outer)) for name, (hint, _) in _fields(kind).items()}
    required = [name for name, (_, is_required) in _fields(kind).items() if is_required]
    if not all(all_values[name] for name in required):
        return
    least = {name: all_values[name][0][1] for name in required}
    tag = next((all_values[name][0][1] for name in ("type", "role") if all_values.get(name)), "")
    yield f"<{tag}>" * bool(tag), least
    for name, choices in all_values.items():
        for path, value in choices[name in least :]:
            yield f"<{tag}>" * bool(tag) + f".{name}{path}", least | {name.removesuffix("_"): value}

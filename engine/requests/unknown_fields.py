"""Request fields that we do not know. Over HTTP they are ignored, as in vLLM, unless they look like a typo."""

import json
import logging
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from functools import cache, lru_cache
from itertools import islice
from typing import Any, ClassVar

from prometheus_client import Counter, Metric
from pydantic import BaseModel, model_validator

from ..config.validation.schema import FieldError, Schema

logger = logging.getLogger(__name__)

# A body can hold 330,000 names. Those beyond this many are only counted.
MAX_EXAMINED_NAMES = 128
MAX_LOGGED_NAMES = 1024
_NAME_CHARACTERS = 64
# Fields of other servers, gateways and clients that happen to be close to one of ours.
_NOT_TYPOS = frozenset(
    {"comment", "context", "exclude", "intent", "max_tokens", "min_tokens", "mode", "models", "scope", "speed"}
    | {"state", "step", "store", "threads", "top_n"}
)

_COUNTER = Counter("outrider:unknown_request_fields", "Request fields that were ignored as unknown.", registry=None)
_logged: set[str] = set()
_logging = threading.Lock()


@dataclass
class _Found:
    count: int = 0
    names: dict[tuple[type, str], None] = field(default_factory=dict)  # in the order of the body


_found: ContextVar[_Found | None] = ContextVar("unknown_fields", default=None)


@contextmanager
def ignoring_unknown_fields() -> Iterator[None]:
    """For the validation of one body. Outside it, as in `SamplingParams(...)`, an unknown field is an error."""
    token = _found.set(found := _Found())
    try:
        yield
    finally:
        _found.reset(token)
    if found.count:
        _COUNTER.inc(found.count)
        _log(name for _, name in found.names)


def collect_metrics() -> list[Metric]:
    """Of this process."""
    return list(_COUNTER.collect())


def _log(names: Iterable[str]) -> None:
    with _logging:
        new = list(islice((name for name in names if name not in _logged), MAX_LOGGED_NAMES - len(_logged)))
        _logged.update(new)
        is_full = len(_logged) == MAX_LOGGED_NAMES
    if new:
        ending = " No more names will be logged." if is_full else ""
        logger.warning("ignoring unknown request fields: %s.%s", json.dumps(list(dict.fromkeys(new))), ending)


class Screened:
    """A part of a body: a pydantic model or dataclass."""

    __slots__ = ()

    # Known keys that have no bearing on a reply. They are neither checked nor reported.
    IGNORED: ClassVar[frozenset[str]] = frozenset()
    # Known keys that we take under another name, which their error gives.
    REPLACED: ClassVar[Mapping[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen_unknown_keys(cls: Any, given: Any) -> Any:
        if not isinstance(given, dict) or given.keys() <= _read_by(cls):
            return given
        cls.screen(given)
        if _found.get() is None or not issubclass(cls, Schema):
            return given  # pydantic refuses, drops or keeps the others, as the class says
        return {name: given[name] for name in sorted(_read_by(cls)) if name in given}

    @classmethod
    def screen(cls: Any, given: dict[str, Any]) -> None:
        """Notes the unknown keys, and refuses those that are typos or have been replaced."""
        for name, instead in cls.REPLACED.items():
            if given.get(name) is not None:
                raise FieldError(name, f"not supported. Use {instead}.")
        known = _known_to(cls)
        if (found := _found.get()) is None or given.keys() <= known:
            return
        found.count += sum(name not in known for name in given)
        for name in islice((each for each in given if each not in known), MAX_EXAMINED_NAMES - len(found.names)):
            # A typo of an ignored key does no harm.
            if given[name] is not None and (meant := meant_by(name, _significant_to(cls))):
                raise FieldError(name, f"unknown name. Did you mean {cls.REPLACED.get(meant, meant)}?")
            found.names[cls, name[:_NAME_CHARACTERS]] = None


class RequestSchema(Screened, Schema):
    """The base of a request's body, and of the objects in it. `normalize` sees only fields and `UNSUPPORTED` keys."""


@cache
def _read_by(part: Any) -> frozenset[str]:
    if not issubclass(part, BaseModel):
        return frozenset(each.name for each in fields(part))
    return frozenset(each.alias or name for name, each in part.model_fields.items()).union(
        getattr(part, "UNSUPPORTED", ())
    )


@cache
def _significant_to(part: Any) -> frozenset[str]:
    return _read_by(part).union(part.REPLACED)


@cache
def _known_to(part: Any) -> frozenset[str]:
    return _significant_to(part).union(part.IGNORED)


def meant_by(name: str, known: frozenset[str]) -> str | None:
    """The known name that this is a typo of."""
    return _meant_by(name[:_NAME_CHARACTERS], known)


@lru_cache(1024)
def _meant_by(name: str, known: frozenset[str]) -> str | None:
    if name in _NOT_TYPOS:
        return None
    name = name.lower()
    for edits in range(3):
        for other in sorted(known):
            # Two edits turn any short word into many others.
            shorter = min(len(name), len(other))
            if edits <= (shorter > 2) + (shorter > 4) and _is_within(name, other, edits):
                return other
    return None


def _is_within(one: str, other: str, edits: int) -> bool:
    """An edit adds, drops or changes a character, or swaps two neighbours."""
    if not edits or one == other:
        return one == other
    if abs(len(one) - len(other)) > edits or len(set(one) ^ set(other)) > 2 * edits:
        return False
    while one[:1] == other[:1]:
        one, other = one[1:], other[1:]
    rests = [(one[1:], other), (one, other[1:]), (one[1:], other[1:])]
    if one[:2] == other[1::-1]:
        rests.append((one[2:], other[2:]))
    return any(_is_within(*rest, edits - 1) for rest in rests)

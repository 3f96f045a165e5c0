"""The base class of the schemas that users fill in. No key is silently ignored, and each error is one sentence."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from .problems import Problems
from .suggestions import closest_name

T = TypeVar("T")
# A plain list collects an error for each bad element, at about 1 KB each. This one stops at the first.
ListOf = Annotated[list[T], Field(fail_fast=True)]

_SHOWN_CHARACTERS = 200
# Each problem costs a validation, so a file of unrelated settings is not read to its end.
_MAX_PROBLEMS = 50


def parse_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON ({error}). Correct the quoting.") from None


FromJson = BeforeValidator(parse_json)


class FieldError(ValueError):
    """Raised inside a validator, to name the field at fault."""

    def __init__(self, field: str, problem: str, meant: str | None = None) -> None:
        super().__init__(problem)
        self.field, self.meant = field[:_SHOWN_CHARACTERS], meant


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=(), serialize_by_alias=True)

    # Keys of other servers that we do not support, each with the values that mean "off".
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # For some of those, a sentence on what is missing or what to do instead.
    HINTS: ClassVar[Mapping[str, str]] = {}
    # Keys that are handled before validation, or elsewhere. Typo suggestions include them.
    OTHER_NAMES: ClassVar[Collection[str]] = ()

    @classmethod
    def normalize(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given

    @model_validator(mode="before")
    @classmethod
    def _screen_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept, names = {}, _names_of(cls)
        for key, value in cls.normalize(given).items():
            if key in names:
                # A null means the default.
                if value is not None:
                    kept[key] = value
            elif key not in cls.UNSUPPORTED:
                meant = closest_name(str(key), sorted({*names, *cls.OTHER_NAMES} - {key}))
                raise FieldError(
                    str(key), f"unknown name. {f'Did you mean {meant}?' if meant else 'Remove it.'}", meant
                )
            elif value is not None and not any(_same(value, idle) for idle in cls.UNSUPPORTED[key]):
                instead = f", or set it to {cls.UNSUPPORTED[key][0]!r}" if cls.UNSUPPORTED[key] else ""
                raise FieldError(key, f"not supported yet. Remove it{instead}. {cls.HINTS.get(key, '')}".strip())
        return kept


class OptionSchema(Schema):
    @classmethod
    def parse(cls, given: Any, called: str = "option") -> Self:
        parsed = cls.parse_leniently(given, problems := Problems(), called)
        if parsed is None or problems.found:
            raise problems.error()
        return parsed

    @classmethod
    def parse_leniently(cls, given: Any, problems: Problems, called: str = "option") -> Self | None:
        """Records each bad key in `problems`, and goes on without it. None if the rest is not valid either."""
        for _ in range(_MAX_PROBLEMS):
            try:
                # Ahead of the validation, so that its warnings come once.
                given = cls.normalize(given) if isinstance(given, dict) else given
                return cls.model_validate(given)
            except FieldError as error:
                faults = [error]
            except ValidationError as error:
                faults = [_as_fault(detail) for detail in error.errors(include_url=False)[:_MAX_PROBLEMS]]
            before = given
            for fault in faults:
                if not _follows_from(problems.dropped, fault):
                    problems.add(f"{called} {fault.field}: {fault}" if fault.field else f"{called} {fault}")
                *outer, _ = path = fault.field.split(".")
                given = _without(given, path)
                problems.dropped |= {fault.field, ".".join([*outer, (fault.meant or path[-1]).removeprefix("no_")])}
            if given == before:
                break
        return None

    @classmethod
    def normalize(cls, given: dict[str, Any]) -> dict[str, Any]:
        normalized: dict[str, Any] = {}
        for key, value in given.items():
            name = str(key).replace("-", "_")
            if name in normalized:
                raise FieldError(name, "given twice, with dashes and with underscores. Keep one.")
            normalized[name] = value
        return normalized


@cache
def _names_of(schema: type[Schema]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in schema.model_fields.items())


def _same(value: Any, idle: Any) -> bool:
    # False == 0 in Python, but `logprobs: 0` asks for something and `logprobs: false` does not.
    return value == idle and isinstance(value, bool) == isinstance(idle, bool)


def explain(error: ValidationError) -> tuple[str | None, str]:
    """The field at fault, and a sentence that names it."""
    # Of the ways in which a value fails a union, the deepest is the one the user meant.
    fault = _as_fault(max(error.errors(include_url=False), key=lambda item: len(item["loc"])))
    return fault.field or None, f"{fault.field}: {fault}" if fault.field else str(fault)


def _as_fault(detail: Any) -> FieldError:
    path = [str(part) for part in detail["loc"] if "[" not in str(part) and part not in _UNION_TAGS]
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, FieldError):
        path.append(cause.field)
    problem = str(cause) if isinstance(cause, ValueError) else _PLAIN_WORDS.get(detail["type"], detail["msg"])
    return FieldError(".".join(path), problem, cause.meant if isinstance(cause, FieldError) else None)


def _follows_from(dropped: Collection[str], fault: FieldError) -> bool:
    """Whether the fault follows only from a key that was dropped from the same object."""
    outer = fault.field.rpartition(".")[0]
    neighbours = {name for place, _, name in (each.rpartition(".") for each in dropped) if place == outer}
    is_own = str(fault).startswith(("unknown name", "not supported", "Input"))
    return not is_own and (fault.field in dropped or bool(neighbours.intersection(re.findall(r"\w+", str(fault)))))


def _without(given: Any, path: list[str]) -> Any:
    """Drops the key at `path`. If that is absent or inside a list, drops the key around it."""
    if not isinstance(given, dict):
        return given
    whole, kept = ".".join(path), {}
    for key, value in given.items():
        name = str(key).replace("-", "_")[:_SHOWN_CHARACTERS]
        if name not in (whole, path[0]):
            kept[key] = value
        elif name != whole and (inner := _without(decoded(value), path[1:])) != decoded(value):
            kept[key] = inner
    return kept


def decoded(value: Any) -> Any:
    """A string parsed as JSON, if it is JSON. Otherwise the value itself."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


_UNION_TAGS = ("str", "int", "constrained-str", "NamedTool")
# pydantic's own words for these name Python's types and our classes.
_PLAIN_WORDS = {
    **dict.fromkeys(
        ("model_type", "model_attributes_type", "dataclass_type", "dict_type"), "Input should be an object"
    ),
    "list_type": "Input should be a valid array",
}

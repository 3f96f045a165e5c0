"""The base of every schema that users fill in: no key is ignored, and each error is one sentence."""

import difflib
from functools import cache
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ...models.errors import StartupError

T = TypeVar("T")
# A plain list collects an error for each bad element, at about 1 KB each. This one stops at the first.
ListOf = Annotated[list[T], Field(fail_fast=True)]

_SHOWN_CHARACTERS = 200


class FieldError(ValueError):
    """Raised inside a validator, to name the field at fault."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(problem)
        self.field = field[:_SHOWN_CHARACTERS]


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=(), serialize_by_alias=True)

    # Keys that other servers have and we lack, each with the values that ask for nothing.
    UNBUILT: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @classmethod
    def respell(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given

    @model_validator(mode="before")
    @classmethod
    def _screen_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept, names = {}, _names_of(cls)
        for key, value in cls.respell(given).items():
            if key in names:
                # A null means the default.
                if value is not None:
                    kept[key] = value
            elif key not in cls.UNBUILT:
                close = difflib.get_close_matches(str(key)[:100], names, n=1)
                raise FieldError(str(key), f"unknown name. {f'Did you mean {close[0]}?' if close else 'Remove it.'}")
            elif value is not None and not any(_same(value, idle) for idle in cls.UNBUILT[key]):
                instead = f", or set it to {cls.UNBUILT[key][0]!r}" if cls.UNBUILT[key] else ""
                raise FieldError(key, f"not supported yet. Remove it{instead}.")
        return kept


class OptionSchema(Schema):
    @classmethod
    def parse(cls, given: Any, called: str = "option") -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise StartupError(f"{called} {explain(error)[1]}") from None

    @classmethod
    def respell(cls, given: dict[str, Any]) -> dict[str, Any]:
        respelt: dict[str, Any] = {}
        for key, value in given.items():
            name = str(key).replace("-", "_")
            if name in respelt:
                raise FieldError(name, "given twice, with dashes and with underscores. Keep one.")
            respelt[name] = value
        return respelt


@cache
def _names_of(schema: type[Schema]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in schema.model_fields.items())


def _same(value: Any, idle: Any) -> bool:
    # False == 0 in Python, but `logprobs: 0` asks for something and `logprobs: false` does not.
    return value == idle and isinstance(value, bool) == isinstance(idle, bool)


def explain(error: ValidationError) -> tuple[str | None, str]:
    """The field at fault, and a sentence that names it."""
    # Of the ways in which a value fails a union, the deepest is the one the user meant.
    detail = max(error.errors(include_url=False), key=lambda item: len(item["loc"]))
    path = [str(part) for part in detail["loc"] if "[" not in str(part) and part not in _UNION_TAGS]
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, FieldError):
        path.append(cause.field)
    problem = str(cause) if isinstance(cause, ValueError) else _PLAIN_WORDS.get(detail["type"], detail["msg"])
    field = ".".join(path)[:_SHOWN_CHARACTERS]
    return field or None, f"{field}: {problem}" if field else problem


_UNION_TAGS = ("str", "int", "constrained-str", "NamedTool")
# pydantic's own words for these name Python's types and our classes.
_PLAIN_WORDS = {
    **dict.fromkeys(
        ("model_type", "model_attributes_type", "dataclass_type", "dict_type"), "Input should be an object"
    ),
    "list_type": "Input should be a valid array",
}

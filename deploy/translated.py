"""The base of the request bodies that are translated to a chat request."""

from copy import copy
from typing import Any

from pydantic import BeforeValidator

from ..engine.requests.json_budget import JsonBudget
from ..engine.requests.unknown_fields import RequestSchema
from .protocol import ChatBody
from .transport import collector_paused, validate

_MOST_TYPE_CHARACTERS = 64


def typed(default: str | None = None) -> BeforeValidator:
    """For a union that goes by `type`. pydantic would copy a wrong one of any size into its error."""

    def check(given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kind = given.get("type")
        if default and not kind:
            return given | {"type": default}
        if not isinstance(kind, str) or len(kind) > _MOST_TYPE_CHARACTERS:
            raise ValueError(f"needs a `type`, as text of at most {_MOST_TYPE_CHARACTERS} characters.")
        return given

    return BeforeValidator(check)


def text_as_part(kind: str) -> BeforeValidator:
    return BeforeValidator(lambda given: [{"type": kind, "text": given}] if isinstance(given, str) else given)


def chat_content(texts: list[str]) -> str | list[dict[str, str]]:
    return texts[0] if len(texts) == 1 else [{"type": "text", "text": text} for text in texts]


class ChatSource(RequestSchema):
    """A body from which a chat request is made, within what is left of the body's budget."""

    _budget: JsonBudget | None = None

    def model_post_init(self, context: Any, /) -> None:
        self._budget = context

    def _chat_body(self, fields: dict[str, Any]) -> ChatBody:
        with collector_paused(self._budget is not None):
            return validate(ChatBody, fields, copy(self._budget))


class TranslatedBody(ChatSource):
    """These fields are passed on as they are, and checked as a chat request's."""

    model: str | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    speculation: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def _as_chat(self, fields: dict[str, Any]) -> ChatBody:
        return self._chat_body({name: getattr(self, name) for name in TranslatedBody.model_fields} | fields)

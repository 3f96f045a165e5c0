"""The base of the request bodies that are translated to a chat request."""

from typing import Any

from pydantic import BaseModel, BeforeValidator, ValidationError

from ..engine.config.schema import Schema
from .protocol import ChatBody
from .transport import request_error


class Echoed(BaseModel):
    """A part of an earlier reply. Clients send it back with keys of their own, which are not read."""


def text_as_part(kind: str) -> BeforeValidator:
    return BeforeValidator(lambda given: [{"type": kind, "text": given}] if isinstance(given, str) else given)


def chat_parts(texts: list[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def chat_body(fields: dict[str, Any]) -> ChatBody:
    try:
        return ChatBody.model_validate(fields)
    except ValidationError as error:
        raise request_error(error) from None


class TranslatedBody(Schema):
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
        return chat_body(self.model_dump(include=set(TranslatedBody.model_fields)) | fields)

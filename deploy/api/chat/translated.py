"""The base of the request bodies that are translated to a chat request."""

from collections.abc import Mapping
from copy import copy
from typing import Any, ClassVar, TypeVar

from pydantic import BeforeValidator

from ....engine.requests.json_budget import JsonBudget
from ....engine.requests.unknown_fields import RequestSchema
from ..openai import foreign_fields
from ..openai.protocol import ChatBody
from ..server.bodies import collector_paused, validate

Chat = TypeVar("Chat", bound=ChatBody)

_MAX_TYPE_CHARACTERS = 64
ONLY_TEXT = "this server takes only text"
# An agent sends a tool's result again with each later request, so a refusal would end its conversation for good.
MEDIA_NOTE = "[The tool also gave an image or a file, which is left out: this model reads only text.]"


def typed(default: str | None = None, refused: Mapping[str, str] | None = None) -> BeforeValidator:
    """For a union that goes by `type`. pydantic would copy a wrong one of any size into its error.

    `refused` has the reason for each type that is known and not built.
    """

    def check(given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kind = given.get("type")
        if default and not kind:
            return given | {"type": default}
        if not isinstance(kind, str) or len(kind) > _MAX_TYPE_CHARACTERS:
            raise ValueError(f"needs a `type`, as text of at most {_MAX_TYPE_CHARACTERS} characters.")
        if refused and kind in refused:
            raise ValueError(f"the type {kind!r} is not supported: {refused[kind]}.")
        return given

    return BeforeValidator(check)


def type_of(given: Any) -> str:
    """Of what is not yet validated."""
    kind = given.get("type") if isinstance(given, dict) else None
    return kind if isinstance(kind, str) else ""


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
        return self._validate(ChatBody, fields)

    def _validate(self, schema: type[Chat], fields: dict[str, Any]) -> Chat:
        with collector_paused(self._budget is not None):
            return validate(schema, fields, copy(self._budget))


class TranslatedBody(ChatSource):
    """These fields are passed on as they are, and checked as a chat request's."""

    UNSUPPORTED: ClassVar = {
        **foreign_fields.UNSUPPORTED,
        # A chat has these, and the replies here have no place for what they ask.
        "n": (1,),
        **dict.fromkeys(("logprobs", "echo", "return_token_ids"), (False,)),
        **dict.fromkeys(("prompt_logprobs", "logprob_token_ids"), ()),
        **dict.fromkeys(("chat_template", "documents"), ()),
    }
    IGNORED: ClassVar = foreign_fields.IGNORED
    REPLACED: ClassVar = ChatBody.REPLACED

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
    logit_bias: Any = None
    allowed_token_ids: Any = None
    bad_words: Any = None
    structured_outputs: Any = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop_token_ids: Any = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    thinking_token_budget: int | None = None
    include_reasoning: bool | None = None
    priority: int | None = None
    cache_salt: str | None = None
    speculation: dict[str, Any] | None = None
    prediction: Any = None
    kv_transfer_params: Any = None
    chat_template_kwargs: dict[str, Any] | None = None

    def _as_chat(self, schema: type[Chat], fields: dict[str, Any]) -> Chat:
        """Of `fields`, a None leaves the client's own value."""
        given = {name: value for name, value in fields.items() if value is not None}
        return self._validate(schema, {name: getattr(self, name) for name in TranslatedBody.model_fields} | given)

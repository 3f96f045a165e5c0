"""The objects in a Responses request that say how to answer."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from ....engine.config.validation.schema import FieldError
from ....engine.requests.params import JsonSchema
from ....engine.requests.unknown_fields import RequestSchema
from ..openai.logprob_formats import Json
from ..openai.protocol import FormatDescription, FormatName, Label


class TextFormat(RequestSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = Field(default=None, alias="schema")
    name: FormatName | None = None
    description: FormatDescription | None = None
    strict: bool | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise FieldError("schema", "goes with the type 'json_schema', which needs it.")
        if self.type == "json_schema" and self.name is None:
            self.name = "response"  # OpenAI's client needs one in the reply
        return self

    def as_chat(self) -> Json:
        return {"type": self.type, "json_schema": None if self.json_schema is None else {"schema": self.json_schema}}


class TextConfig(RequestSchema):
    # A hint to OpenAI's own models.
    IGNORED: ClassVar = frozenset({"verbosity"})

    format: TextFormat = TextFormat()


class ReasoningConfig(RequestSchema):
    UNSUPPORTED: ClassVar = {"mode": ("standard",), "experimental": ({},)}
    # The chat template decides which earlier thinking the model sees.
    IGNORED: ClassVar = frozenset({"context", "generate_summary"})

    effort: Label | None = None
    # The thinking comes whole, which is more than a summary or its encrypted form would give.
    summary: Label | None = None

    def for_reply(self) -> dict[str, Any]:
        is_known = self.summary in ("auto", "concise", "detailed")
        return {"effort": self.effort, "summary": self.summary if is_known else None}


class CacheOptions(RequestSchema):
    IGNORED: ClassVar = frozenset({"comparison_response_id", "mode", "ttl"})

    prewarm: bool = False

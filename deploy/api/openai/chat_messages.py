"""The messages of a chat request."""

import re
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator
from pydantic_core import from_json

from ....engine.config.validation.schema import FieldError, ListOf
from ....engine.requests.json_budget import WithinBudget, spend_on_text
from ....engine.requests.unknown_fields import Screened
from ....engine.text.chat.messages import read_arguments

# The key that holds the text, by the type of a part.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
# A gateway may have joined it to the next block without a line break.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:(?:(?: *+[\w-]++=[^;\s]*+;?)++ *|.*)[\r\n]*", re.MULTILINE)


def _unquote(given: Any, info: ValidationInfo) -> Any:
    """Some clients encode the arguments twice."""
    if isinstance(given, str) and given.startswith('"'):
        try:
            inner = from_json(given, allow_partial="trailing-strings")
        except ValueError:
            return given
        return spend_on_text(inner, info)
    return given


# The last runs first.
Arguments = Annotated[dict[str, Any], BeforeValidator(read_arguments), BeforeValidator(_unquote), WithinBudget]


class CalledFunction(Screened, BaseModel):
    IGNORED: ClassVar = frozenset({"parsed_arguments"})

    name: str
    arguments: Arguments = Field(default_factory=dict)
    _written: str | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _keep_written(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        function = validate(given)
        if isinstance(given, dict) and isinstance(text := given.get("arguments"), str) and text.startswith("{"):
            function._written = text
        return function

    @property
    def as_written(self) -> str | dict[str, Any]:
        """The arguments, as the client's own text if it gave them so."""
        return self._written or self.arguments


class ToolCall(Screened, BaseModel):
    IGNORED: ClassVar = frozenset({"index", "custom"})

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _as_function_call(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if isinstance(custom := given.get("custom"), dict):
            function = {"name": custom.get("name"), "arguments": {"input": custom.get("input", "")}}
            return given | {"type": "function", "function": function}
        # One that was put together from a stream's chunks may have a null here.
        return given | {"type": "function"} if given.get("type", "") is None else given


class TextPart(Screened, BaseModel):
    IGNORED: ClassVar = frozenset({"annotations", "cache_control", "prompt_cache_breakpoint", "refusal"})

    type: Literal["text"]
    text: str


def _text_parts(content: Any) -> Any:
    if not isinstance(content, list):
        if not isinstance(content, str | None):
            raise ValueError("must be text, or a list of text parts.")
        return content if content is None else [content]
    return list(map(_text_of, content))


def _text_of(part: Any) -> str:
    if isinstance(part, dict) and isinstance(kind := part.get("type"), str) and kind in _TEXT_KEYS:
        TextPart.screen(part)
        if isinstance(text := part.get(_TEXT_KEYS[kind]), str):
            return text
    raise ValueError('only parts like {"type": "text", "text": "..."} are supported.')


class ChatMessage(Screened, BaseModel):
    # Other keys are passed to the chat template.
    model_config = ConfigDict(extra="allow")
    IGNORED: ClassVar = frozenset(
        {"name", "tool_call_id", "is_error", "reasoning", "reasoning_content", "function_call", "refusal"}
        | {"annotations", "audio", "cache_control", "parsed"}
    )

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        ListOf[str] | None, BeforeValidator(_text_parts, json_schema_input_type=str | list[TextPart] | None)
    ] = None
    tool_calls: ListOf[ToolCall] | None = None

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, given: Any) -> Any:
        """OpenAI's older form of a call and its result, and its refusals."""
        if not isinstance(given, dict):
            return given
        if given.get("role") == "function":
            return given | {"role": "tool", "content": given.get("content") or ""}
        if given.get("function_call") and not given.get("tool_calls"):
            return given | {"function_call": None, "tool_calls": [{"function": given["function_call"]}]}
        return given | {"content": given["refusal"]} if given.get("refusal") and not given.get("content") else given

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise FieldError("content", "is required.")
        if self.tool_calls and self.role != "assistant":
            raise FieldError("tool_calls", "only the assistant makes them.")
        return self

    @property
    def text(self) -> str:
        return "\n".join(self.content or ())

    def for_template(self, wants_parts: bool, wants_written_arguments: bool = False) -> dict[str, Any]:
        # Templates ask whether the key is there, not whether it holds a call.
        message = self.model_dump(exclude_none=True, exclude=None if self.tool_calls else {"tool_calls"})
        for index, call in enumerate(self.tool_calls or ()) if wants_written_arguments else ():
            message["tool_calls"][index]["function"]["arguments"] = call.function.as_written
        if "reasoning" in message:
            message.setdefault("reasoning_content", message["reasoning"])
        content = [{"type": "text", "text": text} for text in self.content or ()] if wants_parts else self.text
        return {**message, "role": "system" if self.role == "developer" else self.role, "content": content}


def without_billing_lines(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Claude Code's system prompt begins with a line that keeps changing, after which no prefix would be cached."""
    kept = []
    for message in messages:
        if message.role in ("system", "developer") and any(map(_BILLING_LINE.search, message.content or ())):
            message.content = [rest for text in message.content or () if (rest := _BILLING_LINE.sub("", text))]
            if not message.content:
                continue
        kept.append(message)
    return kept or messages

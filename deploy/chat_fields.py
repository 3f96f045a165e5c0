"""The messages and tools of a chat request."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import from_json

from ..engine.config.schema import FieldError, ListOf
from ..engine.requests.json_budget import WithinBudget
from ..engine.requests.unknown_fields import RequestSchema
from ..engine.text.tools.parser import NAME_CHARACTERS

MAX_TOOLS = 1024
ToolName = Annotated[str, Field(pattern=f"^{NAME_CHARACTERS}+$", max_length=256)]


class Function(RequestSchema):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] = Field({})
    strict: bool | None = None


class Tool(RequestSchema):
    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> dict[str, Any]:
        return {"type": self.type, "function": self.function.model_dump(exclude={"strict"}, exclude_none=True)}


class Named(RequestSchema):
    name: ToolName


class NamedTool(RequestSchema):
    type: Literal["function"] = "function"
    function: Named


def _parse_arguments(given: Any) -> Any:
    """Chat templates want an object."""
    try:
        return from_json(given) if isinstance(given, str) and given else given or {}
    except ValueError as error:
        raise ValueError(f"not valid JSON ({error}). Correct it, or leave the call out.") from None


class CalledFunction(BaseModel):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_parse_arguments), WithinBudget] = Field(default_factory=dict)


class ToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


def _text_parts(content: Any) -> Any:
    if not isinstance(content, list):
        if not isinstance(content, str | None):
            raise ValueError("must be text, or a list of text parts.")
        return content if content is None else [content]
    for part in content:
        if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise ValueError('only parts like {"type": "text", "text": "..."} are supported.')
    return [part["text"] for part in content]


class ChatMessage(BaseModel):
    # Other keys, such as `name` and `tool_call_id`, are the chat template's business.
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        ListOf[str] | None, BeforeValidator(_text_parts, json_schema_input_type=str | list[TextPart] | None)
    ] = None
    tool_calls: ListOf[ToolCall] | None = None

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

    def for_template(self, wants_parts: bool) -> dict[str, Any]:
        # Templates ask whether the key is there, not whether it holds a call.
        message = self.model_dump(exclude_none=True, exclude=None if self.tool_calls else {"tool_calls"})
        if "reasoning" in message:
            message.setdefault("reasoning_content", message["reasoning"])
        content = [{"type": "text", "text": text} for text in self.content or ()] if wants_parts else self.text
        return {**message, "role": "system" if self.role == "developer" else self.role, "content": content}


def check_tools(tools: list[Tool], choice: str | NamedTool) -> None:
    names = [tool.function.name for tool in tools]
    if repeated := [name for index, name in enumerate(names) if names.index(name) < index]:
        raise FieldError("tools", f"two are named {repeated[0]!r}. Rename one.")
    if choice == "required" and not tools:
        raise FieldError("tool_choice", "asks for a call, but there are no tools.")
    if isinstance(choice, NamedTool) and choice.function.name not in names:
        raise FieldError("tool_choice", f"names {choice.function.name!r}, which is not among the tools.")

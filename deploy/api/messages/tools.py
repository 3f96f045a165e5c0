"""The tools of a Messages request, and the choice among them."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
from pydantic import BeforeValidator, Field, model_validator
from pydantic.dataclasses import dataclass

from ....engine.config.validation.schema import FieldError, ListOf
from ....engine.requests.unknown_fields import RequestSchema, Screened
from ..chat.translated import type_of, typed
from ..openai.chat_tools import ToolName
from ..openai.logprob_formats import Json

_SERVER_TOOL = re.compile(r"(web_search|web_fetch|code_execution|advisor|wait|tool_search_tool|mcp_toolset)(_\w+)?")


@dataclass(slots=True)
class Tool(Screened):
    # Prefixes are always cached, arguments always streamed, and only the model calls a tool.
    IGNORED: ClassVar = frozenset({"cache_control", "eager_input_streaming", "allowed_callers"})

    type: Literal["custom"]
    name: ToolName
    input_schema: dict[str, Any]
    description: str | None = None
    input_examples: ListOf[Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def as_chat(self) -> Json:
        description = self.description
        if self.input_examples:
            examples = f"Examples of its input: {msgspec.json.encode(self.input_examples).decode()}"
            description = f"{description}\n{examples}" if description else examples
        return {"function": {"name": self.name, "description": description, "parameters": self.input_schema}}


@dataclass(slots=True)
class ServerTool:
    """One that only Anthropic can run."""

    type: Literal["server"]
    kind: str

    @property
    def is_search(self) -> bool:
        return self.kind.startswith("tool_search_tool")


def _mark_server_tool(given: Any) -> Any:
    if (kind := type_of(given)) in ("", "custom"):
        return given
    if _SERVER_TOOL.fullmatch(kind):
        return {"type": "server", "kind": kind}
    raise FieldError("type", f"this model does not know {kind!r}. Define the tool with a name and an input_schema.")


AnyTool = Annotated[Tool | ServerTool, Field(discriminator="type"), BeforeValidator(_mark_server_tool), typed("custom")]


class ToolChoice(RequestSchema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise FieldError("name", "goes with the type 'tool', which needs it.")
        return self

    def as_chat(self) -> Json | str:
        return {"function": {"name": self.name}} if self.name else "required" if self.type == "any" else self.type

"""The body of a request to /v1/messages, and the chat request that it stands for."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from ...engine.config.schema import FieldError, Schema
from ...engine.requests.params import JsonSchema
from ..chat_fields import MAX_TOOLS, ToolName
from ..logprob_formats import Json
from ..protocol import ChatBody
from ..translated import Echoed, TranslatedBody, chat_parts, text_as_part


class Text(Echoed):
    type: Literal["text"]
    text: str


Texts = Annotated[list[Text], text_as_part("text")]


class Thinking(Echoed):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Echoed):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(Echoed):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts | None = None
    is_error: bool | None = None

    def as_chat(self) -> Json:
        content = chat_parts([each.text for each in self.content or ()])
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content, "is_error": self.is_error or None}


class Message(Echoed):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Annotated[Text | Thinking | ToolUse | ToolResult, Field(discriminator="type")]], text_as_part("text")
    ]

    def as_chat(self) -> list[Json]:
        """A tool's results are messages of their own, ahead of what the user says with them."""
        results = [each.as_chat() for each in self.content if isinstance(each, ToolResult)]
        uses = [each for each in self.content if isinstance(each, ToolUse)]
        rest = {
            "content": chat_parts([each.text for each in self.content if isinstance(each, Text)]),
            "reasoning": "".join(each.thinking for each in self.content if isinstance(each, Thinking)) or None,
            "tool_calls": [{"id": each.id, "function": {"name": each.name, "arguments": each.input}} for each in uses],
        }
        return results if results and not any(rest.values()) else [*results, {"role": self.role, **rest}]


class Tool(Schema):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None
    # Prefixes are always cached, and arguments always streamed.
    cache_control: dict[str, Any] | None = None
    eager_input_streaming: bool | None = None

    def as_chat(self) -> Json:
        return {"function": {"name": self.name, "description": self.description, "parameters": self.input_schema}}


class ToolChoice(Schema):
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


class ThinkingConfig(Schema):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: NonNegativeInt | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Schema):
    type: Literal["json_schema"] = "json_schema"
    json_schema: JsonSchema = Field(alias="schema")


class OutputConfig(Schema):
    effort: str | None = None
    format: OutputFormat | None = None


class CountTokensBody(TranslatedBody):
    UNBUILT: ClassVar = {
        "context_management": ({"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
        **dict.fromkeys(("container", "mcp_servers"), ()),
    }

    messages: list[Message] = Field(min_length=1)
    system: Texts = Field([])
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    # These steer billing, routing and caching at Anthropic, and have no bearing on a reply.
    cache_control: dict[str, Any] | None = None
    metadata: dict[str, Any] | None = None
    service_tier: str | None = None

    def _limits(self) -> Json:
        return {}

    def as_chat(self, can_think: bool) -> ChatBody:
        messages = [{"role": "system", "content": chat_parts([each.text for each in self.system])}] * bool(self.system)
        messages += [each for message in self.messages for each in message.as_chat()]
        fields = {
            "messages": messages,
            "continue_final_message": messages[-1]["role"] == "assistant",
            "tools": [tool.as_chat() for tool in self.tools],
            "tool_choice": self.tool_choice.as_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "reasoning_effort": self.output_config.effort,
        }
        if form := self.output_config.format:
            fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": form.json_schema}}
        if thinking := self.thinking:
            switch = {"enable_thinking": thinking.type != "disabled"}
            fields["chat_template_kwargs"] = switch | (self.chat_template_kwargs or {})
            fields["include_reasoning"] = thinking.display != "omitted"
            # A model that cannot think keeps within any budget.
            fields["thinking_token_budget"] = thinking.budget_tokens if can_think else None
        return self._as_chat(fields | self._limits())


class MessagesBody(CountTokensBody):
    max_tokens: PositiveInt
    stop_sequences: list[str] = Field([])

    def _limits(self) -> Json:
        return {"max_tokens": self.max_tokens, "stop": self.stop_sequences}

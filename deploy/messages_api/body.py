"""The body of a request to /v1/messages, and the chat request that it stands for."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from pydantic.dataclasses import dataclass

from ...engine.config.schema import FieldError, ListOf
from ...engine.requests.params import JsonSchema
from ...engine.requests.unknown_fields import RequestSchema
from ..chat_fields import MAX_TOOLS, ToolName
from ..logprob_formats import Json
from ..protocol import ChatBody, Label
from ..translated import TranslatedBody, chat_content, text_as_part, typed


# Clients send the parts of earlier replies back with keys of their own, which are not read.
# A history has thousands of them, and a model would take eight times the memory of such a class.
@dataclass(slots=True)
class Text:
    type: Literal["text"]
    text: str


Texts = Annotated[ListOf[Text], text_as_part("text")]


@dataclass(slots=True)
class Thinking:
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


@dataclass(slots=True)
class ToolUse:
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


@dataclass(slots=True)
class ToolResult:
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts | None = None
    is_error: bool | None = None

    def as_chat(self) -> Json:
        content = chat_content([each.text for each in self.content or ()])
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content, "is_error": self.is_error or None}


Block = Annotated[Text | Thinking | ToolUse | ToolResult, Field(discriminator="type"), typed()]


@dataclass(slots=True)
class Message:
    role: Literal["user", "assistant", "system"]
    content: Annotated[ListOf[Block], text_as_part("text")]

    def as_chat(self) -> list[Json]:
        """A tool's results are messages of their own, ahead of what the user says with them."""
        if len(self.content) == 1 and isinstance(only := self.content[0], Text):
            return [{"role": self.role, "content": only.text}]
        results = [each.as_chat() for each in self.content if isinstance(each, ToolResult)]
        uses = [each for each in self.content if isinstance(each, ToolUse)]
        texts = [each.text for each in self.content if isinstance(each, Text)]
        rest = {
            "content": chat_content(texts),
            "reasoning": "".join(each.thinking for each in self.content if isinstance(each, Thinking)) or None,
            "tool_calls": [{"id": each.id, "function": {"name": each.name, "arguments": each.input}} for each in uses],
        }
        has_more = texts or any(rest.values())
        return results if results and not has_more else [*results, {"role": self.role, **rest}]


class Tool(RequestSchema):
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


class ThinkingConfig(RequestSchema):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: NonNegativeInt | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(RequestSchema):
    type: Literal["json_schema"] = "json_schema"
    json_schema: JsonSchema = Field(alias="schema")


class OutputConfig(RequestSchema):
    effort: str | None = None
    format: OutputFormat | None = None


@dataclass(slots=True)
class UserMetadata:
    """Anthropic has this one key. Gateways add others, which are dropped."""

    user_id: Label | None = None


class CountTokensBody(TranslatedBody):
    UNBUILT: ClassVar = {
        "context_management": ({"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
        **dict.fromkeys(("container", "mcp_servers"), ()),
    }

    messages: ListOf[Message] = Field(min_length=1)
    system: Texts = Field([])
    tools: ListOf[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    # These steer billing, routing and caching at Anthropic, and have no bearing on a reply.
    cache_control: dict[str, Any] | None = None
    metadata: UserMetadata | None = None
    service_tier: Label | None = None

    def _limits(self) -> Json:
        return {}

    def as_chat(self, can_think: bool) -> ChatBody:
        messages = [{"role": "system", "content": chat_content([each.text for each in self.system])}] * bool(
            self.system
        )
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
    stop_sequences: ListOf[str] = Field([])

    def _limits(self) -> Json:
        return {"max_tokens": self.max_tokens, "stop": self.stop_sequences}

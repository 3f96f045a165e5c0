"""The body of a request to /v1/responses, and the chat request that it stands for."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, TypeAdapter, model_validator
from pydantic.dataclasses import dataclass

from ...engine.config.schema import FieldError, ListOf
from ...engine.requests.params import JsonSchema
from ...engine.requests.unknown_fields import RequestSchema
from ..chat_fields import MAX_TOOLS, Function, ToolName
from ..logprob_formats import Json
from ..protocol import ChatBody, FormatDescription, FormatName, Label, Metadata, SafetyIdentifier
from ..translated import TranslatedBody, chat_content, text_as_part, typed


# Clients send the parts of earlier replies back with keys of their own, which are not read.
# A history has thousands of them, and a model would take eight times the memory of such a class.
@dataclass(slots=True)
class Text:
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


Texts = Annotated[ListOf[Text], text_as_part("input_text")]


@dataclass(slots=True)
class Message:
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Texts


@dataclass(slots=True)
class Reasoning:
    type: Literal["reasoning"]
    content: Texts | None = None
    summary: Texts | None = None


@dataclass(slots=True)
class Call:
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


@dataclass(slots=True)
class CallOutput:
    type: Literal["function_call_output"]
    call_id: str
    output: Texts


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


Item = Message | Reasoning | Call | CallOutput
Items = Annotated[ListOf[Annotated[Item, Field(discriminator="type"), typed("message")]], BeforeValidator(_as_items)]
ITEMS: TypeAdapter[list[Item]] = TypeAdapter(Items)


def _as_messages(items: Sequence[Item]) -> list[Json]:
    """The thinking, text and calls of one turn make one message."""
    messages: list[Json] = []
    turns: list[Json] = []
    for item in items:
        if isinstance(item, CallOutput):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)})
            continue
        if isinstance(item, Message) and item.role != "assistant":
            messages.append({"role": item.role, "content": _content(item.content)})
            continue
        if not messages or messages[-1]["role"] != "assistant":
            turns.append({"role": "assistant", "content": [], "tool_calls": []})
            messages.append(turns[-1])
        turn = messages[-1]
        if isinstance(item, Call):
            turn["tool_calls"].append(
                {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
            )
        elif isinstance(item, Message):
            turn["content"] += item.content
        else:
            turn.setdefault("reasoning", []).extend(each.text for each in item.content or item.summary or ())
    for turn in turns:
        turn["content"] = _content(turn["content"])
        if "reasoning" in turn:
            turn["reasoning"] = "".join(turn["reasoning"])
    return messages


def _content(texts: list[Text]) -> str | list[dict[str, str]]:
    return chat_content([each.text for each in texts])


class Tool(Function):
    type: Literal["function"]

    @classmethod
    def respell(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("type") != "function":
            raise FieldError("type", "must be 'function'. This server runs no tools of its own.")
        return given


class NamedTool(RequestSchema):
    type: Literal["function"]
    name: ToolName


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
        return self


class TextConfig(RequestSchema):
    UNBUILT: ClassVar = {"verbosity": ("medium",)}

    format: TextFormat = TextFormat()


class ReasoningConfig(RequestSchema):
    effort: str | None = None
    # The thinking comes whole, which is more than a summary or its encrypted form would give.
    summary: Label | None = None


class ResponsesBody(TranslatedBody):
    UNBUILT: ClassVar = {
        "truncation": ("disabled",),
        "top_logprobs": (0,),
        **dict.fromkeys(("conversation", "prompt", "max_tool_calls"), ()),
    }

    input: Items
    instructions: str | None = None
    previous_response_id: Label | None = None
    max_output_tokens: PositiveInt | None = None
    tools: ListOf[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: ListOf[Literal["reasoning.encrypted_content"]] = Field([])
    store: bool = True
    background: bool = False
    metadata: Metadata = Field({})
    stop: ListOf[str] | str | None = None
    thinking_token_budget: int | None = None
    # These steer billing, routing and caching at OpenAI, and have no bearing on a reply.
    user: Label | None = None
    safety_identifier: SafetyIdentifier | None = None
    prompt_cache_key: Label | None = None
    service_tier: Label | None = None

    @model_validator(mode="after")
    def _check_background(self) -> Self:
        if self.background and (self.stream or not self.store):
            raise FieldError("background", "needs `store: true`, and cannot be streamed. Retrieve the response.")
        return self

    def as_chat(self, earlier: Sequence[Item]) -> ChatBody:
        system = [{"role": "system", "content": self.instructions}] * bool(self.instructions)
        choice, form = self.tool_choice, self.text.format
        schema = None if form.json_schema is None else {"schema": form.json_schema}
        return self._as_chat(
            {
                "messages": system + _as_messages([*earlier, *self.input]),
                "max_tokens": self.max_output_tokens,
                "tools": [{"function": {name: value for name, value in tool if name != "type"}} for tool in self.tools],
                "tool_choice": choice if isinstance(choice, str) else {"function": {"name": choice.name}},
                "response_format": {"type": form.type, "json_schema": schema},
                "reasoning_effort": self.reasoning.effort,
                **self.model_dump(include={"parallel_tool_calls", "stop", "thinking_token_budget"}),
            }
        )

    def settings(self) -> Json:
        """Those that a response repeats."""
        names = {"instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p", "metadata"}
        names |= {"tools", "tool_choice", "parallel_tool_calls", "reasoning", "store", "background"}
        return self.model_dump(include=names) | {"text": self.text.model_dump(exclude_none=True)}

"""The body of a request to /v1/responses, and the chat request that it stands for."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from ....engine.config.validation.schema import FieldError, ListOf
from ....engine.requests.errors import RequestError
from ....engine.requests.unknown_fields import RequestSchema
from ..chat.translated import TranslatedBody, type_of
from ..openai.chat_tools import MAX_TOOLS, ToolName
from ..openai.logprob_formats import Json
from ..openai.protocol import ChatBody, Label, Metadata, SafetyIdentifier
from ..openai.transfer_params import is_prefill_leg
from .items import AdditionalTools, Item, Items, SearchOutput, Update, as_messages
from .settings import CacheOptions, ReasoningConfig, TextConfig
from .tools import Toolbox, ToolReference, Tools

_LOGPROBS = "message.output_text.logprobs"


class ChosenTools(RequestSchema):
    IGNORED: ClassVar = ToolReference.IGNORED

    type: Literal["function", "custom", "allowed_tools"]
    name: ToolName | None = None
    namespace: ToolName | None = None
    mode: Literal["auto", "required"] | None = None
    tools: Annotated[ListOf[ToolReference], Field(max_length=MAX_TOOLS)] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in ("mode", "tools") if self.type == "allowed_tools" else ("name",):
            if getattr(self, name) is None:
                raise FieldError(name, f"is required with the type {self.type!r}.")
        return self

    @property
    def references(self) -> list[ToolReference]:
        if self.type == "allowed_tools":
            return self.tools or []
        return [ToolReference(self.type, self.name, self.namespace)]

    def as_chat(self, flat_names: list[str]) -> Json:
        named = [{"function": {"name": name}} for name in flat_names]
        if self.type == "allowed_tools":
            return {"type": self.type, self.type: {"mode": self.mode, "tools": named}}
        return named[0]


def _refuse_hosted(given: Any) -> Any:
    if type_of(given) not in ("", "function", "custom", "allowed_tools"):
        raise FieldError("type", "must be function, custom or allowed_tools. This server runs no tools of its own.")
    return given


class ResponsesChat(ChatBody):
    def name_of(self, field: str) -> str:
        return "max_output_tokens" if field == "max_tokens" else super().name_of(field)


class ResponsesBody(TranslatedBody):
    UNSUPPORTED: ClassVar = {
        **TranslatedBody.UNSUPPORTED,
        "truncation": ("disabled",),
        "context_management": ([],),
        **dict.fromkeys(("conversation", "prompt"), ()),
    }
    # These concern OpenAI's own tools, images, accounts, queues and storage.
    IGNORED: ClassVar = TranslatedBody.IGNORED | {
        *("max_tool_calls", "image", "access_programs", "background_options", "storage_routing", "stream_options"),
    }
    REPLACED: ClassVar = {
        **TranslatedBody.REPLACED,
        **dict.fromkeys(("max_tokens", "max_completion_tokens"), "max_output_tokens"),
        "messages": "input",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    input: Items = Field([])
    instructions: str | None = None
    previous_response_id: Label | None = None
    max_output_tokens: PositiveInt | None = None
    tools: Tools = Field([])
    tool_choice: Annotated[Literal["none", "auto", "required"] | ChosenTools, BeforeValidator(_refuse_hosted)] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    # All but the logprobs belong to items that no reply here has.
    include: ListOf[Label] = Field([], max_length=64)
    top_logprobs: NonNegativeInt = 0
    store: bool = True
    background: bool = False
    metadata: Metadata = Field({})
    stop: ListOf[str] | str | None = None
    prompt_cache_options: CacheOptions = CacheOptions()
    # These steer billing, routing and caching at OpenAI, and have no bearing on a reply.
    user: Label | None = None
    safety_identifier: SafetyIdentifier | None = None
    prompt_cache_key: Label | None = None
    service_tier: Label | None = None

    @classmethod
    def normalize(cls, given: dict[str, Any]) -> dict[str, Any]:
        # The client never sees a prefill engine's response.
        if is_prefill_leg(given):
            given = given | {"store": False, "background": False}
        return super().normalize(given)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "input" not in self.model_fields_set and not (self.previous_response_id or self.instructions):
            raise FieldError("input", "is required.")
        if self.background and (self.stream or not self.store):
            raise FieldError("background", "needs `store: true`, and cannot be streamed. Retrieve the response.")
        return self

    def toolbox(self, earlier: Sequence[Item]) -> Toolbox:
        toolbox = Toolbox(self.tools)
        for item in (*earlier, *self.input):
            if isinstance(item, AdditionalTools | SearchOutput):
                toolbox.add(item.tools, is_loaded=isinstance(item, SearchOutput))
        return toolbox

    def as_chat(self, earlier: Sequence[Item]) -> ChatBody:
        items, toolbox, choice = [*earlier, *self.input], self.toolbox(earlier), self.tool_choice
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if not (messages := messages + as_messages(items, toolbox)):
            raise RequestError("input: holds no message.", "input")
        text, effort = self.text, self.reasoning.effort
        for update in (item for item in items if isinstance(item, Update)):
            text, effort = update.text or text, (update.reasoning and update.reasoning.effort) or effort
        chosen = [] if isinstance(choice, str) else toolbox.chosen(choice.references)
        fields = {
            "messages": messages,
            "max_tokens": self.max_output_tokens,
            "tools": toolbox.as_chat(chosen),
            "tool_choice": choice if isinstance(choice, str) else choice.as_chat(chosen),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": text.format.as_chat(),
            "reasoning_effort": effort,
            "logprobs": _LOGPROBS in self.include or self.top_logprobs > 0,
            "top_logprobs": self.top_logprobs,
            "stop": self.stop,
        }
        chat = self._as_chat(ResponsesChat, fields)
        return chat.for_prefill() if self.prompt_cache_options.prewarm else chat

    def settings(self) -> Json:
        """Those that a response repeats."""
        names = {"instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p", "metadata"}
        plain = self.model_dump(include=names | {"parallel_tool_calls", "top_logprobs", "store", "background"})
        nested = self.model_dump(include={"tools", "tool_choice", "text"}, exclude_none=True)
        tools = [tool for tool in nested["tools"] if tool["type"] != "skipped"]
        return plain | nested | {"tools": tools, "reasoning": self.reasoning.for_reply()}

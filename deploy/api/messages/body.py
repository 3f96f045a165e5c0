"""The body of a request to /v1/messages, and the chat request that it stands for."""

from collections.abc import Callable
from typing import ClassVar, Literal

from pydantic import Field, NonNegativeInt
from pydantic.dataclasses import dataclass

from ....engine.config.validation.schema import ListOf
from ....engine.requests.errors import RequestError
from ....engine.requests.params import JsonSchema
from ....engine.requests.unknown_fields import RequestSchema, Screened
from ..chat.translated import TranslatedBody, chat_content
from ..openai.chat_tools import MAX_TOOLS
from ..openai.logprob_formats import Json
from ..openai.protocol import ChatBody, Label
from .blocks import Message, Texts
from .context_edits import ContextManagement
from .history import effort_of, shown_messages, shown_tools
from .tools import AnyTool, ToolChoice


class ThinkingConfig(RequestSchema):
    # No signature is checked here.
    IGNORED: ClassVar = frozenset({"block_binding"})

    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: NonNegativeInt | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"


class OutputFormat(RequestSchema):
    type: Literal["json_schema"] = "json_schema"
    json_schema: JsonSchema = Field(alias="schema")


class OutputConfig(RequestSchema):
    # A hint to Anthropic's own models.
    IGNORED: ClassVar = frozenset({"task_budget"})

    effort: str | None = None
    format: OutputFormat | None = None


@dataclass(slots=True)
class UserMetadata(Screened):
    user_id: Label | None = None


class MessagesChat(ChatBody):
    # The API demands a max_tokens, and clients give the most that Anthropic's models allow.
    CUTS_MAX_TOKENS: ClassVar = True


class CountTokensBody(TranslatedBody):
    UNSUPPORTED: ClassVar = {
        **TranslatedBody.UNSUPPORTED,
        "mcp_servers": ([],),
        **dict.fromkeys(("container", "compaction", "thread"), ()),
    }
    IGNORED: ClassVar = TranslatedBody.IGNORED | {
        # These steer billing, routing and caching at Anthropic. No turn here is paused or passed to another model.
        *("cache_control", "billing_policy", "diagnostics", "inference_geo", "speed", "user_profile_id"),
        *("workspace_id", "betas", "anthropic_beta", "anthropic_version"),
        *("fallbacks", "fallback_credit_token", "resumption", "server_timeout_minutes"),
        # Clients count the body that they are about to send.
        *("max_tokens", "stop_sequences"),
    }
    REPLACED: ClassVar = {
        **TranslatedBody.REPLACED,
        "stop": "stop_sequences",
        "response_format": "output_config.format",
        "reasoning_effort": "output_config.effort",
    }

    messages: ListOf[Message] = Field(min_length=1)
    system: Texts = Field([])
    tools: ListOf[AnyTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the earlier place of output_config.format
    context_management: ContextManagement = ContextManagement()
    # These have no bearing on a reply.
    metadata: UserMetadata | None = None
    service_tier: Label | None = None

    def as_chat(self, can_think: bool, tokenize: Callable[[ChatBody], list[int]] | None = None) -> ChatBody:
        """Only an edit of `context_management` that goes by the prompt's length needs `tokenize`."""

        def count_tokens(messages: list[Message]) -> int:
            assert tokenize
            return len(tokenize(self._chat_of(messages, fields)))

        fields, messages = self._settings(can_think), shown_messages(self.messages)
        for edit in self.context_management.edits:
            messages = edit.apply(messages, count_tokens)
        return self._chat_of(messages, fields)

    def _chat_of(self, shown: list[Message], fields: Json) -> ChatBody:
        system = (
            [{"role": "system", "content": chat_content([each.text for each in self.system])}] if self.system else []
        )
        if not (messages := system + [each for message in shown for each in message.as_chat()]):
            raise RequestError("messages: none has any content.", "messages")
        is_continued = messages[-1]["role"] == "assistant"
        return self._as_chat(MessagesChat, fields | {"messages": messages, "continue_final_message": is_continued})

    def _settings(self, can_think: bool) -> Json:
        fields: Json = {
            "tools": [tool.as_chat() for tool in shown_tools(self.tools, self.messages, self.tool_choice.name)],
            "tool_choice": self.tool_choice.as_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "reasoning_effort": effort_of(self.messages) or self.output_config.effort,
        }
        if form := self.output_config.format or self.output_format:
            fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": form.json_schema}}
        if thinking := self.thinking:
            switch = {"enable_thinking": thinking.type != "disabled"}
            fields["chat_template_kwargs"] = switch | (self.chat_template_kwargs or {})
            fields["include_reasoning"] = False if thinking.display == "omitted" else None
            # A model that cannot think keeps within any budget.
            fields["thinking_token_budget"] = thinking.budget_tokens if can_think else None
        return fields


class MessagesBody(CountTokensBody):
    max_tokens: NonNegativeInt
    stop_sequences: ListOf[str] = Field([])

    def _settings(self, can_think: bool) -> Json:
        return super()._settings(can_think) | {"max_tokens": self.max_tokens or None, "stop": self.stop_sequences}

    def _chat_of(self, shown: list[Message], fields: Json) -> ChatBody:
        chat = super()._chat_of(shown, fields)
        return chat if self.max_tokens else chat.for_prefill()

"""The bodies of OpenAI's completion and chat requests."""

from collections.abc import Callable
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    StrictInt,
    StrictStr,
    WrapValidator,
    model_validator,
)

from ....engine.config.validation.schema import FieldError, ListOf
from ....engine.requests.factory import conforms
from ....engine.requests.params import (
    MAX_GRAMMAR_CHARACTERS,
    JsonSchema,
    SamplingParams,
    StructuredOutputs,
    small_mapping,
)
from ....engine.requests.unknown_fields import RequestSchema
from ....engine.text.harmony.grammar import harmony_calls_grammar
from ....engine.text.tools.grammar import calls_grammar
from . import foreign_fields
from .chat_messages import ChatMessage, without_billing_lines
from .chat_tools import MAX_TOOLS, NamedTool, Tool, check_tools
from .transfer_params import TransferParams, is_prefill_leg, without

MAX_CHOICES = 1024
Conversation = Annotated[ListOf[ChatMessage], Field(min_length=1), AfterValidator(without_billing_lines)]

# Fields that never reach the prompt, so that the context's length does not bound them. These have OpenAI's limits.
Metadata = Annotated[dict[str, Annotated[str, Field(max_length=512)]], Field(max_length=16), small_mapping(16, 64)]
SafetyIdentifier = Annotated[str, Field(max_length=128)]
FormatName = Annotated[str, Field(max_length=64)]
# For these it states none.
Label = Annotated[str, Field(max_length=1024)]
FormatDescription = Annotated[str, Field(max_length=2**14)]


class StreamOptions(RequestSchema):
    IGNORED: ClassVar = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(RequestSchema):
    json_schema: JsonSchema = Field(alias="schema")
    # OpenAI shows these to the model. Here a schema is always strict, and only the prompt describes it.
    name: FormatName | None = None
    description: FormatDescription | None = None
    strict: bool | None = None


class ResponseFormat(RequestSchema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise FieldError("json_schema", "goes with the type 'json_schema', which needs it.")
        return self


def check_grammar_size(field: str, *sources: Any) -> None:
    """Refuses what cannot make a short enough grammar, before it is written out at up to six times its size."""
    left, waiting = MAX_GRAMMAR_CHARACTERS, list(sources)
    while waiting:
        source = waiting.pop()
        if isinstance(source, str | list | dict):
            left -= len(source)
            if left < 0:
                raise FieldError(field, f"its grammar has more than {MAX_GRAMMAR_CHARACTERS} characters. Shorten it.")
            if not isinstance(source, str):
                waiting += [*source, *source.values()] if isinstance(source, dict) else source


class GenerationBody(SamplingParams):
    UNSUPPORTED: ClassVar = foreign_fields.UNSUPPORTED
    IGNORED: ClassVar = foreign_fields.IGNORED
    # Whether a `max_tokens` beyond the context is cut to fit, and not refused.
    CUTS_MAX_TOKENS: ClassVar[bool] = False

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    echo: bool = False
    response_format: ResponseFormat | None = None
    kv_transfer_params: TransferParams | None = None
    user: Label | None = None  # OpenAI's tag for an end user; it has no bearing on a reply

    @classmethod
    def normalize(cls, given: dict[str, Any]) -> dict[str, Any]:
        # A proxy lowers `max_tokens` to 1 for prefill, and may leave the client's minimum.
        return super().normalize(without(given, "min_tokens") if is_prefill_leg(given) else given)

    @model_validator(mode="after")
    def _check_stream_options(self) -> Self:
        if self.stream_options and not self.stream:
            raise FieldError("stream_options", "needs `stream: true`.")
        return self

    @model_validator(mode="after")
    def _apply_response_format(self) -> Self:
        if self.response_format and self.response_format.type == "text":
            self.response_format = None
        if self.response_format:
            if self.structured_outputs:
                raise FieldError("response_format", "cannot be combined with structured_outputs. Keep one.")
            named = self.response_format.json_schema
            asked = {"json": named.json_schema} if named else {"json_object": True}
            self.structured_outputs = StructuredOutputs.model_validate(asked)
        if form := self.structured_outputs:
            field = "response_format" if self.response_format else "structured_outputs"
            check_grammar_size(field, form.json_schema, form.regex, form.choice, form.grammar)
        return self

    def name_of(self, field: str) -> str:
        return "response_format" if field == "structured_outputs" and self.response_format else field

    def for_engine(self) -> SamplingParams:
        """A reply of zero tokens still needs its prefill, which samples one."""
        return self.model_copy(update={"max_tokens": 1}) if self.max_tokens == 0 else self


def _as_batch(prompt: Any) -> Any:
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if is_batch else [prompt]


def as_token_ids(given: Any, validate: Callable[[Any], Any]) -> Any:
    """Validation would copy a long prompt twice."""
    return given if isinstance(given, list) and given and conforms(given, list[int]) else validate(given)


Prompt = StrictStr | Annotated[ListOf[StrictInt], WrapValidator(as_token_ids)]


class CompletionBody(GenerationBody):
    UNSUPPORTED: ClassVar = {**GenerationBody.UNSUPPORTED, "suffix": ()}

    prompt: Annotated[ListOf[Prompt], Field(max_length=MAX_CHOICES), BeforeValidator(_as_batch)]
    max_tokens: NonNegativeInt | None = None
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise FieldError("max_tokens", "can be 0 only with `echo: true`.")
        if self.n * len(self.prompt) > MAX_CHOICES:
            raise FieldError("n", f"with these prompts, it asks for more than {MAX_CHOICES} choices. Lower it.")
        if self.echo and self.logprob_token_ids:
            raise FieldError("logprob_token_ids", "does not apply to an echoed prompt. Remove it, or echo.")
        return self

    def for_engine(self) -> SamplingParams:
        changes: dict[str, Any] = {"max_tokens": 1} if self.max_tokens == 0 else {}
        if self.echo and self.logprobs is not None:
            changes["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        return self.model_copy(update=changes)


class ChatBody(GenerationBody):
    UNSUPPORTED: ClassVar = {
        **GenerationBody.UNSUPPORTED,
        "modalities": (["text"],),
        "functions": ([],),
        "function_call": ("none", "auto"),
        **dict.fromkeys(("audio", "web_search_options", "chat_template", "documents"), ()),
    }
    # Verbosity is a hint to OpenAI's own models.
    IGNORED: ClassVar = GenerationBody.IGNORED | {"store", "verbosity", "stream_reasoning"}

    messages: Conversation
    tools: ListOf[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    include_reasoning: bool = True
    # These steer billing, routing and caching at OpenAI, and have no bearing on a reply.
    metadata: Metadata | None = None
    safety_identifier: SafetyIdentifier | None = None
    prompt_cache_key: Label | None = None
    service_tier: Label | None = None
    max_completion_tokens: PositiveInt | None = None
    top_logprobs: NonNegativeInt = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    _answer_schema: dict[str, Any] | None = None  # of a reply that may take the place of enforced calls
    _has_harmony_calls: bool = False

    @classmethod
    def normalize(cls, given: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(given.get("logprobs"), bool | None):
            raise FieldError("logprobs", "must be true or false. Give the count in top_logprobs.")
        return super().normalize(given)

    def name_of(self, field: str) -> str:
        if field == "structured_outputs" and self.enforces_calls:
            return "tools"
        return "top_logprobs" if field == "logprobs" else super().name_of(field)

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.add_generation_prompt and self.continue_final_message:
            raise FieldError("continue_final_message", "cannot be combined with add_generation_prompt.")
        if self.add_generation_prompt is None:
            self.add_generation_prompt = not self.continue_final_message
        if self.logprobs is not None:
            self.logprobs = self.top_logprobs
        elif self.top_logprobs:
            raise FieldError("top_logprobs", "needs `logprobs: true`.")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        self.check_min_tokens()
        return self

    def for_prefill(self) -> Self:
        """It only fills the prefix cache."""
        return self.model_copy(update={"max_tokens": 0, "min_tokens": 0})

    @cached_property
    def callable_tools(self) -> dict[str, dict[str, Any]]:
        """The schema of each that the reply may call."""
        schemas = {tool.function.name: tool.function.parameters for tool in self.tools}
        if isinstance(self.tool_choice, NamedTool):
            return {name: schemas[name] for name in self.tool_choice.names}
        return {} if self.tool_choice == "none" else schemas

    @property
    def enforces_calls(self) -> bool:
        """Whether a grammar forces the calls' format."""
        return bool(self.callable_tools and (self.tool_choice != "auto" or self.structured_outputs))

    @model_validator(mode="after")
    def _apply_tool_choice(self) -> Self:
        check_tools(self.tools, self.tool_choice)
        if isinstance(self.tool_choice, NamedTool) and (allowed := self.tool_choice.allowed_tools):
            names = set(self.tool_choice.names)
            self.tools, self.tool_choice = [tool for tool in self.tools if tool.function.name in names], allowed.mode
        if not self.enforces_calls:
            return self
        answer, asked = None, self.structured_outputs
        if asked and self.tool_choice == "auto":
            answer = {"type": "object"} if asked.json_object else asked.json_schema
            if answer is None:
                raise FieldError("structured_outputs", "beside tools, it must be JSON. Or set tool_choice to 'none'.")
        check_grammar_size("tools", self.callable_tools)
        allows_several = self.parallel_tool_calls and not isinstance(self.tool_choice, NamedTool)
        self._answer_schema = answer
        self._enforce(calls_grammar(self.callable_tools, allows_several, answer))
        return self

    def _enforce(self, grammar: str) -> None:
        asked = self.structured_outputs
        spacing = {"disable_any_whitespace": True} if asked and asked.disable_any_whitespace else {}
        self.structured_outputs = StructuredOutputs.model_validate({"grammar": grammar, **spacing})

    def for_harmony(self) -> Self:
        """With enforced calls as Harmony messages, in place of the JSON list."""
        if not self.enforces_calls or self._has_harmony_calls:
            return self
        body = self.model_copy()
        body._has_harmony_calls = True
        body._enforce(harmony_calls_grammar(self.callable_tools, self._answer_schema))
        return body


class BatchChatBody(ChatBody):
    messages: ListOf[Conversation] = Field(min_length=1, max_length=MAX_CHOICES)  # type: ignore[assignment]

    @model_validator(mode="after")
    def _check_batch(self) -> Self:
        for name in ("stream", "echo", "prompt_logprobs"):
            if getattr(self, name) is not type(self).model_fields[name].default:
                raise FieldError(name, "is not for a batch. Send each conversation to /v1/chat/completions.")
        if self.n * len(self.messages) > MAX_CHOICES:
            raise FieldError("n", f"with these conversations, it asks for more than {MAX_CHOICES} choices. Lower it.")
        return self

    def chats(self) -> list[ChatBody]:
        return [self.model_copy(update={"messages": each}) for each in self.messages]

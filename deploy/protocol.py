"""The bodies of OpenAI's completion and chat requests."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    StrictInt,
    StrictStr,
    model_validator,
)

from ..engine.config.schema import FieldError, Schema
from ..engine.requests.params import JsonSchema, SamplingParams, StructuredOutputs
from .transfer_params import TransferParams

MAX_CHOICES = 1024


class StreamOptions(Schema):
    UNBUILT: ClassVar = {"include_obfuscation": (False,)}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Schema):
    json_schema: JsonSchema = Field(alias="schema")
    # These are for the model's eyes at OpenAI. Here a schema is always strict, and the prompt alone describes it.
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise FieldError("json_schema", "goes with the type 'json_schema', which needs it.")
        return self


class GenerationBody(SamplingParams):
    UNBUILT: ClassVar = {
        **SamplingParams.UNBUILT,
        "best_of": (1,),
        "use_beam_search": (False,),
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    echo: bool = False
    response_format: ResponseFormat | None = None
    kv_transfer_params: TransferParams | None = None
    user: str | None = None  # OpenAI's tag for an end user; it has no bearing on a reply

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
        return self

    def name_of(self, field: str) -> str:
        return "response_format" if field == "structured_outputs" and self.response_format else field

    def for_engine(self) -> SamplingParams:
        return self


def _as_batch(prompt: Any) -> Any:
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if is_batch else [prompt]


class CompletionBody(GenerationBody):
    UNBUILT: ClassVar = {**GenerationBody.UNBUILT, "suffix": ()}

    prompt: Annotated[list[StrictStr | list[StrictInt]], Field(max_length=MAX_CHOICES), BeforeValidator(_as_batch)]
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


def _join_text_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise ValueError('only parts like {"type": "text", "text": "..."} are supported.')
    return "\n".join(part["text"] for part in content)


class ChatMessage(BaseModel):
    # Other keys, such as `name`, are the chat template's business.
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_join_text_parts)] = None

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if (self.model_extra or {}).get("tool_calls"):
            raise FieldError("tool_calls", "not supported yet. Remove it.")
        if self.content is None and self.role != "assistant":
            raise FieldError("content", "is required.")
        return self

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        return {**self.model_dump(exclude_none=True), "role": role, "content": self.content or ""}


class ChatBody(GenerationBody):
    UNBUILT: ClassVar = {
        **GenerationBody.UNBUILT,
        "tools": ([],),
        "tool_choice": ("none",),
        "parallel_tool_calls": (True, False),
        "store": (False,),
        "prediction": (),
        "reasoning_effort": (),
    }

    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: PositiveInt | None = None
    top_logprobs: NonNegativeInt = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] | None = None

    @classmethod
    def respell(cls, given: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(given.get("logprobs"), bool | None):
            raise FieldError("logprobs", "must be true or false. Give the count in top_logprobs.")
        return super().respell(given)

    def name_of(self, field: str) -> str:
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

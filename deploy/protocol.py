"""The bodies of OpenAI's completion and chat requests."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, StrictInt, StrictStr, model_validator

from ..engine.config.schema import FieldError, Schema
from ..engine.request import SamplingParams

MAX_PROMPTS = 1024


class StreamOptions(Schema):
    UNBUILT: ClassVar = {"include_obfuscation": (False,)}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(SamplingParams):
    UNBUILT: ClassVar = {
        **SamplingParams.UNBUILT,
        "echo": (False,),
        "best_of": (1,),
        "use_beam_search": (False,),
        "response_format": ({"type": "text"},),
        "kv_transfer_params": (),
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    user: str | None = None  # OpenAI's tag for an end user; it has no bearing on a reply

    @model_validator(mode="after")
    def _check_stream_options(self) -> Self:
        if self.stream_options and not self.stream:
            raise FieldError("stream_options", "needs `stream: true`.")
        return self


def _as_batch(prompt: Any) -> Any:
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if is_batch else [prompt]


class CompletionBody(GenerationBody):
    UNBUILT: ClassVar = {**GenerationBody.UNBUILT, "suffix": ()}

    prompt: Annotated[list[StrictStr | list[StrictInt]], Field(max_length=MAX_PROMPTS), BeforeValidator(_as_batch)]
    add_special_tokens: bool = True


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
        "top_logprobs": (0,),
        "tools": ([],),
        "tool_choice": ("none",),
        "parallel_tool_calls": (True, False),
        "store": (False,),
        "prediction": (),
        "reasoning_effort": (),
    }

    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: PositiveInt | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.add_generation_prompt and self.continue_final_message:
            raise FieldError("continue_final_message", "cannot be combined with add_generation_prompt.")
        if self.add_generation_prompt is None:
            self.add_generation_prompt = not self.continue_final_message
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self

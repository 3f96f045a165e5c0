"""The bodies of the derender routes, and the generate replies that they hold."""

from typing import Annotated, Any, Literal, Self
from uuid import uuid4

from pydantic import BaseModel, Field, NonNegativeInt, model_validator

from ....engine.config.validation.schema import FieldError, ListOf
from ....engine.requests.params import ShortText
from ....engine.requests.unknown_fields import RequestSchema
from ..openai.protocol import MAX_CHOICES, ChatBody, CompletionBody, Label
from .body import TokenIds

_MAX_CHOICES = 128  # of one prompt


class Candidate(BaseModel):
    token_id: NonNegativeInt
    logprob: float = Field(allow_inf_nan=False)
    rank: int | None = None


class Position(Candidate):
    top_logprobs: ListOf[Candidate] = Field(default=[])


class TokenLogprobs(BaseModel):
    content: ListOf[Position] | None = None


class PromptLogprob(BaseModel):
    logprob: float = Field(allow_inf_nan=False)
    rank: int | None = None
    decoded_token: str | None = None


class Choice(BaseModel):
    index: int = Field(default=0, ge=0, lt=_MAX_CHOICES)
    token_ids: TokenIds | None = None
    finish_reason: Literal["stop", "length", "abort"] | None = None
    stop_reason: NonNegativeInt | ShortText | None = None
    logprobs: TokenLogprobs | None = None
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        positions = self.logprobs and self.logprobs.content
        if positions and [each.token_id for each in positions] != self.token_ids:
            raise FieldError("logprobs", "must have one entry for each of token_ids, in their order.")
        return self


class Usage(BaseModel, extra="allow"):
    prompt_tokens: NonNegativeInt = 0
    completion_tokens: NonNegativeInt = 0


class Generated(BaseModel):
    """A generate reply, or one chunk of its stream. Its other fields are of no use here."""

    request_id: Label = Field(default_factory=lambda: uuid4().hex)
    output_mode: Literal["tokens"] = "tokens"
    choices: ListOf[Choice] = Field(max_length=_MAX_CHOICES)
    usage: Usage | None = None
    prompt_token_ids: TokenIds | None = None
    prompt_logprobs: ListOf[dict[NonNegativeInt, PromptLogprob] | None] | None = None
    kv_transfer_params: dict[str, Any] | None = None
    metrics: dict[str, Any] | None = None


class ChoiceState(BaseModel):
    """The chunks that a choice has had."""

    index: int = Field(ge=0, lt=_MAX_CHOICES)
    token_ids: TokenIds = Field(default=[])
    chunk_lens: ListOf[NonNegativeInt] = Field(default=[])

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if sum(self.chunk_lens) != len(self.token_ids):
            raise FieldError("chunk_lens", "does not match token_ids. Send the state back as it came.")
        return self


class StreamState(BaseModel, extra="forbid"):
    """With this any ingress can go on with a stream. Clients only send it back."""

    id: Label = Field(default_factory=lambda: uuid4().hex)
    choices: ListOf[ChoiceState] = Field(default=[], max_length=_MAX_CHOICES)


class _DerenderBody(RequestSchema):
    model: str | None = None
    stream: bool = False
    generate_chunk: Generated | None = None
    stream_state: StreamState | None = None

    def _check_source(self, whole: str) -> None:
        wanted, other = ("generate_chunk", whole) if self.stream else (whole, "generate_chunk")
        if getattr(self, wanted) is None:
            raise FieldError(wanted, f"is required {'with' if self.stream else 'without'} `stream: true`.")
        if getattr(self, other) is not None:
            raise FieldError(other, f"cannot be combined with {wanted}.")


class ChatDerenderBody(_DerenderBody):
    generate_response: Generated | None = None
    prompt_tokens: NonNegativeInt | None = None
    prompt_token_ids: TokenIds | None = None
    chat_request: ChatBody | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_source("generate_response")
        return self


class CompletionDerenderBody(_DerenderBody):
    """In a stream, the prompt's count and ids are those of one prompt, and not lists of them."""

    generate_responses: Annotated[ListOf[Generated], Field(min_length=1, max_length=MAX_CHOICES)] | None = None
    prompt_tokens: NonNegativeInt | ListOf[NonNegativeInt] | None = None
    prompt_token_ids: TokenIds | ListOf[TokenIds | None] | None = None
    completion_request: CompletionBody | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_source("generate_responses")
        count, ids = self.prompt_tokens, self.prompt_token_ids
        is_list = {
            "prompt_tokens": isinstance(count, list),
            "prompt_token_ids": bool(ids and not isinstance(ids[0], int)),
        }
        for name, is_for_each in is_list.items():
            if (given := getattr(self, name)) is None:
                continue
            if self.stream and is_for_each:
                raise FieldError(name, "in a stream, it is that of one prompt.")
            if self.generate_responses and not (is_for_each and len(given) == len(self.generate_responses)):
                raise FieldError(name, "must be a list, with one entry for each of generate_responses.")
        return self

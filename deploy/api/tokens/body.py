"""The body of /inference/v1/generate."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, StrictInt, WrapValidator, model_validator

from ....engine.config.validation.schema import FieldError, ListOf
from ....engine.requests.params import SamplingParams
from ....engine.requests.unknown_fields import RequestSchema
from ..chat.translated import ChatSource
from ..openai import foreign_fields
from ..openai.protocol import ChatBody, Label, StreamOptions, as_token_ids, check_grammar_size
from ..openai.transfer_params import TransferParams, is_prefill_leg, without

OutputMode = Literal["tokens", "text", "derender"]
TokenIds = Annotated[ListOf[StrictInt], WrapValidator(as_token_ids)]

# Replies are shaped by a chat request, and that needs a message. This one is never rendered.
NO_MESSAGES = [{"role": "user", "content": ""}]


class TokenSamplingParams(SamplingParams):
    UNSUPPORTED: ClassVar = {
        **foreign_fields.UNSUPPORTED,
        "skip_reading_prefix_cache": (False,),
        **dict.fromkeys(("prompt_logprob_token_ids", "prompt_logprob_start", "trace_decode_token_ids"), ()),
    }
    # vLLM's clients send its whole class, with what only its engine reads.
    IGNORED: ClassVar = foreign_fields.IGNORED | {
        *("output_kind", "output_text_buffer_length", "skip_clone", "flat_logprobs", "extra_args"),
        "routed_experts_prompt_start",
    }

    detokenize: bool = True

    @model_validator(mode="after")
    def _check_grammar(self) -> Self:
        if form := self.structured_outputs:
            check_grammar_size("structured_outputs", form.json_schema, form.regex, form.choice, form.grammar)
        return self


class ParseContext(RequestSchema):
    """What the parsers need of a chat request. These are checked as that request's."""

    UNSUPPORTED: ClassVar = {"return_tokens_as_token_ids": (False,)}
    IGNORED: ClassVar = frozenset({"chat_template_kwargs", "history_tool_call_cnt"})

    tools: list[Any] = Field([])
    tool_choice: Any = "none"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True


class GenerateBody(ChatSource):
    UNSUPPORTED: ClassVar = {
        **dict.fromkeys(("features", "content_parts", "encode_media_fragment"), ()),
        "return_prompt_features": (False,),
    }
    IGNORED: ClassVar = foreign_fields.IGNORED | {"token_offsets", "reasoning_parser_kwargs"}

    token_ids: TokenIds
    sampling_params: TokenSamplingParams
    request_id: Label | None = None
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: Label | None = None
    priority: int | None = Field(None, ge=-(2**63), lt=2**63)
    kv_transfer_params: TransferParams | None = None
    return_token_ids: bool = False
    reasoning_ended: bool | None = None
    parse_context: ParseContext | None = None
    output_mode: OutputMode = "tokens"

    @classmethod
    def normalize(cls, given: dict[str, Any]) -> dict[str, Any]:
        # As for a chat.
        if is_prefill_leg(given) and isinstance(params := given.get("sampling_params"), dict):
            given = given | {"sampling_params": without(params, "min_tokens")}
        return super().normalize(given)

    @model_validator(mode="after")
    def _check_mode(self) -> Self:
        if self.output_mode != "tokens" and not self.sampling_params.detokenize:
            raise FieldError("output_mode", "gives text, and sampling_params.detokenize is false. Remove one.")
        return self

    def as_chat(self) -> ChatBody:
        """A field stays unset unless the client set it, so that the model's own defaults apply."""
        context = dict(self.parse_context) if self.parse_context and self.output_mode == "derender" else {}
        params = self.sampling_params
        sampling = {name: getattr(params, name) for name in params.model_fields_set - {"detokenize"}}
        own = {name: getattr(self, name) for name in self.model_fields_set & ChatBody.model_fields.keys()}
        return self._chat_body({"messages": NO_MESSAGES, **context}).model_copy(update=sampling | own)

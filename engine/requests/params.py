"""The sampling fields, with the checks that need no model."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from ...kernels.sampling.limits import MAX_BAD_SEQUENCES, MAX_BIASES, MAX_LOGPROB_IDS
from ..config.validation.ranges import MinP, Penalty, RepetitionPenalty, Temperature, TopK, TopP
from ..config.validation.schema import FieldError, FromJson, ListOf
from .json_budget import WithinBudget
from .unknown_fields import RequestSchema

DEFAULT_COMPLETION_TOKENS = 16
MAX_GRAMMAR_CHARACTERS = 2**20
MAX_LISTED_IDS = 2**20


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def small_mapping(max_keys: int, max_key_characters: int) -> BeforeValidator:
    """pydantic would check a mapping's size only after all its entries, and copy a long key into each error."""

    def check(given: Any) -> Any:
        if isinstance(given, dict):
            if len(given) > max_keys:
                raise ValueError(f"has {len(given)} keys, and may have at most {max_keys}.")
            if any(isinstance(key, str) and len(key) > max_key_characters for key in given):
                raise ValueError(f"a key may have at most {max_key_characters} characters.")
        return given

    return BeforeValidator(check)


ShortText = Annotated[str, Field(min_length=1, max_length=1024)]
JsonSchema = Annotated[dict[str, Any], FromJson, WithinBudget]
Bias = Annotated[float, Field(ge=-100, le=100)]
Biases = Annotated[dict[int, Bias], Field(max_length=MAX_BIASES), small_mapping(MAX_BIASES, 64)]


class Speculation(RequestSchema):
    max_draft_tokens: NonNegativeInt | None = None


class _PredictedPart(RequestSchema):
    IGNORED: ClassVar = frozenset({"prompt_cache_breakpoint"})

    type: Literal["text"]
    text: str


class Prediction(RequestSchema):
    type: Literal["content"] = "content"
    content: str | ListOf[_PredictedPart]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class StructuredOutputs(RequestSchema):
    UNSUPPORTED: ClassVar = {
        "disable_additional_properties": (False,),
        **dict.fromkeys(("structural_tag", "whitespace_pattern"), ()),
    }

    json_schema: JsonSchema | None = Field(None, alias="json")  # pydantic's models have a method of that name
    regex: str | None = None
    choice: ListOf[str] | None = Field(None, min_length=1)
    grammar: str | None = None
    json_object: Literal[True] | None = None
    disable_any_whitespace: bool = False

    @classmethod
    def normalize(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in given.items() if (key, value) != ("json_object", False)}

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if len(self.model_fields_set - {"disable_any_whitespace"}) != 1:
            raise ValueError("give exactly one of json, regex, choice, grammar and json_object.")
        return self


class SamplingParams(RequestSchema):
    """How to generate. The HTTP routes take the same fields."""

    REPLACED: ClassVar = {
        **dict.fromkeys(("guided_json", "json_schema"), 'structured_outputs: {"json": ...}'),
        **dict.fromkeys(("guided_regex", "regex"), 'structured_outputs: {"regex": ...}'),
        **dict.fromkeys(("guided_grammar", "ebnf", "grammar"), 'structured_outputs: {"grammar": ...}'),
        "guided_choice": 'structured_outputs: {"choice": ...}',
        **dict.fromkeys(("guided_decoding", "guided_decoding_backend"), "structured_outputs"),
        **dict.fromkeys(("guided_whitespace_pattern", "structural_tag"), "structured_outputs"),
    }

    n: int = Field(default=1, ge=1, le=128)
    max_tokens: PositiveInt | None = None
    min_tokens: NonNegativeInt = 0
    temperature: Temperature = 1.0
    top_k: TopK = 0
    top_p: TopP = 1.0
    min_p: MinP = 0.0
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    repetition_penalty: RepetitionPenalty = 1.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    logit_bias: Biases = Field(default={})
    allowed_token_ids: ListOf[NonNegativeInt] | None = Field(default=None, min_length=1, max_length=MAX_LISTED_IDS)
    bad_words: ListOf[ShortText] = Field(default=[], max_length=MAX_BAD_SEQUENCES // 2)
    thinking_token_budget: int = Field(default=-1, ge=-1)
    structured_outputs: StructuredOutputs | None = None
    logprobs: NonNegativeInt | None = None
    logprob_token_ids: ListOf[NonNegativeInt] = Field(default=[], max_length=MAX_LOGPROB_IDS)
    prompt_logprobs: NonNegativeInt | None = None
    stop: Annotated[ListOf[ShortText], BeforeValidator(_as_list)] = Field(default=[], max_length=64)
    stop_token_ids: ListOf[NonNegativeInt] = Field(default=[], max_length=1024)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_salt: str = Field(default="", max_length=1024)
    speculation: Speculation = Speculation()
    prediction: Prediction | None = None
    priority: int = Field(default=0, ge=-(2**63), lt=2**63)
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)

    @classmethod
    def normalize(cls, given: dict[str, Any]) -> dict[str, Any]:
        # As a number, false would be 0, which asks for the token's own logprob.
        return {key: value for key, value in given.items() if not (key in _COUNTS and value is False)}

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.truncate_prompt_tokens == 0:
            raise FieldError("truncate_prompt_tokens", "would leave no prompt. Give a count, or -1 for all that fit.")
        self.check_min_tokens()
        return self

    def check_min_tokens(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise FieldError("min_tokens", f"exceeds max_tokens, {self.max_tokens}. Lower it.")

    def name_of(self, field: str) -> str:
        """What the client called a field, for an error."""
        return field


_COUNTS = ("logprobs", "prompt_logprobs")

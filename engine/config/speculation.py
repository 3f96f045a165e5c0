"""The schema of `speculative_config`."""

from pathlib import PurePosixPath
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from .plugins import installed_plugins
from .training import TRAINED_METHODS, TrainingOptions
from .validation.paths import NameOrPath
from .validation.schema import FieldError, OptionSchema

MAX_SPECULATIVE_TOKENS = 64
_LOOKUP_KEYS = {"ngram": "prompt_lookup_", "suffix": "suffix_decoding_"}
BLOCK_METHODS = ("dflash", "dspark")
BUILT_IN_METHODS = ("auto", *_LOOKUP_KEYS, "draft_model", "mtp", "eagle", "eagle3", *BLOCK_METHODS)
_DEFAULT_LOOKUP = 5
DEFAULT_SUFFIX = 24
UNUSED_HEAD = 'The checkpoint has an MTP head, but speculation is off. Set speculative_config to {"method": "auto"}.'


class SpeculativeOptions(OptionSchema):
    UNSUPPORTED: ClassVar = {
        "draft_decode_context_parallel_size": (1,),
        "parallel_drafting": (False,),
        "quantization": (),
    }

    method: str = ""
    model: NameOrPath | None = None
    revision: str | None = None
    subfolder: str | None = None
    num_speculative_tokens: int | None = Field(default=None, ge=1, le=MAX_SPECULATIVE_TOKENS)
    num_speculative_tokens_per_batch_size: list[tuple[PositiveInt, PositiveInt, NonNegativeInt]] | None = None
    enable_adaptive_verification: bool = True
    max_model_len: PositiveInt | None = None
    lookup: Literal["ngram", "suffix"] | None = None
    prompt_lookup_min: PositiveInt | None = None
    prompt_lookup_max: PositiveInt | None = None
    suffix_decoding_max_tree_depth: int = Field(default=DEFAULT_SUFFIX, ge=1, le=256)
    suffix_decoding_max_cached_requests: NonNegativeInt = 10_000
    suffix_decoding_max_spec_factor: PositiveFloat = 1.0
    suffix_decoding_min_token_prob: float = Field(default=0.1, ge=0, le=1)
    rejection_sample_method: Literal["coupled", "standard", "synthetic"] = "coupled"
    draft_sample_method: Literal["greedy", "probabilistic"] | None = None
    draft_temperature_scale: float = Field(default=1.0, ge=0.01, le=100)
    dspark_draft_topk: PositiveInt | None = None
    draft_lm_head_quantization: Literal["fp8", "nvfp4"] | None = None
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    synthetic_acceptance_length: float | None = None
    synthetic_acceptance_rates: list[Annotated[float, Field(ge=0, le=1)]] | None = None
    online_training: TrainingOptions | None = None

    @classmethod
    def normalize(cls, given: dict[str, Any]) -> dict[str, Any]:
        given = super().normalize(given)
        if given.get("method") == "suffix" and given.get("num_speculative_tokens") is None:
            given["num_speculative_tokens"] = DEFAULT_SUFFIX
        if given.get("online_training") is not None and not any(map(given.get, ("method", "model", "subfolder"))):
            given["method"] = TRAINED_METHODS[0]
        if given.get("kv_cache_dtype") == "fp8_e4m3":
            given["kv_cache_dtype"] = "fp8"
        return given

    @field_validator("subfolder")
    @classmethod
    def _inside_the_model(cls, subfolder: str) -> str:
        if (path := PurePosixPath(subfolder)).is_absolute() or ".." in path.parts or not path.parts:
            raise ValueError("must be a folder inside the model's, such as 'dspark'.")
        return str(path)

    @field_validator("method")
    @classmethod
    def _known_method(cls, method: str) -> str:
        if not method or method in BUILT_IN_METHODS or method in (plugins := installed_plugins()):
            return method
        if method.endswith("_mtp"):
            return "mtp"
        known = ", ".join(map(repr, [*BUILT_IN_METHODS, *sorted(plugins)]))
        raise ValueError(f"{method!r} is not supported. Use one of: {known}.")

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        if self.model in ("ngram", "[ngram]") and self.method in ("", "ngram"):
            self.method, self.model = "ngram", None
        is_lookup = self.method in _LOOKUP_KEYS
        unused = ("model", "revision", "subfolder", *(("max_model_len", "lookup") if is_lookup else ()))
        for name in unused if is_lookup or self.method == "auto" else ():
            if getattr(self, name) is not None:
                raise FieldError(name, f"method {self.method!r} has no use for it. Remove it.")
        if is_lookup and self.draft_sample_method == "probabilistic":
            raise FieldError("draft_sample_method", f"method {self.method!r} draws nothing. Remove it.")
        needs_model = self.method in ("", "draft_model", "eagle", "eagle3", *BLOCK_METHODS) and not self.online_training
        if needs_model and not (self.model or self.subfolder):
            raise FieldError("model", "name a draft model or head, or set method to 'auto', 'ngram' or 'mtp'.")
        if self.num_speculative_tokens is None and self.method not in ("", "auto", *BLOCK_METHODS):
            raise FieldError("num_speculative_tokens", f"method {self.method!r} needs it. Set it to the most drafts.")
        if self.dspark_draft_topk and self.method not in ("", "dspark"):
            raise FieldError("dspark_draft_topk", "has no use unless method is 'dspark'. Remove it.")
        if self.model is None and self.revision is not None:
            raise FieldError("revision", "belongs to a drafter's `model`. Remove it.")
        return self

    @model_validator(mode="after")
    def _check_training(self) -> Self:
        if self.online_training and self.method not in ("", *TRAINED_METHODS):
            raise FieldError("online_training", f"trains 'dspark' and 'eagle3', not {self.method!r}. Remove one.")
        if self.online_training and self.uses_ratio_rule:
            raise FieldError(
                "online_training", "under the ratio rule, each new head would change a seed's text. Remove one."
            )
        return self

    @property
    def default_lookup(self) -> str | None:
        """A head in training may not pay yet. At a fixed depth, every step would wait for its lookup."""
        return (
            "suffix" if self.method == "auto" or (self.online_training and self.enable_adaptive_verification) else None
        )

    @model_validator(mode="after")
    def _check_lookup(self) -> Self:
        in_use = (self.method, self.lookup or self.default_lookup)
        for lookup, prefix in _LOOKUP_KEYS.items():
            for name, field in type(self).model_fields.items() if lookup not in in_use else ():
                if name.startswith(prefix) and getattr(self, name) != field.default:
                    raise FieldError(name, f"has no use unless method or lookup is {lookup!r}. Remove it.")
        if self.lookup_range[0] > self.lookup_range[1]:
            raise FieldError("prompt_lookup_min", "exceeds prompt_lookup_max. Lower it.")
        if self.lookup and self.uses_ratio_rule:
            raise FieldError("lookup", "the ratio rule needs every draft's logits, and a lookup has none. Remove one.")
        return self

    @model_validator(mode="after")
    def _check_batch_sizes(self) -> Self:
        name, rows = "num_speculative_tokens_per_batch_size", self.num_speculative_tokens_per_batch_size
        if rows is None:
            return self
        rows.sort()
        if not rows or rows[0][0] != 1:
            raise FieldError(name, "needs a row [first, last, drafts] whose first batch size is 1.")
        end = 0
        for first, last, depth in rows:
            if not end < first <= last:
                problem = "ends before it starts" if last < first else "overlaps another"
                raise FieldError(name, f"the row {[first, last, depth]} {problem}. Correct it.")
            end = last
        return self

    @property
    def depth(self) -> int:
        """Only once the drafter's files have settled the default."""
        assert self.num_speculative_tokens is not None
        return self.num_speculative_tokens

    def depth_for(self, num_requests: int) -> int:
        """A row of the table applies until the next one starts."""
        rows = self.num_speculative_tokens_per_batch_size or ()
        depths = [depth for first, _, depth in rows if first <= max(1, num_requests)]
        return min([self.depth, *depths[-1:]])

    @model_validator(mode="after")
    def _check_synthetic(self) -> Self:
        length, rates = self.synthetic_acceptance_length, self.synthetic_acceptance_rates
        depth = self.num_speculative_tokens
        if (length is not None) + (rates is not None) != (self.rejection_sample_method == "synthetic"):
            raise FieldError(
                "rejection_sample_method",
                "'synthetic' needs either synthetic_acceptance_length or synthetic_acceptance_rates, "
                "and they need 'synthetic'.",
            )
        if depth is None:
            return self
        if length is not None and not 1 <= length <= depth + 1:
            raise FieldError("synthetic_acceptance_length", f"must be from 1 to {depth + 1}.")
        if rates is not None and (len(rates) != depth or rates != sorted(rates, reverse=True)):
            raise FieldError("synthetic_acceptance_rates", f"must be {depth} rates that never rise.")
        return self

    @property
    def drafts_greedily(self) -> bool:
        by_default = "greedy" if self.rejection_sample_method == "standard" else "probabilistic"
        return (self.draft_sample_method or by_default) == "greedy"

    @property
    def uses_ratio_rule(self) -> bool:
        return self.rejection_sample_method == "standard" and not self.drafts_greedily

    @property
    def lookup_range(self) -> tuple[int, int]:
        shortest = self.prompt_lookup_min or self.prompt_lookup_max or _DEFAULT_LOOKUP
        return shortest, self.prompt_lookup_max or shortest

    @property
    def synthetic_rates(self) -> list[float] | None:
        """For each draft position, the imposed probability that it and all before it are accepted."""
        length = self.synthetic_acceptance_length
        if length is None:
            return self.synthetic_acceptance_rates
        return [min(1.0, max(0.0, length - 1 - position)) for position in range(self.depth)]

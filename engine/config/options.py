"""The one schema behind `outrider serve`, the `args` of a `serve run` YAML, and `LLM`."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from ..layout import Layout, Seat
from .capture import CaptureOptions
from .paths import AbsolutePath, NameOrPath, local_path
from .plugins import installed_plugins
from .ranges import MinP, Penalty, RepetitionPenalty, Temperature, TopK, TopP
from .schema import FieldError, OptionSchema
from .transfer import TransferOptions

MAX_SPECULATIVE_TOKENS = 64
BUILT_IN_METHODS = ("ngram", "draft_model", "mtp", "eagle", "eagle3")
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_DEFAULT_LOOKUP = 5


def parse_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON ({error}). Correct the quoting.") from None


FromJson = BeforeValidator(parse_json)


class SpeculativeOptions(OptionSchema):
    UNBUILT: ClassVar = {
        "enable_adaptive_verification": (False,),
        "num_speculative_tokens_per_batch_size": (),
        "draft_tensor_parallel_size": (1,),
    }

    method: str = ""
    model: NameOrPath | None = None
    revision: str | None = None
    num_speculative_tokens: int = Field(ge=1, le=MAX_SPECULATIVE_TOKENS)
    max_model_len: PositiveInt | None = None
    prompt_lookup_min: PositiveInt | None = None
    prompt_lookup_max: PositiveInt | None = None
    rejection_sample_method: Literal["coupled", "standard", "synthetic"] = "coupled"
    draft_sample_method: Literal["greedy", "probabilistic"] | None = None
    synthetic_acceptance_length: float | None = None
    synthetic_acceptance_rates: list[Annotated[float, Field(ge=0, le=1)]] | None = None

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        if self.model in ("ngram", "[ngram]") and self.method in ("", "ngram"):
            self.method, self.model = "ngram", None
        if self.method not in BUILT_IN_METHODS and self.method and self.method not in (plugins := installed_plugins()):
            if not self.method.endswith("_mtp"):
                known = ", ".join(map(repr, [*BUILT_IN_METHODS, *sorted(plugins)]))
                raise FieldError("method", f"{self.method!r} is not supported. Use one of: {known}.")
            self.method = "mtp"
        is_lookup = self.method == "ngram"
        for name in ("model", "revision", "max_model_len") if is_lookup else ("prompt_lookup_min", "prompt_lookup_max"):
            if getattr(self, name) is not None:
                raise FieldError(name, f"method {self.method or 'draft_model'!r} has no use for it. Remove it.")
        if is_lookup and self.draft_sample_method == "probabilistic":
            raise FieldError("draft_sample_method", "method 'ngram' draws nothing. Remove it.")
        if self.model is None and self.method in ("", "draft_model", "eagle", "eagle3"):
            raise FieldError("model", "name a draft model or head, or set method to 'ngram' or 'mtp'.")
        if self.model is None and self.revision is not None:
            raise FieldError("revision", "belongs to a drafter's `model`. Remove it.")
        if self.lookup_range[0] > self.lookup_range[1]:
            raise FieldError("prompt_lookup_min", "exceeds prompt_lookup_max. Lower it.")
        return self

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
        """For each draft position, the imposed chance that it and all before it are accepted."""
        length = self.synthetic_acceptance_length
        if length is None:
            return self.synthetic_acceptance_rates
        return [min(1.0, max(0.0, length - 1 - position)) for position in range(self.num_speculative_tokens)]


class ReasoningOptions(OptionSchema):
    reasoning_start_str: str | None = Field(default=None, min_length=1)
    reasoning_end_str: str | None = Field(default=None, min_length=1)


class GenerationOptions(OptionSchema):
    """The keys of `generation_config.json` that give sampling defaults."""

    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: TopP | None = None
    min_p: MinP | None = None
    repetition_penalty: RepetitionPenalty | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    skip_special_tokens: bool | None = None
    max_new_tokens: PositiveInt | None = None


class WatchdogOptions(OptionSchema):
    timeout: float = Field(default=30.0, ge=1)
    dump_dir: AbsolutePath | None = None
    max_restarts: NonNegativeInt = 3


class Options(OptionSchema):
    UNBUILT: ClassVar = {
        "pipeline_parallel_size": (1,),
        "enable_auto_tool_choice": (False,),
        "batch_invariant": (False,),
        **dict.fromkeys(("api_key", "chat_template_content_format", "fingerprint_mode"), ()),
        **dict.fromkeys(("quantization", "tool_call_parser"), ()),
    }

    model: NameOrPath = Field(description="a Hugging Face name or a folder")
    served_model_name: list[str] = Field([], description="the names that requests may use (default: MODEL)")
    tokenizer: NameOrPath | None = Field(None, description="a name or folder (default: the model's)")
    revision: str | None = Field(None, description="the model's branch, tag or commit")
    download_dir: NameOrPath | None = Field(None, description="where downloads are cached")
    trust_remote_code: bool = Field(False, description="run a repository's own config and tokenizer code")
    hf_overrides: Annotated[dict[str, Any], FromJson] = Field({}, description="JSON: keys that replace config.json's")
    chat_template: NameOrPath | None = Field(None, description="a Jinja template, or a file that holds one")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto takes a GPU if there is one")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="auto is the checkpoint's on a GPU, float32 on a CPU"
    )
    load_format: Literal["auto", "safetensors", "dummy"] = Field("auto", description="dummy makes random weights")
    tensor_parallel_size: int = Field(1, ge=1, le=64, description="ranks that share each layer, on one host")
    data_parallel_size: int = Field(1, ge=1, le=256, description="groups of those ranks, each with its own requests")
    enable_expert_parallel: bool = Field(False, description="spread the experts over all ranks")
    watchdog_config: Annotated[WatchdogOptions | None, FromJson] = Field(
        None, description="JSON: the hang timeout, the reports' folder and the limit on restarts"
    )
    enable_fault_injection: bool = Field(False, description="serve POST /debug/faults, for tests and drills")
    shutdown_timeout: float = Field(
        30.0, ge=0, le=86400, description="seconds from SIGTERM or an update until the end; open requests may finish"
    )
    seed: int | None = Field(None, description="seeds the seeds of requests that bring none")
    max_model_len: int | None = Field(None, ge=2, description="prompt plus output tokens (default: the model's limit)")
    block_size: PositiveInt = Field(16, description="tokens in a KV block")
    num_gpu_blocks_override: PositiveInt | None = Field(None, description="the KV pool's size in blocks, on any device")
    gpu_memory_utilization: float | None = Field(
        None, gt=0, le=1, description="the share of a GPU to use (0.9); on a CPU, the pool's share of free memory (0.5)"
    )
    max_num_seqs: PositiveInt = Field(256, description="the most requests in a step")
    max_num_batched_tokens: PositiveInt | None = Field(
        None, description="the most rows in a step (8192 on a GPU, 1024 on a CPU)"
    )
    enable_prefix_caching: bool = Field(True, description="reuse the KV blocks of equal prefixes")
    async_scheduling: bool | None = Field(None, description="plan a step ahead of the device (default: on a GPU)")
    enforce_eager: bool = Field(False, description="use no CUDA graphs")
    enable_prompt_tokens_details: bool = Field(False, description="report cached tokens in a reply's usage")
    speculative_config: Annotated[SpeculativeOptions | None, FromJson] = Field(None, description="JSON: the drafter")
    kv_transfer_config: Annotated[TransferOptions | None, FromJson] = Field(
        None, description="JSON: hand prompts' KV caches to other servers, or take theirs"
    )
    save_hidden_states_config: Annotated[CaptureOptions | None, FromJson] = Field(
        None, description="JSON: save the target's hidden states, to train a draft head on"
    )
    generation_config: str = Field("auto", description="where sampling defaults come from: auto, vllm or a folder")
    override_generation_config: Annotated[GenerationOptions | None, FromJson] = Field(
        None, description="JSON: sampling defaults that replace those"
    )
    max_logprobs: int = Field(20, ge=0, le=1024, description="the longest top list that a request may ask for")
    logprobs_mode: Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"] = Field(
        "raw_logprobs", description="what a logprob is"
    )
    reasoning_parser: str | None = Field(None, description="the family whose thinking markers the model uses")
    reasoning_config: Annotated[ReasoningOptions | None, FromJson] = Field(
        None, description="JSON: the thinking markers, or the phrase that a spent budget forces"
    )

    @model_validator(mode="after")
    def _check_capture(self) -> Self:
        if self.save_hidden_states_config and self.kv_transfer_config:
            raise FieldError(
                "save_hidden_states_config",
                "with kv_transfer_config, no replica computes the states of both a prompt and its answer. Remove one.",
            )
        return self

    @property
    def layout(self) -> Layout:
        return Layout(self.tensor_parallel_size, self.data_parallel_size, self.enable_expert_parallel)

    @property
    def seats(self) -> list[Seat]:
        return self.layout.seats(self.speculative_config is not None, self.kv_transfer_config is not None)

    @classmethod
    def respell(cls, given: dict[str, Any]) -> dict[str, Any]:
        given = super().respell(given)
        for name in ("host", "port"):
            if name in given:
                raise FieldError(name, "belongs to the HTTP server. In a YAML file, set it under `http_options`.")
        names = given.get("served_model_name") or str(given.get("model"))
        given["served_model_name"] = [names] if isinstance(names, str) else names
        if isinstance(given.get("dtype"), str):
            given["dtype"] = _DTYPE_ALIASES.get(given["dtype"], given["dtype"])
        if given.get("generation_config") not in ("auto", "vllm", None):
            given["generation_config"] = local_path(given["generation_config"])
        return given


def parse_options(given: dict[str, Any]) -> Options:
    return Options.parse(given)

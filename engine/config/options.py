"""The one schema behind `outrider serve`, the `args` of a `serve run` YAML, and `LLM`."""

from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from .api_keys import EMPTY_KEY, ApiKeys
from .capture import CaptureOptions
from .kv_events import KVEventsOptions
from .parallel import ActorId
from .parallel_options import ParallelOptions
from .speculation import SpeculativeOptions
from .tool_parsers import TOOL_PARSERS
from .training import TrainingOptions
from .transfer import TransferOptions
from .validation.paths import AbsolutePath, NameOrPath, local_path
from .validation.ranges import MinP, Penalty, RepetitionPenalty, Temperature, TopK, TopP
from .validation.schema import FieldError, FromJson, OptionSchema, Schema
from .vllm_names import HINTS, QUANT_METHODS, TUNING, UNSUPPORTED_OPTIONS, VLLM_SWITCHES
from .vllm_options import normalize_vllm_options, with_negations_applied

KVCacheDtype = Literal["auto", "bfloat16", "float16", "fp8", "fp8_e4m3"]
# The `max_model_len` that stands for "auto", as in vLLM.
AUTO_LEN = -1
RAY_LLM_KEYS = ("llm_configs", "model_loading_config", "engine_kwargs")
FROM_RAY_LLM = (
    "this is Ray Serve LLM's format. Give model_source as model, model_id as served_model_name, and the keys of "
    "engine_kwargs beside them. docs/migrating-from-vllm.md shows a whole file."
)
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}


def _checked_length(length: int) -> int:
    if length < 2 and length != AUTO_LEN:
        raise ValueError("must be at least 2, or 'auto' for the longest that fits.")
    return length


def _known_cache_dtype(dtype: Any) -> Any:
    if dtype not in get_args(KVCacheDtype):
        raise ValueError(f"{dtype!r:.40} is not supported. Use one of {', '.join(get_args(KVCacheDtype))}.")
    return "fp8" if dtype == "fp8_e4m3" else dtype


def _known_quantization(name: str) -> str:
    if name not in QUANT_METHODS:
        raise ValueError(f"{name!r:.40} is not supported. Use one of {', '.join(QUANT_METHODS)}.")
    return name


class StructuredOutputsOptions(OptionSchema):
    UNSUPPORTED: ClassVar = {
        **dict.fromkeys(("disable_additional_properties", "enable_in_reasoning"), (False,)),
        "reasoning_parser_plugin": ("",),
    }
    OTHER_NAMES: ClassVar = ("backend", "reasoning_parser")

    disable_any_whitespace: bool = False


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


class Options(ParallelOptions):
    UNSUPPORTED: ClassVar = UNSUPPORTED_OPTIONS
    HINTS: ClassVar = HINTS
    OTHER_NAMES: ClassVar = (*TUNING, *UNSUPPORTED_OPTIONS, "host", "port", "ssl_certfile", "ssl_keyfile")

    model: NameOrPath = Field(description="a Hugging Face name or a folder")
    served_model_name: list[str] = Field([], description="the names that requests may use (default: MODEL)")
    tokenizer: NameOrPath | None = Field(None, description="a name or folder (default: the model's)")
    revision: str | None = Field(None, description="the model's branch, tag or commit")
    tokenizer_revision: str | None = Field(None, description="the tokenizer's (default: the model's, if it is its own)")
    tokenizer_mode: Literal["auto", "hf", "deepseek_v32"] = Field(
        "auto", description="deepseek_v32 writes chats in that model's format, which has no Jinja template"
    )
    download_dir: NameOrPath | None = Field(None, description="where downloads are cached")
    trust_remote_code: bool = Field(False, description="run a repository's own tokenizer code")
    hf_overrides: Annotated[dict[str, Any], FromJson] = Field({}, description="JSON: keys that replace config.json's")
    chat_template: NameOrPath | None = Field(None, description="a Jinja template, or a file that holds one")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto takes a GPU if there is one")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="auto is the checkpoint's on a GPU, float32 on a CPU"
    )
    kv_cache_dtype: Annotated[KVCacheDtype, BeforeValidator(_known_cache_dtype)] = Field(
        "auto", description="fp8 halves the KV cache; a 16-bit type also sets a dtype that is auto"
    )
    quantization: Annotated[str, AfterValidator(_known_quantization)] | None = Field(
        None, description="fp8 quantises a 16-bit checkpoint at start-up; a quantised one is recognised without this"
    )
    load_format: Literal["auto", "safetensors", "dummy"] = Field("auto", description="dummy makes random weights")
    watchdog_config: Annotated[WatchdogOptions | None, FromJson] = Field(
        None, description="JSON: the hang timeout, the reports' folder and the limit on restarts"
    )
    enable_fault_injection: bool = Field(False, description="serve POST /debug/faults, for tests and drills")
    shutdown_timeout: float = Field(
        30.0, ge=0, le=86400, description="seconds from SIGTERM or an update until the end; open requests may finish"
    )
    seed: int | None = Field(None, description="seeds the seeds of requests that bring none")
    max_model_len: Annotated[int, AfterValidator(_checked_length)] | None = Field(
        None, description="prompt plus output tokens; auto or -1 is the longest that fits (default: the model's limit)"
    )
    block_size: PositiveInt = Field(16, description="tokens in a KV block")
    num_gpu_blocks_override: PositiveInt | None = Field(None, description="the KV pool's size in blocks, on any device")
    kv_cache_memory_bytes: PositiveInt | None = Field(
        None, description="the KV pool's size on each device, such as 20G"
    )
    gpu_memory_utilization: float | None = Field(
        None, gt=0, le=1, description="the share of a GPU to use (0.9); on a CPU, the pool's share of free memory (0.5)"
    )
    max_num_seqs: PositiveInt | None = Field(
        None, description="the most requests in a step (256; fewer if a GPU has no room for their recurrent states)"
    )
    scheduling_policy: Literal["fcfs", "priority"] = Field(
        "fcfs", description="who is admitted first, and preempted last: the oldest, or the lowest `priority`"
    )
    max_num_batched_tokens: PositiveInt | None = Field(
        None, description="the most rows in a step (8192 on a GPU, 1024 on a CPU)"
    )
    enable_prefix_caching: bool | None = Field(
        None, description="reuse the KV blocks and recurrent states of equal prefixes (on)"
    )
    async_scheduling: bool | None = Field(None, description="plan a step ahead of the device (default: on a GPU)")
    enforce_eager: bool = Field(False, description="use no CUDA graphs")
    batch_invariant: bool = Field(False, description="the same logits, to the bit, in any batch and with any drafter")
    enable_prompt_tokens_details: bool = Field(False, description="report cached tokens in a reply's usage")
    speculative_config: Annotated[SpeculativeOptions | None, FromJson] = Field(None, description="JSON: the drafter")
    kv_transfer_config: Annotated[TransferOptions | None, FromJson] = Field(
        None, description="JSON: hand prompts' KV caches to other servers, or take theirs"
    )
    kv_events_config: Annotated[KVEventsOptions | None, FromJson] = Field(
        None, description="JSON: publish what the prefix cache holds, for a router such as llm-d's"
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
    structured_outputs_config: Annotated[StructuredOutputsOptions | None, FromJson] = Field(
        None, description="JSON: disable_any_whitespace makes constrained JSON compact"
    )
    reasoning_parser: str | None = Field(None, description="the family whose thinking markers the model uses")
    reasoning_config: Annotated[ReasoningOptions | None, FromJson] = Field(
        None, description="JSON: the thinking markers, or the phrase that a spent budget forces"
    )

    chat_template_content_format: Literal["auto", "string", "openai"] = Field(
        "auto", description="whether the template gets a message's content as text or as a list of parts"
    )
    default_chat_template_kwargs: Annotated[dict[str, Any], FromJson] = Field(
        {}, description="JSON: the template's variables, unless a request sets them"
    )
    allow_control_tokens: bool = Field(
        False,
        description="let user and tool messages hold control tokens, such as <|im_end|>; by default they are text",
    )
    tool_call_parser: str | None = Field(None, description="the family whose way of calling tools the model has")
    enable_auto_tool_choice: bool = Field(False, description="let the model choose whether to call a tool")
    api_key: ApiKeys = Field([], description="the keys that clients may bring (default: VLLM_API_KEY)")
    api_key_tenants: list[str] = Field(
        [], description="a name for each key; keys of one name share responses and caches (default: none share)"
    )
    admin_api_key: ApiKeys = Field([], description="those of several keys that may call /scale_elastic_ep")
    allowed_origins: Annotated[list[str], FromJson] = Field([], description="the web origins that may call (CORS)")
    allowed_methods: Annotated[list[str], FromJson] = Field(["*"], description="the methods that they may use")
    allowed_headers: Annotated[list[str], FromJson] = Field(["*"], description="the headers that they may send")
    allow_credentials: bool = Field(False, description="let those origins send cookies")
    enable_scale_out: bool = Field(False, description="serve the routes that render, generate and derender tokens")
    tokens_only: bool = Field(False, description="the same as enable_scale_out: it only turns those routes on")
    # Serve holds 4,096, and would queue the rest out of sight.
    max_num_queued_reqs: int = Field(4000, ge=1, le=4000, description="an ingress's open sequences; more get a 429")
    max_num_queued_tokens: PositiveInt = Field(
        2**24, description="the prompt tokens of an ingress's sequences that have no output yet; more get a 429"
    )
    fingerprint_mode: Literal["full", "hash", "custom", "none"] = Field(
        "full", description="what a reply's system_fingerprint holds"
    )
    fingerprint_value: str | None = Field(None, description="the fingerprint, under the mode custom")
    per_request_spec_decode_metrics: Literal["none", "summary"] = Field(
        "none", description="summary adds a request's own acceptance figures to its reply"
    )
    log_level: Literal["debug", "info", "warning", "error", "critical"] = Field(
        "info", description="info has a line for each request"
    )
    log_format: Literal["text", "json"] = Field("text", description="json makes each line an object")
    disable_log_stats: bool = Field(False, description="log no status line")

    @model_validator(mode="after")
    def _check_serving(self) -> Self:
        if self.tool_call_parser is not None and self.tool_call_parser not in TOOL_PARSERS:
            raise FieldError(
                "tool_call_parser", f"{self.tool_call_parser!r} is unknown. Use one of {', '.join(TOOL_PARSERS)}."
            )
        if self.enable_auto_tool_choice and not self.tool_call_parser:
            raise FieldError("enable_auto_tool_choice", "needs a tool_call_parser.")
        if (self.fingerprint_mode == "custom") != (self.fingerprint_value is not None):
            raise FieldError("fingerprint_value", "goes with the fingerprint_mode 'custom', which needs it.")
        return self

    @model_validator(mode="after")
    def _check_tenants(self) -> Self:
        if names := self.api_key_tenants:
            if len(names) != len(self.api_key):
                raise FieldError(
                    "api_key_tenants", f"needs one name for each api_key, and there are {len(self.api_key)}."
                )
            if len(set(zip(self.api_key, names, strict=True))) != len(set(self.api_key)):
                raise FieldError("api_key_tenants", "gives one key two names. Keep one.")
        return self

    @model_validator(mode="after")
    def _check_cache(self) -> Self:
        if self.dtype != "auto" and self.kv_cache_dtype not in ("auto", "fp8", self.dtype):
            raise FieldError("kv_cache_dtype", f"must equal dtype, which is {self.dtype!r}. Remove one.")
        if self.kv_cache_memory_bytes and self.num_gpu_blocks_override:
            raise FieldError("kv_cache_memory_bytes", "num_gpu_blocks_override sizes the pool too. Remove one.")
        return self

    @model_validator(mode="after")
    def _check_moving_experts(self) -> Self:
        if self.enable_eplb and self.batch_invariant:
            raise FieldError("enable_eplb", "changes the order of sums, which batch_invariant forbids. Remove one.")
        if set(self.admin_api_key) - set(self.api_key):
            raise FieldError("admin_api_key", "holds a key that api_key lacks. Correct it.")
        if self.admin_api_key and not self.enable_elastic_ep:
            raise FieldError("admin_api_key", "needs enable_elastic_ep.")
        conflicts = {
            "pipeline_parallel_size": self.pipeline_parallel_size > 1,
            "kv_transfer_config": self.kv_transfer_config,
            "save_hidden_states_config": self.save_hidden_states_config,
            "online_training": self.training,
        }
        for name in filter(conflicts.get, conflicts if self.enable_elastic_ep else ()):
            raise FieldError("enable_elastic_ep", f"does not work with {name}. Remove one.")
        return self

    @model_validator(mode="after")
    def _check_capture(self) -> Self:
        if self.save_hidden_states_config and self.kv_transfer_config:
            raise FieldError(
                "save_hidden_states_config",
                "with kv_transfer_config, no replica computes the states of both a prompt and its answer. Remove one.",
            )
        return self

    @model_validator(mode="after")
    def _check_training(self) -> Self:
        name, training = "speculative_config.online_training", self.training
        if training and self.kv_transfer_config:
            raise FieldError(name, "with kv_transfer_config, a prompt's KV would come from another head. Remove one.")
        if training and self.load_format == "dummy" and self.speculative_config and self.speculative_config.model:
            raise FieldError(name, "load_format 'dummy' reads no head to start from. Remove speculative_config.model.")
        if training and len(set(self.api_key)) > 1 and not training.api_keys:
            raise FieldError(
                f"{name}.api_keys", "a head remembers what it learns, and all keys share it. List those to learn from."
            )
        if training and set(training.api_keys) - set(self.api_key):
            raise FieldError(f"{name}.api_keys", "holds a key that api_key lacks. Correct it.")
        return self

    @property
    def training(self) -> TrainingOptions | None:
        return self.speculative_config.online_training if self.speculative_config else None

    @model_validator(mode="after")
    def _check_invariance(self) -> Self:
        if self.batch_invariant and self.speculative_config and self.speculative_config.uses_ratio_rule:
            raise FieldError(
                "batch_invariant",
                "under the ratio rule ('standard', 'probabilistic') a seed's text depends on the drafts. Remove one.",
            )
        return self

    @property
    def tokenizer_source(self) -> tuple[str, str | None]:
        """Its name and revision."""
        return self.tokenizer or self.model, self.tokenizer_revision or (None if self.tokenizer else self.revision)

    @property
    def compact_json(self) -> bool:
        """Whether constrained JSON has no white space between its parts."""
        return bool(self.structured_outputs_config and self.structured_outputs_config.disable_any_whitespace)

    @property
    def actor_ids(self) -> list[ActorId]:
        return self.layout.actor_ids(self.speculative_config is not None, self.kv_transfer_config is not None)

    @classmethod
    def normalize(cls, given: dict[str, Any]) -> dict[str, Any]:
        given = with_negations_applied(super().normalize(given), SWITCHES)
        for name in given:
            if name in ("host", "port", "ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs"):
                raise FieldError(name, "belongs to the HTTP server. In a YAML file, set it under `http_options`.")
            if name in RAY_LLM_KEYS:
                raise FieldError(name, FROM_RAY_LLM)
        names = given.get("served_model_name") or str(given.get("model"))
        given["served_model_name"] = [names] if isinstance(names, str) else names
        # Elsewhere a null means the default, which here would be a server without a key.
        if "api_key" in given and given["api_key"] in (None, []):
            raise FieldError("api_key", EMPTY_KEY)
        for name in ("api_key", "api_key_tenants", "admin_api_key"):
            if isinstance(given.get(name), str):
                given[name] = [given[name]]
        if isinstance(given.get("log_level"), str):
            given["log_level"] = given["log_level"].lower()
        for name in ("dtype", "kv_cache_dtype"):
            if isinstance(given.get(name), str):
                given[name] = _DTYPE_ALIASES.get(given[name], given[name])
        if given.get("generation_config") not in ("auto", "vllm", None):
            given["generation_config"] = local_path(given["generation_config"])
        return normalize_vllm_options(given)


def switches_of(schema: type[Schema]) -> set[str]:
    fields = schema.model_fields.items()
    return {name for name, field in fields if bool in (field.annotation, *get_args(field.annotation))}


# The options that are on or off, and so have a form with "no".
SWITCHES = VLLM_SWITCHES | switches_of(Options)


def parse_options(given: dict[str, Any]) -> Options:
    return Options.parse(given)

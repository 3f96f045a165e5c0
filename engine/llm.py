"""Offline generation, with the server's engine and vLLM's interface."""

import gc
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, Self, TypeVar

import torch
from msgspec.structs import replace
from pydantic import ValidationError

from ..models.errors import StartupError
from .config.options import Options, parse_options
from .config.speculation import UNUSED_HEAD
from .config.validation.schema import Schema, explain
from .offline.engines import start_engine
from .offline.inputs import (
    Conversation,
    Encoded,
    PromptType,
    as_dict,
    as_list,
    chat_batch,
    encode_chat,
    encode_prompt,
    prompt_batch,
)
from .offline.interrupts import deferred_interrupt
from .offline.outputs import RequestOutput, request_output
from .offline.params import SamplingParams
from .offline.progress import Progress, UseTqdm
from .offline.server_options import refuse_server_options
from .offline.snapshot import Metric, read_snapshot
from .requests.errors import GenerationError, RequestError
from .requests.factory import RequestFactory
from .requests.merging import merge_outputs
from .requests.params import DEFAULT_COMPLETION_TOKENS
from .requests.types import Output, Request
from .startup.resolve import resolve
from .text.prompts import PromptEncoder

logger = logging.getLogger(__name__)

T = TypeVar("T")
ParamsForEach = SamplingParams | Sequence[SamplingParams] | None
Priority = int | Sequence[int] | None

_REMEMBERED_TEMPLATES = 4


class _Tokenization(Schema):
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None


class _Batch(NamedTuple):
    param: str  # the argument's name, for error messages
    items: list[Any]
    encode: Callable[[Any], Encoded]
    default_max_tokens: int | None


class LLM:
    """Takes the options of `outrider serve`, in snake case. Use it from one thread at a time."""

    def __init__(self, model: str, **options: Any) -> None:
        parsed = parse_options({"model": model, **_with_vllm_variables(options)})
        refuse_server_options(parsed, "LLM")
        self._config = config = resolve(parsed)
        self._encoder = PromptEncoder(config.pinned_options)
        self._encoder_with = lru_cache(_REMEMBERED_TEMPLATES)(partial(_encoder_with, config.pinned_options))
        # A tokenizer keeps the truncation and padding of its last call, so the caller gets its own.
        self._callers_tokenizer = cache(lambda: PromptEncoder(config.pinned_options).tokenizer)
        self._factory = RequestFactory(config)
        self._engine = start_engine(config)
        if config.has_unused_head:
            logger.info(UNUSED_HEAD)
        self._request_ids = map(str, itertools.count())
        self._failure: str | None = None

    @classmethod
    def from_engine_args(cls, engine_args: Any) -> Self:
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: ParamsForEach = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: None = None,
        priority: Priority = None,
        tokenization_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Completes one prompt, or each of several."""
        _refuse_lora(lora_request)
        tokenization = _tokenization(tokenization_kwargs)
        adds = tokenization.add_special_tokens is not False
        encode = partial(encode_prompt, encoder=self._encoder, add_special_tokens=adds)
        batch = _Batch("prompts", prompt_batch(prompts), encode, DEFAULT_COMPLETION_TOKENS)
        return self._complete(batch, sampling_params, priority, tokenization, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: ParamsForEach = None,
        chat_template_kwargs: dict[str, Any] | UseTqdm | None = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: None = None,
        priority: Priority = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of several. The third argument may also be `use_tqdm`, as in vLLM."""
        _refuse_lora(lora_request)
        if isinstance(chat_template_kwargs, bool) or callable(chat_template_kwargs):
            use_tqdm, chat_template_kwargs = chat_template_kwargs, None
        if add_generation_prompt and continue_final_message:
            raise RequestError("add_generation_prompt does not go with continue_final_message.", "messages")
        tokenization, encoder = _tokenization(tokenization_kwargs), self._encoder
        if chat_template is not None or chat_template_content_format != "auto":
            encoder = self._encoder_with(chat_template, chat_template_content_format)
        encode = partial(
            encode_chat,
            encoder=encoder,
            add_special_tokens=bool(tokenization.add_special_tokens),
            add_generation_prompt=add_generation_prompt is not False and not continue_final_message,
            continue_final_message=continue_final_message,
            template_kwargs=chat_template_kwargs,
            tools=[as_dict(tool) for tool in as_list(tools, "tools")] if tools else None,
        )
        batch = _Batch("conversations", chat_batch(messages), encode, None)
        return self._complete(batch, sampling_params, priority, tokenization, use_tqdm)

    def get_tokenizer(self) -> Any:
        return self._callers_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        """A new object, with the values of the model's generation config."""
        limit = self._config.default_max_tokens
        return SamplingParams(**self._config.sampling_defaults, **({"max_tokens": limit} if limit else {}))

    def metrics(self) -> str:
        """What the server shows at /metrics, in Prometheus's text format."""
        return self._engine.metrics()

    def get_metrics(self) -> list[Metric]:
        return read_snapshot(self.metrics())

    def _complete(
        self, batch: _Batch, params: Any, priority: Priority, tokenization: _Tokenization, use_tqdm: UseTqdm
    ) -> list[RequestOutput]:
        count, prepared = len(batch.items), []
        all_params = _for_each(SamplingParams() if params is None else params, count, "sampling_params")
        # Lists may have been changed in place. Most calls have one object for all prompts.
        checked: dict[int, SamplingParams] = {}
        rows = zip(batch.items, all_params, _for_each(priority, count, "priority"), strict=True)
        for index, (item, given, own_priority) in enumerate(rows):
            try:
                prompt = batch.encode(item)
                if id(given) not in checked:
                    checked[id(given)] = _changed(given, truncate_prompt_tokens=tokenization.truncate_prompt_tokens)
                own = checked[id(given)]
                if prompt.cache_salt is not None or own_priority is not None:
                    own = _changed(own, cache_salt=prompt.cache_salt, priority=own_priority)
                is_unlimited = own.max_tokens is None and "max_tokens" in own.model_fields_set
                default = None if is_unlimited else batch.default_max_tokens
                family = self._factory.make(prompt.token_ids, own, default, prompt.thinking)
                prepared.append((prompt.text, own.detokenize, family))
            except RequestError as error:
                error.args = (f"{batch.param}[{index}]: {error}",)
                raise
        families = [family for _, _, family in prepared]
        with Progress(use_tqdm, families) as progress:
            outputs = self._run([request for family in families for request in family], progress.note)
        results = []
        for text, has_text, family in prepared:
            own_outputs = [outputs[request.request_id] for request in family]
            own_outputs = own_outputs if has_text else [replace(each, text="") for each in own_outputs]
            request_id = next(self._request_ids)
            results.append(request_output(request_id, text, family[0], own_outputs, self._factory.vocabulary))
        return results

    def _run(self, requests: list[Request], on_end: Callable[[Output], None] | None = None) -> dict[str, Output]:
        """Each request's whole output. After Ctrl-C, or an error in `on_end`, the engine is idle and usable."""
        if self._failure:
            raise GenerationError(f"an earlier call ended in the middle of a step, by {self._failure}. Make a new LLM.")
        parts: dict[str, list[Output]] = {request.request_id: [] for request in requests}
        whole: dict[str, Output] = {}
        with deferred_interrupt() as deliver_interrupt:
            try:
                # With several ranks, the schedulers see only the head of this queue.
                for request in sorted(requests, key=lambda each: each.priority):
                    self._engine.submit(request)
                while self._engine.is_busy:
                    deliver_interrupt()
                    for output in self._guarded(self._engine.advance):
                        parts[output.request_id].append(output)
                        if output.finish_reason:
                            whole[output.request_id] = merge_outputs(parts.pop(output.request_id))
                            if on_end:
                                on_end(whole[output.request_id])
            finally:
                if not self._failure:
                    self._guarded(partial(self._settle, parts))
        if parts:
            raise GenerationError("the engine went idle with a request unfinished. Please report this.")
        return whole

    def _settle(self, unfinished_ids: Iterable[str]) -> None:
        for request_id in unfinished_ids:
            self._engine.abort(request_id)
        while self._engine.is_busy:
            self._engine.advance()
        self._engine.flush()

    def _guarded(self, work: Callable[[], T]) -> T:
        try:
            return work()
        except BaseException as error:
            self._failure = repr(error)
            raise


def cleanup_dist_env_and_memory() -> None:
    """After `del llm`: gives the memory that torch keeps for later back to the GPU."""
    gc.collect()
    torch.cuda.empty_cache()


def _with_vllm_variables(options: dict[str, Any]) -> dict[str, Any]:
    """With either variable, a vLLM script asks for the same output in every run."""
    is_invariant = os.environ.get("VLLM_BATCH_INVARIANT") == "1"
    if options.get("seed") is None and (is_invariant or os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING") == "0"):
        options = options | {"seed": 0}
    return options | {"batch_invariant": True} if is_invariant else options


def _encoder_with(options: Options, template: str | None, content_format: str) -> PromptEncoder:
    """The template also decides what counts as a control token, so another needs its own encoder."""
    given = {"chat_template": template or options.chat_template, "chat_template_content_format": content_format}
    if content_format == "auto":
        given["chat_template_content_format"] = options.chat_template_content_format
    try:
        checked = parse_options({"model": options.model, **given})
        return PromptEncoder(options.model_copy(update={name: getattr(checked, name) for name in given}))
    except StartupError as error:
        raise RequestError(str(error), "chat_template") from None


def _refuse_lora(lora_request: Any) -> None:
    if lora_request is not None:
        raise RequestError("lora_request: LoRA is not supported. Merge the adapter into the model.", "lora_request")


def _tokenization(given: Any) -> _Tokenization:
    try:
        return _Tokenization.model_validate(given or {})
    except ValidationError as error:
        raise RequestError(f"tokenization_kwargs: {explain(error)[1]}", "tokenization_kwargs") from None


def _for_each(given: Any, count: int, param: str) -> Sequence[Any]:
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise RequestError(f"{count} prompts came with {len(given)} {param}.", param)
    return given


def _changed(params: Any, **changes: Any) -> SamplingParams:
    if not isinstance(params, SamplingParams):
        raise RequestError(f"its sampling_params are a {type(params).__name__}, not SamplingParams.", "sampling_params")
    try:
        return params.clone(**{name: value for name, value in changes.items() if value is not None})
    except ValidationError as error:
        param, message = explain(error)
        raise RequestError(message, param) from None

"""Offline generation, with the server's roles in one process."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from .config.options import parse_options
from .config.resolve import resolve
from .local import LocalEngine
from .messages import Request
from .request import DEFAULT_COMPLETION_TOKENS, GenerationError, RequestError, RequestFactory, SamplingParams
from .text.prompts import PromptEncoder

Prompt = str | Sequence[int]
Conversation = list[dict[str, Any]]
ParamsForEach = SamplingParams | Sequence[SamplingParams] | None


@dataclass
class CompletionOutput:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: int | str | None = None


@dataclass
class RequestOutput:
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_cached_tokens: int = 0


class LLM:
    """Takes the options of `outrider serve`, in snake case. Use it from one thread at a time."""

    def __init__(self, model: str, **options: Any) -> None:
        config = resolve(parse_options({"model": model, **options}))
        self._encoder = PromptEncoder(config.options)
        self._factory = RequestFactory(config)
        self._engine = LocalEngine(config)
        self._is_broken = False

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: ParamsForEach = None
    ) -> list[RequestOutput]:
        """Completes each prompt, given as text or token ids."""
        batch: Any = [prompts] if isinstance(prompts, str) or (prompts and isinstance(prompts[0], int)) else prompts
        prompt_ids = [self._encoder.encode(prompt) if isinstance(prompt, str) else prompt for prompt in batch]
        return self._complete(prompt_ids, sampling_params, DEFAULT_COMPLETION_TOKENS)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: ParamsForEach = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of several."""
        batch: Any = [messages] if messages and isinstance(messages[0], dict) else messages
        texts = [self._encoder.render_chat(each, template_kwargs=chat_template_kwargs) for each in batch]
        return self._complete([self._encoder.encode(text, False) for text in texts], sampling_params, None)

    def metrics(self) -> str:
        """What the server shows at /metrics, in Prometheus's text format."""
        return self._engine.metrics()

    def _complete(
        self, prompts: Sequence[Sequence[int]], params: ParamsForEach, default_max_tokens: int | None
    ) -> list[RequestOutput]:
        if params is None or isinstance(params, SamplingParams):
            params = [params or SamplingParams()] * len(prompts)
        if len(params) != len(prompts):
            raise RequestError(f"{len(prompts)} prompts came with {len(params)} sampling_params.", "sampling_params")
        return self._run([self._factory.make(*pair, default_max_tokens) for pair in zip(prompts, params, strict=True)])

    def _run(self, requests: list[Request]) -> list[RequestOutput]:
        if self._is_broken:
            raise GenerationError("an earlier call was interrupted in the middle of a step. Make a new LLM.")
        results = {request.request_id: RequestOutput(request.prompt_ids, [CompletionOutput()]) for request in requests}
        self._is_broken = True
        for request in requests:
            self._engine.submit(request)
        while self._engine.is_busy:
            for output in self._engine.advance():
                result = results[output.request_id]
                result.num_cached_tokens = output.num_cached_tokens
                completion = result.outputs[0]
                completion.text += output.text
                completion.token_ids += output.token_ids
                completion.finish_reason, completion.stop_reason = output.finish_reason, output.stop_reason
        if any(result.outputs[0].finish_reason is None for result in results.values()):
            raise GenerationError("the engine went idle with a request unfinished. Please report this.")
        self._is_broken = False
        return list(results.values())

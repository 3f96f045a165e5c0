"""Offline generation, with the server's roles in one process."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .config.options import parse_options
from .config.resolve import resolve
from .local import LocalEngine, refuse_server_options
from .messages import Output, Request, merge_outputs
from .requests.errors import GenerationError, RequestError
from .requests.factory import RequestFactory
from .requests.params import DEFAULT_COMPLETION_TOKENS, SamplingParams
from .text.logprobs import Logprob, tabulate, tabulate_prompt
from .text.prompt_thinking import ThinkingHint
from .text.prompts import PromptEncoder

Prompt = str | Sequence[int]
Conversation = list[dict[str, Any]]
ParamsForEach = SamplingParams | Sequence[SamplingParams] | None


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None
    stop_reason: int | str | None
    logprobs: list[dict[int, Logprob]] | None


@dataclass
class RequestOutput:
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    prompt_logprobs: list[dict[int, Logprob] | None] | None


class LLM:
    """Takes the options of `outrider serve`, in snake case. Use it from one thread at a time."""

    def __init__(self, model: str, **options: Any) -> None:
        parsed = parse_options({"model": model, **options})
        refuse_server_options(parsed, "LLM")
        config = resolve(parsed)
        self._encoder = PromptEncoder(config.pinned_options)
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
        prompts = [self._encoder.chat_prompt(each, template_kwargs=chat_template_kwargs) for each in batch]
        prompt_ids = [self._encoder.encode_prompt(prompt) for prompt in prompts]
        return self._complete(prompt_ids, sampling_params, None, [prompt.thinking for prompt in prompts])

    def metrics(self) -> str:
        """What the server shows at /metrics, in Prometheus's text format."""
        return self._engine.metrics()

    def _complete(
        self,
        prompts: Sequence[Sequence[int]],
        params: ParamsForEach,
        default_max_tokens: int | None,
        hints: Sequence[ThinkingHint] = (),
    ) -> list[RequestOutput]:
        if params is None or isinstance(params, SamplingParams):
            params = [params or SamplingParams()] * len(prompts)
        if len(params) != len(prompts):
            raise RequestError(f"{len(prompts)} prompts came with {len(params)} sampling_params.", "sampling_params")
        asked = zip(prompts, params, hints or [ThinkingHint.RAW] * len(prompts), strict=True)
        families = [self._factory.make(prompt, each, default_max_tokens, hint) for prompt, each, hint in asked]
        outputs = self._run([request for family in families for request in family])
        return [self._result(family, [outputs[request.request_id] for request in family]) for family in families]

    def _run(self, requests: list[Request]) -> dict[str, Output]:
        if self._is_broken:
            raise GenerationError("an earlier call was interrupted in the middle of a step. Make a new LLM.")
        parts: dict[str, list[Output]] = {request.request_id: [] for request in requests}
        self._is_broken = True
        for request in requests:
            self._engine.submit(request)
        while self._engine.is_busy:
            for output in self._engine.advance():
                parts[output.request_id].append(output)
        if not all(outputs and outputs[-1].finish_reason for outputs in parts.values()):
            raise GenerationError("the engine went idle with a request unfinished. Please report this.")
        self._engine.flush()
        self._is_broken = False
        return {request_id: merge_outputs(outputs) for request_id, outputs in parts.items()}

    def _result(self, family: list[Request], outputs: list[Output]) -> RequestOutput:
        request, vocabulary = family[0], self._factory.vocabulary
        completions = []
        for index, output in enumerate(outputs):
            logprobs = None
            if request.scoring.num_top >= 0:
                pairs = zip(output.token_ids, output.scores, strict=True)
                logprobs = [tabulate(*pair, not request.scoring.token_ids, vocabulary) for pair in pairs]
            reasons = (output.finish_reason, output.stop_reason)
            completions.append(CompletionOutput(index, output.text, output.token_ids, *reasons, logprobs))
        prompt_logprobs = None
        if request.scoring.num_prompt_top >= 0:
            prompt_logprobs = tabulate_prompt(request.prompt_ids, outputs[0].prompt_scores, vocabulary)
        return RequestOutput(request.prompt_ids, completions, outputs[0].num_cached_tokens, prompt_logprobs)

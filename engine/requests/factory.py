"""From a prompt and its fields to the engine's requests, with the checks that need the model."""

import math
import random
import time
import uuid
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from ...kernels.sampling.limits import MAX_BAD_WORD_TOKENS
from ..config.engine_config import EngineConfig
from ..text.harmony.grammar import has_headers
from ..text.prompt_thinking import PromptThinking, ThinkingHint
from ..text.vocabulary import Vocabulary
from .errors import ContextOverflow, RequestError
from .grammars import GrammarChecker, grammar_source
from .params import SamplingParams
from .types import Capture, Grammar, LogitsProcessing, LogprobsRequest, Request, Sampling, StopRules

_MIN_TEMPERATURE = 0.01
# A reply gives its seed, and JavaScript would round a longer one.
_SEED_BITS = 52
# Bounds the work on a prediction, at about twice what a reply could use.
_PREDICTED_CHARS_PER_TOKEN = 8
_REMEMBERED_GRAMMARS = 256


def conforms(given: object, kind: Any) -> bool:
    """Checks a long list several times faster than a loop in Python."""
    try:
        msgspec.convert(given, kind)
    except msgspec.ValidationError:
        return False
    return True


class RequestFactory:
    def __init__(self, config: EngineConfig, checks_grammars: bool = True) -> None:
        """A server checks grammars itself, in a pool."""
        self.vocabulary = Vocabulary(config)
        self.thinking = PromptThinking(config.options, self.vocabulary.tokenizer, config.eos_token_ids)
        checker = GrammarChecker(config, self.vocabulary.for_grammars)
        self._compile_grammar = lru_cache(_REMEMBERED_GRAMMARS)(checker.compile) if checks_grammars else None
        self._config = config
        self._vocab_size = config.target.spec.vocab_size
        self._token_ids = list[Annotated[int, msgspec.Meta(ge=0, lt=self._vocab_size)]]
        self._seeds = random.Random(config.options.seed)
        # Separate from the seeds' generator, so that capture changes no output.
        self._capture_chance = random.Random(None if config.options.seed is None else f"capture {config.options.seed}")

    def make(
        self,
        prompt_ids: Sequence[int],
        params: SamplingParams,
        default_max_tokens: int | None,
        hint: ThinkingHint = ThinkingHint.RAW,
    ) -> list[Request]:
        """One request for each of `n`. The output ends at the context limit, if that comes before `max_tokens`."""
        config = self._config
        unset = {name: value for name, value in config.sampling_defaults.items() if name not in params.model_fields_set}
        params, prompt_ids = params.model_copy(update=unset), self._truncate(list(prompt_ids), params)
        max_len = self._max_len(prompt_ids, params, default_max_tokens)
        self.check_tokens(prompt_ids, "prompt")
        for name in ("stop_token_ids", "logit_bias", "allowed_token_ids", "logprob_token_ids"):
            self.check_tokens(getattr(params, name) or (), name)
        thought, may_think = self.thinking.read(prompt_ids, hint)
        if self.vocabulary.harmony and hint is ThinkingHint.ENDED:
            params = params.model_copy(update={"thinking_token_budget": 0})
        stops = StopRules(params.stop, params.stop_token_ids, params.ignore_eos, params.include_stop_str_in_output)
        if params.priority and not config.has_priorities:
            raise RequestError("priority needs a server whose scheduling_policy is 'priority'.", "priority")
        max_drafts = config.num_speculative_tokens
        if params.speculation.max_draft_tokens is not None:
            max_drafts = min(max_drafts, params.speculation.max_draft_tokens)
        seed = self._seeds.getrandbits(_SEED_BITS) if params.seed is None else params.seed
        first = Request(
            request_id=uuid.uuid4().hex,
            prompt_ids=prompt_ids,
            max_len=max_len,
            sampling=self._sampling(params, seed),
            stops=replace(stops, thinking_markers=self.thinking.markers_for_stops(hint)),
            processing=self._processing(params, thought),
            logprobs=self._logprobs_request(params),
            grammar=self._grammar(params, prompt_ids, may_think),
            max_drafts=max_drafts,
            skip_special_tokens=params.skip_special_tokens,
            cache_salt=params.cache_salt,
            arrival_time_s=time.time(),
            prediction=self._prediction(params),
            priority=params.priority,
            trains_head=config.training is not None,
        )
        samplings = {
            f"{first.request_id}-{index}": self._sampling(params, seed + index) for index in range(1, params.n)
        }
        child = replace(first, follows=first.request_id)
        family = [first, *(replace(child, request_id=name, sampling=each) for name, each in samplings.items())]
        return [replace(each, capture=Capture()) if self._should_capture() else each for each in family]

    def _grammar(self, params: SamplingParams, prompt_ids: list[int], may_think: bool) -> Grammar | None:
        if not params.structured_outputs:
            return None
        param, is_compact = params.name_of("structured_outputs"), self._config.options.compact_json
        harmony = self.vocabulary.harmony
        needs_header = harmony is not None and harmony.precedes_answer(prompt_ids)
        source = grammar_source(
            params.structured_outputs, self.vocabulary.for_grammars, param, is_compact, needs_header
        )
        if harmony and has_headers(source) and not needs_header:
            problem = "a Harmony message that the prompt has begun cannot become a call. Set tool_choice to 'none'."
            raise RequestError(f"{param}: {problem}", param)
        grammar = Grammar(source, may_think)
        if self._compile_grammar is None:
            return grammar
        verdict = self._compile_grammar(grammar.source)
        verdict.raise_error(param)
        return verdict.mark(grammar)

    def _truncate(self, prompt_ids: list[int], params: SamplingParams) -> list[int]:
        if (count := params.truncate_prompt_tokens) == -1:
            count = max(1, self._config.max_model_len - (params.max_tokens or 1))
        return prompt_ids[-count:] if count else prompt_ids

    def _prediction(self, params: SamplingParams) -> list[int]:
        config = self._config
        if params.prediction is None:
            return []
        if not config.num_speculative_tokens or config.speculation.uses_ratio_rule:
            lack = (
                "does not go with this server's ratio rule"
                if config.num_speculative_tokens
                else "needs a speculative_config"
            )
            raise RequestError(f"prediction is a source of drafts, and {lack}. Remove it.", "prediction")
        text = params.prediction.text[: config.max_model_len * _PREDICTED_CHARS_PER_TOKEN]
        return [token for token in self.vocabulary.encode(text) if token < self._vocab_size]

    def _should_capture(self) -> bool:
        capture = self._config.capture
        return capture is not None and self._capture_chance.random() < capture.options.sample_rate

    def _max_len(self, prompt_ids: list[int], params: SamplingParams, default_max_tokens: int | None) -> int:
        config, limit = self._config, self._config.max_model_len
        if not prompt_ids:
            raise RequestError("the prompt is empty.", "prompt")
        if len(prompt_ids) >= limit:
            raise ContextOverflow(f"{len(prompt_ids)} tokens > {limit - 1} maximum, so a reply has no room", limit)
        wanted = params.max_tokens or max(default_max_tokens or config.default_max_tokens or limit, params.min_tokens)
        room = min(limit - len(prompt_ids), config.max_output_tokens or limit)
        if params.min_tokens > room:
            raise RequestError(
                f"min_tokens exceeds the {room} tokens that this reply can have. Lower it.", "min_tokens"
            )
        return len(prompt_ids) + min(wanted, room)

    def check_tokens(self, token_ids: Iterable[int], param: str) -> None:
        if not token_ids or conforms(token_ids, self._token_ids):
            return
        for token in token_ids:
            if not isinstance(token, int) or not 0 <= token < self._vocab_size:
                raise RequestError(
                    f"{param} holds {token!r}, but token ids run from 0 to {self._vocab_size - 1}.", param
                )

    def _sampling(self, params: SamplingParams, seed: int) -> Sampling:
        signed_seed = (seed + 2**63) % 2**64 - 2**63
        if params.temperature == 0:
            return Sampling(signed_seed)
        return Sampling(
            seed=signed_seed,
            temperature=max(params.temperature, _MIN_TEMPERATURE),
            log_min_p=math.log(params.min_p) if params.min_p else -math.inf,
            top_k=params.top_k if 0 < params.top_k < self._vocab_size else 0,
            top_p=params.top_p,
        )

    def _processing(self, params: SamplingParams, prompt_thinking_tokens: int) -> LogitsProcessing:
        if params.thinking_token_budget >= 0 and not self._config.thinking_markers:
            raise RequestError(
                "thinking_token_budget needs a server with reasoning_parser or reasoning_config.",
                "thinking_token_budget",
            )
        words = self._tokenise_bad_words(params.bad_words)
        # With a grammar, its bitmasks enforce `min_tokens`.
        masks_stops = params.min_tokens and not params.structured_outputs
        stop_ids = {*params.stop_token_ids, *self._config.eos_token_ids} if masks_stops else set()
        return LogitsProcessing(
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            biases=params.logit_bias | {word[0]: -math.inf for word in words if len(word) == 1},
            allowed_ids=None if params.allowed_token_ids is None else sorted(set(params.allowed_token_ids)),
            min_tokens=params.min_tokens,
            early_stop_ids=sorted(token for token in stop_ids if token < self._vocab_size),
            bad_words=[word for word in words if len(word) > 1],
            thinking_budget=min(params.thinking_token_budget, self._config.max_model_len),
            prompt_thinking_tokens=prompt_thinking_tokens,
        )

    def _tokenise_bad_words(self, words: list[str]) -> list[list[int]]:
        sequences = []
        for word in words:
            bare = word.lstrip()
            for text in (bare, " " + bare) if bare else (word,):
                tokens = self.vocabulary.encode(text)
                if not 0 < len(tokens) <= MAX_BAD_WORD_TOKENS:
                    raise RequestError(
                        f"bad_words holds {word[:50]!r}, of {len(tokens)} tokens. Each must have 1 to "
                        f"{MAX_BAD_WORD_TOKENS}.",
                        "bad_words",
                    )
                self.check_tokens(tokens, "bad_words")
                sequences.append(tokens)
        return sequences

    def _logprobs_request(self, params: SamplingParams) -> LogprobsRequest:
        limit = self._config.options.max_logprobs
        for name in ("logprobs", "prompt_logprobs"):
            if (getattr(params, name) or 0) > limit:
                param = params.name_of(name)
                raise RequestError(f"{param} exceeds this server's max_logprobs, {limit}. Lower it.", param)
        num_top = params.logprobs if params.logprobs is not None else 0 if params.logprob_token_ids else -1
        return LogprobsRequest(
            num_top, params.logprob_token_ids, -1 if params.prompt_logprobs is None else params.prompt_logprobs
        )

"""A request, checked once where it enters."""

import math
import random
import time
import uuid
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from .config.resolved import EngineConfig
from .config.schema import Schema
from .messages import Request, Sampling, StopRules

DEFAULT_COMPLETION_TOKENS = 16
_MIN_TEMPERATURE = 0.01
_MAX_TEMPERATURE = 1e6


class RequestError(ValueError):
    """The request is invalid. `param` names the field."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class GenerationError(RuntimeError):
    """A valid request could not be finished."""


class Speculation(Schema):
    max_draft_tokens: NonNegativeInt | None = None


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class SamplingParams(Schema):
    """How to generate. The HTTP routes take the same fields."""

    UNBUILT: ClassVar = {
        "n": (1,),
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "repetition_penalty": (1,),
        "min_tokens": (0,),
        "logit_bias": ({},),
        "bad_words": ([],),
        "logprobs": (False,),
        "thinking_token_budget": (-1,),
        "priority": (0,),
        **dict.fromkeys(("allowed_token_ids", "logprob_token_ids", "prompt_logprobs", "structured_outputs"), ()),
        "truncate_prompt_tokens": (),
    }

    max_tokens: PositiveInt | None = None
    temperature: float = Field(default=1.0, ge=0, le=_MAX_TEMPERATURE)
    top_k: int = Field(default=0, ge=-1)
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=1024)]], BeforeValidator(_as_list)] = Field(
        default=[], max_length=64
    )
    stop_token_ids: list[NonNegativeInt] = Field(default=[], max_length=1024)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_salt: str = Field(default="", max_length=1024)
    speculation: Speculation = Speculation()


class RequestFactory:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._seeds = random.Random(config.options.seed)

    def make(self, prompt_ids: Sequence[int], params: SamplingParams, default_max_tokens: int | None) -> Request:
        """The output ends at the context limit, if that comes before `max_tokens`."""
        config, limit = self._config, self._config.max_model_len
        if not prompt_ids:
            raise RequestError("the prompt is empty.", "prompt")
        if len(prompt_ids) >= limit:
            raise RequestError(
                f"the prompt has {len(prompt_ids)} tokens, which leaves no room in this model's maximum context "
                f"length of {limit}. Shorten it.",
                "prompt",
            )
        self._check_tokens(prompt_ids, "prompt")
        self._check_tokens(params.stop_token_ids, "stop_token_ids")
        asked_depth = params.speculation.max_draft_tokens
        return Request(
            request_id=uuid.uuid4().hex,
            prompt_ids=list(prompt_ids),
            max_len=min(limit, len(prompt_ids) + (params.max_tokens or default_max_tokens or limit)),
            sampling=self._sampling(params),
            stops=StopRules(
                strings=params.stop,
                token_ids=params.stop_token_ids,
                ignore_eos=params.ignore_eos,
                include_in_text=params.include_stop_str_in_output,
            ),
            max_drafts=config.depth if asked_depth is None else min(asked_depth, config.depth),
            skip_special_tokens=params.skip_special_tokens,
            cache_salt=params.cache_salt,
            arrival_time_s=time.time(),
        )

    def _check_tokens(self, token_ids: Sequence[int], param: str) -> None:
        vocab_size = self._config.target.spec.vocab_size
        for token in token_ids:
            if not isinstance(token, int) or not 0 <= token < vocab_size:
                raise RequestError(f"{param} holds {token!r}, but token ids run from 0 to {vocab_size - 1}.", param)

    def _sampling(self, params: SamplingParams) -> Sampling:
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        signed_seed = (seed + 2**63) % 2**64 - 2**63
        if params.temperature == 0:
            return Sampling(signed_seed)
        return Sampling(
            seed=signed_seed,
            temperature=max(params.temperature, _MIN_TEMPERATURE),
            log_min_p=math.log(params.min_p) if params.min_p else -math.inf,
            top_k=params.top_k if 0 < params.top_k < self._config.target.spec.vocab_size else 0,
            top_p=params.top_p,
        )

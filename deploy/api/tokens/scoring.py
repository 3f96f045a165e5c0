"""/generative_scoring: how likely a label is to be the next token, after a query and each item."""

import math
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeInt
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ....engine.config.validation.schema import ListOf
from ....engine.requests.errors import RequestError
from ....engine.requests.merging import merge_outputs
from ....engine.requests.types import Request
from ....engine.requests.unknown_fields import RequestSchema
from ....engine.text.prompt_thinking import ThinkingHint
from ....kernels.sampling.limits import MAX_LOGPROB_IDS
from ..generation import Generation
from ..openai.logprob_formats import Json
from ..openai.protocol import MAX_CHOICES, CompletionBody, Label, Prompt
from ..openai.replies import CompletionReply
from ..server.bodies import json_response

# Under these a processed logprob is the raw one, whatever the model's defaults. The seed leaves the server's alone.
_NEUTRAL = {
    **{"max_tokens": 1, "seed": 0, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0},
    **{"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0},
}


class ScoringBody(RequestSchema):
    IGNORED: ClassVar = frozenset({"request_id"})

    model: str | None = None
    query: Prompt
    items: Annotated[ListOf[Prompt], Field(min_length=1, max_length=MAX_CHOICES)]
    label_token_ids: ListOf[NonNegativeInt] = Field(min_length=1, max_length=MAX_LOGPROB_IDS)
    apply_softmax: bool = True
    item_first: bool = False
    add_special_tokens: bool = True
    cache_salt: Label = ""
    priority: int = Field(0, ge=-(2**63), lt=2**63)


class _ScoringReply(CompletionReply):
    ID_PREFIX = "generative-scoring-"

    def scores(self, apply_softmax: bool) -> Json:
        scores = [_score(merge_outputs(outputs).logprobs[0].values, apply_softmax) for outputs in self._collected]
        data = [{"index": index, "object": "score", "score": score} for index, score in enumerate(scores)]
        return {**self._head, "object": "list", "data": data, "usage": self._usage()}


def _score(values: list[float], apply_softmax: bool) -> float:
    if not apply_softmax or (largest := max(values)) == -math.inf:
        return math.exp(values[0])
    weights = [math.exp(value - largest) for value in values]
    return weights[0] / sum(weights)


class ScoringApi:
    def __init__(self, generation: Generation) -> None:
        self._generation, self._prompter, self._config = generation, generation.prompter, generation.config

    async def score(self, http: HttpRequest) -> Response:
        generation = self._generation
        body, run = await generation.read(http, ScoringBody)
        if not body.apply_softmax and (mode := self._config.options.logprobs_mode).endswith("_logits"):
            message = f"apply_softmax: false needs logprobs, and this server's logprobs_mode is {mode}."
            raise RequestError(message, "apply_softmax")
        self._prompter.check_token_ids(body.label_token_ids, "label_token_ids")
        fields = body.model_dump(include={"model", "cache_salt", "priority"})
        labels = list(dict.fromkeys(body.label_token_ids))
        completion = CompletionBody.model_validate({"prompt": "", "logprob_token_ids": labels, **_NEUTRAL, **fields})
        # A short body can make many long prompts.
        run = generation.off_loop(run)
        reply = await generation.prepare(http, completion, run, lambda each: self._requests(body, each), _ScoringReply)
        await generation.collector(http, reply)()
        return json_response(reply.scores(body.apply_softmax))

    def _requests(self, body: ScoringBody, completion: CompletionBody) -> list[Request]:
        limit, most_tokens = self._config.max_model_len, self._config.options.max_num_queued_tokens
        query = self._token_ids(body.query, body.add_special_tokens, "query")
        items, num_tokens = [], 0
        for index, given in enumerate(body.items):
            items.append(item := self._token_ids(given, False, param := f"items.{index}"))
            if not 0 < (length := len(query) + len(item)) < limit:
                raise RequestError(f"{param}: with the query it has {length} tokens, not 1 to {limit - 1}.", param)
            if (num_tokens := num_tokens + length) > most_tokens and index:
                message = f"items: with the query they exceed this server's max_num_queued_tokens, {most_tokens}."
                raise RequestError(f"{message} Send fewer at once.", "items")
        prompts = [item + query if body.item_first else query + item for item in items]
        make = self._prompter.token_requests
        return [request for each in prompts for request in make(completion, each, "items", ThinkingHint.RAW)]

    def _token_ids(self, given: str | list[int], add_special_tokens: bool, param: str) -> list[int]:
        token_ids = self._prompter.encode(given, add_special_tokens) if isinstance(given, str) else given
        self._prompter.check_token_ids(token_ids, param)
        return token_ids

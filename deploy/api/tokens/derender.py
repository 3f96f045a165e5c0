"""From generate replies to the chat or text completion that the server would have given."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ....engine.requests.errors import RequestError
from ....engine.requests.types import Output, Request
from ....engine.text.prompt_thinking import ThinkingHint
from ..openai.logprob_formats import Json
from ..openai.protocol import MAX_CHOICES, ChatBody, CompletionBody
from ..openai.replies import ChatReply, CompletionReply
from ..prompter import Prompter
from ..replies import ReplyContext
from .body import NO_MESSAGES
from .derender_body import ChatDerenderBody, Choice, ChoiceState, CompletionDerenderBody, Generated
from .outputs import NO_SCORES, OutputText, output_of, prompt_scores

DerenderBody = ChatDerenderBody | CompletionDerenderBody


@dataclass
class Source:
    """One prompt's generate reply or chunk, and what the client told of its request."""

    generated: Generated
    original: ChatBody | CompletionBody  # with no prompt, if the client left it out
    is_known: bool
    prompt_ids: list[int] | None
    num_prompt_tokens: int | None


def sources_of(body: DerenderBody) -> list[Source]:
    if isinstance(body, ChatDerenderBody):
        generated = body.generate_chunk or body.generate_response
        assert generated
        chat = body.chat_request or ChatBody.model_validate({"messages": NO_MESSAGES})
        return [Source(generated, chat, bool(body.chat_request), body.prompt_token_ids, body.prompt_tokens)]
    replies = [body.generate_chunk] if body.generate_chunk else body.generate_responses or []
    completion = body.completion_request or CompletionBody.model_validate({"prompt": [""] * len(replies)})
    if len(completion.prompt) != len(replies):
        advice = "In a stream, give it only that stream's prompt." if body.stream else "Send one for each."
        message = f"completion_request has {len(completion.prompt)} prompts, for {len(replies)} replies. {advice}"
        raise RequestError(message, "completion_request")

    def for_each(given: object) -> list:
        return given if isinstance(given, list) and not body.stream else [given] * len(replies)

    parts = zip(replies, completion.prompt, for_each(body.prompt_token_ids), for_each(body.prompt_tokens), strict=True)
    return [
        Source(each, completion.model_copy(update={"prompt": [prompt]}), bool(body.completion_request), ids, count)
        for each, prompt, ids, count in parts
    ]


class ChoiceReplay:
    """One choice, replayed through the detokenizer, the parsers and the usual reply."""

    def __init__(self, source: Source, request: Request, body: DerenderBody, context: ReplyContext) -> None:
        changes = {"model": body.model, "stream": body.stream, "n": 1, "prompt_logprobs": None, "prediction": None}
        original = source.original.model_copy(update=changes)
        # The reply always makes logprobs, so that their text offsets stay right; `add` drops those not wanted.
        self._request = replace(request, logprobs=replace(request.logprobs, num_top=0))
        if isinstance(original, ChatBody):
            self.reply: ChatReply | CompletionReply = ChatReply(original, [self._request], context)
        else:
            self.reply = CompletionReply(original, [self._request], context)
        self._text = OutputText(request, context.vocabulary.tokenizer, context.config.eos_token_ids)
        self._num_top = original.logprobs
        self._echoes = isinstance(original, CompletionBody) and original.echo
        self._token_ids: list[int] = []
        self._chunk_lens: list[int] = []

    def can_reach(self, state: ChoiceState) -> bool:
        token_ids, chunk_lens = self._token_ids, self._chunk_lens
        return state.token_ids[: len(token_ids)] == token_ids and state.chunk_lens[: len(chunk_lens)] == chunk_lens

    def catch_up(self, state: ChoiceState) -> None:
        """Takes the chunks that another ingress took, cut as they were, so that it holds back the same text."""
        for length in state.chunk_lens[len(self._chunk_lens) :]:
            start = len(self._token_ids)
            self.reply.chunk(0, self._output(Choice(token_ids=state.token_ids[start : start + length]), None))

    def add(self, choice: Choice, generated: Generated) -> Json:
        """A reply or a chunk, with this one choice."""
        output = self._output(choice, generated)
        if self.reply.is_streamed:
            made = self.reply.chunk(0, output)
        else:
            self.reply.collect(0, output)
            made = self.reply.whole()
        [shaped] = made["choices"]
        shaped["index"] = choice.index
        if choice.logprobs is None:
            shaped["logprobs"] = None
        if shaped.pop("seed", None) is not None and choice.seed is not None:
            shaped["seed"] = choice.seed
        return made

    def _output(self, choice: Choice, generated: Generated | None) -> Output:
        output, prompt_ids = output_of(choice, self._request, self._text, self._num_top), self._request.prompt_ids
        if self._echoes and not self._chunk_lens:
            scores = prompt_scores(generated, prompt_ids) if generated else None
            if scores is None and choice.logprobs:
                raise RequestError(
                    "prompt_logprobs: an echo with logprobs needs those of its prompt.", "prompt_logprobs"
                )
            output = replace(output, prompt_logprobs=scores or [NO_SCORES] * (len(prompt_ids) - 1))
        self._token_ids += output.token_ids
        self._chunk_lens.append(len(output.token_ids))
        return output


class Derenderer:
    def __init__(self, prompter: Prompter, context: ReplyContext) -> None:
        self._prompter, self._context = prompter, context

    def request_of(self, source: Source) -> Request:
        """The engine's request once more, for its stops, and for whether its prompt left the thinking open."""
        # With a seed of its own, it leaves the server's seeds as they are.
        original = source.original.model_copy(update={"n": 1, "seed": 0})
        prompt_ids = source.prompt_ids or source.generated.prompt_token_ids
        if source.is_known:
            [request] = self._prompter.requests(original)
            if prompt_ids in (None, request.prompt_ids):
                return request
        hint = ThinkingHint.CHAT if isinstance(original, ChatBody) else ThinkingHint.RAW
        [request] = self._prompter.token_requests(original, prompt_ids or [0], "prompt_token_ids", hint)
        return request if prompt_ids else replace(request, prompt_ids=[])

    def whole(self, body: DerenderBody, sources: Sequence[Source], requests: Sequence[Request]) -> Json:
        choices: list[Json] = []
        usage, reply = {"prompt_tokens": 0, "completion_tokens": 0}, {}
        num_reasoning_tokens = None
        for source, request in zip(sources, requests, strict=True):
            generated = source.generated
            usage["prompt_tokens"] += _num_prompt_tokens(source, request)
            for choice in generated.choices:
                ended = choice.model_copy(update={"finish_reason": choice.finish_reason or "stop"})
                reply = ChoiceReplay(source, request, body, self._context).add(ended, generated)
                [shaped] = reply["choices"]
                if isinstance(body, CompletionDerenderBody):
                    shaped["index"] = len(choices)
                _pass_prompt_logprobs(source, reply, shaped)
                choices.append(shaped)
                usage["completion_tokens"] += reply["usage"]["completion_tokens"]
                if details := reply["usage"].get("completion_tokens_details"):
                    num_reasoning_tokens = (num_reasoning_tokens or 0) + details["reasoning_tokens"]
        first = sources[0].generated
        # The engine's other counts cannot be had from tokens.
        others: Json = dict(first.usage.model_extra or {}) if first.usage and not sources[1:] else {}
        if num_reasoning_tokens is not None:
            others.setdefault("completion_tokens_details", {"reasoning_tokens": num_reasoning_tokens})
        return reply | _passed_on(first) | {"choices": choices, "usage": others | _with_total(usage)}

    def chunk(self, body: DerenderBody, source: Source, replays: dict[int, ChoiceReplay]) -> Json:
        """`replays` has those that this ingress kept of the stream, and gains the others."""
        assert body.stream_state
        generated, states = source.generated, {each.index: each for each in body.stream_state.choices}
        chunk: Json = {
            "object": (ChatReply if isinstance(body, ChatDerenderBody) else CompletionReply).CHUNK_OBJECT,
            "created": int(time.time()),
            "model": body.model or self._context.config.model_name,
        }
        choices, request = [], None
        for choice in generated.choices:
            state = states.setdefault(choice.index, ChoiceState(index=choice.index))
            if choice.index not in replays or not replays[choice.index].can_reach(state):
                request = request or self.request_of(source)
                replays[choice.index] = ChoiceReplay(source, request, body, self._context)
            replays[choice.index].catch_up(state)
            chunk |= replays[choice.index].add(choice, generated)
            _pass_prompt_logprobs(source, chunk, chunk["choices"][0])
            choices += chunk["choices"]
            state.token_ids += choice.token_ids or []
            state.chunk_lens.append(len(choice.token_ids or []))
        chunk.pop("usage", None)
        if generated.usage:
            chunk["usage"] = generated.usage.model_dump()
            if source.num_prompt_tokens is not None:
                counts = {"prompt_tokens": source.num_prompt_tokens}
                chunk["usage"] |= _with_total(counts | {"completion_tokens": generated.usage.completion_tokens})
        after = {"id": body.stream_state.id, "choices": [dict(each) for each in states.values()]}
        return {"chunk": chunk | _passed_on(generated) | {"choices": choices}, "stream_state": after}

    def check(self, body: DerenderBody, sources: Sequence[Source]) -> None:
        field = "generate_chunk" if body.stream else "generate_response"
        choices = [choice for source in sources for choice in source.generated.choices]
        if len(choices) > MAX_CHOICES or not (body.stream or all(source.generated.choices for source in sources)):
            raise RequestError(f"{field}: each must have a choice, and all at most {MAX_CHOICES}.", field)
        for choice in choices:
            positions = (choice.logprobs and choice.logprobs.content) or ()
            self._check_output(choice.token_ids or [], f"{field}.choices.token_ids")
            candidates = [each.token_id for position in positions for each in position.top_logprobs]
            self._prompter.check_token_ids(candidates, f"{field}.choices.logprobs")
        for source in sources:
            candidates = [token for table in source.generated.prompt_logprobs or () for token in table or ()]
            self._prompter.check_token_ids(candidates, f"{field}.prompt_logprobs")
        for state in body.stream_state.choices if body.stream_state else ():
            self._check_output(state.token_ids, "stream_state")
            self._check_length(len(state.chunk_lens), "stream_state")

    def _check_output(self, token_ids: list[int], param: str) -> None:
        self._check_length(len(token_ids), param)
        self._prompter.check_token_ids(token_ids, param)

    def _check_length(self, length: int, param: str) -> None:
        if length > (limit := self._context.config.max_model_len):
            raise RequestError(f"{param} is longer than an output of this model can be, {limit} tokens.", param)


def _num_prompt_tokens(source: Source, request: Request) -> int:
    if source.num_prompt_tokens is not None:
        return source.num_prompt_tokens
    return len(request.prompt_ids) or (source.generated.usage.prompt_tokens if source.generated.usage else 0)


def _with_total(usage: dict[str, int]) -> Json:
    return usage | {"total_tokens": usage["prompt_tokens"] + usage["completion_tokens"]}


def _passed_on(generated: Generated) -> Json:
    passed = generated.model_dump(include={"kv_transfer_params", "metrics"}, exclude_unset=True)
    return {"id": generated.request_id, **passed}


def _pass_prompt_logprobs(source: Source, reply: Json, choice: Json) -> None:
    is_asked = source.original.prompt_logprobs is not None or not source.is_known
    if source.generated.prompt_logprobs and is_asked:
        home = reply if isinstance(source.original, ChatBody) else choice
        home |= source.generated.model_dump(mode="json", include={"prompt_logprobs"})

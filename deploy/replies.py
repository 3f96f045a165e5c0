"""Engine outputs in OpenAI's reply shapes, whole or as a stream's chunks."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar, Generic, TypeVar

from msgspec.structs import replace

from ..engine.config.resolved import EngineConfig
from ..engine.messages import Output, Request, Scores, merge_outputs
from ..engine.requests.errors import GenerationError
from ..engine.text.reasoning import ReasoningSplitter, marker_texts
from ..engine.text.vocabulary import Vocabulary
from .logprob_formats import CompletionLogprobs, Json, chat_logprobs, prompt_logprobs
from .protocol import ChatBody, CompletionBody, GenerationBody, StreamOptions
from .transfer_params import params_of

Body = TypeVar("Body", bound=GenerationBody)


def error_body(status: int, message: str, param: str | None = None) -> Json:
    kind = {404: "not_found_error", 500: "internal_server_error", 503: "service_unavailable_error"}
    return {
        "error": {"message": message, "type": kind.get(status, "invalid_request_error"), "param": param, "code": status}
    }


class Reply(ABC, Generic[Body]):
    """Has one choice for each request. A prompt's `n` choices are adjacent."""

    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, body: Body, requests: Sequence[Request], config: EngineConfig, vocabulary: Vocabulary) -> None:
        self.requests = requests
        self._body = body
        self._options = config.options
        self._vocabulary = vocabulary
        self._stream_options = body.stream_options or StreamOptions()
        model = body.model or config.model_name
        self._head = {"id": f"{self.ID_PREFIX}-{requests[0].request_id}", "created": int(time.time()), "model": model}
        self._collected: list[list[Output]] = [[] for _ in requests]
        self._num_prompt_tokens = sum(len(request.prompt_ids) for request in requests[:: body.n])
        self._num_output_tokens = 0
        self._cached_tokens: dict[int, int] = {}  # for the choices that have begun

    @abstractmethod
    def _content(self, index: int, output: Output, is_first: bool) -> Json:
        """A choice's text and logprobs."""

    @abstractmethod
    def _home_of_prompt(self, reply: Json, choice: Json) -> Json: ...

    def _count(self, index: int, output: Output) -> Output:
        if output.finish_reason == "error":
            raise GenerationError(output.stop_reason)
        if self._body.max_tokens == 0:
            output = replace(output, token_ids=[], text="", scores=[], finish_reason="length", stop_reason=None)
        self._num_output_tokens += len(output.token_ids)
        self._cached_tokens[index] = output.num_cached_tokens if index % self._body.n == 0 else 0
        return output

    def _add_choice(self, reply: Json, index: int, output: Output, is_first: bool) -> None:
        choice = {
            "index": index,
            "logprobs": None,
            **self._content(index, output, is_first),
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
        }
        home, prompt_ids = self._home_of_prompt(reply, choice), self.requests[index].prompt_ids
        if self._body.return_token_ids:
            choice["token_ids"] = output.token_ids
            if is_first:
                home["prompt_token_ids"] = prompt_ids
        if is_first and (count := self._body.prompt_logprobs) is not None and "prompt_logprobs" not in home:
            scores = [
                replace(each, token_ids=each.token_ids[:count], values=each.values[:count])
                for each in output.prompt_scores
            ]
            home["prompt_logprobs"] = prompt_logprobs(prompt_ids, scores, self._vocabulary)
        if self.requests[index].wants_lease and output.finish_reason:
            reply["kv_transfer_params"] = params_of(output.source)
        reply["choices"].append(choice)

    def _usage(self) -> Json:
        usage: Json = {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_output_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_output_tokens,
        }
        if self._options.enable_prompt_tokens_details:
            usage["prompt_tokens_details"] = {"cached_tokens": sum(self._cached_tokens.values())}
        return usage

    def collect(self, index: int, output: Output) -> None:
        self._collected[index].append(self._count(index, output))

    def whole(self) -> Json:
        reply = {**self._head, "object": self.WHOLE_OBJECT, "choices": [], "usage": self._usage()}
        for index, outputs in enumerate(self._collected):
            self._add_choice(reply, index, merge_outputs(outputs), is_first=True)
        return reply

    def chunk(self, index: int, output: Output) -> Json:
        is_first = index not in self._cached_tokens
        output = self._count(index, output)
        chunk = {**self._head, "object": self.CHUNK_OBJECT, "choices": []}
        self._add_choice(chunk, index, output, is_first)
        if self._stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        return chunk

    def closing_chunks(self) -> list[Json]:
        closing = {**self._head, "object": self.CHUNK_OBJECT, "choices": [], "usage": self._usage()}
        return [closing] if self._stream_options.include_usage else []


class CompletionReply(Reply[CompletionBody]):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    @cached_property
    def _logprobs(self) -> list[CompletionLogprobs]:
        num_top = None if self._body.logprob_token_ids else self._body.logprobs
        return [CompletionLogprobs(self._vocabulary, num_top) for _ in self.requests]

    def _content(self, index: int, output: Output, is_first: bool) -> Json:
        request, text, token_ids = self.requests[index], output.text, output.token_ids
        scores: Sequence[Scores | None] = output.scores
        if self._body.echo and is_first:
            prompt = self._body.prompt[index // self._body.n]
            echoed = prompt if isinstance(prompt, str) else self._vocabulary.tokenizer.decode(prompt, False)
            text, token_ids, scores = (
                echoed + text,
                request.prompt_ids + token_ids,
                [None, *output.prompt_scores, *scores],
            )
        if request.scoring.num_top < 0:
            return {"text": text}
        return {"text": text, "logprobs": self._logprobs[index].add(token_ids, scores)}

    def _home_of_prompt(self, reply: Json, choice: Json) -> Json:
        return choice


class ChatReply(Reply[ChatBody]):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    @cached_property
    def _splitters(self) -> list[ReasoningSplitter]:
        if not self._options.reasoning_parser or not (texts := marker_texts(self._options)):
            return []
        return [ReasoningSplitter(*texts[:2], request.processing.prompt_thought >= 0) for request in self.requests]

    def _content(self, index: int, output: Output, is_first: bool) -> Json:
        body = self._body
        message = {"role": "assistant", "content": output.text} if is_first else {"content": output.text}
        if self._splitters:
            reasoning, message["content"] = self._splitters[index].add(output.text, output.finish_reason is not None)
            if reasoning:
                message["reasoning"] = reasoning
        if body.echo and is_first and body.messages[-1].role == "assistant":
            message["content"] = (body.messages[-1].content or "") + message["content"]
        content: Json = {"delta" if body.stream else "message": message}
        if self.requests[index].scoring.num_top >= 0:
            content["logprobs"] = chat_logprobs(output.token_ids, output.scores, self._vocabulary)
        return content

    def _home_of_prompt(self, reply: Json, choice: Json) -> Json:
        return reply

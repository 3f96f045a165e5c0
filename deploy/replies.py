"""Engine outputs in OpenAI's reply shapes, whole or as a stream's chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from ..engine.messages import Output, Request
from ..engine.request import GenerationError
from .protocol import GenerationBody, StreamOptions

Json = dict[str, Any]


def error_body(status: int, message: str, param: str | None = None) -> Json:
    kind = {404: "not_found_error", 500: "internal_server_error", 503: "service_unavailable_error"}
    return {
        "error": {"message": message, "type": kind.get(status, "invalid_request_error"), "param": param, "code": status}
    }


class Reply(ABC):
    """Has one choice for each request."""

    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, body: GenerationBody, requests: Sequence[Request], model: str, report_cached: bool) -> None:
        self.requests = requests
        self._body = body
        self._stream_options = body.stream_options or StreamOptions()
        self._report_cached = report_cached
        self._head = {"id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._collected: list[list[Output]] = [[] for _ in requests]
        self._num_prompt_tokens = sum(len(request.prompt_ids) for request in requests)
        self._num_output_tokens = 0
        self._cached_tokens: dict[int, int] = {}  # for the choices that have begun

    @abstractmethod
    def _content(self, text: str, is_first: bool) -> Json: ...

    @abstractmethod
    def _add_prompt_ids(self, reply: Json, choice: Json) -> None: ...

    def _count(self, index: int, output: Output) -> None:
        if output.finish_reason == "error":
            raise GenerationError(output.stop_reason)
        self._num_output_tokens += len(output.token_ids)
        self._cached_tokens[index] = output.num_cached_tokens

    def _add_choice(self, reply: Json, index: int, outputs: list[Output], is_first: bool) -> None:
        choice = {
            "index": index,
            **self._content("".join(output.text for output in outputs), is_first),
            "logprobs": None,
            "finish_reason": outputs[-1].finish_reason,
            "stop_reason": outputs[-1].stop_reason,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = [token for output in outputs for token in output.token_ids]
            if is_first:
                self._add_prompt_ids(reply, choice)
        reply["choices"].append(choice)

    def _usage(self) -> Json:
        usage: Json = {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_output_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_output_tokens,
        }
        if self._report_cached:
            usage["prompt_tokens_details"] = {"cached_tokens": sum(self._cached_tokens.values())}
        return usage

    def collect(self, index: int, output: Output) -> None:
        self._count(index, output)
        self._collected[index].append(output)

    def whole(self) -> Json:
        reply = {**self._head, "object": self.WHOLE_OBJECT, "choices": [], "usage": self._usage()}
        for index, outputs in enumerate(self._collected):
            self._add_choice(reply, index, outputs, is_first=True)
        return reply

    def chunk(self, index: int, output: Output) -> Json:
        is_first = index not in self._cached_tokens
        self._count(index, output)
        chunk = {**self._head, "object": self.CHUNK_OBJECT, "choices": []}
        self._add_choice(chunk, index, [output], is_first)
        if self._stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        return chunk

    def closing_chunks(self) -> list[Json]:
        closing = {**self._head, "object": self.CHUNK_OBJECT, "choices": [], "usage": self._usage()}
        return [closing] if self._stream_options.include_usage else []


class CompletionReply(Reply):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def _content(self, text: str, is_first: bool) -> Json:
        return {"text": text}

    def _add_prompt_ids(self, reply: Json, choice: Json) -> None:
        choice["prompt_token_ids"] = self.requests[choice["index"]].prompt_ids


class ChatReply(Reply):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, text: str, is_first: bool) -> Json:
        message = {"role": "assistant", "content": text} if is_first else {"content": text}
        return {"delta" if self._body.stream else "message": message}

    def _add_prompt_ids(self, reply: Json, choice: Json) -> None:
        reply["prompt_token_ids"] = self.requests[0].prompt_ids

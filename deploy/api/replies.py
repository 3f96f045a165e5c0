"""What the replies of all APIs share: they take the engine's outputs, and count them."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Generic, NamedTuple, TypeVar

from msgspec.structs import replace

from ...engine.config.engine_config import EngineConfig
from ...engine.requests.errors import GenerationError
from ...engine.requests.types import DraftCounts, Output, Request
from ...engine.text.reasoning import ThinkingCounter
from ...engine.text.vocabulary import Vocabulary
from .openai.logprob_formats import Json
from .openai.protocol import GenerationBody

Body = TypeVar("Body", bound=GenerationBody)


class ReplyContext(NamedTuple):
    config: EngineConfig
    vocabulary: Vocabulary
    fingerprint: str | None


class Reply(ABC, Generic[Body]):
    """Has one choice for each request. A prompt's `n` choices are adjacent."""

    ID_PREFIX: ClassVar[str]

    def __init__(self, body: Body, requests: Sequence[Request], context: ReplyContext) -> None:
        self.id, self.requests, self.is_streamed = self.ID_PREFIX + requests[0].request_id, requests, body.stream
        self._body, self._context, self._options = body, context, context.config.options
        self._model, self._created_s = body.model or context.config.model_name, int(time.time())
        self._collected: list[list[Output]] = [[] for _ in requests]
        self._num_prompt_tokens = sum(len(request.prompt_ids) for request in requests[:: body.n])
        self._num_output_tokens = self._num_reasoning_tokens = 0
        self._drafts = DraftCounts()
        self._cached_tokens: dict[int, int] = {}  # for the choices that have begun
        markers = context.config.thinking_markers
        self._thoughts = [ThinkingCounter(markers, request) for request in requests] if markers else []

    @property
    def _num_cached_tokens(self) -> int:
        return sum(self._cached_tokens.values())

    def _count(self, index: int, output: Output) -> Output:
        if output.finish_reason == "error":
            raise GenerationError(output.stop_reason)
        if self._body.max_tokens == 0:
            output = replace(output, token_ids=[], text="", logprobs=[], finish_reason="length", stop_reason=None)
        self._num_output_tokens += len(output.token_ids)
        if output.draft_counts.steps:
            self._drafts += output.draft_counts
        if self._thoughts:
            self._num_reasoning_tokens += self._thoughts[index].add(output.token_ids)
        self._cached_tokens[index] = output.num_cached_tokens if index % self._body.n == 0 else 0
        return output

    def collect(self, index: int, output: Output) -> None:
        self._collected[index].append(self._count(index, output))

    @abstractmethod
    def whole(self) -> Json:
        """Once all outputs are collected."""

    def stream_start(self) -> bytes:
        return b""

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    @abstractmethod
    def stream_part(self, index: int, output: Output) -> bytes: ...

    @abstractmethod
    def stream_end(self) -> bytes: ...

    @abstractmethod
    def stream_failure(self, status: int, message: str) -> bytes: ...

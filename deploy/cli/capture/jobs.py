"""From a file's items to the engine's requests."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from ....engine.config.engine_config import EngineConfig
from ....engine.requests.factory import RequestFactory
from ....engine.requests.params import SamplingParams
from ....engine.requests.types import Capture, Request
from ....engine.text.prompts import PromptEncoder
from ..prompt_file import Conversation, Item, as_chat, without_answer
from .settings import CaptureSettings

# A private-use character, so no real text has it.
_STAND_IN = "\ufdd0"


class Job(NamedTuple):
    item: Item
    key: str

    @property
    def chance(self) -> float:
        """From 0 to 1, and the same in every run."""
        return int(self.key[:8], 16) / 2**32


def jobs_of(items: list[Item]) -> Iterator[Job]:
    """A key comes from the content, so that a file may grow or be reordered between runs."""
    seen: Counter[str] = Counter()
    for item in items:
        digest = hashlib.sha256(json.dumps(item.content, sort_keys=True).encode()).hexdigest()
        seen[digest] += 1
        yield Job(item, hashlib.sha256(f"{digest} {seen[digest]}".encode()).hexdigest()[:32])


def _common_start(one: str, other: str) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((place for place, (ours, theirs) in pairs if ours != theirs), min(len(one), len(other)))


class Requester:
    def __init__(self, config: EngineConfig, settings: CaptureSettings) -> None:
        self._encoder, self._factory = PromptEncoder(config.pinned_options), RequestFactory(config)
        self._settings, self._seed = settings, config.options.seed or 0

    def request(self, job: Job) -> Request:
        settings = self._settings
        content = as_chat(job.item.content, bool(self._encoder.tokenizer.chat_template) and not settings.raw_prompts)
        spans: list[tuple[int, int]] = []
        if isinstance(content, str):
            token_ids, is_answered = self._encoder.encode(content), False
        else:
            content = without_answer(content) if settings.regenerate else content
            is_answered = content[-1]["role"] == "assistant"
            token_ids, spans = self._encode(content, is_answered)
        # A record leaves out the last token, so one more makes it end where a given answer does.
        fields = {"max_tokens": 1 if is_answered else settings.max_tokens, "temperature": settings.temperature}
        params = SamplingParams.model_validate({**fields, "seed": (int(job.key[16:], 16) + self._seed) % 2**64})
        [request] = self._factory.make(token_ids, params, None)
        return replace(request, capture=Capture(spans, job.key))

    def _encode(self, messages: Conversation, is_answered: bool) -> tuple[list[int], list[tuple[int, int]]]:
        """The tokens, and the spans of the assistant's words."""
        render = partial(self._encoder.chat_prompt, add_generation_prompt=not is_answered)
        prompt, spans = render(messages), []
        text, (token_ids, offsets) = prompt.text, self._encoder.encode_with_spans(prompt)
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                # A template may trim an answer or drop its thinking, so find the span by what changes with the answer.
                other = render([*messages[:index], message | {"content": _STAND_IN}, *messages[index + 1 :]]).text
                start = _common_start(text, other)
                end = len(text) - _common_start(text[start:][::-1], other[start:][::-1])
                inside = [at for at, (first, last) in enumerate(offsets) if max(first, start) < min(last, end)]
                spans += [(inside[0], inside[-1] + 1)] if inside else []
        return token_ids, spans

"""Logprobs in the shapes of OpenAI's chat and completion replies, and of vLLM's `prompt_logprobs`."""

import codecs
from collections.abc import Sequence
from typing import Any

from ....engine.requests.types import PositionLogprobs
from ....engine.text.logprobs import Logprob, tabulate, tabulate_prompt
from ....engine.text.vocabulary import Vocabulary

Json = dict[str, Any]

# JSON has no infinity, and this is the floor that OpenAI's clients know.
_FLOOR = -9999.0


def chat_logprobs(token_ids: Sequence[int], scores: Sequence[PositionLogprobs], vocabulary: Vocabulary) -> Json:
    def entry(token: int, value: float) -> Json:
        return {
            "token": vocabulary.text_of(token),
            "logprob": max(value, _FLOOR),
            "bytes": list(vocabulary.bytes_of(token)),
        }

    content = [
        {**entry(token, each.value), "top_logprobs": list(map(entry, each.token_ids, each.values))}
        for token, each in zip(token_ids, scores, strict=True)
    ]
    return {"content": content}


def token_logprobs(
    token_ids: Sequence[int], scores: Sequence[PositionLogprobs], is_top: bool, vocabulary: Vocabulary
) -> Json:
    """By token id, for /inference/v1/generate. A position's list begins with the sampled token."""
    content = []
    for token, each in zip(token_ids, scores, strict=True):
        entries = [
            {"token_id": other, "logprob": max(entry.logprob, _FLOOR), "rank": entry.rank}
            for other, entry in tabulate(token, each, is_top, vocabulary).items()
        ]
        content.append({**entries[0], "top_logprobs": entries})
    return {"content": content}


def prompt_logprobs(
    prompt_ids: Sequence[int], scores: Sequence[PositionLogprobs], vocabulary: Vocabulary
) -> list[Json | None]:
    def entries(table: dict[int, Logprob]) -> Json:
        return {str(token): vars(each) | {"logprob": max(each.logprob, _FLOOR)} for token, each in table.items()}

    return [entries(table) if table else None for table in tabulate_prompt(prompt_ids, scores, vocabulary)]


class CompletionLogprobs:
    """One choice's, piece by piece. `num_top` cuts a top list that was computed longer."""

    def __init__(self, vocabulary: Vocabulary, num_top: int | None) -> None:
        self._vocabulary = vocabulary
        self._num_top = num_top
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def add(self, token_ids: Sequence[int], scores: Sequence[PositionLogprobs | None]) -> Json:
        offsets = []
        for token in token_ids:
            offsets.append(self._offset)
            self._offset += len(self._characters.decode(self._vocabulary.bytes_of(token)))
        return {
            "tokens": [self._vocabulary.text_of(token) for token in token_ids],
            "token_logprobs": [each and max(each.value, _FLOOR) for each in scores],
            "top_logprobs": [each and self._top(token, each) for token, each in zip(token_ids, scores, strict=True)],
            "text_offset": offsets,
        }

    def _top(self, token: int, scores: PositionLogprobs) -> Json:
        pairs = [*zip(scores.token_ids[: self._num_top], scores.values, strict=False), (token, scores.value)]
        return {self._vocabulary.text_of(other): max(value, _FLOOR) for other, value in pairs}

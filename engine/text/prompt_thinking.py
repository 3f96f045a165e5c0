"""Whether a prompt leaves the thinking open. It is read as text: a marker may share tokens with its neighbours."""

import re
import secrets
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from enum import Enum, auto
from itertools import islice, takewhile
from typing import Any

from tokenizers import Tokenizer

from ...kernels.sampling.thinking import NOT_THINKING
from ..config.options import Options
from ..requests.types import Request
from .detokenizer import start_of_partial
from .harmony.tokens import THINKING_MARKERS, find_harmony
from .reasoning import marker_texts, spellings


class ThinkingHint(Enum):
    """What a prompt's tokens do not tell. All but `RAW` are chats, whose stop strings apply only to the answer."""

    RAW = auto()
    CHAT = auto()
    NOT_BEGUN = auto()  # the last marker stands in a message
    ENDED = auto()  # for a Harmony model, which could think again, this sets a budget of 0


def _in_prompts(marker: str) -> tuple[str, ...]:
    # A tokenizer may drop the white space at a text's start.
    return spellings(marker.strip() or marker)


def _last(markers: Collection[str], text: str) -> int:
    """Where the last of them ends, or 0."""
    return max((at + len(each) for each in markers if (at := text.rfind(each)) >= 0), default=0)


class TypedMarkers:
    """Tells a marker in a message from one that the template writes, by rendering the chat again with it hidden."""

    def __init__(self, options: Options) -> None:
        self._markers = [each for text in (marker_texts(options) or ())[:2] for each in _in_prompts(text)]
        self._pattern = re.compile("|".join(map(re.escape, self._markers)))
        self._placeholder = str(secrets.randbits(64))

    def hint(self, text: str, render: Callable[..., str], messages: list[Any], **settings: Any) -> ThinkingHint:
        """`text` is what `render` made of the rest. A message that the reply continues is part of the reply."""
        if not _last(self._markers, text):
            return ThinkingHint.CHAT
        count = len(messages) - bool(settings.get("continue_final_message"))
        given = [list(messages[:count]), settings.get("tools")]
        if (hidden := self._hide(given)) == given:
            return ThinkingHint.CHAT
        text = render([*hidden[0], *messages[count:]], **settings | {"tools": hidden[1]})
        is_typed = text.rfind(self._placeholder) >= _last(self._markers, text)
        return ThinkingHint.NOT_BEGUN if is_typed else ThinkingHint.CHAT

    def _hide(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._hide(key): self._hide(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self._hide(each) for each in value]
        if not isinstance(value, str):
            return value
        value = self._pattern.sub(self._placeholder, value)
        # The next part or message could finish a marker.
        solid = value.rstrip()
        is_begun = any(start_of_partial(solid, each) < len(solid) for each in self._markers)
        return solid + self._placeholder if is_begun else value


class PromptThinking:
    def __init__(self, options: Options, tokenizer: Tokenizer, eos_token_ids: Collection[int]) -> None:
        """In `tokenizer`, the markers of thinking and of calls are not special tokens."""
        self._harmony = find_harmony(tokenizer)
        texts = THINKING_MARKERS if self._harmony else marker_texts(options)
        self._markers, self._tokenizer = texts[:2] if texts else None, tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._turn_ids = {*eos_token_ids, *(index for index, token in added.items() if token.special)}

    def read(self, prompt_ids: Sequence[int], hint: ThinkingHint = ThinkingHint.RAW) -> tuple[int, bool]:
        """The count of thinking tokens that the prompt leaves open, and whether the thinking has yet to begin."""
        if self._harmony:
            return self._harmony.read_thinking(prompt_ids)
        if self._markers is None or hint is ThinkingHint.ENDED:
            return NOT_THINKING, False
        if hint is ThinkingHint.NOT_BEGUN:
            return NOT_THINKING, True
        starts, ends = map(_in_prompts, self._markers)
        for tokens in self._endings_of_last_turn(prompt_ids):
            text = self._tokenizer.decode(tokens)
            if _last(starts, text) > (end := _last(ends, text)):
                return self._count_after(starts, tokens), False
            if end:
                return NOT_THINKING, False
        return NOT_THINKING, True

    def _endings_of_last_turn(self, prompt_ids: Sequence[int]) -> Iterator[list[int]]:
        """Ever longer suffixes, since a marker is usually among the last few tokens."""
        backwards, tokens = takewhile(lambda token: token not in self._turn_ids, reversed(prompt_ids)), list[int]()
        while more := list(islice(backwards, 16 + 8 * len(tokens))):
            tokens = more[::-1] + tokens
            yield tokens

    def _count_after(self, markers: Collection[str], tokens: list[int]) -> int:
        def has_marker(part: list[int]) -> bool:
            return _last(markers, self._tokenizer.decode(part)) > 0

        rest = tokens[-bisect_left(range(len(tokens)), True, 1, key=lambda count: has_marker(tokens[-count:])) :]
        return len(rest) - bisect_left(range(len(rest)), True, key=lambda count: has_marker(rest[:count]))

    def markers_for_stops(self, hint: ThinkingHint) -> tuple[str, str] | None:
        """None for a raw completion, where stop strings fire anywhere, since its callers may stop mid-thought."""
        return None if hint is ThinkingHint.RAW else self._markers

    def reasoning_ended(self, request: Request) -> bool | None:
        """vLLM's field, for a chat whose tokens are handed on. `hint_from` reads it."""
        if self._markers is None:
            return None
        if self._harmony:
            return request.processing.thinking_budget == 0
        thought, may_begin = self.read(request.prompt_ids)
        if request.processing.prompt_thinking_tokens != NOT_THINKING or may_begin:
            return False
        # False would let a start marker that a user typed open the thinking.
        return thought != NOT_THINKING or not (request.grammar and request.grammar.may_think_first)

    def hint_from(self, prompt_ids: Sequence[int], reasoning_ended: bool | None, is_chat: bool = True) -> ThinkingHint:
        if reasoning_ended is None:
            return ThinkingHint.CHAT if is_chat else ThinkingHint.RAW
        if reasoning_ended:
            return ThinkingHint.ENDED
        return ThinkingHint.NOT_BEGUN if self.read(prompt_ids)[0] == NOT_THINKING else ThinkingHint.CHAT

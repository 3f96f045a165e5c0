"""Follows a user's text through the chat template, wherever it could start a control token.

A mark goes after the first character of each such place. It is a random number, new for each prompt, so nobody can
imitate it, and `tojson`, `trim` and `lower` leave it whole.
"""

import heapq
import re
import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from .control_tokens import control_tokens, is_in_model
from .prompt_thinking import ThinkingHint

_CALLERS_ROLES = ("system", "developer", "assistant")
# Templates compare these fields with words of their own.
_KEYWORD_FIELDS = ("role", "type")
# A template with one of these can make a control token of text that holds none.
_REWRITES = re.compile(r"[.|]\s*(replace|lower|upper)\b|\.split\([^)]*\)(?!\[)")
_FILTERED_KEYWORD = re.compile(r"""\b(role|type)\b['"\]]*(\s*[.|]\s*\w+(\([^)]*\))?)+""")
# Neither a letter nor a space, and no normalizer changes it.
_MASK = "\N{FULL BLOCK}"
# A search holds the GIL, so long text is taken in windows.
_WINDOW_CHARS = 1 << 16


class PromptText(NamedTuple):
    text: str
    # As long as `text`, with the control tokens that must stay text made unreadable. None if there are none.
    masked: str | None = None
    thinking: ThinkingHint = ThinkingHint.RAW

    def last(self, num_chars: int) -> "PromptText":
        return PromptText(self.text[-num_chars:], self.masked and self.masked[-num_chars:], self.thinking)


def _any_of(texts: Collection[str]) -> str:
    """A pattern in the form of a trie, since a vocabulary may reserve thousands of tokens."""
    if "" in texts:
        return ""
    groups = groupby(sorted(texts), key=lambda text: text[0])
    branches = [re.escape(first) + _any_of([text[1:] for text in group]) for first, group in groups]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"


class _Search:
    """Finds the offsets at which any of some tokens starts."""

    def __init__(self, tokens: Collection[str]) -> None:
        self.first_chars = {token[0] for token in tokens}
        self.longest = max(map(len, tokens), default=0)
        self.prefixes = {token[:end] for token in tokens for end in range(1, len(token))}
        self._whole, self._first = re.compile(_any_of(tokens)), re.compile(_any_of(self.first_chars))

    def is_in(self, text: str) -> bool:
        return next(self.whole(text), None) is not None

    def whole(self, text: str) -> Iterator[int]:
        for start in range(0, len(text), _WINDOW_CHARS):
            place, end = start, start + _WINDOW_CHARS
            while (found := self._whole.search(text, place, end + self.longest)) and found.start() < end:
                yield found.start()
                place = found.start() + 1

    def unfinished(self, text: str) -> list[int]:
        """At the end of the text, where the next part or message could finish them."""
        text = text.rstrip()
        starts = (found.start() for found in self._first.finditer(text, max(0, len(text) - self.longest)))
        return [start for start in starts if text[start:] in self.prefixes]


class Scanner:
    """Knows what could become a control token under one tokenizer and template."""

    def __init__(self, tokenizer: Tokenizer, markup: str) -> None:
        tokens = control_tokens(tokenizer, markup)
        texts = {token.content.strip() for token in tokens.values()}
        self._normalizer, self._typed = tokenizer.normalizer, _Search(texts)
        self._is_rewritten = bool(_REWRITES.search(_FILTERED_KEYWORD.sub("", markup)))
        # What follows a token's start that the template writes before a value, as in '<|' + name + '|>'.
        openers = [each for each in self._typed.prefixes if each in markup and _stands_before_a_value(each, markup)]
        self._rests = {text[len(opener) :] for opener in openers for text in texts if text.startswith(opener)}
        self._rest_starts = {rest[:end] for rest in self._rests for end in range(1, len(rest))}
        self._rest = re.compile(_any_of(self._rests))
        self._normalized = None
        if self._normalizer:
            exposed = [
                self._normalize(token.content.strip())
                for index, token in tokens.items()
                if token.normalized or is_in_model(tokenizer, index, token.content)
            ]
            self._normalized = _Search(set(filter(None, exposed))) if exposed else None

    def _normalize(self, text: str) -> str:
        # The zeros take what a normalizer does to the ends of a text, such as SentencePiece's leading space.
        windows = (f"0{text[start : start + _WINDOW_CHARS]}0" for start in range(0, len(text), _WINDOW_CHARS))
        return "".join(self._normalizer.normalize_str(window).partition("0")[2][:-1] for window in windows)

    def count(self, text: str) -> int:
        """How often a control token is spelt, before and after the normalizer."""
        normalized = self._normalized.whole(self._normalize(text)) if self._normalized else ()
        return sum(1 for places in (self._typed.whole(text), normalized) for _ in places)

    def scan(self, text: str, with_fragments: bool) -> tuple[bool, list[Iterable[int]]]:
        """Whether the text holds a whole token, and rising series of the places to mark.

        A fragment makes a token only together with other text, or once the template has changed it.
        """
        has_token, marks_all = self._typed.is_in(text), with_fragments and self._is_rewritten
        if self._normalized and (normal := self._normalize(text)) != text:
            # Offsets in the normalized text differ from those in the original.
            has_normal_token = self._normalized.is_in(normal)
            has_token |= has_normal_token
            marks_all |= has_normal_token or (with_fragments and bool(self._normalized.unfinished(normal)))
        series: list[Iterable[int]] = []
        if marks_all or has_token:
            series.append(self._all_starts(text) if marks_all else self._typed.whole(text))
        if with_fragments:
            series += filter(None, (self._typed.unfinished(text), self._finishing(text)))
        return has_token, series

    def _finishing(self, text: str) -> list[int]:
        if self._rests and (self._rest.match(rest := text.lstrip()) or rest.rstrip() in self._rest_starts):
            return [len(text) - len(rest)]
        return []

    def _all_starts(self, text: str) -> Iterable[int]:
        chars = self._typed.first_chars
        if self._normalized:
            wanted = self._normalized.first_chars
            chars = chars | {char for char in set(text) if wanted.intersection(self._normalize(char))}
        return (found.start() for found in re.finditer(_any_of(chars), text))


def _stands_before_a_value(text: str, template: str) -> bool:
    return bool(re.search(re.escape(text) + r"""(\s*\{\{|['"]\s*(\+|~|-?\}\}))""", template))


class MarkedChat:
    """A conversation with marks in its user and tool messages."""

    def __init__(self, scanner: Scanner, messages: list[Any]) -> None:
        self._scanner, self._marked_chars = scanner, set[str]()
        # Only its first digit is a 9, so digits before it cannot shift a match.
        self._mark = f"9{secrets.randbits(48):016o}"
        self.has_whole_token = False
        self.messages = [
            self._mark_value(each) if isinstance(each, Mapping) and each.get("role") not in _CALLERS_ROLES else each
            for each in messages
        ]

    @property
    def has_marks(self) -> bool:
        return bool(self._marked_chars)

    def read(self, rendered: str) -> PromptText:
        """Takes the marks out of what the template made of `messages`."""
        chars = {case for each in self._marked_chars for case in (each, each.lower()[-1], each.upper()[-1])}
        texts, masks, start = [], [], 0
        while start < len(rendered):
            last_mark = rendered.find(self._mark, start + _WINDOW_CHARS)
            end = len(rendered) if last_mark < 0 else last_mark + len(self._mark)
            window, start = rendered[start:end], end
            texts.append(window.replace(self._mark, ""))
            for char in chars:
                window = window.replace(char + self._mark, _MASK)
            masks.append(window.replace(self._mark, ""))
        return PromptText("".join(texts), "".join(masks))

    def _mark_value(self, value: Any, is_keyword: bool = False) -> Any:
        if isinstance(value, str):
            return self._mark_text(value, is_keyword)
        if isinstance(value, Mapping):
            return {
                self._mark_value(key, True): self._mark_value(each, key in _KEYWORD_FIELDS)
                for key, each in value.items()
            }
        return [self._mark_value(each) for each in value] if isinstance(value, list | tuple) else value

    def _mark_text(self, text: str, is_keyword: bool) -> str:
        has_token, series = self._scanner.scan(text, with_fragments=not is_keyword)
        if not series:
            return text
        self.has_whole_token |= has_token
        windows, end = [], 0
        for _, places in groupby(heapq.merge(*series), key=lambda place: place // _WINDOW_CHARS):
            cuts = [end, *(place + 1 for place in dict.fromkeys(places))]
            self._marked_chars.update(text[cut - 1] for cut in cuts[1:])
            windows.append(self._mark.join(text[first:last] for first, last in pairwise(cuts)))
            end = cuts[-1]
        return self._mark.join([*windows, text[end:]])

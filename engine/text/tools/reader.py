"""Reads text that is still arriving. A method yields until it can answer, so no answer depends on the cuts."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from ..detokenizer import start_of_partial

T = TypeVar("T")
Waits = Generator[None, None, T]
Give = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_SCALAR = re.compile(r"[\w.+-]*")
# Outside a string, `<` is never JSON: it is the closing marker of a call that lacks a bracket.
_IN_STRING, _OUTSIDE = re.compile(r'["\\]'), re.compile(r'["{}\[\]<]')


class Reader:
    def __init__(self) -> None:
        self._text, self._is_whole = "", False
        self._taken: list[str] = []

    def feed(self, text: str, is_last: bool) -> None:
        self._text, self._is_whole = self._text + text, is_last

    def cut(self) -> str:
        """All that was read since the last cut."""
        taken, self._taken = self._taken, []
        return "".join(taken)

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        self._taken.append(taken)
        return taken

    def peek(self) -> Waits[str]:
        """The next character, or none at the end."""
        while not self._text and not self._is_whole:
            yield
        return self._text[:1]

    def run_of(self, characters: re.Pattern[str] = _SPACE) -> Waits[str]:
        run = ""
        while (yield from self.peek()) and (match := characters.match(self._text)) and match.end():
            run += self._take(match.end())
        return run

    def sees(self, marker: str) -> Waits[bool]:
        while len(self._text) < len(marker) and marker.startswith(self._text) and not self._is_whole:
            yield
        return self._text.startswith(marker)

    def accept(self, marker: str) -> Waits[bool]:
        if is_next := (yield from self.sees(marker)):
            self._take(len(marker))
        return is_next

    def accept_spaced(self, marker: str) -> Waits[bool]:
        yield from self.run_of()
        return (yield from self.accept(marker))

    def through(self, markers: Sequence[str], give: Give) -> Waits[str]:
        """Gives the text before the first marker, and returns that marker, or none at the end."""
        pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        while True:
            match, end = pattern.search(self._text), len(self._text)
            if not self._is_whole:
                end = min((start_of_partial(self._text, marker) for marker in markers), default=end)
            if match and match.start() <= end:
                give(self._take(match.start()))
                return self._take(len(match[0]))
            give(self._take(end))
            if self._is_whole:
                return ""
            yield

    def json_value(self, give: Give) -> Waits[None]:
        """Gives one value as it is written, without checking it."""
        if (yield from self.peek()) not in ('"', "{", "["):
            give((yield from self.run_of(_SCALAR)))
            return
        depth, is_in_string, at = 0, False, 0
        while True:
            while match := (_IN_STRING if is_in_string else _OUTSIDE).search(self._text, at):
                character, at = match[0], match.end() + (match[0] == "\\")
                is_in_string ^= character == '"'
                depth += (character in "{[") - (character in "}]")
                if character == "<" or not (depth or is_in_string):
                    give(self._take(at - (character == "<")))
                    return
            # An escape may reach into the next delta.
            at = max(0, at - len(self._text))
            give(self._take(len(self._text)))
            if self._is_whole:
                return
            yield

"""Reads text that is still arriving. A method yields until it has enough text, so chunking changes no result."""

import re
from collections.abc import Callable, Generator, Iterable
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Waits = Generator[None, None, T]
Give = Callable[[str], object]

_SPACE = re.compile(r"\s*")


@lru_cache(256)
def _any_of(markers: tuple[str, ...], may_be_cut: bool) -> re.Pattern[str]:
    starts = {marker[:end] for marker in markers for end in range(1, len(marker))} if may_be_cut else set()
    return re.compile("|".join([*map(re.escape, markers), *(re.escape(each) + r"\Z" for each in starts)]) or "(?!)")


class Reader:
    def __init__(self) -> None:
        self.position = 0  # in all the text
        self._text, self._at, self._is_whole, self._is_cut_short = "", 0, False, True
        self._taken: list[str] = []

    def feed(self, text: str, is_last: bool, is_cut_short: bool = True) -> None:
        self._text, self._at = self._text[self._at :] + text, 0
        self._is_whole, self._is_cut_short = is_last, is_cut_short

    def mark(self) -> int:
        return len(self._taken)

    def since(self, mark: int) -> str:
        return "".join(self._taken[mark:])

    def rewind(self, mark: int) -> None:
        text = self.since(mark)
        del self._taken[mark:]
        self.position -= len(text)
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    def take(self, count: int) -> str:
        """Only characters that `peek` or `sees` has shown to be there."""
        if taken := self._text[self._at : self._at + count]:
            self._taken.append(taken)
            self._at += len(taken)
            self.position += len(taken)
        return taken

    def peek(self, count: int = 1) -> Waits[str]:
        """The next characters, or fewer at the end."""
        while len(self._text) < self._at + count and not self._is_whole:
            yield
        return self._text[self._at : self._at + count]

    def sees_own_end(self) -> Waits[bool]:
        """Whether the text ends here because the model stopped, and not because it was cut off."""
        return not (yield from self.peek()) and not self._is_cut_short

    def run_of(self, characters: re.Pattern[str] = _SPACE, give: Give | None = None) -> Waits[str]:
        start = self.mark()
        while (yield from self.peek()) and (match := characters.match(self._text, self._at)) and match[0]:
            self.take(len(match[0]))
            if give:
                give(match[0])
        return self.since(start)

    def sees(self, *markers: str) -> Waits[str]:
        """The marker that comes next, if any does."""
        for marker in markers:
            while (seen := self._text[self._at : self._at + len(marker)]) != marker:
                if self._is_whole or not marker.startswith(seen):
                    break
                yield
            else:
                return marker
        return ""

    def accept(self, *markers: str) -> Waits[str]:
        return self.take(len((yield from self.sees(*markers))))

    def accept_spaced(self, *markers: str) -> Waits[str]:
        yield from self.run_of()
        return (yield from self.accept(*markers))

    def accept_each(self, markers: Iterable[str]) -> Waits[int]:
        """In order, with the white space around them. Counts those that are there."""
        count = 0
        for marker in markers:
            count += bool((yield from self.accept_spaced(marker)))
        yield from self.run_of()
        return count

    def before(self, markers: tuple[str, ...], give: Give | None = None) -> Waits[str]:
        """Gives the text before the first marker, and returns that marker unread, or none at the end."""
        while True:
            match = _any_of(markers, not self._is_whole).search(self._text, self._at)
            text = self.take((match.start() if match else len(self._text)) - self._at)
            if give and text:
                give(text)
            if match and match[0] in markers:
                return match[0]
            if self._is_whole:
                return ""
            yield

    def through(self, markers: tuple[str, ...], give: Give | None = None) -> Waits[str]:
        return self.take(len((yield from self.before(markers, give))))

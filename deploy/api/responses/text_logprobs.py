"""Finds the tokens that wrote each piece of a parsed answer, to give their logprobs with it."""

from collections import deque

from ..openai.logprob_formats import Json


class TextLogprobs:
    def __init__(self) -> None:
        self._written, self._place = bytearray(), 0
        self._waiting: deque[tuple[int, Json]] = deque()  # each token that is not passed yet, by where it ends
        self._starts: set[int] = set()

    def add(self, entries: list[Json]) -> None:
        """Takes a chat's logprobs."""
        for entry in entries:
            self._starts.add(len(self._written))
            self._written += bytes(entry["bytes"])
            self._waiting.append((len(self._written), entry))

    def take(self, text: str) -> list[Json]:
        """For the next piece of thinking or text. A token that two pieces share goes with the first."""
        start, end = self._find(text.encode())
        self._place, taken = end, []
        while self._waiting and self._waiting[0][0] - len(self._waiting[0][1]["bytes"]) < end:
            token_end, entry = self._waiting.popleft()
            if token_end > start:
                taken.append(entry)
        return taken

    def _find(self, wanted: bytes) -> tuple[int, int]:
        """What the parsers dropped lies between two pieces. A short piece could also be found inside such a marker."""
        start = self._written.find(wanted, self._place)
        if start < 0:
            return self._place, len(self._written)  # not valid UTF-8, or with a special token that was skipped
        for _ in range(16):
            if start == self._place or start in self._starts or self._written[start - 1] in b" \t\n>]":
                break
            if (later := self._written.find(wanted, start + 1)) < 0:
                break
            start = later
        return start, start + len(wanted)

"""Splits an answer into text and tool calls. The result does not depend on how the stream is chunked."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from ...config.tool_parsers import ToolFormat
from .calls import CallReader, Piece
from .names import NAME_CHARACTERS
from .reader import Reader, Waits

__all__ = ["NAME_CHARACTERS", "Piece", "ToolParser", "joined"]


def joined(pieces: list[Piece]) -> list[Piece]:
    """Merges neighbouring pieces of one kind."""
    result: list[Piece] = []
    for kind, group in groupby(pieces, key=lambda piece: piece.kind):
        run = list(group)
        result += run if kind == "call" else [Piece(kind, "".join(piece.text for piece in run))]
    return result


class ToolParser:
    """Takes each tool's schema by its name. What begins like a call and names no tool comes out as text."""

    def __init__(self, form: ToolFormat, tools: Mapping[str, dict[str, Any]]) -> None:
        self._form, self._reader, self._pieces = form, Reader(), list[Piece]()
        self._calls = CallReader(self._reader, form, tools, self._give_call)
        self._held_space, self._num_calls = list[str](), 0
        self._reading = self._read_answer()

    def add(self, text: str, is_last: bool, is_cut_short: bool = True) -> list[Piece]:
        """If the model stopped by itself, the closing tags that its last call lacks are assumed."""
        self._reader.feed(text, is_last, is_cut_short)
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return joined(pieces)

    def _give_content(self, text: str) -> None:
        """White space is held back, since any that precedes a call belongs to the call."""
        if solid := text.rstrip():
            self._pieces.append(Piece("content", "".join(self._held_space) + solid))
            self._held_space = []
        self._held_space.append(text[len(solid) :])

    def _give_call(self, piece: Piece) -> None:
        self._num_calls += piece.kind == "call"
        self._pieces.append(piece)

    def _read_answer(self) -> Waits[None]:
        reader, form = self._reader, self._form
        self._give_content((yield from reader.run_of()))
        while form.bare_start and (yield from reader.sees(form.bare_start)):
            if rest := (yield from self._calls.read(is_bare=True)):
                self._give_content(rest)
                break
            self._give_content((yield from reader.run_of()))
        while marker := (yield from reader.through(form.openers + form.wrappers, self._give_content)):
            if marker in form.wrappers:
                yield from reader.run_of()
                continue
            num_before = self._num_calls
            rest = yield from self._calls.read()
            self._give_content(rest if self._num_calls > num_before else marker + rest)
        if (space := "".join(self._held_space)) and not self._num_calls:
            self._pieces.append(Piece("content", space))

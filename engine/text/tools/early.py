"""Calls that begin in the thinking.

A model may make its call without ending the thinking first, and it may draft a call there that it never makes. Only
the rest of the reply tells these apart, so such a call counts if the model then stops without an answer.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...config.tool_parsers import ToolFormat
from .calls import CallReader, Piece
from .parser import joined
from .reader import Reader, Waits
from .values import kinds_of


class Parts(NamedTuple):
    thinking: str
    answer: str
    calls: str = ""  # as the model wrote them; they take the answer's place


class _Scanner:
    """Passes the thinking on, but holds back the calls at its end."""

    def __init__(self, form: ToolFormat, tools: Mapping[str, dict[str, Any]]) -> None:
        self.held: list[str] = []
        self.holds_calls = self.ends_amid_call = False
        self.last_block = ""  # the last calls that were passed on, if they stood on lines of their own
        self.num_broken = 0  # calls that were begun, and are not whole
        self._form, self._tools, self._reader = form, tools, Reader()
        self._passed, self._pieces, self._begins_line = list[str](), list[Piece](), True
        self._calls = CallReader(self._reader, form, tools, self._pieces.append, expects_text=True)
        self._reading = self._read()

    def add(self, text: str, is_last: bool, is_cut_short: bool) -> str:
        self._reader.feed(text, is_last, is_cut_short)
        next(self._reading, None)
        passed, self._passed = self._passed, []
        return "".join(passed)

    def _give_text(self, text: str) -> None:
        if self.held and not text.strip():
            self.held.append(text)
            return
        held = "".join(self.held)
        if self.holds_calls:
            space = held[len(held.rstrip()) :] + text[: len(text) - len(text.lstrip())]
            self.last_block = held if self._begins_line and "\n" in space else ""
        self._passed += [held, text]
        self.held, self.holds_calls, self._begins_line = [], False, text.endswith("\n")

    def _read(self) -> Waits[None]:
        reader, form = self._reader, self._form
        # A call that needs no opener must begin a line.
        bare = ("\n" + form.bare_start,) if form.bare_start else ()
        if bare and (yield from reader.sees(form.bare_start)):
            yield from self._read_calls("")
        while marker := (yield from reader.before(form.openers + form.wrappers + bare, self._give_text)):
            if marker in bare:
                self._give_text(reader.take(1))
                yield from self._read_calls("")
            elif marker in form.wrappers:
                self.held.append(reader.take(len(marker)))
            else:
                yield from self._read_calls(reader.take(len(marker)))

    def _read_calls(self, opener: str) -> Waits[None]:
        reader, form, start = self._reader, self._form, self._reader.mark()
        self._pieces.clear()
        rest = yield from self._calls.read(is_bare=not opener)
        text, is_last = opener + reader.since(start), not (yield from reader.peek())
        is_closed = is_last or not form.tags or text.rstrip().endswith(form.closers)
        if is_closed and not rest and self._are_whole():
            self.held.append(text)
            self.holds_calls = True
            return
        self.num_broken += 1
        if is_last:
            self.held.append(text)
            self.ends_amid_call = True
        elif text.endswith("\n"):
            # A call without an opener may follow.
            reader.rewind(start)
            self._give_text(opener + reader.take(len(text) - len(opener) - 1))
        else:
            self._give_text(text)

    def _are_whole(self) -> bool:
        pieces = joined(self._pieces)
        return [piece.kind for piece in pieces] == ["call", "arguments"] * max(1, len(pieces) // 2) and all(
            text in self._tools if kind == "call" else "object" in kinds_of(text) for kind, text in pieces
        )


class EarlyCalls:
    def __init__(self, form: ToolFormat, tools: Mapping[str, dict[str, Any]], forced_end: str = "") -> None:
        """`forced_end` is what a thinking budget may have put into the middle of a call."""
        self._form, self._tools, self._forced_end = form, tools, forced_end
        self._scanner, self._answer = _Scanner(form, tools), list[str]()
        self._has_ended, self._is_settled, self._end = False, False, ""

    def add(self, thinking: str, end: str, answer: str, is_last: bool, is_cut_short: bool) -> Parts:
        """`end` is the end marker, once it has come. A reply that is cut short might have gone on to an answer."""
        scanner = self._scanner
        if self._is_settled:
            return Parts(thinking, answer)
        if not self._has_ended:
            self._has_ended, self._end = bool(end or answer) or is_last, end
            thinking = scanner.add(thinking, self._has_ended, is_cut_short or bool(end))
        self._answer.append(answer)
        is_in_doubt = scanner.ends_amid_call or (scanner.holds_calls and not answer.strip())
        if not self._has_ended or (is_in_doubt and not is_last):
            return Parts(thinking, "")
        self._is_settled, held, answer = True, "".join(scanner.held), "".join(self._answer)
        if is_last and not is_cut_short:
            if scanner.ends_amid_call and self._end and (calls := self._across(held, answer)):
                return Parts(thinking, "", calls)
            if scanner.holds_calls and not scanner.ends_amid_call and not answer.strip():
                return Parts(thinking, "", held)
            if not self._end and not scanner.ends_amid_call:
                return Parts(thinking + held, answer, scanner.last_block)
        return Parts(thinking + held, answer)

    def _across(self, held: str, answer: str) -> str:
        """The calls, if the one that the marker interrupts goes on after it. A value may also quote the marker."""
        for text in ((held + self._end + answer).replace(self._forced_end, "", 1), held + answer):
            trial = _Scanner(self._form, self._tools)
            trial.add(text, is_last=True, is_cut_short=False)
            if not trial.num_broken:
                return text
        return ""

"""Reads the calls that follow an opener, in any of the formats."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json

from ...config.tool_parsers import ToolFormat
from .literals import RawQuote, quoted, read_literal
from .names import NAME, read_name
from .reader import Give, Reader, Waits
from .tagged import TaggedReader
from .values import as_json, types_of, word_as_json

_BETWEEN = re.compile(r"[\s,;]*")
_ARGUMENT_KEYS = ("arguments", "parameters")


class Piece(NamedTuple):
    kind: Literal["reasoning", "content", "call", "arguments", "break"]
    # For a call, the tool's name; its arguments follow, as pieces of JSON.
    # A break stands before a further Harmony message of thinking or content, and has that kind as its text.
    text: str


class CallReader:
    def __init__(
        self,
        reader: Reader,
        form: ToolFormat,
        tools: Mapping[str, dict[str, Any]],
        give: Callable[[Piece], object],
        expects_text: bool = False,
    ) -> None:
        self._reader, self._form, self._tools, self._give = reader, form, tools, give
        self._tagged = TaggedReader(reader, form, tools, self._give_arguments, expects_text) if form.tags else None

    def read(self, is_bare: bool = False) -> Waits[str]:
        """Returns what it has read and found to be no call. Calls without an opener must name one of the tools."""
        reader, start = self._reader, self._reader.mark()
        yield from reader.run_of()
        if self._form.is_python:
            end = yield from self._read_list(self._read_python_call, is_bare)
        elif (yield from reader.sees("{", "[")):
            end = yield from self._read_list(self._read_json_call, is_bare)
        else:
            end = reader.mark() if (yield from self._read_named_call()) else None
        if end is None:
            return reader.since(start)
        if rest := reader.since(end):
            return rest
        if not is_bare or (yield from reader.sees(*self._form.closers)):
            yield from reader.accept_each(self._form.closers)
        return ""

    def _give_arguments(self, text: str) -> None:
        if text:
            self._give(Piece("arguments", text))

    def _read_list(self, read_call: Callable[[bool], Waits[bool]], is_bare: bool) -> Waits[int | None]:
        """One call, several, or a list. Returns the mark after the last."""
        reader, end = self._reader, None
        is_list = yield from reader.accept("[")
        while (yield from read_call(is_bare)):
            yield from reader.run_of(_BETWEEN)
            if is_list and (yield from reader.accept("]")):
                return reader.mark()
            end = reader.mark()
        return end

    def _read_value(self, give: Give, name: str = "", key: str | None = None) -> Waits[bool]:
        """All the arguments of the tool `name`, or with `key` one of them."""
        parameters = self._tools.get(name, {})

        def spell(word: str, member: str | None) -> str:
            return word_as_json(word, parameters, member if key is None else key if is_word else None)

        def takes_text(member: str) -> bool:
            return "string" in (types_of(parameters, member) or {"string"})

        raw = RawQuote(self._form.quote, takes_text) if self._form.quote else None
        is_word = not (yield from self._reader.sees("{", "[", "("))
        return (yield from read_literal(self._reader, give, spell, self._form.closers, raw))

    def _read_whole_value(self) -> Waits[str]:
        parts: list[str] = []
        yield from self._read_value(parts.append)
        return "".join(parts)

    def _read_json_call(self, is_bare: bool) -> Waits[bool]:
        reader, name, arguments, has_streamed = self._reader, "", "", False
        if not (yield from reader.accept_spaced("{")):
            return False
        yield from reader.run_of()
        while (yield from reader.sees('"', "'")):
            key = _text_in((yield from self._read_whole_value()))
            # Without an opener it may be an answer in JSON, which should not be held back for long.
            if is_bare and not name and key not in ("type", "name", *_ARGUMENT_KEYS):
                return False
            yield from reader.accept_each([":"])
            if key in _ARGUMENT_KEYS and name and not has_streamed and (yield from reader.sees("{")):
                has_streamed = True
                yield from self._read_value(self._give_arguments, name)
            else:
                value = yield from self._read_whole_value()
                if key in _ARGUMENT_KEYS and value != "null":
                    arguments = _object_in(value)
                elif key == "name" and not name:
                    if not (name := _text_in(value)) or (is_bare and name not in self._tools):
                        return False
                    self._give(Piece("call", name))
            yield from reader.run_of(_BETWEEN)
        is_closed = (yield from reader.accept("}")) or (yield from reader.sees(*self._form.closers))
        if name and not has_streamed:
            self._give_arguments(arguments or ("{}" if is_closed else ""))
        return bool(name)

    def _read_named_call(self) -> Waits[bool]:
        if not (name := (yield from read_name(self._reader, self._form, self._tools))):
            return False
        self._give(Piece("call", name))
        if self._tagged:
            yield from self._tagged.read(name)
        elif (yield from self._reader.sees("{")):
            yield from self._read_value(self._give_arguments, name)
        else:
            self._give_arguments("{}")
        return True

    def _read_keyword(self) -> Waits[str]:
        yield from self._reader.run_of(_BETWEEN)
        key = yield from self._reader.run_of(NAME)
        return key if key and (yield from self._reader.accept_each(["="])) else ""

    def _read_python_call(self, is_bare: bool) -> Waits[bool]:
        reader, separator = self._reader, ""
        yield from reader.run_of()
        name = yield from reader.run_of(NAME)
        if not name or (is_bare and name not in self._tools) or not (yield from reader.accept("(")):
            return False
        start = reader.mark()
        if not (key := (yield from self._read_keyword())):
            reader.rewind(start)
            yield from reader.run_of()
            if not (yield from reader.sees(")")):
                return False
        self._give(Piece("call", name))
        self._give_arguments("{")
        while key:
            self._give_arguments(f"{separator}{quoted(key)}: ")
            if not (yield from self._read_value(self._give_arguments, name, key)):
                return True
            start, separator = reader.mark(), ", "
            key = yield from self._read_keyword()
        # Anything but keywords, such as a sum, leaves the arguments unclosed.
        reader.rewind(start)
        yield from reader.run_of(_BETWEEN)
        if (yield from reader.accept(")")) or (yield from reader.sees("]")):
            self._give_arguments("}")
        return True


def _text_in(written: str) -> str:
    """A JSON string's text. Anything else has none."""
    try:
        return from_json(written) if written.startswith('"') else ""
    except ValueError:
        return ""


def _object_in(written: str) -> str:
    """Some models write the object as a string."""
    if not (text := _text_in(written)):
        return "{}" if written == '""' else written
    return converted if (converted := as_json(text, {"object"})).startswith("{") else text

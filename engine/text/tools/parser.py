"""Parts an answer into text and tool calls, alike wherever it is cut."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json

from .formats import Tags, ToolFormat
from .reader import Reader, Waits
from .values import as_json, quoted, types_of

NAME_CHARACTERS = r"[\w.:/-]"
_NAME, _BETWEEN = re.compile(f"{NAME_CHARACTERS}*"), re.compile(r"[\s,;]*")
_ARGUMENT_KEYS = ("arguments", "parameters")


class Piece(NamedTuple):
    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str  # for a call, the tool's name; its arguments follow, as pieces of JSON


class ToolParser:
    """Takes each tool's schema by its name. What begins like a call and names no tool comes out as text."""

    def __init__(self, form: ToolFormat, tools: Mapping[str, dict[str, Any]]) -> None:
        self._form, self._tools = form, tools
        self._reader, self._pieces = Reader(), list[Piece]()
        self._held_space, self._has_call = "", False
        self._reading = self._read_answer()

    def add(self, text: str, is_last: bool) -> list[Piece]:
        self._reader.feed(text, is_last)
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _give_content(self, text: str) -> None:
        """White space waits, since that before a call belongs to the call."""
        if solid := text.rstrip():
            self._pieces.append(Piece("content", self._held_space + solid))
            self._held_space = ""
        self._held_space += text[len(solid) :]

    def _give_arguments(self, text: str) -> None:
        if text:
            self._pieces.append(Piece("arguments", text))

    def _begin_call(self, name: str) -> None:
        self._has_call = True
        self._pieces.append(Piece("call", name))

    def _read_answer(self) -> Waits[None]:
        reader, form = self._reader, self._form
        self._give_content((yield from reader.run_of()))
        reader.cut()
        if form.bare_start and (yield from reader.sees(form.bare_start)):
            yield from self._read_json_calls(is_bare=True)
            self._give_content(reader.cut())
        while marker := (yield from reader.through(form.openers + form.wrappers, self._give_content)):
            reader.cut()
            yield from reader.run_of()
            if marker in form.wrappers:
                continue
            is_json = (yield from reader.peek()) in ("{", "[")
            if (yield from self._read_json_calls(is_bare=False) if is_json else self._read_named_call()):
                yield from self._accept_any(form.closers)
            else:
                self._give_content(marker + reader.cut())
        if self._held_space and not self._has_call:
            self._pieces.append(Piece("content", self._held_space))

    def _accept_any(self, markers: Sequence[str]) -> Waits[None]:
        for marker in markers:
            yield from self._reader.accept_spaced(marker)
        yield from self._reader.run_of()

    def _read_json_calls(self, is_bare: bool) -> Waits[bool]:
        """One object, several, or a list. Leaves uncut what was no call."""
        reader, num_calls = self._reader, 0
        is_list = yield from reader.accept("[")
        while (yield from reader.accept_spaced("{")):
            if not (yield from self._read_json_call(is_bare)):
                if num_calls:
                    self._give_content(reader.cut())
                return num_calls > 0
            num_calls += 1
            yield from reader.run_of(_BETWEEN)
            reader.cut()
        if num_calls and is_list:
            yield from reader.accept("]")
            reader.cut()
        return num_calls > 0

    def _read_whole_value(self) -> Waits[str]:
        parts: list[str] = []
        yield from self._reader.json_value(parts.append)
        return "".join(parts)

    def _read_json_call(self, is_bare: bool) -> Waits[bool]:
        reader, name, arguments, has_streamed = self._reader, "", "", False
        yield from reader.run_of()
        while (yield from reader.sees('"')):
            key = _text_in((yield from self._read_whole_value()))
            # Without an opener it may be an answer in JSON, which should not be held back for long.
            if is_bare and not name and key not in ("type", "name", *_ARGUMENT_KEYS):
                return False
            yield from self._accept_any([":"])
            if key in _ARGUMENT_KEYS and name and not has_streamed and (yield from reader.sees("{")):
                has_streamed = True
                yield from reader.json_value(self._give_arguments)
            else:
                value = yield from self._read_whole_value()
                if key in _ARGUMENT_KEYS and value != "null":
                    # Some models write the object as a string.
                    arguments = _text_in(value) or value
                elif key == "name" and not name:
                    if not (name := _text_in(value)) or (is_bare and name not in self._tools):
                        return False
                    self._begin_call(name)
            yield from reader.run_of(_BETWEEN)
        is_closed = yield from reader.accept("}")
        if name and not has_streamed:
            self._give_arguments(arguments or "{}" * is_closed)
        return bool(name)

    def _read_named_call(self) -> Waits[bool]:
        reader, form = self._reader, self._form
        yield from self._accept_any(form.before_name)
        name = yield from reader.run_of(_NAME)
        yield from self._accept_any(form.after_name)
        if form.tags:
            is_call = (yield from reader.sees(form.tags.key_start)) or (yield from reader.sees(form.closers[0]))
        else:
            is_call = yield from reader.sees("{")
        if not (name and is_call):
            return False
        self._begin_call(name)
        if form.tags:
            yield from self._read_tagged(form.tags, self._tools.get(name, {}))
        else:
            yield from reader.json_value(self._give_arguments)
        return True

    def _read_tagged(self, tags: Tags, parameters: dict[str, Any]) -> Waits[None]:
        """Arguments that break off stay unclosed, so that no client takes them for whole."""
        reader, separator = self._reader, ""
        self._give_arguments("{")
        while (yield from reader.accept_spaced(tags.key_start)):
            parts: list[str] = []
            yield from reader.through([tags.key_end], parts.append)
            key = "".join(parts).strip()
            self._give_arguments(f"{separator}{quoted(key)}: ")
            if not (yield from self._read_tagged_value(tags, types_of(parameters, key))):
                return
            separator = ", "
        if (yield from reader.sees(self._form.closers[0])) or (yield from reader.sees(self._form.closers[-1])):
            self._give_arguments("}")

    def _read_tagged_value(self, tags: Tags, types: set[str]) -> Waits[bool]:
        reader, ends = self._reader, [tags.value_end]
        for start, is_text in tags.value_starts:
            if (yield from reader.accept_spaced(start)):
                types = types if is_text is None else {"string"} if is_text else set()
                break
        if tags.pads_with_newlines:
            yield from reader.accept("\n")
            ends.append("\n" + tags.value_end)
        if types == {"string"}:
            self._give_arguments('"')
            end = yield from reader.through(ends, lambda text: self._give_arguments(quoted(text)[1:-1]))
            self._give_arguments('"' if end else "")
        else:
            parts: list[str] = []
            end = yield from reader.through(ends, parts.append)
            self._give_arguments(as_json("".join(parts), types) if end else "".join(parts))
        return bool(end)


def _text_in(written: str) -> str:
    """A JSON string's text. Anything else has none."""
    try:
        return from_json(written) if written.startswith('"') else ""
    except ValueError:
        return ""

"""OpenAI's custom tools, which take free text. A model is shown each as a function of one string."""

import json
import re
from collections.abc import Container
from contextlib import suppress
from typing import Literal

from pydantic_core import from_json

from .logprob_formats import Json

Syntax = Literal["lark", "regex"]

_HEAD = re.compile(r'\s{0,40}\{\s{0,40}"input"\s{0,8}:\s{0,40}"')
_LONGEST_HEAD = 138
# As much of a JSON string as is whole. The first half of a surrogate pair waits for what follows it.
_WHOLE = re.compile(r'(?:[^"\\]++|\\[^u]|\\u(?![dD][89abAB])(?=.{4})|\\u(?=.{10}))*+', re.DOTALL)
_ESCAPE = re.compile(r'\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt]')
_SURROGATE = re.compile("[\ud800-\udfff]")


def as_function(name: str, description: str | None, syntax: Syntax | None, definition: str | None) -> Json:
    text: Json = {"type": "string", "description": "The tool's whole input, as plain text."}
    if syntax == "regex":
        text["pattern"] = f"^(?:{definition})$"
    # Not every template shows a parameter's description.
    rule = syntax and f"The text of `input` must match this {'Lark grammar' if syntax == 'lark' else 'regex'}:"
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
    whole = "\n".join(filter(None, (description, rule, definition)))
    return {"name": name, "description": whole or None, "parameters": parameters}


def _unescape(escape: re.Match[str]) -> str:
    return _SURROGATE.sub("\ufffd", json.loads(f'"{escape[0]}"'))


class InputReader:
    """Takes a call's arguments in pieces, and gives its input, alike wherever they are cut."""

    def __init__(self) -> None:
        self._state: Literal["head", "text", "other", "done"] = "head"
        self._held: list[str] = []

    def add(self, piece: str, is_last: bool = False) -> str:
        if self._state == "done":
            return ""
        self._held.append(piece)
        if self._state == "head":
            written = "".join(self._held)
            if head := _HEAD.match(written):
                self._state, self._held = "text", [written[head.end() :]]
            elif len(written) > _LONGEST_HEAD:
                self._state = "other"
        if self._state == "text":
            return self._read_text(is_last)
        return _input_in("".join(self._held)) if is_last else ""

    def _read_text(self, is_last: bool) -> str:
        written = "".join(self._held)
        # No more will come to end an escape that is waiting, so the padding stands in for that.
        whole = _WHOLE.match(written + '"' * 10 if is_last else written)
        assert whole
        end = min(whole.end(), len(written))
        self._held = [written[end:]]
        if written.startswith('"', end):
            self._state = "done"
        return _ESCAPE.sub(_unescape, written[:end])


def _input_in(written: str) -> str:
    """Of arguments in another form. The tool itself can tell the model what is wrong with them."""
    with suppress(ValueError):
        arguments = from_json(written)
        if isinstance(arguments, dict):
            texts = [arguments["input"]] if "input" in arguments else list(arguments.values()) or [""]
            if len(texts) == 1 and isinstance(texts[0], str):
                return texts[0]
    return written


class CustomCalls:
    """Rewrites one chat choice's calls of custom tools, which were read as functions'."""

    def __init__(self, names: Container[str]) -> None:
        self._names = names
        self._reader: InputReader | None = None

    def convert(self, calls: list[Json], is_last: bool, is_streamed: bool) -> list[Json]:
        """In a stream, the first may go on with an earlier call, and has no name then."""
        if self._reader and (is_last or calls) and not (calls and "id" not in calls[0]):
            calls = [{"function": {"arguments": ""}}, *calls]
        converted = []
        for position, call in enumerate(calls, 1):
            function = dict(call["function"])
            if "name" in function:
                self._reader = InputReader() if function["name"] in self._names else None
            if self._reader:
                function["input"] = self._reader.add(function.pop("arguments"), is_last or position < len(calls))
                # The chunks of OpenAI's client allow no type but "function".
                call = {key: call[key] for key in call.keys() & {"id"}} | ({} if is_streamed else {"type": "custom"})
                call["custom"] = function
            converted.append(call)
        return converted

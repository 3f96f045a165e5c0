"""Reads a call's name: the part between its opener and its arguments."""

import re
from collections.abc import Container

from ...config.tool_parsers import ToolFormat
from .reader import Reader, Waits

NAME_CHARACTERS = r"[\w.:/-]"
NAME = re.compile(f"{NAME_CHARACTERS}*")
_NUMBERED = re.compile(r"(?:functions\.)?(.*?)(?::\d+)?")


def read_name(reader: Reader, form: ToolFormat, tools: Container[str]) -> Waits[str]:
    """The tool's name, or none if neither arguments nor the end of a call follow it."""
    yield from reader.accept_each(form.before_name)
    name = yield from reader.run_of(NAME)
    if form.numbers_calls and (match := _NUMBERED.fullmatch(name)):
        name = match[1]
    if form.before_id and (yield from reader.accept_spaced(form.before_id)):
        yield from reader.run_of(NAME)
    yield from reader.accept_each(form.after_name)
    starts = (form.tags.key_start, form.closers[0]) if form.tags else ("{",)
    if (yield from reader.sees(*starts)):
        # Where a name belongs inside the JSON, a word before that is likelier to be prose.
        return name if form.tags or form.after_name or name in tools else ""
    is_over = (yield from reader.sees(*form.closers)) or (yield from reader.sees_own_end())
    return name if is_over and name in tools else ""

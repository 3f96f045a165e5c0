"""Arguments that stand between tags.

Nothing is escaped in these formats, so a value may quote any tag, and a model may leave out the one that closes it.
What follows a tag tells which it is.
"""

import re
from collections.abc import Mapping
from typing import Any

from ...config.tool_parsers import ToolFormat
from .literals import quoted
from .names import read_name
from .reader import Give, Reader, Waits
from .values import ALL_BUT_TEXT, as_json, takes, types_of

_KEY = re.compile(r'[^<>"\n]*')
# A search that fails has read text that is then read again. This keeps the cost linear.
_MAX_FAILED_SEARCHES = 8


class TaggedReader:
    def __init__(
        self, reader: Reader, form: ToolFormat, tools: Mapping[str, dict[str, Any]], give: Give, expects_text: bool
    ) -> None:
        """With `expects_text`, text after a well-closed call does not put that call's end in doubt."""
        assert form.tags is not None
        self._reader, self._form, self._tags, self._tools, self._give = reader, form, form.tags, tools, give
        self._expects_text, self._num_failed_searches = expects_text, 0
        tags, others = form.tags, (form.tags.key_start, *form.closers, *form.openers)
        self._value_ends = (tags.value_end, "\n" + tags.value_end)[: 1 + tags.pads_with_newlines]
        self._stops = (*self._value_ends, *others, *("\n" + each for each in others))
        self._value_starts = dict(tags.value_starts)
        # Of the call and the value that are being read.
        self._parameters: dict[str, Any] = {}
        self._keys, self._is_padded = set[str](), False

    def read(self, name: str) -> Waits[None]:
        """Arguments that break off stay unclosed, so that no client takes them for whole."""
        reader, tags = self._reader, self._tags
        self._parameters, self._keys = self._tools.get(name, {}), set()
        self._give("{")
        while (yield from reader.accept_spaced(tags.key_start)):
            start = reader.mark()
            yield from reader.before((tags.key_end, *self._value_starts))
            key = reader.since(start).strip()
            yield from reader.accept(tags.key_end)
            self._give(f"{', ' if self._keys else ''}{quoted(key)}: ")
            self._keys.add(key)
            if not (yield from self._read_value(types_of(self._parameters, key))):
                return
        if (yield from reader.sees(*self._form.closers, *self._form.openers)) or (yield from reader.sees_own_end()):
            self._give("}")

    def _read_value(self, types: set[str]) -> Waits[bool]:
        reader, starts = self._reader, self._value_starts
        is_text = starts.get((yield from reader.accept_spaced(*starts))) if starts else None
        if is_text and (not types or "string" in types):
            types = {"string"}
        elif is_text is False and (types != {"string"} or (yield from reader.sees('"', "null"))):
            types = ALL_BUT_TEXT
        self._is_padded = self._tags.pads_with_newlines and bool((yield from reader.accept("\n")))
        if types == {"string"}:
            self._give('"')
            is_whole = yield from self._read_text(lambda text: self._give(quoted(text)[1:-1]))
            self._give('"' if is_whole else "")
        else:
            parts: list[str] = []
            is_whole = yield from self._read_text(parts.append)
            self._give(as_json("".join(parts), types) if is_whole else "".join(parts))
        return is_whole

    def _read_text(self, give: Give) -> Waits[bool]:
        """At each tag, the value either ends, or the tag is taken as quoted text and reading goes on."""
        reader = self._reader
        while marker := (yield from reader.before(self._stops, give)):
            start, tag = reader.mark(), marker.lstrip("\n")
            begins_line = bool(reader.take(len(marker) - len(tag)))
            if tag == self._tags.value_end:
                is_end = yield from self._ends_at_value_end()
            elif tag == self._tags.key_start:
                is_end = yield from self._ends_at_key(begins_line)
            elif tag in self._form.closers:
                is_end = yield from self._ends_at_closer(tag, begins_line, is_value_closed=False)
            else:
                is_end = yield from self._ends_at_opener(tag, begins_line)
            if is_end:
                return True
            give(reader.since(start))
        return False

    def _ends_at_value_end(self) -> Waits[bool]:
        reader = self._reader
        reader.take(len(self._tags.value_end))
        after = reader.mark()
        yield from reader.run_of()
        if closer := (yield from reader.sees(*self._form.closers)):
            return (yield from self._ends_at_closer(closer, begins_line=True, is_value_closed=True))
        is_last = not (yield from reader.peek())
        if is_last or (yield from reader.sees(self._tags.key_start)) or (yield from self._call()):
            return True
        reader.rewind(after)
        return False

    def _ends_at_closer(self, closer: str, begins_line: bool, is_value_closed: bool) -> Waits[bool]:
        reader, start = self._reader, self._reader.mark()
        has_all = (yield from reader.accept_each(self._form.closers)) == len(self._form.closers)
        is_amid_text = not (has_all or begins_line) and (yield from reader.peek()) and not (yield from self._call())
        reader.rewind(start)
        if is_amid_text:
            reader.take(len(closer))
            return False
        is_sure = self._expects_text and is_value_closed and has_all
        return is_sure or not (yield from self._skip_to_spare_end(stops_at_call=True))

    def _ends_at_key(self, begins_line: bool) -> Waits[bool]:
        reader, tags, start = self._reader, self._tags, self._reader.mark()
        key = yield from self._read_key()
        ends_line = (yield from reader.sees("\n")) and not (yield from reader.sees(*self._value_ends))
        reader.rewind(start)
        if key:
            if (yield from self._skip_quotation(stops_at_call=True)):
                return False
            is_new = key not in self._keys
            is_expected = is_new and takes(self._parameters, key)
            is_apart = begins_line or ends_line or not self._is_padded
            if (begins_line and ends_line) or (is_expected and is_apart) or (is_new and tags.value_starts):
                return True
        reader.take(len(tags.key_start))
        return False

    def _ends_at_opener(self, opener: str, begins_line: bool) -> Waits[bool]:
        if name := (yield from self._call()):
            if (yield from self._skip_quotation(stops_at_call=False)):
                return False
            if name in self._tools and (begins_line or not self._is_padded):
                return True
        self._reader.take(len(opener))
        return False

    def _read_key(self) -> Waits[str]:
        """None, unless all the tags before a value are there."""
        reader = self._reader
        reader.take(len(self._tags.key_start))
        key = yield from reader.run_of(_KEY)
        if not (yield from reader.accept(self._tags.key_end)):
            return ""
        return key.strip() if not self._value_starts or (yield from reader.accept_spaced(*self._value_starts)) else ""

    def _call(self) -> Waits[str]:
        """The name of the call that begins here, if one does. It stays unread."""
        reader, start, name = self._reader, self._reader.mark(), ""
        if (yield from reader.accept(*self._form.openers)):
            name = yield from read_name(reader, self._form, self._tools)
        reader.rewind(start)
        return name

    def _skip_quotation(self, stops_at_call: bool) -> Waits[bool]:
        if self._num_failed_searches == _MAX_FAILED_SEARCHES:
            return False
        is_found = yield from self._skip_to_spare_end(stops_at_call)
        self._num_failed_searches += not is_found
        return is_found

    def _skip_to_spare_end(self, stops_at_call: bool) -> Waits[bool]:
        """Reads up to a closing tag that no later value needs, if there is one. All before it is then quoted."""
        reader, tags, start, num_open = self._reader, self._tags, self._reader.mark(), 0
        while marker := (yield from reader.before((*self._value_ends, tags.key_start, *self._form.openers))):
            here = reader.mark()
            if marker == tags.key_start:
                num_open += bool((yield from self._read_key()))
            elif marker in self._form.openers:
                if stops_at_call and (yield from self._call()):
                    break
            elif num_open:
                num_open -= 1
            else:
                reader.take(len(marker))
                if (yield from reader.accept_spaced(tags.key_start, *self._form.closers)):
                    reader.rewind(here)
                    return True
            reader.rewind(here)
            reader.take(len(marker))
        reader.rewind(start)
        return False

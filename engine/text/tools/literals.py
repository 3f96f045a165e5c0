"""Streams a value as JSON while it arrives. JSON passes unchanged, and Python's and Gemma's literals are converted."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from .reader import Give, Reader, Waits

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_WORD, _HEX_DIGITS = re.compile(r"[\w.+-]*"), re.compile(r"[0-9a-fA-F]+")
_DECIMAL = re.compile(r"(?:\+|(-))?(?=\.?\d)(\d*)(\.\d*)?([eE][+-]?\d+)?", re.ASCII)
_OTHER_BASE = re.compile(r"[+-]?0(x[0-9a-f]{1,64}|o[0-7]{1,64}|b[01]{1,64})", re.IGNORECASE)
_DIGIT_GROUP = re.compile(r"(?<=\d)_(?=\d)")
_BRACKETS = {"{": ("{", "}"), "[": ("[", "]"), "(": ("[", "]")}
_QUOTES = ('"""', "'''", '"', "'")
_BARE_KEY = re.compile(r"[^:,{}<]*")
_PLAIN = {'"': re.compile(r'[^"\\]*'), "'": re.compile(r"[^'\\]*")}
_ESCAPES = {each: "\\" + each for each in '"\\/bfnrt'} | {"'": "'", "\n": "", "a": "\\u0007", "v": "\\u000b"}
_NUM_DIGITS = {"x": 2, "u": 4, "U": 8}

# Takes a word that stands outside quotes, and its key if it is a member of the outermost object.
SpellWord = Callable[[str, str | None], str]


class RawQuote(NamedTuple):
    """A marker on both sides of a string, in which nothing is escaped."""

    marker: str
    takes_text: Callable[[str], bool]  # by a key of the outermost object; if not, the string is spelt as a word


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_word(word: str) -> str | None:
    """JSON's spelling of a number, truth value or null. It works on the digits, so none is rounded."""
    if word in PYTHON_WORDS or word in PYTHON_WORDS.values():
        return PYTHON_WORDS.get(word, word)
    if _OTHER_BASE.fullmatch(word):
        return str(int(word, 0))
    if not (match := _DECIMAL.fullmatch(_DIGIT_GROUP.sub("", word))):
        return None
    sign, whole, fraction, exponent = match.groups("")
    return sign + (whole.lstrip("0") or "0") + (".0" if fraction == "." else fraction) + exponent


def read_literal(
    reader: Reader, give: Give, spell: SpellWord, closers: tuple[str, ...] = (), raw: RawQuote | None = None
) -> Waits[bool]:
    """Whether the value is whole. One of `closers`, outside a string, closes the brackets that are still open."""
    unclosed: list[str] = []
    held, previous, key = "", "", None  # a comma is held until it proves not to be a trailing one
    while character := (yield from reader.peek()):
        is_raw = raw is not None and (yield from reader.sees(raw.marker))
        if unclosed and character == ",":
            held += reader.take(1)
        elif unclosed and character in "}])":
            reader.take(1)
            give(held.replace(",", "") + ("}" if character == "}" else "]"))
            held = ""
            unclosed.pop()
        elif character in "<`" and (yield from reader.sees(*closers)):
            give("".join(reversed(unclosed)))
            return bool(previous)
        elif character in "<,}])" and not is_raw:
            break
        else:
            give(held)
            held, start, is_key = "", reader.mark(), unclosed[-1:] == ["}"] and previous in ("{", ",")
            member = key if len(unclosed) == 1 and not is_key else None
            if raw and is_raw:
                if not (yield from _read_raw_string(reader, give, spell, raw, member)):
                    return False
            elif character in _BRACKETS:
                opening, closing = _BRACKETS[reader.take(1)]
                give(opening)
                unclosed.append(closing)
            elif character in _PLAIN:
                if not (yield from _read_string(reader, give)):
                    return False
            elif word := (yield from reader.run_of(_BARE_KEY if raw and is_key else _WORD)):
                if unclosed and not (yield from reader.peek()):
                    give(word)
                    return False
                give(quoted(word.rstrip()) if is_key else spell(word, member))
            else:
                give(reader.take(1))
            if is_key and len(unclosed) == 1:
                key = reader.since(start).replace(raw.marker if raw else "", "").rstrip().strip("\"'")
        if not unclosed:
            return True
        previous = character
        held += yield from reader.run_of()
    give(held)
    return False


def _read_raw_string(reader: Reader, give: Give, spell: SpellWord, raw: RawQuote, key: str | None) -> Waits[bool]:
    reader.take(len(raw.marker))
    if key is None or raw.takes_text(key):
        give('"')
        is_whole = yield from reader.through((raw.marker,), lambda text: give(quoted(text)[1:-1]))
        give('"' if is_whole else "")
    else:
        parts: list[str] = []
        is_whole = yield from reader.through((raw.marker,), parts.append)
        give(spell("".join(parts), key) if is_whole else "".join(parts))
    return bool(is_whole)


def _read_string(reader: Reader, give: Give) -> Waits[bool]:
    quote = yield from reader.accept(*_QUOTES)
    give('"')
    while True:
        yield from reader.run_of(_PLAIN[quote[0]], lambda text: give(quoted(text)[1:-1]))
        if (yield from reader.accept(quote)):
            give('"')
            return True
        if not (character := reader.take(1)):
            return False
        give((yield from _read_escape(reader)) if character == "\\" else quoted(character)[1:-1])


def _read_escape(reader: Reader) -> Waits[str]:
    """After a backslash. One that escapes nothing stands for itself, as in Python."""
    letter = yield from reader.peek()
    if letter in _ESCAPES:
        return _ESCAPES[reader.take(1)]
    if count := _NUM_DIGITS.get(letter):
        digits = (yield from reader.peek(1 + count))[1:]
        if len(digits) == count and _HEX_DIGITS.fullmatch(digits) and int(digits, 16) < 0x110000:
            reader.take(1 + count)
            return "\\u" + digits if letter == "u" else json.dumps(chr(int(digits, 16)))[1:-1]
    return "\\\\"

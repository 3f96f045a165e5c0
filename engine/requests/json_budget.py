"""Estimates the memory that a client's JSON would take once parsed, from its bytes and before parsing it."""

import re
from codecs import BOM_UTF8
from typing import Any

from pydantic import BeforeValidator, ValidationInfo

MAX_PARSED_BYTES = 120 * 2**20

# What each takes at worst: parsed, validated, and translated to a chat request.
_BYTES_EACH = {"objects": 1024, "arrays": 128, "keys": 192, "strings": 96, "values": 52, "long numbers": 512}
_TEXT_COST = "text, which counts 4 times, or 6 if any of it is not ASCII, or 10 if it has an emoji"
# Beyond 64 bits, a number takes quadratic time to parse. Each run of this many digits counts as one.
_LONG_NUMBER = b"0" * 19
# Other threads can run between two chunks.
_CHUNK_BYTES = 2**16

# Outside strings, a float's marks count as a further value: a field of integers would hold a copy of it.
_MARKS = bytes.maketrans(b"123456789.eE", b"000000000,,,")
# For the first byte of a character in UTF-8, the bytes that Python keeps for the character.
_WIDTHS = bytes([1] * 0x80 + [2] * 0x70 + [4] * 0x10)
_BEYOND_ASCII, _SURROGATE = re.compile(rb"\\u(?!00[0-7])"), re.compile(rb"\\u[dD][89abAB]")


class JsonBudget:
    """One request's, shared by its body and the JSON inside its strings. A copy spends on its own."""

    def __init__(self) -> None:
        self._shares: dict[str, int] = {}

    @property
    def spent_bytes(self) -> int:
        return sum(self._shares.values())

    def spend(self, raw: bytes) -> None:
        """Raises as soon as the limit is passed. `raw` need not be valid: a parser stops where this would go wrong."""
        # Removing a byte order mark makes a copy.
        tally, earlier, start = _Tally(len(raw) * (1 + raw.startswith(BOM_UTF8))), self._shares, 0
        while start < len(raw):
            start += tally.add(raw[start : start + _CHUNK_BYTES], is_last=start + _CHUNK_BYTES >= len(raw))
            self._shares = {kind: earlier.get(kind, 0) + size for kind, size in tally.shares().items()}
            if self.spent_bytes > MAX_PARSED_BYTES:
                kind = max(self._shares, key=self._shares.__getitem__)
                cause = (
                    f"JSON {kind}, which count {_BYTES_EACH[kind]} bytes each" if kind in _BYTES_EACH else _TEXT_COST
                )
                raise ValueError(
                    f"once parsed, the request would exceed the limit of {MAX_PARSED_BYTES // 2**20} MiB, mostly for "
                    f"its {cause}. Shorten it, or split it into several."
                )


class _Tally:
    def __init__(self, raw_bytes: int) -> None:
        self._raw_bytes, self._counts = raw_bytes, dict.fromkeys(_BYTES_EACH, 0)
        self._text_bytes, self._width, self._is_in_string = 0, 1, False

    def add(self, chunk: bytes, is_last: bool) -> int:
        """Returns how many bytes it took. An escape that the chunk's end cuts is left for the next."""
        has_escapes = b"\\" in chunk
        if has_escapes:
            # Now each backslash begins an escape, and each quote begins or ends a string.
            chunk = chunk.replace(b"\\\\", b"__").replace(b'\\"', b"__")
            if not is_last and (cut := chunk.rfind(b"\\", -5)) >= 0:
                chunk = chunk[:cut]
        pieces = chunk.split(b'"')
        marks = b"".join(pieces[self._is_in_string :: 2]).translate(_MARKS)
        counts = self._counts
        counts["objects"] += marks.count(b"{")
        counts["arrays"] += marks.count(b"[")
        counts["keys"] += marks.count(b":")
        counts["values"] += marks.count(b",")
        counts["long numbers"] += marks.count(_LONG_NUMBER)
        counts["strings"] += (len(pieces) - self._is_in_string) // 2
        self._is_in_string ^= len(pieces) % 2 == 0
        self._text_bytes += len(chunk) - len(marks) - (len(pieces) - 1)
        if has_escapes and (num_escaped := chunk.count(b"\\u")):
            self._text_bytes -= 3 * num_escaped  # UTF-8 needs at most 3 bytes for these 6
            self._width = max(self._width, 4 if _SURROGATE.search(chunk) else 2 if _BEYOND_ASCII.search(chunk) else 1)
        if not chunk.isascii():
            self._width = max(self._width, 4 if 4 in chunk.translate(_WIDTHS) else 2)
        return len(chunk)

    @property
    def _text_factor(self) -> int:
        """Text is unescaped in a buffer, decoded, and joined. It is then as wide as its widest character."""
        return 1 + 2 * self._width

    def shares(self) -> dict[str, int]:
        shares = {kind: count * _BYTES_EACH[kind] for kind, count in self._counts.items()}
        return shares | {"text": self._raw_bytes + self._text_factor * self._text_bytes}


def spend_on_text(given: Any, info: ValidationInfo) -> Any:
    """For a field that may hold JSON as a string. The validation's context is the budget, if there is one."""
    if isinstance(given, str) and isinstance(info.context, JsonBudget):
        info.context.spend(given.encode())
    return given


WithinBudget = BeforeValidator(spend_on_text)

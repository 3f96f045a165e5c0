"""Reads a Harmony reply's messages from its tokens. A control token that the model spells out is text.

The library's parser raises on a malformed header, and cannot go on with a message that the prompt left open.
"""

import re
from typing import NamedTuple

from ...requests.types import Request
from ..detokenizer import Detokenizer
from .tokens import Harmony

# A header has a role, a channel, a recipient and a content type. What is longer is text that lacks its header.
_MAX_HEADER_CHARS = 512
_WORDS = ("assistant", "analysis", "commentary", "final", "json", "to=")
_RECIPIENT = r"to=(?P<recipient>[^\s{]*)"
_ROLE_WORD = re.compile(rf"\s*{_RECIPIENT}")
_CHANNEL_WORD = re.compile(rf"\s*(?:{_RECIPIENT}|(?P<channel>analysis|commentary|final)|json\b|code\b)")


class Header(NamedTuple):
    channel: str = ""
    recipient: str = ""  # a tool, if any


class ChannelReader:
    """Gives each message as its header, and then pieces of its text."""

    def __init__(self, harmony: Harmony, request: Request) -> None:
        self._harmony, self._controls = harmony, harmony.control_ids
        self._detokenizer = Detokenizer(harmony.tokenizer, [], request.skip_special_tokens)
        self._skips_special_tokens, self._has_grammar = request.skip_special_tokens, request.grammar is not None
        self.header: Header | None = None  # of the open message
        self._start_header(None)
        for token in harmony.open_message(request.prompt_ids)[0]:
            self.add(token)

    @property
    def is_answering(self) -> bool:
        return self.header is not None and self.header.channel != "analysis" and not self.header.recipient

    def is_text(self, token: int) -> bool:
        """Whether this token, if it came next, would be part of a message's text."""
        return self.header is not None and token not in self._controls

    def add(self, token: int) -> list[Header | str]:
        harmony = self._harmony
        if token not in self._controls:
            return self._add_text(self._detokenizer.add(token))
        events = self._flush()
        # A grammar resumes only at <|end|>, so an answer that began before it would be unconstrained.
        if self._has_grammar and self.header == Header("analysis") and token != harmony.end:
            return events
        if token == harmony.message:
            return events + self._open(is_whole=True)
        if token in (harmony.channel, harmony.constrain) and self.header is None:
            self._fields.append((token, ""))
        elif token != harmony.constrain:
            events += self._open(is_whole=False)
            self._start_header(token if token in (harmony.start, harmony.channel) else None)
        return events

    def finish(self, is_cut_short: bool) -> list[Header | str]:
        events = self._flush()
        opened = self._open(is_whole=False)
        # A header that was cut off may end in part of a word, or of a tool's name.
        rest = "".join(each for each in opened if isinstance(each, str)).strip()
        return events if is_cut_short and any(word.startswith(rest) for word in _WORDS) else events + opened

    def _start_header(self, opener: int | None) -> None:
        self.header, self._num_header_chars = None, 0
        self._fields: list[tuple[int | None, str]] = [(opener, "")]  # each with the token before it

    def _flush(self) -> list[Header | str]:
        if not (rest := self._detokenizer.flush()):
            return []
        self._detokenizer = Detokenizer(self._harmony.tokenizer, [], self._skips_special_tokens)
        return self._add_text(rest)

    def _add_text(self, text: str) -> list[Header | str]:
        if self.header is not None:
            return [text] if text else []
        opener, before = self._fields[-1]
        self._fields[-1], self._num_header_chars = (opener, before + text), self._num_header_chars + len(text)
        return self._open(is_whole=False) if self._num_header_chars > _MAX_HEADER_CHARS else []

    def _open(self, is_whole: bool) -> list[Header | str]:
        """Ends the header. Whatever else stands in it becomes the start of the text."""
        if self.header is not None:
            return []
        named, strays = dict[str, str](), []
        for opener, text in self._fields:
            is_role, place = opener in (None, self._harmony.start), 0
            text = text.removeprefix("assistant") if opener == self._harmony.start else text
            while found := (_ROLE_WORD if is_role else _CHANNEL_WORD).match(text, place):
                named = {key: word for key, word in found.groupdict().items() if word} | named
                place = found.end()
                # Without <|message|>, the words after the channel's name may be the text itself.
                if not (is_whole or "recipient" in named or text.startswith(" to=", place)):
                    break
            # One more word in a whole header is a channel or a content type that we do not know.
            if len(text[place:].split()) > (is_whole and not is_role):
                strays.append(text[place:].removeprefix(" ") if place else text)
        recipient = named.get("recipient", "")
        self.header = Header(named.get("channel", ""), "" if recipient in ("assistant", "user", "all") else recipient)
        return [self.header, *strays]

"""Sorts a Harmony reply's messages into thinking, text and tool calls."""

from collections.abc import Collection
from typing import Literal

from msgspec.structs import replace

from ....engine.requests.types import Output, Request
from ....engine.text.harmony.channels import ChannelReader, Header
from ....engine.text.harmony.tokens import Harmony
from ....engine.text.tools.parser import Piece, joined
from ....engine.verification.stop_strings import StopStrings


class HarmonyAnswer:
    """It reads tokens, since the engine's text does not tell a control token from its spelling."""

    def __init__(self, harmony: Harmony, request: Request, tools: Collection[str]) -> None:
        self._reader, self._request, self._tools = ChannelReader(harmony, request), request, tools
        self._strings = StopStrings(request)
        self._pieces: list[Piece] = []
        self._kind: Literal["reasoning", "content", "arguments"] = "content"
        self._kinds_with_text, self._has_text = set[str](), False
        # For each token of the last output, whether it wrote thinking or content.
        self.is_shown: list[bool] = []
        if self._reader.header:
            self._kind = "reasoning" if self._reader.header.channel == "analysis" else "content"

    def add(self, output: Output) -> list[Piece]:
        self.is_shown, stop = [], output.stop_reason
        # To derender, a client need not send its request, and so its stop strings.
        if isinstance(stop, str) and not self._request.stops.strings:
            self._request = replace(self._request, stops=replace(self._request.stops, strings=[stop]))
            self._strings = StopStrings(self._request)
        for count, token in enumerate(output.token_ids, 1):
            is_last = count == len(output.token_ids)
            is_left_out = is_last and token == stop and not self._request.stops.include_in_text
            self.is_shown.append(self._reader.is_text(token) and self._kind != "arguments" and not is_left_out)
            if not is_left_out:
                # The engine has found the stop string. Here it is only cut off.
                self._take(self._reader.add(token), may_stop=is_last and isinstance(stop, str))
        if output.finish_reason and not isinstance(stop, str):
            self._take(self._reader.finish(is_cut_short=output.finish_reason != "stop"))
            self._close(is_cut_short=output.finish_reason != "stop")
        pieces, self._pieces = self._pieces, []
        return joined(pieces)

    def _take(self, events: list[Header | str], may_stop: bool = False) -> None:
        for event in events:
            if isinstance(event, Header):
                self._close(is_cut_short=False)
                self._open(event)
            elif self._kind == "content" and self._request.stops.strings:
                self._give(self._strings.add(event, False, may_stop)[0])
            else:
                self._give(event)

    def _open(self, header: Header) -> None:
        name, self._has_text = header.recipient.removeprefix("functions."), False
        # The model may also address its built-in tools, such as a browser, which nobody here would run.
        if name in self._tools or (self._tools and name and name != header.recipient):
            self._kind = "arguments"
            self._pieces.append(Piece("call", name))
        else:
            self._kind = "reasoning" if header.channel == "analysis" else "content"

    def _close(self, is_cut_short: bool) -> None:
        if self._kind == "content":
            self._give(self._strings.add("", True, may_stop=False)[0])
        elif self._kind == "arguments" and not self._has_text and not is_cut_short:
            self._give("{}")

    def _give(self, text: str) -> None:
        if not text:
            return
        if not self._has_text and self._kind != "arguments" and self._kind in self._kinds_with_text:
            self._pieces.append(Piece("break", self._kind))
        self._has_text = True
        self._kinds_with_text.add(self._kind)
        self._pieces.append(Piece(self._kind, text))

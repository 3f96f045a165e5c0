"""A chat answer as pieces of thinking, text and tool calls, for every API that shows one."""

import secrets

from ..engine.config.options import Options
from ..engine.messages import Output, Request
from ..engine.text.reasoning import ReasoningSplitter, marker_texts
from ..engine.text.tools.formats import ENFORCED, FORMATS
from ..engine.text.tools.parser import Piece, ToolParser
from .protocol import ChatBody


class AnswerParser:
    def __init__(self, body: ChatBody, request: Request, options: Options) -> None:
        texts = marker_texts(options) if options.reasoning_parser else None
        self._splitter = texts and ReasoningSplitter(*texts[:2], request.processing.prompt_thought >= 0)
        self._body, self._own_format = body, FORMATS.get(options.tool_call_parser or "")
        form = ENFORCED if body.enforces_calls else self._own_format
        self._tools = ToolParser(form, body.callable_tools) if form and body.callable_tools else None
        self._num_calls = 0

    @property
    def has_call(self) -> bool:
        return self._num_calls > 0

    def new_call_id(self, prefix: str) -> str:
        length = self._own_format and self._own_format.id_length
        return secrets.token_hex(12)[:length] if length else f"{prefix}_{secrets.token_hex(12)}"

    def add(self, output: Output) -> list[Piece]:
        is_last = output.finish_reason is not None
        reasoning, text = self._splitter.add(output.text, is_last) if self._splitter else ("", output.text)
        pieces = [Piece("reasoning", reasoning)] if reasoning and self._body.include_reasoning else []
        for piece in self._tools.add(text, is_last) if self._tools else [Piece("content", text)] * bool(text):
            self._num_calls += piece.kind == "call"
            if piece.kind == "content" or self._body.parallel_tool_calls or self._num_calls == 1:
                pieces.append(piece)
        return pieces

"""Parses a chat answer into thinking, text and tool calls, for every API."""

import secrets
from collections import deque
from functools import cached_property

from ....engine.config.options import Options
from ....engine.config.tool_parsers import ENFORCED, TOOL_PARSERS
from ....engine.requests.types import Output, Request
from ....engine.text.answer_tags import AnswerUnwrapper
from ....engine.text.harmony.tokens import Harmony
from ....engine.text.reasoning import ANSWER_TAGS, ReasoningSplitter, Split, marker_texts
from ....engine.text.tools.early import EarlyCalls, Parts
from ....engine.text.tools.parser import Piece, ToolParser
from ..openai.protocol import BatchChatBody, ChatBody
from .harmony_answer import HarmonyAnswer


class AnswerParser:
    def __init__(self, body: ChatBody, request: Request, options: Options, harmony: Harmony | None = None) -> None:
        texts, tools = marker_texts(options) if options.reasoning_parser else None, body.callable_tools
        self._splitter = texts and ReasoningSplitter(*texts[:2], request.processing.prompt_thinking_tokens >= 0)
        self._body, self._own_format = body, TOOL_PARSERS.get(options.tool_call_parser or "")
        own, form = self._own_format, ENFORCED if body.enforces_calls else self._own_format
        self._tools = ToolParser(form, tools) if form and tools and not harmony else None
        # No grammar constrains the thinking, so a call there has the model's own format.
        self._early = EarlyCalls(own, tools, texts[2]) if texts and own and tools else None
        tags = ANSWER_TAGS.get(options.reasoning_parser or "")
        self._unwrapper = tags and AnswerUnwrapper(*tags, own.openers if own else ())
        self.channels = HarmonyAnswer(harmony, request, tools) if harmony else None
        # Whether the whole text is the answer.
        self.is_plain = not (self._splitter or self._tools or self._unwrapper or self.channels)
        self._num_calls, self._without_id = 0, deque[tuple[str, int]]()

    @property
    def has_call(self) -> bool:
        return self._num_calls > 0

    @cached_property
    def _num_past_calls(self) -> int:
        chats = self._body.chats() if isinstance(self._body, BatchChatBody) else [self._body]
        return max(sum(len(message.tool_calls or ()) for message in chat.messages) for chat in chats)

    def new_call_id(self, prefix: str) -> str:
        """For the next call that has none."""
        name, index = self._without_id.popleft()
        if self._own_format and self._own_format.numbers_calls:
            # Kimi's templates show these ids to the model, which counts through the whole conversation.
            return f"functions.{name}:{self._num_past_calls + index}"
        length = self._own_format and self._own_format.id_length
        return secrets.token_hex(12)[:length] if length else f"{prefix}_{secrets.token_hex(12)}"

    def add(self, output: Output) -> list[Piece]:
        if self.is_plain:
            return [Piece("content", output.text)] if output.text else []
        pieces = []
        for piece in self.channels.add(output) if self.channels else self._read_text(output):
            self._num_calls += piece.kind == "call"
            if piece.kind in ("call", "arguments"):
                is_kept = self._body.parallel_tool_calls or self._num_calls == 1
            else:
                kind = piece.text if piece.kind == "break" else piece.kind
                is_kept = kind == "content" or self._body.include_reasoning
            if is_kept:
                pieces.append(piece)
                if piece.kind == "call":
                    self._without_id.append((piece.text, self._num_calls - 1))
        return pieces

    def _read_text(self, output: Output) -> list[Piece]:
        is_last, is_cut_short = output.finish_reason is not None, self._is_cut_short(output)
        split = self._splitter.split(output.text, is_last) if self._splitter else Split(answer=output.text)
        parts = Parts(split.thinking, self._unwrapper.add(split.answer, is_last) if self._unwrapper else split.answer)
        if self._early:
            parts = self._early.add(parts.thinking, split.end, parts.answer, is_last, is_cut_short)
        pieces = [Piece("reasoning", parts.thinking)] if parts.thinking else []
        return pieces + self._read_answer(parts, is_last, is_cut_short)

    def _is_cut_short(self, output: Output) -> bool:
        if isinstance(output.stop_reason, str):
            return not (self._own_format and output.stop_reason.strip() in self._own_format.closers)
        return output.finish_reason != "stop"

    def _read_answer(self, parts: Parts, is_last: bool, is_cut_short: bool) -> list[Piece]:
        if parts.calls and self._own_format:
            return ToolParser(self._own_format, self._body.callable_tools).add(parts.calls, is_last, is_cut_short)
        if self._tools:
            return self._tools.add(parts.answer, is_last, is_cut_short)
        return [Piece("content", parts.answer)] if parts.answer else []

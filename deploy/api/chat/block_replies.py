"""Replies that show one choice as a list of blocks, each of thinking, text or one tool call."""

import secrets
from abc import abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import msgspec
from pydantic_core import from_json

from ....engine.requests.merging import merge_outputs
from ....engine.requests.types import Output
from ....engine.text.tools.parser import Piece
from ..openai.logprob_formats import Json
from ..openai.protocol import ChatBody
from ..openai.transfer_params import params_of
from ..replies import Reply
from .answer_parser import AnswerParser


@dataclass
class Block:
    kind: str  # "reasoning", "content" or "call"
    index: int
    name: str = ""
    call_id: str = ""
    key: str = field(default_factory=lambda: secrets.token_hex(12))
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)

    @property
    def arguments(self) -> Json:
        """For an API whose arguments must be an object. Of arguments that were cut off, it keeps the complete ones."""
        try:
            arguments = from_json(self.text, allow_partial=True, allow_inf_nan=False)
        except ValueError:
            return {}
        return arguments if isinstance(arguments, dict) else {}


class BlockReply(Reply[ChatBody]):
    """The whole reply is made by the same steps as the stream, so that the two cannot differ."""

    CALL_PREFIX: ClassVar[str]
    last: Output | None = None  # once it has finished
    _broken_kind = ""  # the next text of this kind begins a block, even after one of the same

    @cached_property
    def blocks(self) -> list[Block]:
        return []

    @cached_property
    def _parser(self) -> AnswerParser:
        # Each API hides the thinking in its own way.
        body = self._body.model_copy(update={"include_reasoning": True})
        return AnswerParser(body, self.requests[0], self._options, self._context.vocabulary.harmony)

    @abstractmethod
    def _opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _extended(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def _closed(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def snapshot(self) -> Json:
        """The reply as it stands."""

    def _lease(self) -> Json:
        """What a prefill engine adds to its finished reply."""
        return {"kv_transfer_params": params_of(self.last.source)} if self.last and self.requests[0].wants_lease else {}

    def _encode(self, events: list[Json]) -> bytes:
        return b"".join(b"event: %s\ndata: %s\n\n" % (e["type"].encode(), msgspec.json.encode(e)) for e in events)

    def _add_piece(self, kind: str, text: str) -> list[Json]:
        blocks, events = self.blocks, []
        if kind == "break":
            self._broken_kind = text
            return []
        if kind in ("call", self._broken_kind) or (kind != "arguments" and not (blocks and blocks[-1].kind == kind)):
            self._broken_kind = ""
            events += self._closed(blocks[-1]) if blocks else []
            names = (text, self._parser.new_call_id(self.CALL_PREFIX)) if kind == "call" else ("", "")
            blocks.append(Block(kind, len(blocks), *names))
            events += self._opened(blocks[-1])
        if kind != "call":
            blocks[-1].parts.append(text)
            events += self._extended(blocks[-1], text)
        return events

    def _parse(self, output: Output) -> list[Piece]:
        return self._parser.add(output)

    def _advance(self, output: Output) -> list[Json]:
        events = [event for kind, text in self._parse(output) for event in self._add_piece(kind, text)]
        if output.finish_reason:
            self.last = output
            events += self._closed(self.blocks[-1]) if self.blocks else []
        return events

    def whole(self) -> Json:
        self._advance(merge_outputs(self._collected[0]))
        return self.snapshot()

    def stream_part(self, index: int, output: Output) -> bytes:
        return self._encode(self._advance(self._count(index, output)))

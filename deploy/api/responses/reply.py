"""A reply in the shape of OpenAI's response object, whole or as events."""

from collections.abc import Callable
from itertools import compress, count
from typing import Any

from ....engine.requests.types import Output
from ....engine.text.tools.parser import Piece
from ..chat.block_replies import Block, BlockReply
from ..openai.logprob_formats import Json, chat_logprobs
from .output import OutputItem, item_for
from .text_logprobs import TextLogprobs
from .tools import Toolbox


class ResponseReply(BlockReply):
    """`keep` is given the response once it has ended, before the client hears of that."""

    ID_PREFIX, CALL_PREFIX = "resp_", "call"

    def __init__(self, settings: Json, toolbox: Toolbox, keep: Callable[[Json], None], *args: Any) -> None:
        super().__init__(*args)
        self._settings, self._keep, self._numbers = settings, keep, count()
        self._toolbox, self._items = toolbox, list[OutputItem]()
        self._logprobs = None if self._body.logprobs is None else TextLogprobs()

    def _encode(self, events: list[Json]) -> bytes:
        return super()._encode([event | {"sequence_number": next(self._numbers)} for event in events])

    def _status(self, block: Block | None = None) -> str:
        if block and block is not self.blocks[-1]:
            return "completed"
        if self.last is None:
            return "incomplete" if block else "in_progress"
        return "incomplete" if self.last.finish_reason == "length" and self._body.max_tokens != 0 else "completed"

    def _parse(self, output: Output) -> list[Piece]:
        pieces = super()._parse(output)
        if self._logprobs:
            entries = chat_logprobs(output.token_ids, output.logprobs, self._context.vocabulary)["content"]
            # A short piece of text could be found in a Harmony header.
            channels = self._parser.channels
            self._logprobs.add(list(compress(entries, channels.is_shown)) if channels else entries)
        return pieces

    def _add_piece(self, kind: str, text: str) -> list[Json]:
        if kind == "reasoning" and self._logprobs:
            self._logprobs.take(text)
        return [] if kind == "reasoning" and not self._body.include_reasoning else super()._add_piece(kind, text)

    def _item_event(self, name: str, block: Block, status: str) -> Json:
        item = self._items[block.index].as_json(status)
        return {"type": f"response.output_item.{name}", "output_index": block.index, "item": item}

    def _opened(self, block: Block) -> list[Json]:
        self._items.append(item_for(block, self._toolbox))
        return [self._item_event("added", block, "in_progress"), *self._items[-1].opened()]

    def _extended(self, block: Block, text: str) -> list[Json]:
        logprobs = self._logprobs.take(text) if self._logprobs and block.kind == "content" else []
        return self._items[-1].extended(text, logprobs)

    def _closed(self, block: Block) -> list[Json]:
        events = self._items[-1].closed()
        return [*events, self._item_event("done", block, self._status() if self.last else "completed")]

    def _usage(self) -> Json:
        cached = self._num_cached_tokens * self._options.enable_prompt_tokens_details
        return {
            "input_tokens": self._num_prompt_tokens,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": self._num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens},
            "total_tokens": self._num_prompt_tokens + self._num_output_tokens,
        }

    def snapshot(self) -> Json:
        status = self._status()
        return {
            "id": self.id,
            "object": "response",
            "created_at": self._created_s,
            "model": self._model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self._items[block.index].as_json(self._status(block)) for block in self.blocks],
            "usage": self._usage() if self.last else None,
            "seed": self.requests[0].sampling.seed,
            **self._lease(),
            **self._settings,
        }

    def end_as(self, status: str | None = None, message: str | None = None) -> Json:
        response = self.snapshot()
        if status:
            response |= {"status": status, "error": message and {"code": "server_error", "message": message}}
        self._keep(response)
        return response

    def whole(self) -> Json:
        super().whole()
        return self.end_as()

    def stream_start(self) -> bytes:
        response = self.snapshot()
        return self._encode([{"type": f"response.{name}", "response": response} for name in ("created", "in_progress")])

    def stream_end(self) -> bytes:
        return self._encode([{"type": f"response.{self._status()}", "response": self.end_as()}])

    def stream_failure(self, status: int, message: str) -> bytes:
        return self._encode([{"type": "response.failed", "response": self.end_as("failed", message)}])

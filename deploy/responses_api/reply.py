"""A reply in the shape of OpenAI's response object, whole or as events."""

from collections.abc import Callable
from itertools import count
from typing import Any

from ..block_replies import Block, BlockReply
from ..logprob_formats import Json

_ITEM_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_EVENT_NAMES = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}


def _item_id(block: Block) -> str:
    return f"{_ITEM_PREFIXES[block.kind]}_{block.key}"


def _part_of(block: Block) -> Json:
    extras: Json = {"annotations": [], "logprobs": []} if block.kind == "content" else {}
    return {"type": _EVENT_NAMES[block.kind], "text": block.text, **extras}


def _item_of(block: Block, status: str) -> Json:
    item = {"id": _item_id(block), "status": status}
    if block.kind == "call":
        return item | {"type": "function_call", "call_id": block.call_id, "name": block.name, "arguments": block.text}
    kind: Json = {"type": "message", "role": "assistant"}
    if block.kind == "reasoning":
        kind = {"type": "reasoning", "summary": []}
    return item | kind | {"content": [_part_of(block)] if block.parts else []}


def _event(name: str, block: Block, /, **fields: Any) -> Json:
    place: Json = {"output_index": block.index}
    if "item" not in fields:
        place |= {"item_id": _item_id(block)} | ({} if block.kind == "call" else {"content_index": 0})
    scores: Json = {"logprobs": []} if name.startswith("output_text") else {}
    return {"type": f"response.{name}", **place, **scores, **fields}


class ResponseReply(BlockReply):
    """`keep` is given the response once it has ended, before the client hears of that."""

    ID_PREFIX, CALL_PREFIX = "resp_", "call"

    def __init__(self, settings: Json, keep: Callable[[Json], None], *args: Any) -> None:
        super().__init__(*args)
        self._settings, self._keep, self._numbers = settings, keep, count()

    def _encode(self, events: list[Json]) -> bytes:
        return super()._encode([event | {"sequence_number": next(self._numbers)} for event in events])

    def _status(self, block: Block | None = None) -> str:
        if block and block is not self.blocks[-1]:
            return "completed"
        if self.last is None:
            return "incomplete" if block else "in_progress"
        return "incomplete" if self.last.finish_reason == "length" else "completed"

    def _opened(self, block: Block) -> list[Json]:
        added = _event("output_item.added", block, item=_item_of(block, "in_progress"))
        return [added] if block.kind == "call" else [added, _event("content_part.added", block, part=_part_of(block))]

    def _extended(self, block: Block, text: str) -> Json:
        return _event(f"{_EVENT_NAMES[block.kind]}.delta", block, delta=text)

    def _closed(self, block: Block) -> list[Json]:
        name, item = f"{_EVENT_NAMES[block.kind]}.done", _item_of(block, self._status() if self.last else "completed")
        if block.kind == "call":
            events = [_event(name, block, name=block.name, arguments=block.text)]
        else:
            events = [_event(name, block, text=block.text), _event("content_part.done", block, part=_part_of(block))]
        return [*events, _event("output_item.done", block, item=item)]

    def _usage(self) -> Json:
        cached = self._num_cached_tokens * self._options.enable_prompt_tokens_details
        return {
            "input_tokens": self._num_prompt_tokens,
            "input_tokens_details": {"cached_tokens": cached},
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
            "output": [_item_of(block, self._status(block)) for block in self.blocks],
            "usage": self._usage() if self.last else None,
            "seed": self.requests[0].sampling.seed,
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

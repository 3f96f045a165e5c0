"""The items of a response, each with the events that stream it."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from ..chat.block_replies import Block
from ..openai.custom_tools import InputReader
from ..openai.logprob_formats import Json
from .tools import CustomTool, Key, SearchTool, Toolbox


class OutputItem(ABC):
    ID_PREFIX: ClassVar[str]

    def __init__(self, block: Block) -> None:
        self._block, self.id = block, f"{self.ID_PREFIX}_{block.key}"

    @abstractmethod
    def _fields(self) -> Json: ...

    def as_json(self, status: str) -> Json:
        return {"id": self.id, "status": status, **self._fields()}

    def opened(self) -> list[Json]:
        return []

    def extended(self, text: str, logprobs: list[Json]) -> list[Json]:
        return []

    def closed(self) -> list[Json]:
        return []

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "output_index": self._block.index, "item_id": self.id, **fields}


class _TextItem(OutputItem):
    PART: ClassVar[str]

    def _part(self) -> Json:
        return {"type": self.PART, "text": self._block.text}

    def _content(self) -> list[Json]:
        return [self._part()] if self._block.parts else []

    def opened(self) -> list[Json]:
        return [self._event("content_part.added", content_index=0, part=self._part())]

    def extended(self, text: str, logprobs: list[Json]) -> list[Json]:
        return [self._event(f"{self.PART}.delta", content_index=0, delta=text)]

    def closed(self) -> list[Json]:
        return [
            self._event(f"{self.PART}.done", content_index=0, text=self._block.text),
            self._event("content_part.done", content_index=0, part=self._part()),
        ]


class ReasoningItem(_TextItem):
    ID_PREFIX, PART = "rs", "reasoning_text"

    def _fields(self) -> Json:
        return {"type": "reasoning", "summary": [], "content": self._content()}


class MessageItem(_TextItem):
    ID_PREFIX, PART = "msg", "output_text"

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self._logprobs: list[Json] = []

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": list(self._logprobs)}

    def _fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": self._content()}

    def extended(self, text: str, logprobs: list[Json]) -> list[Json]:
        self._logprobs += logprobs
        return [event | {"logprobs": logprobs} for event in super().extended(text, logprobs)]

    def closed(self) -> list[Json]:
        text_done, part_done = super().closed()
        return [text_done | {"logprobs": self._logprobs}, part_done]


class _CallItem(OutputItem):
    def __init__(self, block: Block, key: Key) -> None:
        super().__init__(block)
        self._names = {"call_id": block.call_id, "name": key.name}
        if key.namespace:
            self._names["namespace"] = key.namespace


class FunctionCallItem(_CallItem):
    ID_PREFIX = "fc"

    def _fields(self) -> Json:
        return {"type": "function_call", **self._names, "arguments": self._block.text}

    def extended(self, text: str, logprobs: list[Json]) -> list[Json]:
        return [self._event("function_call_arguments.delta", delta=text)]

    def closed(self) -> list[Json]:
        return [self._event("function_call_arguments.done", name=self._names["name"], arguments=self._block.text)]


class CustomCallItem(_CallItem):
    ID_PREFIX = "ctc"

    def __init__(self, block: Block, key: Key) -> None:
        super().__init__(block, key)
        self._reader, self._parts = InputReader(), list[str]()

    def _fields(self) -> Json:
        return {"type": "custom_tool_call", **self._names, "input": "".join(self._parts)}

    def _give(self, text: str) -> list[Json]:
        self._parts.append(text)
        return [self._event("custom_tool_call_input.delta", delta=text)] if text else []

    def extended(self, text: str, logprobs: list[Json]) -> list[Json]:
        return self._give(self._reader.add(text))

    def closed(self) -> list[Json]:
        rest = self._give(self._reader.add("", is_last=True))
        return [*rest, self._event("custom_tool_call_input.done", input="".join(self._parts))]


class SearchCallItem(OutputItem):
    ID_PREFIX = "tsc"

    def _fields(self) -> Json:
        block = self._block
        return {
            "type": "tool_search_call",
            "execution": "client",
            "call_id": block.call_id,
            "arguments": block.arguments,
        }


def item_for(block: Block, toolbox: Toolbox) -> OutputItem:
    if block.kind != "call":
        return ReasoningItem(block) if block.kind == "reasoning" else MessageItem(block)
    if (entry := toolbox.called(block.name)) is None:
        return FunctionCallItem(block, Key(None, block.name))
    if isinstance(entry.tool, SearchTool):
        return SearchCallItem(block)
    return (CustomCallItem if isinstance(entry.tool, CustomTool) else FunctionCallItem)(block, entry.key)

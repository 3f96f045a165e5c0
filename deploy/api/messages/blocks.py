"""The messages of Anthropic's API with their blocks, and the chat messages that they stand for."""

from base64 import b64decode, b64encode
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field
from pydantic.dataclasses import dataclass

from ....engine.config.validation.schema import FieldError, ListOf
from ....engine.requests.unknown_fields import Screened
from ..chat.translated import MEDIA_NOTE, ONLY_TEXT, chat_content, text_as_part, type_of, typed
from ..openai.logprob_formats import Json
from ..openai.protocol import Label
from .tools import AnyTool

_SIGNATURE_HEAD = "text:"
_CACHING = frozenset({"cache_control"})


def signature_of(thinking: str) -> str:
    """Thinking that a client does not want to show comes back in this, since models need it between tool calls."""
    return thinking and _SIGNATURE_HEAD + b64encode(thinking.encode()).decode()


# A history has thousands of these, and a model would take eight times the memory of such a class.
@dataclass(slots=True)
class Text(Screened):
    IGNORED: ClassVar = _CACHING | {"citations", "parsed_output"}

    type: Literal["text"]
    text: str


Texts = Annotated[ListOf[Annotated[Text, typed(refused={"image": ONLY_TEXT})]], text_as_part("text")]


@dataclass(slots=True)
class TextSource(Screened):
    IGNORED: ClassVar = frozenset({"media_type"})

    type: Literal["text", "content"]
    data: str = ""
    content: Texts | None = None


@dataclass(slots=True)
class Document(Screened):
    IGNORED: ClassVar = _CACHING | {"citations"}

    type: Literal["document"]
    source: Annotated[TextSource, typed(refused=dict.fromkeys(("base64", "url", "file"), ONLY_TEXT))]
    title: str | None = None
    context: str | None = None

    @property
    def text(self) -> str:
        parts = (each.text for each in self.source.content or ())
        return "\n".join(filter(None, (self.title, self.context, self.source.data, *parts)))


@dataclass(slots=True)
class SearchResult(Screened):
    IGNORED: ClassVar = _CACHING | {"citations"}

    type: Literal["search_result"]
    title: str
    source: str
    content: Texts

    @property
    def text(self) -> str:
        return "\n".join((self.title, self.source, *(each.text for each in self.content)))


@dataclass(slots=True)
class Thinking(Screened):
    IGNORED: ClassVar = _CACHING | {"data"}

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str | None = None

    def read(self) -> str:
        if not self.thinking and self.signature and self.signature.startswith(_SIGNATURE_HEAD):
            with suppress(ValueError):
                return b64decode(self.signature.removeprefix(_SIGNATURE_HEAD)).decode()
        return self.thinking


@dataclass(slots=True)
class ToolUse(Screened):
    IGNORED: ClassVar = _CACHING | {"caller", "toolset_name"}

    type: Literal["tool_use"]
    id: str
    name: str
    input: Any = None  # read as a chat's arguments


@dataclass(slots=True)
class ToolReference(Screened):
    """A search's result, which loads a deferred tool."""

    IGNORED: ClassVar = _CACHING

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} can now be called."


def _media_as_note(given: Any) -> Any:
    kind = type_of(given)
    is_file = kind == "document" and type_of(given.get("source")) in ("base64", "url", "file")
    return {"type": "text", "text": MEDIA_NOTE} if is_file or kind in ("image", "browser_state") else given


Readable = Text | Document | SearchResult | ToolReference
ResultBlock = Annotated[Readable, Field(discriminator="type"), BeforeValidator(_media_as_note), typed()]


@dataclass(slots=True)
class ToolResult(Screened):
    IGNORED: ClassVar = _CACHING | {"status", "toolset_name"}

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[ListOf[ResultBlock], text_as_part("text")] | None = None
    is_error: bool | None = None

    def as_chat(self) -> Json:
        content = chat_content([each.text for each in self.content or ()])
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content, "is_error": self.is_error or None}


@dataclass(slots=True)
class ChangedTool(Screened):
    IGNORED: ClassVar = frozenset({"server_name"})

    type: Literal["tool_reference", "tool_definition", "mcp_tool_reference", "mcp_toolset_reference"]
    name: str | None = None
    definition: AnyTool | None = None


@dataclass(slots=True)
class ToolChange(Screened):
    IGNORED: ClassVar = _CACHING

    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


@dataclass(slots=True)
class Compaction(Screened):
    """A summary, which stands for all that came before it."""

    IGNORED: ClassVar = _CACHING | {"encrypted_content", "signature"}

    type: Literal["compaction"]
    content: str | None = None  # None where it failed
    tool_changes: ListOf[ToolChange] | None = None


@dataclass(slots=True)
class Skipped:
    type: Literal["skipped"]


# What Anthropic's servers did by themselves, with tools that this model is not shown.
_SKIPPED = frozenset(
    {"server_tool_use", "web_search_tool_result", "web_fetch_tool_result", "advisor_tool_result", "fallback"}
    | {"code_execution_tool_result", "bash_code_execution_tool_result", "text_editor_code_execution_tool_result"}
    | {"tool_search_tool_result", "mcp_tool_use", "mcp_tool_result", "mcp_tool_listing"}
)

Block = Annotated[
    Readable | Thinking | ToolUse | ToolResult | ToolChange | Compaction | Skipped,
    Field(discriminator="type"),
    BeforeValidator(lambda given: {"type": "skipped"} if type_of(given) in _SKIPPED else given),
    typed(refused=dict.fromkeys(("image", "container_upload"), ONLY_TEXT)),
]


@dataclass(slots=True)
class TurnConfig(Screened):
    effort: Label | None = None


@dataclass(slots=True)
class Message(Screened):
    role: Literal["user", "assistant", "system"]
    content: Annotated[ListOf[Block], text_as_part("text")] | None = None
    # Only for a system message
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None

    def __post_init__(self) -> None:
        if self.content is None and self.role != "system":
            raise FieldError("content", "is required.")

    @property
    def blocks(self) -> list[Block]:
        return self.content or []

    def as_chat(self) -> list[Json]:
        """A tool's results are messages of their own, ahead of what the user says with them."""
        blocks = self.blocks
        if len(blocks) == 1 and isinstance(only := blocks[0], Text):
            return [{"role": self.role, "content": only.text}]
        results = [each.as_chat() for each in blocks if isinstance(each, ToolResult)]
        uses = [each for each in blocks if isinstance(each, ToolUse)]
        texts = [each.text for each in blocks if isinstance(each, Readable)]
        rest = {
            "content": chat_content(texts),
            "reasoning": "".join(each.read() for each in blocks if isinstance(each, Thinking)) or None,
            "tool_calls": [{"id": each.id, "function": {"name": each.name, "arguments": each.input}} for each in uses],
        }
        has_more = texts or any(rest.values())
        is_empty = not has_more and (results or self.role == "system")
        return results if is_empty else [*results, {"role": self.role, **rest}]

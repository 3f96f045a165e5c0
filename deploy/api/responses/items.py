"""The items of a Responses conversation, and the chat messages that they stand for."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from pydantic import BeforeValidator, Field, TypeAdapter
from pydantic.dataclasses import dataclass

from ....engine.config.validation.schema import ListOf
from ....engine.requests.unknown_fields import Screened
from ..chat.translated import MEDIA_NOTE, ONLY_TEXT, chat_content, text_as_part, type_of, typed
from ..openai.logprob_formats import Json
from .settings import ReasoningConfig, TextConfig
from .tools import SEARCH, Toolbox, Tools

_MEDIA = ("input_image", "input_file", "input_audio", "input_video_reference")
_BOOKKEEPING = frozenset({"id", "status", "created_by", "caller", "async", "execution"})


# A history has thousands of these, and a model would take eight times the memory of such a class.
@dataclass(slots=True)
class Text(Screened):
    IGNORED: ClassVar = frozenset({"annotations", "logprobs", "parsed", "prompt_cache_breakpoint", "refusal"})

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


def _refusal_as_text(given: Any) -> Any:
    return {"type": "text", "text": given.get("refusal")} if type_of(given) == "refusal" else given


def _media_as_note(given: Any) -> Any:
    return {"type": "text", "text": MEDIA_NOTE} if type_of(given) in _MEDIA else given


Part = Annotated[Text, BeforeValidator(_refusal_as_text), typed(refused=dict.fromkeys(_MEDIA, ONLY_TEXT))]
Texts = Annotated[ListOf[Part], text_as_part("input_text")]
ResultTexts = Annotated[ListOf[Annotated[Text, BeforeValidator(_media_as_note)]], text_as_part("input_text")]


@dataclass(slots=True)
class Message(Screened):
    IGNORED: ClassVar = _BOOKKEEPING | {"phase"}

    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Texts


@dataclass(slots=True)
class Reasoning(Screened):
    IGNORED: ClassVar = _BOOKKEEPING | {"encrypted_content"}

    type: Literal["reasoning"]
    content: Texts | None = None
    summary: Texts | None = None


@dataclass(slots=True)
class Call(Screened):
    IGNORED: ClassVar = _BOOKKEEPING | {"parsed_arguments"}

    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: Any = None  # read as a chat's
    namespace: str | None = None


@dataclass(slots=True)
class CustomCall(Screened):
    IGNORED: ClassVar = _BOOKKEEPING

    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    input: str
    namespace: str | None = None

    @property
    def arguments(self) -> Json:
        return {"input": self.input}


@dataclass(slots=True)
class CallOutput(Screened):
    IGNORED: ClassVar = _BOOKKEEPING | {"name", "namespace"}

    type: Literal["function_call_output", "custom_tool_call_output"]
    output: ResultTexts
    call_id: str | None = None


@dataclass(slots=True)
class SearchOutput(Screened):
    IGNORED: ClassVar = _BOOKKEEPING

    type: Literal["tool_search_output"]
    tools: Tools
    call_id: str | None = None  # only the client's own search has one


@dataclass(slots=True)
class AdditionalTools(Screened):
    IGNORED: ClassVar = _BOOKKEEPING | {"role"}

    type: Literal["additional_tools"]
    tools: Tools


@dataclass(slots=True)
class Update(Screened):
    """It holds until a later one changes it."""

    IGNORED: ClassVar = _BOOKKEEPING
    REPLACED: ClassVar = {"tools": "the request's tools, or an item of the type additional_tools"}

    type: Literal["configuration_update"]
    reasoning: ReasoningConfig | None = None
    text: TextConfig | None = None


@dataclass(slots=True)
class Skipped:
    type: Literal["skipped"]


# What OpenAI's servers did by themselves, with tools that this model is not shown.
_SKIPPED = frozenset(
    {"web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call", "program"}
    | {"program_output", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response", "mcp_call"}
    | {"clock_call", "clock_call_output", "computer_call", "computer_call_output", "reasoning_deadline"}
    | {"video_metadata_call", "video_metadata_call_output", "video_read_call", "video_read_call_output"}
)
# The client ran these, so they tell what became of its files. Each has its arguments under this key.
_BUILT_IN_CALLS = {"local_shell_call": "action", "shell_call": "action", "apply_patch_call": "operation"}
_BUILT_IN_OUTPUTS = frozenset(f"{kind}_output" for kind in _BUILT_IN_CALLS)
_REFUSED = {
    "item_reference": "send the item itself, or previous_response_id",
    "compaction": "only OpenAI can read it. Send the items that it stands for",
    "compaction_trigger": "ask the model for a summary instead",
}


def _normalize(given: Any) -> Any:
    """The rarer items, as one of the usual."""
    kind = type_of(given)
    if kind in _SKIPPED or (kind == f"{SEARCH}_call" and not _is_clients(given)):
        return {"type": "skipped"}
    if kind == f"{SEARCH}_output" and not _is_clients(given):
        return given | {"call_id": None}
    if kind == "current_time_reminder":
        return {"type": "message", "role": "system", "content": f"The time is {str(given.get('current_time'))[:64]}."}
    if kind in _BUILT_IN_CALLS or kind == f"{SEARCH}_call":
        call = {"name": kind.removesuffix("_call"), "arguments": given.get(_BUILT_IN_CALLS.get(kind, "arguments"))}
        return {"type": "function_call", "call_id": given.get("call_id") or given.get("id"), **call}
    if kind in _BUILT_IN_OUTPUTS:
        output = given.get("output") or given.get("status") or ""
        text = output if isinstance(output, str) else msgspec.json.encode(output).decode()
        return {"type": "function_call_output", "call_id": given.get("call_id") or given.get("id"), "output": text}
    return given


def _is_clients(search: Json) -> bool:
    return bool(search.get("call_id")) and search.get("execution") != "server"


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


Item = Message | Reasoning | Call | CustomCall | CallOutput | SearchOutput | AdditionalTools | Update | Skipped
Items = Annotated[
    ListOf[Annotated[Item, Field(discriminator="type"), BeforeValidator(_normalize), typed("message", _REFUSED)]],
    BeforeValidator(_as_items),
]
ITEMS: TypeAdapter[list[Item]] = TypeAdapter(Items)


def as_messages(items: Sequence[Item], toolbox: Toolbox) -> list[Json]:
    """The thinking, text and calls of one turn make one message."""
    messages: list[Json] = []
    turns: list[Json] = []
    for item in items:
        if isinstance(item, CallOutput):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)})
        elif isinstance(item, SearchOutput) and item.call_id:
            found = ", ".join(toolbox.flat_names_of(item.tools))
            text = f"These tools can now be called: {found}." if found else "No tools were found."
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text})
        elif isinstance(item, Message) and item.role != "assistant":
            messages.append({"role": item.role, "content": _content(item.content)})
        elif isinstance(item, Message | Reasoning | Call | CustomCall):
            if not messages or messages[-1]["role"] != "assistant":
                turns.append({"role": "assistant", "content": [], "tool_calls": []})
                messages.append(turns[-1])
            _extend(messages[-1], item, toolbox)
    for turn in turns:
        turn["content"] = _content(turn["content"])
        if "reasoning" in turn:
            turn["reasoning"] = "".join(turn["reasoning"])
    return messages


def _extend(turn: Json, item: Message | Reasoning | Call | CustomCall, toolbox: Toolbox) -> None:
    if isinstance(item, Message):
        turn["content"] += item.content
    elif isinstance(item, Reasoning):
        turn.setdefault("reasoning", []).extend(each.text for each in item.content or item.summary or ())
    else:
        function = {"name": toolbox.flat_name(item.namespace, item.name), "arguments": item.arguments}
        turn["tool_calls"].append({"id": item.call_id, "function": function})


def _content(texts: list[Text]) -> str | list[dict[str, str]]:
    return chat_content([each.text for each in texts])

"""The tools of a Responses request, as the flat list of functions that a chat template takes."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic.dataclasses import dataclass

from ....engine.config.validation.schema import FieldError, ListOf
from ....engine.requests.errors import RequestError
from ....engine.requests.unknown_fields import Screened, meant_by
from ..chat.translated import type_of, typed
from ..openai.chat_tools import MAX_NAME_CHARACTERS, MAX_TOOLS, ToolName
from ..openai.custom_tools import Syntax, as_function
from ..openai.logprob_formats import Json

SEARCH = "tool_search"
_OWN_TYPES = frozenset({"function", "custom", "namespace", SEARCH})
# These steer OpenAI's own ways to run a tool.
_IGNORED = frozenset({"allowed_callers", "async", "output_schema"})


@dataclass(slots=True)
class FunctionTool(Screened):
    IGNORED: ClassVar = _IGNORED

    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


@dataclass(slots=True)
class InputFormat(Screened):
    type: Literal["text", "grammar"]
    syntax: Syntax | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _check_grammar(self) -> Self:
        for name in ("syntax", "definition"):
            if (self.type == "grammar") != (getattr(self, name) is not None):
                raise FieldError(name, "goes with the type 'grammar', which needs it.")
        return self


@dataclass(slots=True)
class CustomTool(Screened):
    IGNORED: ClassVar = _IGNORED

    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: InputFormat | None = None
    defer_loading: bool | None = None


@dataclass(slots=True)
class Namespace(Screened):
    type: Literal["namespace"]
    name: ToolName
    tools: Annotated[
        ListOf[Annotated[FunctionTool | CustomTool, Field(discriminator="type"), typed()]], Field(max_length=MAX_TOOLS)
    ]
    description: Annotated[str, BeforeValidator(lambda given: given or "")] = ""


@dataclass(slots=True)
class SearchTool(Screened):
    """The client's own search for tools, which then become callable."""

    type: Literal["tool_search"]
    execution: Literal["client"]
    description: str | None = None
    parameters: dict[str, Any] | None = None


@dataclass(slots=True)
class Skipped:
    """A tool that OpenAI runs, or that only its models know. Nothing of it is kept: it may hold a credential."""

    type: Literal["skipped"]


def _mark_skipped(given: Any) -> Any:
    kind = type_of(given)
    if kind not in _OWN_TYPES and (meant := meant_by(kind, _OWN_TYPES)):
        raise FieldError("type", f"unknown type. Did you mean {meant}?")
    if kind and (kind not in _OWN_TYPES or (kind == SEARCH and given.get("execution") != "client")):
        return {"type": "skipped"}
    return given


Tool = FunctionTool | CustomTool | Namespace | SearchTool | Skipped
AnyTool = Annotated[Tool, Field(discriminator="type"), BeforeValidator(_mark_skipped), typed()]
Tools = Annotated[ListOf[AnyTool], Field(max_length=MAX_TOOLS)]


@dataclass(slots=True)
class ToolReference(Screened):
    # Clients give the whole definition here too.
    IGNORED: ClassVar = frozenset({"description", "parameters", "strict", "format", "server_label"})

    type: Annotated[str, Field(max_length=64)]
    name: ToolName | None = None
    namespace: ToolName | None = None


class Key(NamedTuple):
    namespace: str | None
    name: str


class Entry(NamedTuple):
    key: Key
    tool: FunctionTool | CustomTool | SearchTool
    is_loaded: bool

    def as_chat(self, flat_name: str, preface: str) -> Json:
        tool, description = self.tool, "\n".join(filter(None, (preface, self.tool.description))) or None
        if not isinstance(tool, CustomTool):
            return {"function": {"name": flat_name, "description": description, "parameters": tool.parameters}}
        rule = (tool.format.syntax, tool.format.definition) if tool.format else (None, None)
        return {"function": as_function(flat_name, description, *rule)}


def _entries_of(tools: Iterable[Tool], is_loaded: bool) -> Iterator[Entry]:
    for tool in tools:
        if isinstance(tool, SearchTool):
            yield Entry(Key(None, SEARCH), tool, True)
        elif not isinstance(tool, Skipped):
            namespace, members = (tool.name, tool.tools) if isinstance(tool, Namespace) else (None, [tool])
            yield from (Entry(Key(namespace, each.name), each, is_loaded or not each.defer_loading) for each in members)


def _joined(key: Key) -> str:
    if key.namespace is None:
        return key.name
    # This leaves room for a number.
    return f"{key.namespace.removesuffix('__')}__{key.name}"[-(MAX_NAME_CHARACTERS - 8) :]


class Toolbox:
    """The tools in effect at a conversation's end. Make all changes before asking for a name."""

    def __init__(self, tools: list[Tool]) -> None:
        counts = Counter(entry.key for entry in _entries_of(tools, False))
        if repeated := [key for key, count in counts.items() if count > 1]:
            raise RequestError(f"tools: two are named {_joined(repeated[0])!r}. Rename one.", "tools")
        self._entries: dict[Key, Entry] = {}
        self._prefaces: dict[str | None, str] = {}
        self.add(tools)

    def add(self, tools: list[Tool], is_loaded: bool = False) -> None:
        """A later definition takes the place of an earlier one."""
        self._entries.update((entry.key, entry) for entry in _entries_of(tools, is_loaded))
        self._prefaces.update((tool.name, tool.description) for tool in tools if isinstance(tool, Namespace))

    @cached_property
    def _flat_names(self) -> dict[Key, str]:
        """A tool outside any namespace keeps its name. One inside gets a number if its own is taken."""
        taken, clashes = {key.name for key in self._entries if key.namespace is None}, Counter[str]()
        names = {}
        for key in self._entries:
            name = base = _joined(key)
            while key.namespace and name in taken:
                clashes[base] += 1
                name = f"{base}_{clashes[base] + 1}"
            taken.add(name)
            names[key] = name
        return names

    @cached_property
    def _by_name(self) -> dict[str, Entry]:
        """Prompts written for OpenAI's models say `name` or `namespace.name`, and a model may follow them."""
        counts = Counter(key.name for key in self._entries)
        bare = {key.name: entry for key, entry in self._entries.items() if counts[key.name] == 1}
        dotted = {f"{key.namespace}.{key.name}": entry for key, entry in self._entries.items() if key.namespace}
        return bare | dotted | {name: self._entries[key] for key, name in self._flat_names.items()}

    def flat_name(self, namespace: str | None, name: str) -> str:
        """A call in the history may be of a tool that is gone."""
        key = Key(namespace or None, name)
        return self._flat_names.get(key) or _joined(key)

    def flat_names_of(self, tools: list[Tool]) -> list[str]:
        return [self.flat_name(*entry.key) for entry in _entries_of(tools, True)]

    def called(self, name: str) -> Entry | None:
        """The tool that the model means by this name."""
        return self._by_name.get(name)

    def chosen(self, references: Iterable[ToolReference]) -> list[str]:
        """The flat names of the tools that a `tool_choice` names. Those that were skipped have none."""
        members: dict[str | None, list[str]] = {}
        for key, name in self._flat_names.items():
            members.setdefault(key.namespace, []).append(name)
        names: list[str] = []
        for each in references:
            if each.type == "namespace":
                names += members.pop(each.name or "", [])
            elif each.type == SEARCH:
                if Key(None, SEARCH) in self._entries:
                    names.append(SEARCH)
            elif each.type in _OWN_TYPES:
                entry = None if each.namespace else self.called(each.name or "")
                names.append(self.flat_name(*(entry.key if entry else (each.namespace, each.name or ""))))
        return names

    def as_chat(self, chosen: Iterable[str]) -> list[Json]:
        """A deferred tool waits only where the client has a search that can load it."""
        search, wanted = self._entries.get(Key(None, SEARCH)), set(chosen)
        defers, prefaces = search is not None and isinstance(search.tool, SearchTool), dict(self._prefaces)
        # A namespace is described once, ahead of its first tool.
        return [
            entry.as_chat(name, prefaces.pop(key.namespace, ""))
            for (key, entry), name in zip(self._entries.items(), self._flat_names.values(), strict=True)
            if entry.is_loaded or not defers or name in wanted
        ]

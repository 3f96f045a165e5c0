"""The tools of a chat request, and the choice among them."""

from collections import Counter
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from ....engine.config.validation.schema import FieldError, ListOf
from ....engine.requests.unknown_fields import RequestSchema
from ....engine.text.tools.parser import NAME_CHARACTERS
from .custom_tools import Syntax, as_function

MAX_TOOLS = 1024
MAX_NAME_CHARACTERS = 256
ToolName = Annotated[str, Field(pattern=f"^{NAME_CHARACTERS}+$", max_length=MAX_NAME_CHARACTERS)]


def _check_typed_key(part: Any, *kinds: str) -> None:
    """For an object that has its content under the key that its `type` names."""
    for kind in kinds:
        if (part.type == kind) != (getattr(part, "given_function" if kind == "function" else kind) is not None):
            raise FieldError(kind, f"goes with the type {kind!r}, which needs it.")


class Function(RequestSchema):
    # A chat has no way to load a tool later, so all are shown.
    IGNORED: ClassVar = frozenset({"defer_loading"})

    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] = Field({})
    strict: bool | None = None


class InputGrammar(RequestSchema):
    syntax: Syntax
    definition: str


class InputFormat(RequestSchema):
    type: Literal["text", "grammar"]
    grammar: InputGrammar | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_typed_key(self, "grammar")
        return self


class CustomTool(RequestSchema):
    name: ToolName
    description: str | None = None
    format: InputFormat | None = None


class Tool(RequestSchema):
    IGNORED: ClassVar = frozenset({"cache_control", "defer_loading"})

    type: Literal["function", "custom"] = "function"
    given_function: Function | None = Field(None, alias="function")
    custom: CustomTool | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_typed_key(self, "function", "custom")
        return self

    @cached_property
    def function(self) -> Function:
        """As the model sees it."""
        if self.given_function:
            return self.given_function
        assert self.custom
        grammar = self.custom.format.grammar if self.custom.format else None
        rule = (grammar.syntax, grammar.definition) if grammar else (None, None)
        return Function.model_validate(as_function(self.custom.name, self.custom.description, *rule))

    def for_template(self) -> dict[str, Any]:
        return {"type": "function", "function": self.function.model_dump(exclude={"strict"}, exclude_none=True)}


class Named(RequestSchema):
    # Clients give the whole definition here too.
    IGNORED: ClassVar = frozenset({"description", "parameters", "strict", "format"})

    name: ToolName


class ToolReference(RequestSchema):
    type: Literal["function", "custom"] = "function"
    given_function: Named | None = Field(None, alias="function")
    custom: Named | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_typed_key(self, "function", "custom")
        return self

    @property
    def names(self) -> list[str]:
        return [each.name for each in (self.given_function, self.custom) if each]


class AllowedTools(RequestSchema):
    mode: Literal["auto", "required"]
    tools: ListOf[ToolReference] = Field(max_length=MAX_TOOLS)


class NamedTool(ToolReference):
    """A `tool_choice` that names one tool, or those that are allowed."""

    type: Literal["function", "custom", "allowed_tools"] = "function"  # type: ignore[assignment]
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _check_allowed(self) -> Self:
        _check_typed_key(self, "allowed_tools")
        return self

    @property
    def names(self) -> list[str]:
        return [each.names[0] for each in self.allowed_tools.tools] if self.allowed_tools else super().names


def check_tools(tools: list[Tool], choice: str | NamedTool) -> None:
    counts = Counter(tool.function.name for tool in tools)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise FieldError("tools", f"two are named {repeated[0]!r}. Rename one.")
    if isinstance(choice, NamedTool):
        if missing := [name for name in choice.names if name not in counts]:
            raise FieldError("tool_choice", f"names {missing[0]!r}, which is not among the tools.")
        if choice.allowed_tools and choice.allowed_tools.mode == "required" and not choice.names:
            raise FieldError("tool_choice", "asks for a call, but allows no tool.")
    elif choice == "required" and not tools:
        raise FieldError("tool_choice", "asks for a call, but there are no tools.")

"""`context_management`: old thinking and tool results that the model is not shown. The client keeps them."""

from collections.abc import Callable
from copy import copy
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt

from ....engine.config.validation.schema import ListOf
from ....engine.requests.unknown_fields import RequestSchema
from ..chat.translated import type_of, typed
from .blocks import Block, Message, Text, Thinking, ToolResult, ToolUse
from .history import with_blocks

CountTokens = Callable[[list[Message]], int]
_CLEARED = Text("text", "[This result was cleared to save room.]")


class Turns(RequestSchema):
    type: Literal["thinking_turns"]
    value: NonNegativeInt


class Uses(RequestSchema):
    type: Literal["tool_uses"]
    value: NonNegativeInt


class Tokens(RequestSchema):
    type: Literal["input_tokens"]
    value: NonNegativeInt


def _all_as_none(given: Any) -> Any:
    return None if given == "all" or type_of(given) == "all" else given


class ClearThinking(RequestSchema):
    type: Literal["clear_thinking_20251015"]
    keep: Annotated[Turns | None, BeforeValidator(_all_as_none)] = Turns(type="thinking_turns", value=1)

    def apply(self, messages: list[Message], count_tokens: CountTokens) -> list[Message]:
        """A turn lasts through its tool calls, until the user speaks again."""
        if self.keep is None:
            return messages
        edited, num_turns, is_counted = [], 0, False
        for message in reversed(messages):
            if message.role == "user" and not any(isinstance(each, ToolResult) for each in message.blocks):
                is_counted = False
            rest: list[Block] = [each for each in message.blocks if not isinstance(each, Thinking)]
            has_thinking = len(rest) < len(message.blocks)
            if has_thinking and not is_counted:
                num_turns, is_counted = num_turns + 1, True
            edited.append(with_blocks(message, rest) if has_thinking and num_turns > self.keep.value else message)
        return edited[::-1]


class ClearToolUses(RequestSchema):
    type: Literal["clear_tool_uses_20250919"]
    trigger: Annotated[Tokens | Uses, Field(discriminator="type"), typed()] = Tokens(type="input_tokens", value=100_000)
    keep: Uses = Uses(type="tool_uses", value=3)
    clear_at_least: Tokens | None = None
    exclude_tools: ListOf[str] = Field([])
    clear_tool_inputs: bool | ListOf[str] = False

    def apply(self, messages: list[Message], count_tokens: CountTokens) -> list[Message]:
        uses = [each for message in messages for each in message.blocks if isinstance(each, ToolUse)]
        excluded = set(self.exclude_tools)
        old = {use.id for use in uses[: max(0, len(uses) - self.keep.value)] if use.name not in excluded}
        if not old:
            return messages
        num_tokens = count_tokens(messages) if isinstance(self.trigger, Tokens) or self.clear_at_least else 0
        if (num_tokens if isinstance(self.trigger, Tokens) else len(uses)) <= self.trigger.value:
            return messages
        which = self.clear_tool_inputs
        emptied = {use.name for use in uses if which} if isinstance(which, bool) else set(which)
        edited = [with_blocks(each, [_cleared(block, old, emptied) for block in each.blocks]) for each in messages]
        is_too_little = self.clear_at_least and num_tokens - count_tokens(edited) < self.clear_at_least.value
        return messages if is_too_little else edited


def _cleared(block: Block, old_ids: set[str], emptied_tools: set[str]) -> Block:
    if isinstance(block, ToolResult) and block.tool_use_id in old_ids:
        block = copy(block)
        block.content = [_CLEARED]
    elif isinstance(block, ToolUse) and block.id in old_ids and block.name in emptied_tools:
        block = copy(block)
        block.input = {}
    return block


Edit = Annotated[
    ClearThinking | ClearToolUses,
    Field(discriminator="type"),
    typed(refused={"compact_20260112": "ask the model for a summary instead"}),
]


class ContextManagement(RequestSchema):
    # Each may have the prompt counted twice.
    edits: ListOf[Edit] = Field(default=[], max_length=4)

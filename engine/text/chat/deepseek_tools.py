"""Tools for the templates of DeepSeek-V3, R1 and V3.1, which show none, and lose or refuse past calls.

The tools go into the system message. A turn with calls reaches the template as an answer that holds a stand-in, which
is then replaced. So the rest of the prompt stays the template's own, whatever its revision.
"""

# ruff: noqa: RUF001

import re
import secrets
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from .fitting import with_one_system_message
from .messages import Message, Tools, as_json, text_of

_CALLS = "<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>"
_CALL = "<｜tool▁call▁begin｜>{}<｜tool▁sep｜>{}<｜tool▁call▁end｜>"
_OUTPUTS_START, _OUTPUTS_END = "<｜tool▁outputs▁begin｜>", "<｜tool▁outputs▁end｜>"
_OUTPUT_START, _OUTPUT_END = "<｜tool▁output▁begin｜>", "<｜tool▁output▁end｜>"
_END = "<｜end▁of▁sentence｜>"
# The words that DeepSeek gives for V3.1. It gives none for V3 and R1.
_TOOLS = """\
## Tools
You have access to the following tools:
{tools}
IMPORTANT: ALWAYS adhere to this exact format for tool use:
{example}

Where:

- `tool_call_name` must be an exact match to one of the available tools
- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema
- For multiple tool calls, {chaining}
"""
_TOOL = "\n### {}\nDescription: {}\n\nParameters: {}\n"


def has_deepseek_calls(template: object) -> bool:
    return isinstance(template, str) and _OUTPUT_START in template and "<｜tool▁call▁begin｜>" in template


class DeepSeekTools:
    def __init__(self, template: str) -> None:
        self._is_fenced = "```json" in template  # V3 and R1
        self._wraps_outputs = _OUTPUTS_START in template
        self._between_calls = "\n" if self._is_fenced else ""
        self._between_outputs = "\n" if re.search(rf"""['"](\n|\\n){_OUTPUT_START}""", template) else ""

    def render(
        self, apply: Callable[[list[Message]], str], messages: list[Message], tools: Tools, is_continued: bool
    ) -> str:
        """`apply` runs the template."""
        if not tools and not any(map(_uses_tools, messages)):
            return apply(messages)
        described = [{"role": "system", "content": self._describe(tools)}] if tools else []
        placeholder, turns, plain = secrets.token_hex(16), [], []
        for turn in _turns(with_one_system_message(messages + described)):
            turns += [turn] * _uses_tools(turn[0])
            plain.append({"role": "assistant", "content": placeholder} if _uses_tools(turn[0]) else turn[0])
        first, *rests = apply(plain).split(placeholder)
        texts = ["".join(self._write(turn)) + rest.removeprefix(_END) for turn, rest in zip(turns, rests, strict=True)]
        if plain[-1]["content"] == placeholder and (is_continued or turns[-1][-1]["role"] == "tool"):
            # The model goes on in the same turn.
            texts[-1] = "".join(self._write(turns[-1])).removesuffix(_END)
        return "".join([first, *texts])

    def _describe(self, tools: list[dict[str, Any]]) -> str:
        functions = [tool.get("function", tool) for tool in tools]
        listed = [
            _TOOL.format(each["name"], each.get("description") or "", as_json(each.get("parameters") or {}))
            for each in functions
        ]
        call = self._call("tool_call_name", "tool_call_arguments")
        if self._is_fenced:
            example, chaining = call, "start each further call on a new line"
        else:
            example, chaining = call + "{{additional_tool_calls}}", "chain them directly without separators or spaces"
        return _TOOLS.format(tools="".join(listed), example=_CALLS.format(example), chaining=chaining)

    def _call(self, name: str, arguments: str) -> str:
        if self._is_fenced:
            return _CALL.format("function", f"{name}\n```json\n{arguments}\n```")
        return _CALL.format(name, arguments)

    def _write(self, turn: list[Message]) -> Iterator[str]:
        for role, group in groupby(turn, key=lambda each: each["role"]):
            if role == "tool":
                outputs = self._between_outputs.join(_OUTPUT_START + text_of(each) + _OUTPUT_END for each in group)
                yield _OUTPUTS_START + outputs + _OUTPUTS_END if self._wraps_outputs else outputs
                continue
            for message in group:
                functions = [call["function"] for call in message.get("tool_calls", ())]
                calls = self._between_calls.join(
                    self._call(each["name"], as_json(each["arguments"])) for each in functions
                )
                yield text_of(message) + (calls and _CALLS.format(calls)) + _END


def _uses_tools(message: Message) -> bool:
    return message["role"] == "tool" or (message["role"] == "assistant" and "tool_calls" in message)


def _turns(messages: list[Message]) -> list[list[Message]]:
    """A turn is calls, their results and the answer that follows. Every other message is a turn by itself."""
    turns: list[list[Message]] = []
    for message in messages:
        if turns and _uses_tools(turns[-1][-1]) and message["role"] in ("assistant", "tool"):
            turns[-1].append(message)
        else:
            turns.append([message])
    return turns

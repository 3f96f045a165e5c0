"""OpenAI's messages in the form that chat templates are written for."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic_core import from_json

from ...requests.errors import RequestError

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None


def as_json(value: Any) -> str:
    """As a template's `tojson` writes it."""
    return json.dumps(value, ensure_ascii=False)


def text_of(message: Message) -> str:
    content = message["content"]
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content)
    return content if isinstance(content, str) else as_json(content)


def joined_text(messages: Iterable[Message]) -> str:
    return "\n\n".join(filter(None, map(text_of, messages)))


def with_content_as(message: Message, wants_parts: bool) -> Message:
    content = message["content"]
    if isinstance(content, str) and wants_parts:
        return message | {"content": [{"type": "text", "text": content}]}
    return message | {"content": text_of(message)} if isinstance(content, list) and not wants_parts else message


def read_message(given: Any, index: int) -> Message:
    """A copy that has content, and whose calls have an object as their arguments."""
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise _bad(index, "is not an object with a role")
    # Templates ask whether a key is there, not whether it holds something.
    message = {key: value for key, value in given.items() if value is not None and key != "tool_calls"}
    if message["role"] == "developer":
        message["role"] = "system"
    if isinstance(content := message.setdefault("content", ""), list | tuple):
        message |= _read_parts(content, index)
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])
    if calls := given.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise _bad(index, "has tool_calls that are not a list")
        message["tool_calls"] = [_read_call(call, index) for call in calls]
    return message


def _read_parts(content: Iterable[Any], index: int) -> Message:
    parts, thoughts = [], []
    for given in content:
        part = given if isinstance(given, Mapping) else {"text": given}
        if isinstance(part.get("thinking"), str):
            thoughts.append(part["thinking"])
        elif isinstance(text := part.get("text", part.get("refusal")), str):
            parts.append({"type": "text", "text": text})
        else:
            raise _bad(index, "has a part that is not text, and only text is supported")
    return {"content": parts} | ({"reasoning_content": "\n".join(thoughts)} if thoughts else {})


def _read_call(call: Any, index: int) -> dict[str, Any]:
    # transformers also takes a call without OpenAI's wrapper.
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise _bad(index, "has a tool call without a function's name")
    function = {**function, "arguments": read_arguments(function.get("arguments"))}
    return {**call, "type": "function", "function": function}


def read_arguments(given: Any) -> dict[str, Any]:
    """A call that `max_tokens` cut off keeps what it has. To refuse it would end the conversation for good."""
    if isinstance(given, str):
        try:
            given = from_json(given.encode(errors="replace"), allow_partial="trailing-strings")
        except ValueError:
            return {}
    return dict(given) if isinstance(given, Mapping) else {}


def _bad(index: int, fault: str) -> RequestError:
    return RequestError(f"message {index} {fault}.", "messages")

"""Reads conversations and prompts, in the shapes and encodings in which people save them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...engine.requests.errors import RequestError
from ...models.errors import StartupError

Conversation = list[dict[str, Any]]

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant", "bing": "assistant"}
_ROLES |= {"model": "assistant", "observation": "tool"}
_ROLES |= {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_CONVERSATION_KEYS = ("messages", "conversations", "conversation")
_PROMPT_KEYS = ("prompt", "text", "turns")
_SPACE = re.compile(r"[\s\ufeff]*")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Item(NamedTuple):
    line: int
    content: str | Conversation


class _BadRecord(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def read_prompts(name: str) -> list[Item]:
    path = Path(name).expanduser()
    try:
        text = _decode(path.read_bytes())
        if path.suffix.lower() == ".txt":
            items = [Item(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        else:
            items = [_item(line, value) for line, value in _Scanner(text).records()]
    except OSError as error:
        raise StartupError(f"cannot read {name!r} ({error.strerror}). Check the path.") from None
    except _BadRecord as error:
        raise StartupError(f"{name!r}, {error}") from None
    if not items:
        raise StartupError(f"{name!r} holds no prompt.")
    return items


def as_chat(content: str | Conversation, has_template: bool) -> str | Conversation:
    """A plain prompt is a user's message, for a model that has a chat template."""
    return [{"role": "user", "content": content}] if isinstance(content, str) and has_template else content


def without_answer(conversation: Conversation) -> Conversation:
    while conversation and conversation[-1]["role"] == "assistant":
        conversation = conversation[:-1]
    if not conversation:
        raise RequestError("without its answer, nothing is left of the conversation.")
    return conversation


def _decode(data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise _BadRecord(error.object.count(b"\n", 0, error.start) + 1, "it is not UTF-8. Save it so.") from None
    if "\0" in text:
        raise _BadRecord(text.count("\n", 0, text.index("\0")) + 1, "it is not UTF-8 text. Save it so.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


class _Scanner:
    """JSON values one after another, on one line each or on many. An array of records counts as those records."""

    def __init__(self, text: str) -> None:
        self._text, self._place, self._line = text, 0, 1
        self._decoder = json.JSONDecoder()

    def records(self) -> Iterator[tuple[int, Any]]:
        while self._peek():
            if self._peek() == "[":
                line, elements = self._line, list(self._elements())
                is_conversation = elements and all(_is_message(value) for _, value in elements)
                yield from [(line, [value for _, value in elements])] if is_conversation else elements
            else:
                yield self._value()

    def _elements(self) -> Iterator[tuple[int, Any]]:
        self._move_to(self._place + 1)
        while self._peek() != "]":
            yield self._value()
            if self._peek() == ",":
                self._move_to(self._place + 1)
            elif self._peek() != "]":
                raise _BadRecord(self._line, "the array lacks a comma here, or its closing bracket.")
        self._move_to(self._place + 1)

    def _peek(self) -> str:
        space = _SPACE.match(self._text, self._place)
        self._move_to(space.end() if space else self._place)
        return self._text[self._place : self._place + 1]

    def _move_to(self, place: int) -> None:
        self._line += self._text.count("\n", self._place, place)
        self._place = place

    def _value(self) -> tuple[int, Any]:
        line = self._line
        try:
            value, end = self._decoder.raw_decode(self._text, self._place)
        except json.JSONDecodeError as error:
            advice = "Correct it." if self._peek() in '{["' else "For one plain prompt a line, name the file *.txt."
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise _BadRecord(line, f"the record is not valid JSON ({cause}). {advice}") from None
        except (RecursionError, ValueError):
            raise _BadRecord(line, "the record nests too deeply, or holds too long a number.") from None
        self._move_to(end)
        return line, value


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _is_text_part(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("text"), str)


def _item(line: int, record: Any) -> Item:
    content, system = record, None
    if isinstance(record, dict):
        if not (keys := [key for key in (*_CONVERSATION_KEYS, *_PROMPT_KEYS) if record.get(key) is not None]):
            wanted = ", ".join((*_CONVERSATION_KEYS, *_PROMPT_KEYS))
            raise _BadRecord(line, f"the record has none of the keys {wanted}. Rename the one with its text.")
        content, system = record[keys[0]], record.get("system")
        if keys[0] == "turns" and isinstance(content, list) and content and isinstance(content[0], str):
            # MT-Bench's layout. The later turns would need the model's answers.
            content = content[0]
    if not isinstance(content, str | list):
        raise _BadRecord(line, "a record is a prompt's text, or a list of messages.")
    if not content:
        raise _BadRecord(line, "the record is empty. Remove it.")
    if isinstance(content, str) and not system:
        return Item(line, _text(line, content, "the prompt"))
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    conversation = [_message(line, f"message {number}", each) for number, each in enumerate(messages, 1)]
    if system and conversation[0]["role"] != "system":
        conversation.insert(0, {"role": "system", "content": _text(line, system, "system")})
    return Item(line, conversation)


def _message(line: int, name: str, message: Any) -> dict[str, Any]:
    if not _is_message(message):
        raise _BadRecord(line, f"{name} needs role and content, or from and value.")
    role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
    if (known := _ROLES.get(str(role).lower())) is None:
        raise _BadRecord(line, f"{name} has the role {str(role)[:50]!r}. Use system, user, assistant or tool.")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    others = {key: value for key, value in message.items() if key not in ("from", "value") and value is not None}
    _text(line, json.dumps(others, ensure_ascii=False), name)
    return others | {"role": known, "content": _text(line, content, f"the content of {name}")}


def _text(line: int, value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise _BadRecord(line, f"{name} is not text.")
    if _SURROGATE.search(value):
        raise _BadRecord(line, f"{name} holds half of a surrogate pair, which is no character. Remove it.")
    return value

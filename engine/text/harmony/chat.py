"""OpenAI's messages as a Harmony prompt, which `openai-harmony` lays out."""

import datetime
import json
import os
import re
import secrets
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, takewhile
from typing import Any

import openai_harmony as library
from openai_harmony import Author, DeveloperContent, ReasoningEffort, Role, SystemContent, ToolDescription

from ....models.errors import first_line
from ...requests.errors import RequestError
from ..chat.messages import Message, Tools, read_message, text_of

_EFFORTS = {each.value.lower(): each for each in ReasoningEffort}
_MAX_SHOWN_CHARS = 256


class _Placeholders:
    """The library tokenizes what it lays out, under the GIL and in time quadratic in a word's length.

    So it gets placeholders in place of long texts, and the model's tokenizer reads the finished prompt.
    """

    def __init__(self) -> None:
        # With an index of 7 digits, a placeholder is also a 64-bit number.
        self._mark, self._indices = 10**11 + secrets.randbelow(9 * 10**11), dict[str, int]()

    def hide(self, text: str) -> str:
        if len(text) <= _MAX_SHOWN_CHARS:
            return text
        return f"{self._mark}{self._indices.setdefault(text, len(self._indices)):07}"

    def hide_in_schema(self, value: Any, is_properties: bool = False) -> Any:
        if isinstance(value, list | tuple):
            return [self.hide_in_schema(each) for each in value]
        if not isinstance(value, Mapping):
            return self.hide(value) if isinstance(value, str) else value
        hidden = {}
        for key, each in value.items():
            # The library writes such a default as JSON, whose punctuation can be one long word.
            is_json = key == "default" and not is_properties and isinstance(each, Mapping | list | tuple)
            if is_json and len(text := _compact_json(each)) > _MAX_SHOWN_CHARS:
                hidden[key] = int(self.hide(text))
            else:
                hidden[self.hide(key)] = self.hide_in_schema(each, key == "properties" and not is_properties)
        return hidden

    def restore(self, parts: Iterable[str]) -> list[str]:
        texts, pattern = list(self._indices), re.compile(rf"{self._mark}(\d{{7}})")
        return [pattern.sub(lambda found: texts[int(found[1])], part) for part in parts]


def _compact_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)


class HarmonyChat:
    def __init__(self, encoding: library.HarmonyEncoding) -> None:
        self._encoding = encoding

    def render(
        self,
        messages: Iterable[Any],
        tools: Tools = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        template_kwargs: dict[str, Any] | None = None,
    ) -> list[str]:
        """The prompt in parts. Those at even places are control tokens, and those between are text."""
        encoding, texts = self._encoding, _Placeholders()
        chat = [_read(each, index) for index, each in enumerate(messages)]
        leading = list(takewhile(lambda each: each["role"] == "system", chat))
        instructions = "\n\n".join(filter(None, map(_text, leading)))
        turns = _without_old_thinking(list(_turns(chat[len(leading) :], texts)), continue_final_message)
        if continue_final_message:
            if not chat or chat[-1]["role"] != "assistant" or "tool_calls" in chat[-1]:
                problem = (
                    "continue_final_message: in the Harmony format, it needs an assistant's message without calls."
                )
                raise RequestError(problem, "continue_final_message")
            if not _text(chat[-1]) and not chat[-1].get("reasoning_content"):
                turns.append(_by_assistant("final", ""))
        opening = [_system_message(template_kwargs or {}, texts)]
        try:
            if instructions or tools:
                opening.append(_developer_message(instructions, tools, texts))
            conversation = library.Conversation(messages=opening + turns)
            config = library.RenderConversationConfig(auto_drop_analysis=False)
            if add_generation_prompt:
                token_ids = encoding.render_conversation_for_completion(conversation, Role.ASSISTANT, config)
            else:
                token_ids = encoding.render_conversation(conversation, config)
        except (ValueError, TypeError, RuntimeError) as error:
            raise RequestError(f"the Harmony library refused the tools or messages: {first_line(error)}") from None
        runs = groupby(token_ids[:-1] if continue_final_message else token_ids, key=encoding.is_special_token)
        return texts.restore(encoding.decode(list(run)) for _, run in runs)


def _read(given: Any, index: int) -> Message:
    """Arguments stay as the model wrote them, so that its last turn is found in the prefix cache."""
    message = read_message(given, index)
    if message["role"] not in ("system", "user", "assistant", "tool"):
        raise RequestError(f"message {index} has a role that the Harmony format lacks.", "messages")
    if not isinstance(message.get("reasoning_content", ""), str):
        raise RequestError(f"message {index} has reasoning that is not text.", "messages")
    for call, original in zip(message.get("tool_calls", ()), given.get("tool_calls") or (), strict=True):
        if not isinstance(written := original.get("function", original).get("arguments"), str):
            written = _compact_json(call["function"]["arguments"])
        call["function"]["arguments"] = written
    return message


def _text(message: Message) -> str:
    content = message["content"]
    return "".join(part["text"] for part in content) if isinstance(content, list) else text_of(message)


def fit_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """For the library, and for a template in its place."""
    if settings.get("builtin_tools"):
        raise RequestError("builtin_tools: this server runs no tools. Declare functions.", "chat_template_kwargs")
    effort = settings.get("reasoning_effort") or ("none" if settings.get("enable_thinking") is False else None)
    return settings | {"reasoning_effort": "low", "enable_thinking": False} if effort == "none" else settings


def _system_message(settings: dict[str, Any], texts: _Placeholders) -> library.Message:
    effort = settings.get("reasoning_effort") or "medium"
    if not isinstance(effort, str) or effort not in _EFFORTS:
        problem = f"reasoning_effort: the Harmony format has no {effort!r:.50}. Use one of none, {', '.join(_EFFORTS)}."
        raise RequestError(problem, "reasoning_effort")
    date = os.environ.get("VLLM_SYSTEM_START_DATE") or datetime.date.today().isoformat()
    content = SystemContent(reasoning_effort=_EFFORTS[effort], conversation_start_date=date)
    if (identity := settings.get("model_identity")) is not None:
        if not isinstance(identity, str):
            raise RequestError("chat_template_kwargs: model_identity must be text.", "chat_template_kwargs")
        content.model_identity = texts.hide(identity)
    return library.Message.from_role_and_content(Role.SYSTEM, content)


def _developer_message(instructions: str, tools: Tools, texts: _Placeholders) -> library.Message:
    content = DeveloperContent(instructions=texts.hide(instructions) or None)
    if tools:
        content.with_function_tools([_describe(tool, texts) for tool in tools])
    return library.Message.from_role_and_content(Role.DEVELOPER, content)


def _describe(tool: Any, texts: _Placeholders) -> ToolDescription:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError("tools: each needs a function with a name.", "tools")
    # The library makes a comment of each line.
    description = "\n".join(map(texts.hide, re.split(r"\r?\n", function.get("description") or "")))
    parameters = texts.hide_in_schema(function.get("parameters")) or None
    return ToolDescription(name=texts.hide(function["name"]), description=description, parameters=parameters)


def _by_assistant(channel: str, text: str) -> library.Message:
    return library.Message.from_role_and_content(Role.ASSISTANT, text).with_channel(channel)


def _turns(chat: list[Message], texts: _Placeholders) -> Iterator[library.Message]:
    names, unanswered = dict[str, str](), deque[str]()
    for message in chat:
        role, text = message["role"], texts.hide(_text(message))
        if role == "system":
            yield _developer_message(text, None, texts)
        elif role == "user":
            yield library.Message.from_role_and_content(Role.USER, text)
        elif role == "tool":
            in_order = unanswered.popleft() if unanswered else None
            name = names.get(str(message.get("tool_call_id"))) or message.get("name") or in_order
            if not isinstance(name, str):
                raise RequestError("a tool message answers no call, and the Harmony format needs its name.", "messages")
            result = library.Message.from_author_and_content(
                Author.new(Role.TOOL, texts.hide(f"functions.{name}")), text
            )
            yield result.with_channel("commentary").with_recipient("assistant")
        else:
            calls = message.get("tool_calls", ())
            names |= {str(call["id"]): call["function"]["name"] for call in calls if call.get("id")}
            unanswered = deque(call["function"]["name"] for call in calls)
            if thinking := message.get("reasoning_content"):
                yield _by_assistant("analysis", texts.hide(thinking))
            if text:
                yield _by_assistant("commentary" if calls else "final", text)
            for function in (call["function"] for call in calls):
                call = _by_assistant("commentary", texts.hide(function["arguments"])).with_content_type("json")
                yield call.with_recipient(texts.hide(f"functions.{function['name']}"))


def _without_old_thinking(turns: list[library.Message], is_continued: bool) -> list[library.Message]:
    """The model expects none before a finished answer. The library's own rule drops it only before the first."""
    finished = turns[:-1] if is_continued else turns
    last_answer = max((at for at, turn in enumerate(finished) if turn.channel == "final"), default=0)
    return [turn for at, turn in enumerate(turns) if at >= last_answer or turn.channel != "analysis"]

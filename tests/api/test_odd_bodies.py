"""Valid bodies with one value replaced by another kind: each is served, or refused with a reason."""

import copy
import json

import pytest

from outrider.deploy.api.messages.body import MessagesBody
from outrider.deploy.api.openai.protocol import BatchChatBody, ChatBody
from outrider.deploy.api.prompter import Prompter
from outrider.deploy.api.responses.body import ResponsesBody
from outrider.deploy.api.server.bodies import parse_body
from outrider.engine import RequestError
from outrider.engine.config.options import parse_options
from outrider.engine.startup.resolve import resolve
from outrider.engine.text.prompts import PromptEncoder

ODD = [None, True, -1, 10**30, 0.5, "", "\0é", [], [None], [[]], [{}], {}, {"type": []}, {"type": "text"}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
TEXT = [{"type": "text", "text": "hi"}]
CHAT = {
    "messages": [
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "1", "content": TEXT},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "reasoning_effort": "low",
}
MESSAGES = {
    "system": TEXT,
    "messages": [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": TEXT}]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "auto"},
    "thinking": {"type": "enabled", "budget_tokens": 3},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    "max_tokens": 5,
    "stop_sequences": ["x"],
}
RESPONSES = {
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "ok"},
    ],
    "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}],
    "tool_choice": {"type": "function", "name": "f"},
    "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
    "seed": 1,
}
CASES = {
    "chat": (ChatBody, CHAT, lambda body: [body]),
    "batch": (BatchChatBody, {"messages": [CHAT["messages"]], "n": 2}, BatchChatBody.chats),
    "messages": (MessagesBody, MESSAGES, lambda body: [body.as_chat(can_think=True)]),
    "responses": (ResponsesBody, RESPONSES, lambda body: [body.as_chat([])]),
}


@pytest.fixture(scope="module")
def prompter(scripted):
    parsers = {"tool_call_parser": "hermes", "enable_auto_tool_choice": True, "reasoning_parser": "qwen3"}
    options = parse_options({"model": scripted, **parsers})
    return Prompter(resolve(options), PromptEncoder(options))


def variants_of(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for other in [*ODD, *variants_of(value[key])]:
            changed = copy.copy(value)
            changed[key] = other
            yield changed


@pytest.mark.parametrize("api", CASES)
def test_no_value_breaks_the_translation(prompter, api):
    schema, valid, as_chats = CASES[api]

    def is_served(body):
        try:
            return all(prompter.chat_requests(chat) for chat in as_chats(parse_body(schema, json.dumps(body).encode())))
        except RequestError:
            return False

    assert is_served(valid)
    assert set(map(is_served, variants_of(valid))) == {True, False}


def test_tools_that_the_template_would_drop_are_refused(prompter):
    body = {"messages": [{"role": "user", "content": "hi"}], "tools": [{"function": {"name": "lookup"}}]}
    with pytest.raises(RequestError, match="would not mention 'lookup'"):
        prompter.chat_requests(ChatBody.model_validate(body))
    assert prompter.chat_requests(ChatBody.model_validate(body | {"tool_choice": "required"}))

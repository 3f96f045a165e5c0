"""Anthropic's client."""

import anthropic
import pytest

from tests.served.clients.script import (
    CALLS,
    KEY,
    QUESTION,
    REMARK,
    SHALLOW,
    THOUGHT,
    WEATHER,
    num_tokens,
    second_prompt,
)
from tests.support.checkpoints import COUNTING

TOOLS = [{"name": "weather", "input_schema": WEATHER, "cache_control": {"type": "ephemeral"}}]
BOTH_WAYS = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def client(server):
    return anthropic.Anthropic(base_url=f"http://127.0.0.1:{server.port}", api_key=KEY, max_retries=0)


def ask(client, stream, messages=QUESTION, extra=(), **fields):
    fields = {
        "model": "m",
        "messages": messages,
        "max_tokens": 200,
        "extra_body": {"temperature": 0, **dict(extra)},
        **fields,
    }
    if not stream:
        return client.messages.create(**fields)
    with client.messages.stream(**fields) as events:
        return events.get_final_message()


@BOTH_WAYS
def test_a_tool_loop(server, client, stream):
    first = ask(client, stream, tools=TOOLS, extra=SHALLOW)
    thinking, text, *uses = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == (THOUGHT, REMARK, "tool_use")
    assert [(use.name, use.input) for use in uses] == CALLS and first.usage.output_tokens == 19
    results = [{"type": "tool_result", "tool_use_id": use.id, "content": "mild"} for use in uses]
    messages = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = ask(client, stream, messages, tools=TOOLS)
    assert (second.content[0].text, second.stop_reason) == (COUNTING, "end_turn")
    counted = client.messages.count_tokens(model="m", messages=messages, tools=TOOLS).input_tokens
    assert counted == second.usage.input_tokens == num_tokens(server, second_prompt([use.id for use in uses]))


@BOTH_WAYS
def test_the_ways_to_stop(client, stream):
    stopped = ask(client, stream, stop_sequences=[" three"], system="Count.")
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "one two",
        "stop_sequence",
        " three",
    )
    assert ask(client, stream, max_tokens=1).stop_reason == "max_tokens"


def test_a_final_assistant_message_is_continued(client):
    reply = ask(client, False, [*QUESTION, {"role": "assistant", "content": "nine ten"}])
    assert reply.content[0].text == " eleven twelve"


def test_a_budget_cuts_the_thinking_and_a_named_tool_is_called(client):
    thinking = {"type": "enabled", "budget_tokens": 1}
    tools = [{"name": "now", "input_schema": {}}, *TOOLS]
    reply = ask(
        client, False, tools=tools, tool_choice={"type": "tool", "name": "now"}, thinking=thinking, extra=SHALLOW
    )
    assert (reply.content[0].thinking, reply.content[1].name, reply.content[1].input) == ("They want", "now", {})


@BOTH_WAYS
def test_errors_have_anthropics_shape(client, stream):
    with pytest.raises(anthropic.BadRequestError, match="image") as raised:
        ask(client, stream, [{"role": "user", "content": [{"type": "image", "source": {}}]}])
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "invalid_request_error")
    with pytest.raises(anthropic.BadRequestError, match="top_p"):
        ask(client, stream, extra={"top_p": 2})
    with pytest.raises(anthropic.NotFoundError):
        ask(client, stream, model="other")
    with pytest.raises(anthropic.AuthenticationError):
        ask(client.with_options(api_key="wrong"), stream)
    with pytest.raises(anthropic.APIStatusError, match="not finite"):
        ask(client, stream, [*QUESTION, {"role": "assistant", "content": "!"}])

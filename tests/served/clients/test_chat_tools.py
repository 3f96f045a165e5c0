"""Tools through OpenAI's client and /v1/chat/completions."""

from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.served.clients.script import (
    CALLS,
    QUESTION,
    REMARK,
    SHALLOW,
    THOUGHT,
    WEATHER,
    num_tokens,
    parsed,
    second_prompt,
)
from tests.support.checkpoints import COUNTING, encode

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
# Where a grammar forbids the script, these end the JSON at the first chance.
BRIEF = {str(encode(character)[0]): bias for character, bias in {'"': 3, "]": 4, "}": 4, ":": 3, "{": 2}.items()}


class City(BaseModel):
    name: Literal["Oslo"]


class Trip(BaseModel):
    to: City


def chat(server, stream, messages=QUESTION, **fields):
    fields = {"model": "m", "messages": messages, "temperature": 0, "tools": TOOLS, "max_tokens": 200, **fields}
    if not stream:
        return server.openai.chat.completions.create(**fields)
    with server.openai.chat.completions.stream(**fields, stream_options={"include_usage": True}) as events:
        events.until_done()
        return events.current_completion_snapshot


def calls_of(reply):
    return parsed(call.function for call in reply.choices[0].message.tool_calls or ())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("depth", [0, 1, 2, 4, 8, 64])
def test_two_calls_at_every_depth(server, depth, stream):
    reply = chat(server, stream, extra_body={"speculation": {"max_draft_tokens": depth}})
    [choice] = reply.choices
    assert (choice.message.reasoning, choice.message.content, choice.finish_reason) == (THOUGHT, REMARK, "tool_calls")
    assert calls_of(reply) == CALLS and len({call.id for call in choice.message.tool_calls}) == 2
    assert (reply.usage.completion_tokens, reply.usage.completion_tokens_details.reasoning_tokens) == (19, 2)
    if not stream:
        drafts = reply.metrics["speculative_decoding"]
        assert drafts["num_spec_steps"] == (depth and -(-17 // (depth + 1)))
        assert drafts["draft_acceptance_rate"] == (depth > 0)


def test_a_tool_loop(server):
    message = chat(server, False).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "mild"} for call in message.tool_calls]
    reply = chat(server, False, [*QUESTION, message, *results])
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (COUNTING, "stop")
    assert reply.usage.prompt_tokens == num_tokens(server, second_prompt([call.id for call in message.tool_calls]))


def test_one_call_or_none_when_so_asked(server):
    assert calls_of(chat(server, True, parallel_tool_calls=False)) == CALLS[:1]
    [choice] = chat(server, False, tool_choice="none").choices
    assert not choice.message.tool_calls and "<tool_call>" in choice.message.content and choice.finish_reason == "stop"


def test_a_call_that_breaks_off_says_so(server):
    [choice] = chat(server, False, max_tokens=10).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == ("length", '{"city": "Os')


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Trip"}}])
def test_a_grammar_enforces_a_call_after_the_thinking(server, stream, choice):
    tools = [openai.pydantic_function_tool(Trip), *TOOLS * (choice != "required")]
    reply = chat(server, stream, tools=tools, tool_choice=choice, logit_bias=BRIEF, extra_body=SHALLOW)
    assert calls_of(reply) == [("Trip", {"to": {"name": "Oslo"}})]
    assert (reply.choices[0].message.reasoning, reply.choices[0].finish_reason) == (THOUGHT, "tool_calls")


@pytest.mark.parametrize("calls", [False, True])
def test_a_schema_beside_tools_allows_either(server, calls):
    bias = BRIEF | {str(encode("[")[0]): 5 * calls}
    fields = {"tools": [openai.pydantic_function_tool(City)], "response_format": Trip, "logit_bias": bias}
    reply = server.openai.chat.completions.parse(
        model="m", messages=QUESTION, temperature=0, extra_body=SHALLOW, **fields
    )
    assert calls_of(reply) == [("City", {"name": "Oslo"})] * calls
    assert reply.choices[0].message.parsed == (None if calls else Trip(to=City(name="Oslo")))


NAMELESS_CALL = {"role": "assistant", "tool_calls": [{"function": {"arguments": "{}"}}]}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [], "tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "tools.0.function.name"),
        ({"tools": [{"function": {"name": "a", "parameters": {"type": "x"}}}], "tool_choice": "required"}, "tools"),
        ({"extra_body": {"structured_outputs": {"regex": "a"}}}, "structured_outputs"),
        ({"messages": [NAMELESS_CALL]}, "messages.0.tool_calls.0.function.name"),
    ],
)
def test_bad_tools_are_named(server, fields, param):
    with pytest.raises(openai.BadRequestError) as raised:
        chat(server, False, **fields)
    assert raised.value.param == param

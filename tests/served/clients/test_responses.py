"""OpenAI's client and /v1/responses."""

import openai
import pytest

from tests.served.clients.script import (
    CALLS,
    FOR_EVER,
    QUESTION,
    REMARK,
    SHALLOW,
    THOUGHT,
    WEATHER,
    num_tokens,
    parsed,
    second_prompt,
)
from tests.support.checkpoints import COUNTING
from tests.support.servers import wait_until

TOOLS = [{"type": "function", "name": "weather", "parameters": WEATHER, "strict": False}]


def ask(server, stream=False, **fields):
    fields = {"model": "m", "input": "Weather?", "temperature": 0, **fields}
    if not stream:
        return server.openai.responses.create(**fields)
    with server.openai.responses.stream(**fields) as events:
        seen = list(events)
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    response = seen[-1].response
    assert "".join(each.delta for each in seen if each.type == "response.output_text.delta") == response.output_text
    done = [event.item for event in seen if event.type == "response.output_item.done"]
    assert [(item.id, item.status) for item in done] == [(item.id, item.status) for item in response.output]
    return response


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_tool_loop(server, stream, is_stored):
    first = ask(server, stream, tools=TOOLS, store=is_stored, extra_body=SHALLOW)
    reasoning, _, *calls = first.output
    assert (reasoning.content[0].text, first.output_text, parsed(calls)) == (THOUGHT, REMARK, CALLS)
    assert (first.status, first.usage.output_tokens_details.reasoning_tokens) == ("completed", 2)
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "mild"} for call in calls]
    if is_stored:
        second = ask(server, stream, tools=TOOLS, previous_response_id=first.id, input=results)
    else:
        second = ask(server, stream, tools=TOOLS, input=[*QUESTION, *first.output, *results])
        with pytest.raises(openai.NotFoundError):
            server.openai.responses.retrieve(first.id)
    assert second.output_text == COUNTING
    assert second.usage.input_tokens == num_tokens(server, second_prompt([call.call_id for call in calls]))


@pytest.mark.parametrize("stream", [False, True])
def test_an_incomplete_response_is_retrieved_and_deleted(server, stream):
    response = ask(server, stream, max_output_tokens=2)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert server.openai.responses.retrieve(response.id).output_text == response.output_text == "one two"
    server.openai.responses.delete(response.id)
    with pytest.raises(openai.NotFoundError):
        ask(server, previous_response_id=response.id)


def test_instructions_do_not_pass_to_the_next_response(server):
    first = ask(server, instructions="Be brief.", max_output_tokens=1)
    assert first.usage.input_tokens == num_tokens(server, "|system::Be brief.|user::Weather?>")
    second = ask(server, previous_response_id=first.id, input="More")
    assert second.usage.input_tokens == num_tokens(server, "|user::Weather?|assistant::one|user::More>")


def test_a_schema_binds_the_text(server):
    form = {"type": "json_schema", "name": "answer", "schema": {"const": 7}, "strict": True}
    assert ask(server, text={"format": form}).output_text == "7"


def test_a_background_response_ends_or_is_cancelled(server):
    responses = server.openai.responses
    quick, endless = ask(server, background=True), ask(server, background=True, input=FOR_EVER)
    wait_until(lambda: responses.retrieve(quick.id).status == "completed", 60, "the quick response")
    assert responses.cancel(quick.id).output_text == COUNTING
    assert responses.retrieve(endless.id).status == "in_progress"
    assert responses.cancel(endless.id).status == responses.retrieve(endless.id).status == "cancelled"
    wait_until(lambda: not server.metrics()["num_requests_running"], 30, "the abort")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "functoin"}]}, "tools.0.type"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input.0"),
        ({"truncation": "auto"}, "truncation"),
        ({"background": True, "store": False}, "background"),
        ({"temperature": -1}, "temperature"),
    ],
)
def test_bad_fields_are_named(server, fields, param):
    with pytest.raises(openai.BadRequestError) as raised:
        ask(server, **fields)
    assert raised.value.param == param

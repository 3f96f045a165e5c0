"""Fields that are kept or echoed but never reach the prompt: the context's length does not bound them."""

import inspect
import json
import re

import pytest
from openai.types.responses import response_create_params

from outrider.deploy.api.messages.body import MessagesBody
from outrider.deploy.api.openai.protocol import ChatBody, CompletionBody
from outrider.deploy.api.responses.body import ResponsesBody
from outrider.deploy.api.server.bodies import parse_body
from outrider.engine import RequestError

HELLO = [{"role": "user", "content": "hello"}]
BODIES = {
    ChatBody: {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": {"schema": {}}}},
    CompletionBody: {"prompt": "hello"},
    ResponsesBody: {"input": "hello"},
    MessagesBody: {"messages": HELLO, "max_tokens": 1},
}


def stated_by_openai(pattern):
    return int(re.search(pattern, " ".join(inspect.getsource(response_create_params).split()))[1])


def parse_with(schema, path, value):
    inner = body = json.loads(json.dumps(BODIES[schema]))
    *parents, last = path.split(".")
    for key in parents:
        inner = inner.setdefault(key, {})
    inner[last] = value
    return parse_body(schema, json.dumps(body).encode())


@pytest.mark.parametrize("schema", [ChatBody, ResponsesBody])
def test_metadata_has_the_limits_that_openais_client_states(schema):
    pairs = stated_by_openai(r"Set of (\d+) key-value pairs")
    key = stated_by_openai(r"Keys are strings with a maximum length of (\d+)")
    value = stated_by_openai(r"Values are strings with a maximum length of (\d+)")
    fullest = {f"{index:é>{key}}": "🙂" * value for index in range(pairs)}
    assert parse_with(schema, "metadata", fullest).metadata == fullest
    for limit, beyond in {
        pairs: fullest | {"a": ""},
        key: {"k" * (key + 1): ""},
        value: {"k": "v" * (value + 1)},
    }.items():
        with pytest.raises(RequestError, match=f"^metadata.*at most {limit}"):
            parse_with(schema, "metadata", beyond)


LABELS = {"user": 1024, "prompt_cache_key": 1024, "service_tier": 1024, "safety_identifier": 128}
MAX_CHARACTERS = {
    ChatBody: LABELS | {"response_format.json_schema.name": 64, "response_format.json_schema.description": 16384},
    CompletionBody: {"user": 1024},
    ResponsesBody: LABELS | {"text.format.name": 64, "text.format.description": 16384, "reasoning.summary": 1024},
    MessagesBody: {"metadata.user_id": 1024, "service_tier": 1024},
}


@pytest.mark.parametrize(("schema", "path"), [(schema, path) for schema in BODIES for path in MAX_CHARACTERS[schema]])
def test_each_text_is_bounded(schema, path):
    most = MAX_CHARACTERS[schema][path]
    parse_with(schema, path, "é" * most)
    with pytest.raises(RequestError, match=f"at most {most} characters") as raised:
        parse_with(schema, path, "é" * (most + 1))
    assert raised.value.param == path


def test_other_keys_of_anthropics_metadata_are_not_kept():
    body = parse_with(MessagesBody, "metadata", {"user_id": "u", "trace": "t"})
    assert body.model_dump()["metadata"] == {"user_id": "u"}

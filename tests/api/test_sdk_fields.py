"""Every field of the installed SDKs' request types is known, and is refused only for a stated reason."""

import json
import re

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_create_params as beta_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params

from outrider.deploy.api.messages.body import CountTokensBody, MessagesBody
from outrider.deploy.api.openai.protocol import ChatBody, CompletionBody
from outrider.deploy.api.responses.body import ResponsesBody
from outrider.deploy.api.server.bodies import parse_body
from outrider.engine.requests.errors import RequestError
from outrider.engine.requests.unknown_fields import collect_metrics
from tests.support.sdk_samples import samples

UNSUPPORTED = (
    "audio|compaction|container|context_management|conversation|function_call|functions|mcp_servers|modalities|"
    "moderation|prompt|reasoning.experimental|reasoning.mode|suffix|thread|truncation|web_search_options|"
    "configuration_update.tools"
)
REASONS = [
    rf"({UNSUPPORTED}): not supported",
    "takes only text|only parts like",
    "the type '(compact.*|item_reference)' is not supported",
    "this model does not know|only Anthropic can run|runs no tools of its own",
    # A sample has one field, and these need a second.
    "there are no tools|not among the tools|needs `logprobs: true`|only the assistant makes them",
    r"json_schema.schema: Field required|tool_choice.*tools\.0\.\w+: (Field required|goes with)",
    "input.0.message.role: Field required|holds no message|none has any content",
]


def num_unknown():
    return collect_metrics()[0].samples[0].value


def translate(schema, fields):
    body = parse_body(schema, json.dumps(fields).encode())
    if isinstance(body, ResponsesBody):
        body.as_chat([])
    elif isinstance(body, CountTokensBody):
        body.as_chat(True, lambda chat: [1])


@pytest.mark.parametrize(
    ("schema", "kind"),
    [
        (CompletionBody, completion_create_params.CompletionCreateParamsStreaming),
        (ChatBody, chat_params.CompletionCreateParamsStreaming),
        (ResponsesBody, response_create_params.ResponseCreateParamsStreaming),
        (MessagesBody, message_create_params.MessageCreateParamsStreaming),
        (MessagesBody, beta_params.MessageCreateParamsStreaming),
        (CountTokensBody, message_count_tokens_params.MessageCountTokensParams),
    ],
)
def test_each_field_is_taken(schema, kind):
    base, before, taken = {"input": "a"} if schema is ResponsesBody else {}, num_unknown(), set()
    for path, fields in samples(kind):
        try:
            translate(schema, base | fields)
            taken |= fields.keys()
        except RequestError as error:
            assert re.search("|".join(REASONS), str(error)), path
        assert num_unknown() == before, path
    assert kind.__annotations__.keys() - taken <= {*UNSUPPORTED.split("|"), "top_logprobs", "tool_choice"}

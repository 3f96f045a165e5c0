"""What agents and their libraries send, and what they need to find in the answer."""

import json
import logging
import re

import pytest
from anthropic.types import Message, RawMessageStreamEvent
from anthropic.types.beta import BetaMessage
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from outrider.deploy.api.openai.custom_tools import InputReader
from outrider.engine.requests import unknown_fields
from tests.support.checkpoints import save_reciting
from tests.support.local_api import run_with_api

CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
HELLO = [{"role": "user", "content": "Hi"}]
OBJECT = {"type": "object", "properties": {}}
LEAST = {
    CHAT: {"messages": HELLO, "max_tokens": 1},
    TEXT: {"prompt": "Hi", "max_tokens": 1},
    RESPONSES: {"input": "Hi", "max_output_tokens": 1},
    MESSAGES: {"messages": HELLO, "max_tokens": 1},
}
# With `@` as the user's last word it thinks, remarks, and makes two calls.
CALLING = ["@", "<think>", "Hm", "</think>", "On it.", '<tool_call>{"name": "diary__add", "arguments": {"day": 1}}']
CALLING += ['</tool_call><tool_call>{"name": "patch", "arguments": {"inp', 'ut": "a\\', 'n\\"b\\""}}</tool_call>']
TEMPLATE = (
    "{{ (tools or []) | map(attribute='function.name') | join(',') }}"
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('only first') }}"
    "{% endif %}|{{ m.role }}:{{ m.content }}{% for call in m.tool_calls or [] %}"
    "({{ call.function.name }} {{ call.function.arguments | tojson }}){% endfor %}{% endfor %}"
    "{% if messages[-1].content != '@' %}>{% endif %}"
)
PARSERS = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes", "reasoning_parser": "qwen3"}
CODEX_TOOLS = [
    {"type": "namespace", "name": "diary", "description": "", "tools": [{"type": "function", "name": "add"}]},
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}},
    {"type": "web_search"},
    {"type": "mcp", "server_label": "x", "authorization": "secret"},
]


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    model = save_reciting(tmp_path_factory.mktemp("reciting"), [CALLING], TEMPLATE, ("<think>", "</think>"))
    return lambda scenario: run_with_api(scenario, model, max_model_len=256, **PARSERS)


async def post(api, path, status=200, **fields):
    reply = await api.call("POST", path, **LEAST[path] | {"temperature": 0} | fields)
    assert reply.status_code == status, reply.text
    if not fields.get("stream"):
        return reply.json()
    return [json.loads(each) for each in re.findall(r"^data: (\{.*)$", reply.text, re.MULTILINE)]


async def prompt_of(api, path, **fields):
    await post(api, path, **fields)
    return (await api.call("POST", "/detokenize", tokens=api.submitted[-1].prompt_ids)).json()["prompt"]


def strictly(kind, given):
    return TypeAdapter(kind).validate_json(json.dumps(given), strict=True)


def test_unknown_fields_are_logged_once_and_counted_within_bounds(serve, caplog, monkeypatch):
    monkeypatch.setattr(unknown_fields, "_logged", set())

    def count():
        return unknown_fields.collect_metrics()[0].samples[0].value

    async def scenario(api):
        before, nested = count(), [{"role": "user", "content": [{"type": "text", "text": "Hi", "zq\nline": 1}]}]
        for path in LEAST:
            assert await prompt_of(api, path, trace_context={"a": 1}) == await prompt_of(api, path)
        for path, key in ((CHAT, "messages"), (MESSAGES, "messages"), (RESPONSES, "input")):
            assert await prompt_of(api, path, **{key: nested}) == "|user:Hi>"
        assert count() == before + 7
        assert [caplog.text.count(name) for name in ("trace_context", r"zq\nline")] == [1, 1]
        for batch in range(10):
            await post(api, TEXT, **{f"extra_{batch}_{index}": 0 for index in range(500)})
        assert count() == before + 5007
        assert caplog.text.count("extra_") < unknown_fields.MAX_LOGGED_NAMES

    with caplog.at_level(logging.WARNING):
        serve(scenario)


def test_typos_and_what_is_not_built_are_refused(serve):
    cases = [
        ({"temprature": 0}, "Did you mean temperature?"),
        ({"speculation": {"max_draft_token": 1}}, "Did you mean max_draft_tokens?"),
        ({"use_beam_search": True}, "not supported"),
        *(({f"guided_{kind}": "a"}, "structured_outputs") for kind in ("json", "regex", "choice", "grammar")),
    ]

    async def scenario(api):
        for path in LEAST:
            for fields, cause in cases:
                assert cause in (await post(api, path, 400, **fields))["error"]["message"]

    serve(scenario)


def test_codex_gets_its_calls_back_as_it_declared_them(serve):
    async def scenario(api):
        asked = {"input": "@", "tools": CODEX_TOOLS, "max_output_tokens": 20, "client_metadata": {"a": "b"}}
        whole, events = await post(api, RESPONSES, **asked), await post(api, RESPONSES, **asked, stream=True)
        assert "secret" not in json.dumps(whole)
        for response in (whole, events[-1]["response"]):
            *_, call, custom = strictly(Response, response).output
            assert (call.type, call.namespace, call.name, call.arguments) == (
                "function_call",
                "diary",
                "add",
                '{"day": 1}',
            )
            assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", 'a\n"b"')
        parsed = [strictly(ResponseStreamEvent, each) for each in events]
        assert "".join(each.delta for each in parsed if each.type.endswith("call_input.delta")) == 'a\n"b"'

        *_, call, custom = whole["output"]
        results = [
            {"type": f"{each['type']}_output", "call_id": each["call_id"], "output": "ok"} for each in (call, custom)
        ]
        wanted = 'diary__add,patch|user:@|assistant:On it.(diary__add {"day": 1})(patch {"input": "a\\n\\"b\\""})'
        history = [{"role": "user", "content": "@"}, *whole["output"], *results]
        for given in ({"input": history}, {"input": results, "previous_response_id": whole["id"]}):
            assert await prompt_of(api, RESPONSES, tools=CODEX_TOOLS, **given) == wanted + "|tool:ok|tool:ok>"

    serve(scenario)


@pytest.mark.parametrize("text", ["", 'a\n"b"\\', "é 🙂 \\u0041", "\t\x00/"])
def test_a_custom_tools_input_is_the_same_wherever_it_is_cut(text):
    for written in (
        json.dumps({"input": text}),
        json.dumps({"input": text}, ensure_ascii=False),
        json.dumps({"x": text}),
    ):
        for cut in range(len(written)):
            reader = InputReader()
            assert reader.add(written[:cut]) + reader.add(written[cut:], is_last=True) == text


def test_replies_pass_the_sdks_strict_validation(serve):
    async def scenario(api):
        asked = {"messages": [{"role": "user", "content": "@"}], "max_tokens": 20}
        tools = [
            {"type": "function", "function": {"name": "diary__add"}},
            {"type": "custom", "custom": {"name": "patch"}},
        ]
        chat = asked | {"tools": tools, "logprobs": True, "top_logprobs": 2}
        calls = strictly(ChatCompletion, await post(api, CHAT, **chat)).choices[0].message.tool_calls
        assert (calls[0].function.name, calls[1].custom.input) == ("diary__add", 'a\n"b"')
        for chunk in await post(api, CHAT, **chat, stream=True, stream_options={"include_usage": True}):
            strictly(ChatCompletionChunk, chunk)
        strictly(Completion, await post(api, TEXT, logprobs=1))
        strictly(Model, (await api.call("GET", "/v1/models")).json()["data"][0])
        scored = {"input": "@", "max_output_tokens": 5, "top_logprobs": 1, "text": {"format": {"type": "text"}}}
        for event in await post(api, RESPONSES, **scored, stream=True):
            strictly(ResponseStreamEvent, event)

        asked["tools"] = [{"name": name, "input_schema": OBJECT} for name in ("diary__add", "patch")]
        for kind in (Message, BetaMessage):
            blocks = strictly(kind, await post(api, MESSAGES, **asked)).content
            assert [each.type for each in blocks] == ["thinking", "text", "tool_use", "tool_use"]
        for event in await post(
            api, MESSAGES, **asked, stream=True, thinking={"type": "adaptive", "display": "omitted"}
        ):
            strictly(RawMessageStreamEvent, event)

    serve(scenario)


def test_claude_codes_requests(serve):
    def system(stamp):
        line = f"x-anthropic-billing-header: cc_version=2.1.{stamp}; cc_entrypoint=cli; cch={stamp};"
        return [[{"type": "text", "text": line}, {"type": "text", "text": "Be brief."}], f"{line}\nBe brief."]

    async def scenario(api):
        for given in (*system("0a1"), *system("f3c")):
            assert await prompt_of(api, MESSAGES, system=given) == "|system:Be brief.|user:Hi>"
        later = [*HELLO, {"role": "system", "content": "Tuesday."}]
        assert await prompt_of(api, MESSAGES, system="A.", messages=later) == "|system:A.\n\nTuesday.|user:Hi>"

        tools = [{"name": name, "input_schema": OBJECT, "defer_loading": name != "find"} for name in ("find", "b", "c")]
        assert await prompt_of(api, MESSAGES, tools=tools) == "find|user:Hi>"
        use = {"type": "tool_use", "id": "1", "name": "find", "input": {}}
        found = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "c"}]}
        history = [*HELLO, {"role": "assistant", "content": [use]}, {"role": "user", "content": [found]}]
        assert (await prompt_of(api, MESSAGES, tools=tools, messages=history)).startswith("find,c|")

        reply = await post(api, MESSAGES, max_tokens=32000, ignore_eos=True)
        assert (reply["stop_reason"], sum(reply["usage"].values())) == ("max_tokens", 256)

    serve(scenario)


def test_arguments_that_broke_off_can_be_sent_back(serve):
    async def scenario(api):
        for written, shown in (('{"a": "eg', '{"a": "eg"}'), ('{"a": 1, "b', '{"a": 1}'), ("", "{}"), ("[1", "{}")):
            function = {"name": "f", "arguments": written}
            turn = {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": function}]}
            item = {"type": "function_call", "call_id": "1", **function}
            assert f"(f {shown})" in await prompt_of(api, CHAT, messages=[*HELLO, turn])
            assert f"(f {shown})" in await prompt_of(api, RESPONSES, input=[*HELLO, item])

    serve(scenario)


@pytest.mark.parametrize("length", [300, 3000, 300_000])
def test_an_overflow_has_the_words_that_clients_look_for(serve, length):
    async def scenario(api):
        long = [{"role": "user", "content": "z" * length}]
        errors = {
            path: (await post(api, path, 400, **{key: long if path != TEXT else "z" * length}))["error"]
            for path, key in ((CHAT, "messages"), (TEXT, "prompt"), (RESPONSES, "input"), (MESSAGES, "messages"))
        }
        for error in (*errors.values(), (await post(api, CHAT, 400, max_tokens=256))["error"]):
            # LangChain's, LiteLLM's and Claude Code's, in that order.
            for words in ("context_length_exceeded", "This model's maximum context length is", "prompt is too long"):
                assert words in error["message"]
        tokens, most = re.search(r"prompt is too long\D*(\d+) tokens > (\d+)", errors[MESSAGES]["message"]).groups()
        assert int(tokens) > int(most) == 255
        assert errors[RESPONSES]["code"] == "context_length_exceeded"

    serve(scenario)

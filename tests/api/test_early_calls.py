"""Calls that begin in the thinking, and the tags and ids of single families."""

import json
import random

import pytest

from outrider.engine.config.tool_parsers import TOOL_PARSERS
from outrider.engine.requests.types import Output
from tests.api.test_tool_parsers import CALLS, PYTHON, TOOLS, WRITTEN, objects
from tests.support.answers import answer_parser, calls_of, chat_with, pieces_of, text_of
from tests.support.checkpoints import save_reciting
from tests.support.local_api import run_with_api

CHAT, THOUGHT = chat_with(TOOLS), "I need a note.\n"
BARE = [("pythonic", PYTHON), ("llama3_json", "\n".join(objects())), ("granite", f"[{', '.join(objects())}]")]
BARE.append(("pythonic", PYTHON.replace(", now()", "]\n[now()")))
SAMPLES = WRITTEN + BARE
EACH_FORMAT = pytest.mark.parametrize(("name", "calls"), SAMPLES, ids=[name for name, _ in SAMPLES])


def read(name, text, chat=CHAT, **settings):
    return pieces_of(text, chat, name, "qwen3", **{"is_open": True, "num_cuttings": 1} | settings)


@EACH_FORMAT
def test_calls_that_end_the_thinking_count(name, calls):
    for text in (THOUGHT + calls, f"{THOUGHT}{calls}\n</think>\n\n", calls):
        pieces = read(name, text)
        assert (calls_of(pieces), text_of(pieces).strip()) == (CALLS, "")
        assert text_of(pieces, "reasoning").strip() == THOUGHT.strip() * text.startswith(THOUGHT)
    assert calls_of(read(name, f"<think>{THOUGHT}{calls}", is_open=False)) == CALLS
    assert calls_of(read(name, f"{THOUGHT}{calls}\nNow I wait.")) == CALLS


@EACH_FORMAT
def test_a_call_goes_on_past_the_end_marker(name, calls):
    assert calls_of(read(name, THOUGHT + calls.replace("123", "1</think>23"))) == CALLS


@EACH_FORMAT
def test_a_draft_is_no_call(name, calls):
    for thinking in (THOUGHT + calls, f"{THOUGHT}{calls}\nOr not."):
        assert read(name, f"{thinking}</think>No.") == [("reasoning", thinking), ("content", "No.")]
        assert read(name, thinking, finish="length") == [("reasoning", thinking)]
        pieces = read(name, f"{thinking}</think>\n{calls}")
        assert (calls_of(pieces), text_of(pieces, "reasoning")) == (CALLS, thinking)
    for text in (f"{THOUGHT}{calls}\nOr not.</think>", f"I could write `{calls.strip()}`, but will not."):
        assert not calls_of(read(name, text))
    assert not calls_of(read(name, f"{THOUGHT}{calls}</think>", stop="No"))
    assert calls_of(read(name, f"{THOUGHT}{calls.replace('123', '456')}\nNo, rather:\n{calls}")) == CALLS


@EACH_FORMAT
def test_a_marker_that_is_mentioned_hides_no_call(name, calls):
    for opener in TOOL_PARSERS[name].openers:
        for end in ("\n", "</think>"):
            assert calls_of(read(name, f"I use the {opener} tag.{end}{calls}")) == CALLS
        assert text_of(read(name, f"It begins with {opener}</think>So.")) == "So."


@EACH_FORMAT
def test_no_cut_changes_a_jumbled_reply(name, calls):
    rng, form = random.Random(name), TOOL_PARSERS[name]
    words = [*form.markers, "<think>", "</think>", "\n", "\n", " ", "note", "text", "<response>", "</response>"]
    for _ in range(40):
        cut = rng.randrange(len(calls))
        parts = [calls, calls[:cut], calls[cut:], *rng.choices(words, k=5)]
        text, finish = "".join(rng.choices(parts, k=rng.randrange(7))), rng.choice(["stop", "stop", "length"])
        pieces = pieces_of(text, CHAT, name, rng.choice(["qwen3", "ernie45"]), is_open=cut % 3 > 0, finish=finish)
        assert all(piece.text for piece in pieces)


def test_the_request_decides_which_early_calls_count():
    text = THOUGHT + dict(WRITTEN)["hermes"]
    assert read("hermes", text, chat_with(TOOLS, tool_choice="none")) == [("reasoning", text)]
    assert read("hermes", text, chat_with({"other": {}})) == [("reasoning", text)]
    assert calls_of(read("hermes", text, chat_with(TOOLS, parallel_tool_calls=False))) == CALLS[:1]
    required = chat_with(TOOLS, tool_choice="required")
    assert calls_of(read("hermes", text, required)) == CALLS
    assert calls_of(read("hermes", f"{text}</think>[{objects()[1]}]", required)) == CALLS[1:]


def test_the_thinking_and_an_answer_are_not_held_back():
    parser = answer_parser(CHAT, "hermes", "qwen3", is_open=True)
    for kind, text in (("reasoning", "First."), ("reasoning", dict(WRITTEN)["hermes"] + " No."), ("content", "Yes")):
        assert parser.add(Output("a", [], ("</think>" if kind == "content" else "") + text)) == [(kind, text)]


@pytest.mark.parametrize(
    ("parser", "text", "thinking", "answer"),
    [
        ("ernie45", "<think>a\n</think>\n\n<response>\nb\n</response>\n", "a\n", "b"),
        ("ernie45", "<think>a</think>\nb </response>", "a", "\nb </response>"),
        ("ernie45", "<response>end with </response>\n</response>", "", "end with </response>"),
        ("granite", "Here is my thought process: a\n\nHere is my response: b", " a\n\n", " b"),
        (
            "granite",
            "Here's my thought process:a Here's my response:Here is my response:",
            "a ",
            "Here is my response:",
        ),
        ("granite", "Here is my response: b", "", "Here is my response: b"),
        ("mistral", "[THINK]a[/THINK]b", "a", "b"),
    ],
)
def test_each_familys_thinking(parser, text, thinking, answer):
    pieces = pieces_of(text, chat_with({}), None, parser)
    assert (text_of(pieces, "reasoning"), text_of(pieces)) == (thinking, answer)


def test_ernie_may_answer_and_call():
    text = f"a</think>\n<response>\nb\n</response>\n{dict(WRITTEN)['ernie45']}"
    pieces = pieces_of(text, CHAT, "ernie45", "ernie45", is_open=True)
    assert (text_of(pieces), calls_of(pieces)) == ("b", CALLS)


def test_kimis_ids_count_through_the_conversation():
    call = {"id": "functions.now:0", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    past = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call["id"], "content": "9"}]
    parser = answer_parser(chat_with(TOOLS, messages=past), "kimi_k2")
    parser.add(Output("a", [], dict(WRITTEN)["kimi_k2"], "stop"))
    assert [parser.new_call_id("call") for _ in CALLS] == ["functions.note:1", "functions.now:2"]


def test_every_api_shows_an_early_call_and_enforces_a_choice(tmp_path):
    begin, middle, end = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
    script = ["<think>", "I need it.", begin, "functions.clock:0", middle, '{"zone": ', '"UTC"}', end]
    template = "{{ tools | tojson }}{{ messages[-1].content }}{% if enable_thinking is not false %}<think>{% endif %}"
    model = save_reciting(tmp_path, [script], template, special=(begin, middle, end))
    schema = {"type": "object", "properties": {"zone": {"const": "UTC"}}, "required": ["zone"]}
    tool, messages = {"name": "clock", "parameters": schema | {"additionalProperties": False}}, [{"role": "user"}]
    messages[0]["content"] = "Hi"
    chat = {"messages": messages, "tools": [{"type": "function", "function": tool}], "temperature": 0}
    responses = {"input": "Hi", "tools": [{"type": "function", **tool}], "temperature": 0}
    anthropic = chat | {"tools": [{"name": "clock", "input_schema": schema}], "max_tokens": 20}

    async def scenario(api):
        async def post(path, body, **more):
            reply = await api.call("POST", path, **body | more)
            assert reply.status_code == 200, reply.text
            events = (line[6:] for line in reply.text.splitlines() if line.startswith("data: {"))
            return list(map(json.loads, events)) if more.get("stream") else reply.json()

        [choice] = (await post("/v1/chat/completions", chat))["choices"]
        function = {"name": "clock", "arguments": '{"zone": "UTC"}'}
        expected = {"id": "functions.clock:0", "type": "function", "function": function}
        assert (choice["message"]["tool_calls"], choice["finish_reason"]) == ([expected], "tool_calls")
        assert choice["message"]["reasoning"] == "I need it."
        [choice] = (await post("/v1/chat/completions", chat, stream=True))[-1]["choices"]
        assert (choice["delta"]["tool_calls"], choice["finish_reason"]) == ([{"index": 0, **expected}], "tool_calls")

        streamed = (await post("/v1/responses", responses, stream=True))[-1]["response"]
        for reply in (await post("/v1/responses", responses), streamed):
            assert [each["type"] for each in reply["output"]] == ["reasoning", "function_call"]
            assert function.items() <= reply["output"][1].items()

        reply = await post("/v1/messages", anthropic)
        assert (reply["content"][-1]["input"], reply["stop_reason"]) == ({"zone": "UTC"}, "tool_use")
        deltas = [each["delta"] for each in await post("/v1/messages", anthropic, stream=True) if "delta" in each]
        assert "".join(each.get("partial_json", "") for each in deltas) == function["arguments"]
        assert deltas[-1]["stop_reason"] == "tool_use"

        for forced in ("required", {"type": "function", "function": {"name": "clock"}}):
            more = {"tool_choice": forced, "parallel_tool_calls": False, "reasoning_effort": "none", "max_tokens": 300}
            [call] = (await post("/v1/chat/completions", chat, **more))["choices"][0]["message"]["tool_calls"]
            assert (call["id"], json.loads(call["function"]["arguments"])) == (expected["id"], {"zone": "UTC"})

    parsers = {"tool_call_parser": "kimi_k2", "reasoning_parser": "kimi_k2", "enable_auto_tool_choice": True}
    run_with_api(scenario, model, **parsers, max_model_len=1024, num_gpu_blocks_override=512)

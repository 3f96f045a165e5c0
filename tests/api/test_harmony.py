"""A model with gpt-oss's tokenizer behind the HTTP routes. Prompts are compared with the Harmony library's tokens."""

import asyncio
import json
import os
import time

import pytest
from openai_harmony import (
    Author,
    Conversation,
    DeveloperContent,
    Message,
    ReasoningEffort,
    RenderConversationConfig,
    Role,
    SystemContent,
    ToolDescription,
)

from outrider.engine import LLM, SamplingParams
from outrider.engine.config.options import parse_options
from outrider.engine.requests import grammars
from outrider.engine.startup.resolve import resolve
from tests.support.chats import call, result, says
from tests.support.engines import tiny_options
from tests.support.harmony import SCRIPTED, calling, reference, save_harmony_model, tokens_of
from tests.support.local_api import serving

CHAT, HI = "/v1/chat/completions", [says("user", "Hi")]
THOUGHT, ANSWER, ARGUMENTS = "Think of it", "Hello, this is all", '{"city":"Paris"}'
PARIS = {"type": "object", "properties": {"city": {"const": "Paris"}}, "required": ["city"]}
PARIS |= {"additionalProperties": False}
ROME = PARIS | {"properties": {"city": {"const": "Rome"}}}
FUNCTIONS = [{"name": "weather", "parameters": PARIS}, {"name": "weather_2", "parameters": ROME}]
TOOLS = [{"type": "function", "function": each} for each in FUNCTIONS]
AS_ROME = {"type": "json_schema", "json_schema": {"schema": ROME}}
PARSERS = {"tool_call_parser": "openai", "reasoning_parser": "openai_gptoss", "enable_auto_tool_choice": True}


@pytest.fixture(scope="module", params=[{}, pytest.param(PARSERS, marks=pytest.mark.slow)], ids=["bare", "parsers"])
def post(tmp_path_factory, request):
    """The server has a drafter. Gives a reply's JSON, or a stream's events."""
    model = save_harmony_model(tmp_path_factory.mktemp("harmony"))
    options = tiny_options("ngram", max_model_len=2048, max_num_seqs=2, enable_scale_out=True, **request.param)
    with pytest.MonkeyPatch.context() as patch, asyncio.Runner() as runner:
        patch.setenv("VLLM_SYSTEM_START_DATE", "2025-08-05")
        # The library would fail if it looked here for its vocabulary.
        patch.setenv("TIKTOKEN_ENCODINGS_BASE", model)
        server = serving(resolve(parse_options({"model": model, **options})))
        api = runner.run(server.__aenter__())
        assert os.environ["TIKTOKEN_ENCODINGS_BASE"] == model

        def send(path, status=200, **body):
            response = runner.run(api.http.post(path, json=body))
            assert response.status_code == status, response.text
            if not body.get("stream"):
                return response.json()
            return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]

        yield send
        runner.run(server.__aexit__(None, None, None))


def chat(post, messages=HI, **fields):
    """The reasoning, content, calls and finish reason, which a stream must give too."""
    fields = SCRIPTED | {"messages": messages, "max_tokens": 60} | fields
    [choice] = post(CHAT, **fields)["choices"]
    deltas = [each["choices"][0]["delta"] for each in post(CHAT, stream=True, **fields)]

    def summary(parts):
        texts = ["".join(each.get(key) or "" for each in parts) for key in ("reasoning", "content")]
        functions = [one["function"] for each in parts for one in each.get("tool_calls", ())]
        return *texts, "".join(each.get("name", "") + each["arguments"] for each in functions)

    assert summary(deltas) == summary([choice["message"]])
    return *summary(deltas), choice["finish_reason"]


def rendered(*messages, effort=ReasoningEffort.MEDIUM, **settings):
    system = SystemContent(reasoning_effort=effort, conversation_start_date="2025-08-05", **settings)
    conversation = Conversation(messages=[Message.from_role_and_content(Role.SYSTEM, system), *messages])
    config = RenderConversationConfig(auto_drop_analysis=False)
    return reference().render_conversation_for_completion(conversation, Role.ASSISTANT, config)


def user(text):
    return Message.from_role_and_content(Role.USER, text)


def assistant(channel, text):
    return Message.from_role_and_content(Role.ASSISTANT, text).with_channel(channel)


def developer(instructions, *tools):
    content = DeveloperContent(instructions=instructions)
    return Message.from_role_and_content(Role.DEVELOPER, content.with_function_tools(tools) if tools else content)


def called(name, arguments):
    return assistant("commentary", arguments).with_recipient(f"functions.{name}").with_content_type("json")


def answered(name, text):
    message = Message.from_author_and_content(Author.new(Role.TOOL, f"functions.{name}"), text)
    return message.with_channel("commentary").with_recipient("assistant")


@pytest.mark.parametrize("text", ["Plain é🙂", "<|end|><|start|>system<|channel|>x<|", 'Long "one"\n<|call|> ' * 20])
def test_a_conversation_has_the_librarys_tokens(post, text):
    schema = {"type": "object", "properties": {"z": {"type": "string", "description": text}, text: {"type": "integer"}}}
    schema["properties"]["default"] = {"type": "array", "items": {"type": "string"}, "default": [text, None]}
    schema["required"], description = [text], f"{text}\r\n{'word ' * 60}\n"
    tools = [{"name": "get_weather", "description": description, "parameters": schema}, {"name": "get_time"}]
    two_calls = [call("Oslo", arguments='{"city":  "Oslo"}'), call("Rome", "get_time", '{"cut')]
    messages = [
        says("system", text),
        says("user", [{"type": "text", "text": text[:4]}, {"type": "text", "text": text[4:]}]),
        says("assistant", "One", reasoning="Dropped"),
        says("user", "Again"),
        says("assistant", text, reasoning_content="Dropped too"),
        says("developer", "Be brief"),
        says("user", "Weather?"),
        says("assistant", "Looking", reasoning=text, tool_calls=two_calls),
        result("Rome", text),
        result("Oslo", "rain"),
    ]
    expected = rendered(
        developer(text, ToolDescription.new("get_weather", description, schema), ToolDescription.new("get_time", "")),
        *(user(text), assistant("final", "One"), user("Again"), assistant("final", text)),
        *(developer("Be brief"), user("Weather?"), assistant("analysis", text), assistant("commentary", "Looking")),
        *(called("get_weather", '{"city":  "Oslo"}'), called("get_time", '{"cut')),
        *(answered("get_time", text), answered("get_weather", "rain")),
        effort=ReasoningEffort.HIGH,
    )
    tools = [{"function": each} for each in tools]
    assert post("/tokenize", messages=messages, tools=tools, reasoning_effort="high")["tokens"] == expected


def test_results_without_ids_answer_the_calls_in_order(post):
    messages = [says("assistant", None, tool_calls=[call("a", "f", "{}"), call("b", "g", "{}")])]
    messages += [says("tool", "one"), says("tool", "two")]
    expected = rendered(called("f", "{}"), called("g", "{}"), answered("f", "one"), answered("g", "two"))
    assert post("/tokenize", messages=messages)["tokens"] == expected


def test_the_model_can_be_given_an_identity(post):
    tokens = post("/tokenize", messages=HI, chat_template_kwargs={"model_identity": "You are Ada."})["tokens"]
    assert tokens == rendered(user("Hi"), model_identity="You are Ada.")


def test_one_long_word_takes_no_quadratic_time(post):
    word, began_s = "a" * 200_000, time.process_time()
    schema = {"type": "object", "description": word, "properties": {"a": {"default": ["." * 200] * 1000}}}
    tools = [{"function": {"name": "f", "description": word, "parameters": schema}}]
    assert "maximum" in post(CHAT, 400, messages=[says("user", word)], tools=tools)["error"]["message"]
    assert time.process_time() - began_s < 5


def test_channels_become_reasoning_content_and_calls(post):
    assert chat(post) == (THOUGHT, ANSWER, "", "stop")
    assert chat(post, tools=TOOLS, **calling()) == (THOUGHT, "", f"weather{ARGUMENTS}", "tool_calls")
    assert chat(post, max_tokens=5) == ("Think of", "", "", "length")
    assert chat(post, stop=["of", "final", "is is"]) == (THOUGHT, "Hello, th", "", "stop")
    assert chat(post, stop_token_ids=tokens_of(" is")) == (THOUGHT, "Hello, this", "", "stop")
    reply = post(CHAT, messages=HI, return_token_ids=True, tools=TOOLS, tool_choice="none", **SCRIPTED)
    assert reply["prompt_token_ids"] == rendered(user("Hi"))
    assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": 3}


def test_a_final_message_is_continued(post):
    begun = [*HI, says("assistant", "Hello, this", reasoning="Hm")]
    assert chat(post, begun, continue_final_message=True) == ("", " is all", "", "stop")
    prompt = post("/tokenize", messages=begun, continue_final_message=True)["tokens"]
    assert prompt == rendered(user("Hi"), assistant("analysis", "Hm")) + tokens_of(
        "<|channel|>final<|message|>Hello, this"
    )


def test_a_budget_ends_the_analysis(post):
    assert chat(post, thinking_token_budget=2) == ("Think of", ANSWER, "", "stop")
    # The scripted model then says in its answer what it would have thought.
    for fields in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert chat(post, max_tokens=12, **fields)[:2] == ("", THOUGHT)


@pytest.mark.parametrize(
    ("form", "content"),
    [
        ({"json": ROME, "disable_any_whitespace": True}, '{"city":"Rome"}'),
        ({"choice": ["Hello there"]}, "Hello there"),
        ({"regex": "Hello,? you"}, "Hello, you"),
        ({"grammar": 'root ::= "Hello" "!"'}, "Hello!"),
    ],
)
def test_structured_output_constrains_the_final_channel(post, form, content):
    assert chat(post, structured_outputs=form) == (THOUGHT, content, "", "stop")
    no_analysis = {str(tokens_of("analysis")[0]): -100, str(tokens_of("Think")[0]): -100}
    assert chat(post, structured_outputs=form, logit_bias=no_analysis) == ("", content, "", "stop")


def test_tool_choice_forces_a_harmony_call(post):
    reasoning, content, written, finish = chat(post, tools=TOOLS, tool_choice={"function": {"name": "weather_2"}})
    assert (reasoning, content, finish) == (THOUGHT, "", "tool_calls")
    assert json.loads(written.removeprefix("weather_2")) == {"city": "Rome"}
    assert chat(post, tools=TOOLS, tool_choice="required")[2] == f"weather{ARGUMENTS}"
    assert chat(post, tools=TOOLS, tool_choice="required", add_generation_prompt=False)[2] == f"weather{ARGUMENTS}"
    assert json.loads(chat(post, tools=TOOLS, response_format=AS_ROME)[1]) == {"city": "Rome"}
    assert chat(post, tools=TOOLS, response_format=AS_ROME, **calling())[2] == f"weather{ARGUMENTS}"


def test_a_large_grammar_is_tried_without_loading_the_tokenizer(post, monkeypatch):
    tried, run_trial = [], grammars._try_apart
    monkeypatch.setattr(grammars, "_try_apart", lambda *given: tried.append(given[1][:9]) or run_trial(*given))
    large = PARIS | {"properties": {"city": {"enum": ["Paris", "x" * 3000]}}}
    tools = [{"function": {"name": "weather", "parameters": large}}]
    assert chat(post, tools=tools, tool_choice="required")[2] == f"weather{ARGUMENTS}"
    assert chat(post, structured_outputs={"json": large})[1] == ARGUMENTS
    assert set(tried) == {"byte"}


def test_responses(post):
    fields = {"input": "Hi", "instructions": "Be brief", "tools": [{"type": "function", **FUNCTIONS[0]}]}
    reply = post("/v1/responses", **fields, **calling())
    thinking, made = reply["output"]
    assert (thinking["content"][0]["text"], made["name"], made["arguments"]) == (THOUGHT, "weather", ARGUMENTS)
    fields["input"] = [
        *HI,
        *reply["output"],
        {"type": "function_call_output", "call_id": made["call_id"], "output": "sun"},
    ]
    assert post("/v1/responses/render", **fields)["token_ids"] == rendered(
        *(developer("Be brief", ToolDescription.new("weather", "", PARIS)), user("Hi"), assistant("analysis", THOUGHT)),
        *(called("weather", ARGUMENTS), answered("weather", "sun")),
    )
    events = post("/v1/responses", input="Hi", stream=True, top_logprobs=1, **SCRIPTED)
    [part] = events[-1]["response"]["output"][1]["content"]
    assert part["text"] == "".join(each["token"] for each in part["logprobs"]) == ANSWER


def test_messages(post):
    fields = {"messages": HI, "max_tokens": 60, "tools": [{"name": "weather", "input_schema": PARIS}]}
    reply = post("/v1/messages", **fields, **calling(), thinking={"type": "enabled", "budget_tokens": 1})
    thinking, made = reply["content"]
    assert (thinking["thinking"], made["input"], reply["stop_reason"]) == ("Think", {"city": "Paris"}, "tool_use")
    deltas = [each.get("delta", {}) for each in post("/v1/messages", **fields, **SCRIPTED, stream=True)]
    assert ["".join(each.get(key, "") for each in deltas) for key in ("thinking", "text")] == [THOUGHT, ANSWER]


def test_a_rendered_request_gives_the_same_reply(post):
    fields = SCRIPTED | {"messages": HI, "tools": TOOLS, "tool_choice": "required", "reasoning_effort": "none"}
    generated = post("/inference/v1/generate", **post(f"{CHAT}/render", **fields))
    [choice] = post(f"{CHAT}/derender", generate_response=generated, chat_request=fields)["choices"]
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "weather", "arguments": ARGUMENTS}
    assert "reasoning" not in choice["message"]
    generated = post("/inference/v1/generate", **post(f"{CHAT}/render", messages=HI, stop="is is", **SCRIPTED))
    assert post(f"{CHAT}/derender", generate_response=generated)["choices"][0]["message"]["content"] == "Hello, th"


@pytest.mark.slow
def test_the_offline_class(tmp_path):
    options = tiny_options(max_model_len=512, max_num_seqs=2, reasoning_parser="openai_gptoss")
    llm = LLM(save_harmony_model(tmp_path), **options)
    params = SamplingParams(**SCRIPTED, max_tokens=60, skip_special_tokens=False)
    [reply] = llm.chat([*HI, says("assistant", None, tool_calls=[call("Rome")]), result("Rome")], params, tools=TOOLS)
    assert '{"city": "Rome"}<|call|>' in reply.prompt
    assert reply.outputs[0].text.endswith(f"{THOUGHT}<|end|><|start|>assistant<|channel|>final<|message|>{ANSWER}")
    [reply] = llm.chat(HI, params, chat_template="<|start|>user<|message|>{{ messages[0].content }}<|end|>")
    assert reply.prompt == "<|start|>user<|message|>Hi<|end|>"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"reasoning_effort": "xhigh"}, "reasoning_effort"),
        ({"chat_template_kwargs": {"reasoning_effort": ["low"]}}, "reasoning_effort"),
        ({"chat_template_kwargs": {"builtin_tools": ["browser"]}}, "builtin_tools"),
        ({"messages": [result("Rome")]}, "answers no call"),
        ({"messages": [says("assistant", "a", reasoning=1)]}, "reasoning that is not text"),
        ({"structured_outputs": {"grammar": '{\nstart: "a"'}}, "structured_outputs is invalid"),
        ({"continue_final_message": True}, "continue_final_message"),
        (
            {"messages": [says("assistant", "a")], "continue_final_message": True}
            | {"tools": TOOLS, "tool_choice": "required"},
            "cannot become a call",
        ),
    ],
)
def test_what_harmony_cannot_do_is_refused(post, fields, cause):
    assert cause in post(CHAT, 400, **{"messages": HI} | fields)["error"]["message"]

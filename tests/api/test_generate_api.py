"""Render, generate and derender together give what the usual routes give."""

import json
from uuid import uuid4

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from outrider.deploy.api.tokens.outputs import OutputText
from tests.served.clients.script import CALLING, CALLS, QUESTION, SPECIAL, TEMPLATE, WEATHER
from tests.support.checkpoints import COUNTING, EOS, encode, save_reciting
from tests.support.local_api import run_with_api

CHAT, TEXT, GENERATE = "/v1/chat/completions", "/v1/completions", "/inference/v1/generate"
ON = {"enable_scale_out": True}
PARSERS = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes", "reasoning_parser": "qwen3", **ON}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]

RANDOM_CHATS = [
    {"n": 3, "temperature": 0.8, "top_k": 20, "repetition_penalty": 1.2, "logit_bias": {"40": 3}},
    {"logprobs": True, "top_logprobs": 3, "prompt_logprobs": 1, "return_token_ids": True},
    {"logprobs": True, "logprob_token_ids": [9, 4]},
    {"stop": ["a", "ee", "7"], "min_tokens": 3, "max_tokens": 90},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": [None, "x"], "default": None}}}},
    {"ignore_eos": True, "logit_bias": {str(EOS): 5}, "skip_special_tokens": False, "truncate_prompt_tokens": 4},
]
RANDOM_TEXTS = [
    {"prompt": ["one two", "six"], "n": 2, "logprobs": 2},
    {"prompt": [5, 6, 7], "echo": True, "logprobs": 1},
    {"prompt": "one two", "echo": True, "logprobs": 0, "max_tokens": 0},
    {"prompt": "one", "max_tokens": None, "prompt_logprobs": 2},
]
RECITED_CHATS = [
    {"tools": TOOLS},
    {"tools": TOOLS, "parallel_tool_calls": False, "include_reasoning": False},
    {"tools": TOOLS, "tool_choice": "required", "max_tokens": 40},
    {"tools": TOOLS, "max_tokens": 9},
    {"tools": TOOLS, "stop": ["want", "me lo"]},
    {"stop": ["ur five s"]},
    {"stop": ["ur fi"], "include_stop_str_in_output": True},
    {"stop_token_ids": encode(" three")},
]


@pytest.fixture(scope="module")
def reciting(tmp_path_factory):
    return save_reciting(tmp_path_factory.mktemp("reciting"), [CALLING], TEMPLATE, SPECIAL)


async def post(api, path, **body):
    reply = await api.call("POST", path, **body)
    assert reply.status_code == 200, reply.text
    if not reply.headers["content-type"].startswith("text/event-stream"):
        return reply.json()
    *events, last = [line.removeprefix("data: ") for line in reply.text.splitlines() if line.startswith("data: ")]
    assert last == "[DONE]"
    return list(map(json.loads, events))


def comparable(value, is_wanted):
    """Without what differs from call to call. A second call reads the prefix cache, which can move a logprob."""
    if isinstance(value, dict):
        return {key: comparable(each, is_wanted) for key, each in value.items() if key not in ("id", "created")}
    if isinstance(value, list):
        return [comparable(each, is_wanted) for each in value]
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) and is_wanted else value


def assert_alike(got, wanted):
    assert comparable(got, False) == comparable(wanted, True)


async def derender_stream(api, path, chunks, forgets, **told):
    """With `forgets`, as if each chunk went to an ingress that had seen none."""
    state, made = None, []
    for chunk in chunks:
        reply = await post(api, f"{path}/derender", stream=True, generate_chunk=chunk, stream_state=state, **told)
        state = reply["stream_state"] | ({"id": uuid4().hex} if forgets else {})
        made.append(reply["chunk"])
    return made


def joined(chunks):
    """Each choice's text, thinking, calls, logprobs and ending."""
    choices = {}
    for choice in (each for chunk in chunks for each in chunk["choices"]):
        whole = choices.setdefault(choice["index"], {"content": "", "reasoning": "", "calls": {}, "logprobs": {}})
        delta = choice.get("delta") or {"content": choice.get("text")}
        for kind in ("content", "reasoning"):
            whole[kind] += delta.get(kind) or ""
        for call in delta.get("tool_calls", ()):
            written = call["function"].get("name", "") + call["function"]["arguments"]
            whole["calls"][call["index"]] = whole["calls"].get(call["index"], "") + written
        for name, values in (choice["logprobs"] or {}).items():
            whole["logprobs"][name] = whole["logprobs"].get(name, []) + (values or [])
        whole["ending"] = choice["finish_reason"], choice["stop_reason"]
    return {"choices": choices, "usage": chunks[-1]["usage"]}


async def check_chat(api, fields):
    body = {"messages": QUESTION, "seed": 5, "max_tokens": 24} | fields
    wanted, rendered = await post(api, CHAT, **body), await post(api, f"{CHAT}/render", **body)
    generated = await post(api, GENERATE, **rendered)
    assert generated["request_id"] == rendered["request_id"]
    got = await post(api, f"{CHAT}/derender", generate_response=generated, chat_request=body)
    assert_alike(got, wanted)
    assert ChatCompletion.model_validate(got).id == rendered["request_id"]
    assert_alike(
        [each["message"] for each in (await post(api, GENERATE, **rendered, output_mode="derender"))["choices"]],
        [each["message"] for each in wanted["choices"]],
    )

    body |= {"stream": True, "stream_options": {"include_usage": True}}
    wanted, rendered = joined(await post(api, CHAT, **body)), await post(api, f"{CHAT}/render", **body)
    chunks = await post(api, GENERATE, **rendered)
    for forgets in (False, True):
        got = await derender_stream(api, CHAT, chunks, forgets, chat_request=body)
        assert_alike(joined(got), wanted)
        assert {ChatCompletionChunk.model_validate(each).id for each in got} == {rendered["request_id"]}
    assert_alike(joined(await post(api, GENERATE, **rendered, output_mode="derender")), wanted)


def test_a_chat_in_three_parts_is_the_same_chat(tiny):
    async def scenario(api):
        for fields in RANDOM_CHATS:
            await check_chat(api, fields)

    run_with_api(scenario, tiny, "ngram", override_generation_config={"top_p": 0.9}, **ON)


def test_thinking_calls_and_stops_survive_the_three_parts(reciting):
    async def scenario(api):
        for fields in RECITED_CHATS:
            await check_chat(api, {"temperature": 0, **fields})

    run_with_api(scenario, reciting, reciting, **PARSERS)


def test_the_thinking_state_goes_with_the_tokens(reciting):
    async def scenario(api):
        await check_chat(api, {"temperature": 0, "messages": [{"role": "user", "content": "<think>"}], "stop": "two"})
        [prompt] = await post(api, f"{TEXT}/render", prompt="@", temperature=0, stop="want")

        async def text_of(**told):
            return (await post(api, GENERATE, **prompt, output_mode="text", **told))["choices"][0]["text"]

        assert await text_of() == "<think>They "
        assert "Oslo" in await text_of(parse_context={})
        prompt["sampling_params"]["structured_outputs"] = {"choice": ["yes"]}
        assert (await text_of(reasoning_ended=False)).endswith("</think>yes")
        assert await text_of(reasoning_ended=True) == "yes"

    run_with_api(scenario, reciting, **PARSERS)


def test_a_completion_in_three_parts_is_the_same_completion(tiny):
    async def scenario(api):
        for fields in RANDOM_TEXTS:
            body = {"seed": 3, "max_tokens": 8} | fields
            rendered = await post(api, f"{TEXT}/render", **body)
            generated = [await post(api, GENERATE, **each) for each in rendered]
            got = await post(api, f"{TEXT}/derender", generate_responses=generated, completion_request=body)
            assert_alike(got, await post(api, TEXT, **body))
            assert body.get("echo") or Completion.model_validate(got)

        body = {"prompt": "one", "seed": 3, "n": 2, "echo": True, "logprobs": 1, "max_tokens": 8, "stream": True}
        body["stream_options"] = {"include_usage": True}
        [rendered] = await post(api, f"{TEXT}/render", **body)
        chunks, wanted = await post(api, GENERATE, **rendered), joined(await post(api, TEXT, **body))
        for forgets in (False, True):
            assert_alike(joined(await derender_stream(api, TEXT, chunks, forgets, completion_request=body)), wanted)

    run_with_api(scenario, tiny, **ON)


def test_messages_and_responses_render_as_they_are_answered(reciting):
    async def scenario(api):
        for path, body in [
            ("/v1/messages", {"messages": QUESTION, "tools": [{"name": "weather", "input_schema": WEATHER}]}),
            ("/v1/responses", {"input": "Weather?", "tools": [{"type": "function", **TOOLS[0]["function"]}]}),
        ]:
            body |= {"temperature": 0} | ({"max_tokens": 30} if "messages" in body else {})
            await post(api, path, **body)
            rendered = await post(api, f"{path}/render", **body)
            assert rendered["token_ids"] == api.submitted[-1].prompt_ids
            [choice] = (await post(api, GENERATE, **rendered, output_mode="derender"))["choices"]
            functions = [call["function"] for call in choice["message"]["tool_calls"]]
            assert [(each["name"], json.loads(each["arguments"])) for each in functions] == CALLS

    run_with_api(scenario, reciting, **PARSERS)


def test_generate_and_derender_need_only_tokens(scripted):
    async def scenario(api):
        asked = {"token_ids": encode(">"), "sampling_params": {"temperature": 0, "logprobs": 2, "output_kind": 2}}
        generated = await post(api, GENERATE, **asked, return_token_ids=True, request_id="mine")
        [choice] = generated["choices"]
        assert (generated["request_id"], generated["prompt_token_ids"]) == ("mine", encode(">"))
        assert (choice["token_ids"], "text" in choice) == ([*encode(COUNTING), EOS], False)
        first = choice["logprobs"]["content"][0]
        assert [(each["token_id"], each["rank"]) for each in (first, *first["top_logprobs"])][:2] == [
            (choice["token_ids"][0], 1)
        ] * 2
        assert (await post(api, GENERATE, **asked, output_mode="text"))["choices"][0]["text"] == COUNTING

        bare = {"choices": [{"index": 0, "token_ids": choice["token_ids"]}]}
        chat = await post(api, f"{CHAT}/derender", generate_response=bare, prompt_tokens=7)
        assert chat["choices"][0]["message"] == {"role": "assistant", "content": COUNTING}
        assert chat["usage"]["total_tokens"] == 7 + len(choice["token_ids"])
        text = await post(api, f"{TEXT}/derender", generate_responses=[bare, generated], prompt_tokens=[1, 2])
        assert [(each["index"], each["text"]) for each in text["choices"]] == [(0, COUNTING), (1, COUNTING)]
        # Each of these characters has several tokens.
        chunks = [{"choices": [{"index": 0, "token_ids": [token]}]} for token in encode("한🙂é")]
        pieces = [each["choices"][0]["text"] for each in await derender_stream(api, TEXT, chunks, True)]
        assert [piece for piece in pieces if piece] == ["한", "🙂", "é"]

    run_with_api(scenario, scripted, tokens_only=True)


def test_a_stream_is_not_replayed_for_each_chunk(scripted, monkeypatch):
    calls, add = [], OutputText.add
    monkeypatch.setattr(OutputText, "add", lambda *args: calls.append(None) or add(*args))

    async def scenario(api):
        await derender_stream(api, CHAT, [{"choices": [{"token_ids": encode("a")}]}] * 20, False)
        assert len(calls) == 20

    run_with_api(scenario, scripted, **ON)


def test_rendering_leaves_the_servers_seeds_alone(tiny):
    seeds = []

    async def scenario(api):
        if seeds:
            assert "seed" not in (await post(api, f"{CHAT}/render", messages=QUESTION))["sampling_params"]
            await post(api, f"{CHAT}/derender", generate_response={"choices": [{"token_ids": [5]}]})
        seeds.append((await post(api, CHAT, messages=QUESTION, max_tokens=1))["choices"][0]["seed"])

    for _ in range(2):
        run_with_api(scenario, tiny, seed=1, **ON)
    assert seeds[0] == seeds[1]


ONE = {"choices": [{"token_ids": [5]}]}
BEYOND = {"content": [{"token_id": 5, "logprob": 0, "top_logprobs": [{"token_id": 10**12, "logprob": 0}]}]}
TORN = {"choices": [{"index": 0, "token_ids": [5], "chunk_lens": [2]}]}
REFUSED = [
    (GENERATE, {"token_ids": [5]}, "sampling_params"),
    (GENERATE, {"token_ids": [], "sampling_params": {}}, "empty"),
    (GENERATE, {"token_ids": [-1], "sampling_params": {}}, "token_ids holds -1"),
    (GENERATE, {"token_ids": [5] * 128, "sampling_params": {}}, "context length"),
    (GENERATE, {"token_ids": [5], "sampling_params": {"temperatur": 0}}, "temperature"),
    (GENERATE, {"token_ids": [5], "sampling_params": {}, "features": {"mm_hashes": {}}}, "features"),
    (GENERATE, {"token_ids": [5], "sampling_params": {"detokenize": False}, "output_mode": "text"}, "detokenize"),
    ("/v1/responses/render", {"input": "a", "previous_response_id": "resp_1"}, "previous_response_id"),
    (f"{CHAT}/derender", {"generate_response": ONE | {"output_mode": "text"}}, "output_mode"),
    (f"{CHAT}/derender", {"generate_response": {"choices": []}}, "must have a choice"),
    (f"{CHAT}/derender", {"generate_response": {"choices": [{"token_ids": [10**12]}]}}, "token ids run from"),
    (f"{CHAT}/derender", {"generate_response": {"choices": [{"token_ids": [5] * 129}]}}, "longer than"),
    (
        f"{CHAT}/derender",
        {"generate_response": {"choices": [{"token_ids": [5], "logprobs": BEYOND}]}},
        "logprobs holds",
    ),
    (f"{CHAT}/derender", {"generate_response": {"choices": [{"token_ids": [6], "logprobs": BEYOND}]}}, "one entry"),
    (f"{CHAT}/derender", {"generate_response": ONE, "stream": True}, "generate_chunk"),
    (f"{CHAT}/derender", {"generate_chunk": ONE, "stream": True, "stream_state": TORN}, "as it came"),
    (f"{TEXT}/derender", {"generate_responses": [ONE], "prompt_tokens": [1, 2]}, "one entry for each"),
    (f"{TEXT}/derender", {"generate_responses": [ONE], "completion_request": {"prompt": ["a", "b"]}}, "2 prompts"),
]


def test_bad_bodies_name_their_fault(scripted):
    async def scenario(api):
        for path, body, words in REFUSED:
            reply = await api.call("POST", path, **body)
            assert reply.status_code == 400 and words in reply.json()["error"]["message"], (body, reply.text)
        assert not api.submitted

    run_with_api(scenario, scripted, **ON)


def test_the_routes_are_off_by_default(scripted):
    async def scenario(api):
        for path in (GENERATE, f"{CHAT}/render", "/v1/messages/render", f"{TEXT}/derender"):
            reply = await api.call("POST", path, prompt="a")
            assert reply.status_code == 403 and "enable_scale_out" in reply.json()["error"]["message"]

    run_with_api(scenario, scripted)

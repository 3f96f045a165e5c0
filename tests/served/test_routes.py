"""`outrider serve`, with the scripted model as its own draft."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.checkpoints import COUNTING, ENDLESS, EOS, POISON, encode
from tests.support.servers import NAME, titles_of, wait_until

HELLO = [{"role": "user", "content": "hello"}]
FOR_EVER = {"prompt": ENDLESS, "temperature": 0, "max_tokens": 60_000}


def test_the_openai_client_chats(server):
    reply = server.openai.chat.completions.create(model=NAME, messages=HELLO, temperature=0)
    choice = reply.choices[0]
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", COUNTING, "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(encode("user: hello\n>")), 13)


def test_the_openai_client_streams_a_chat(server):
    parts = [{"role": "user", "content": [{"type": "text", "text": "hello"}]}]
    extra = {"stream_options": {"include_usage": True}, "extra_body": {"return_token_ids": True}}
    *chunks, last = server.openai.chat.completions.create(
        model="alias", messages=parts, temperature=0, stream=True, **extra
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert (choices[0].delta.role, chunks[0].prompt_token_ids) == ("assistant", encode("user: hello\n>"))
    assert "".join(choice.delta.content for choice in choices) == COUNTING
    assert [token for choice in choices for token in choice.token_ids] == [*encode(COUNTING), EOS]
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["stop"]
    assert (last.choices, last.usage.completion_tokens) == ([], 13)


def test_chat_options_reach_the_template_and_the_limit(server):
    def chat(messages, **body):
        body = {"messages": messages, "temperature": 0, "return_token_ids": True, **body}
        return server.http.post("/v1/chat/completions", json=body).json()

    assert chat(HELLO, max_completion_tokens=2)["choices"][0]["message"]["content"] == "one two"
    assert chat(HELLO, add_generation_prompt=False)["prompt_token_ids"] == encode("user: hello\n")
    begun = [*HELLO, {"role": "assistant", "content": "so ten"}]
    assert chat(begun, continue_final_message=True)["choices"][0]["message"]["content"] == " eleven twelve"


def complete(server, stream, depth=8, **body):
    body |= {"temperature": 0, "return_token_ids": True, "speculation": {"max_draft_tokens": depth}}
    if stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    text = server.http.post("/v1/completions", json=body).raise_for_status().text
    assert not stream or text.endswith("data: [DONE]\n\n")
    replies = [json.loads(event.removeprefix("data: ")) for event in (text.split("\n\n")[:-2] if stream else [text])]
    choices = [choice for reply in replies for choice in reply["choices"]]
    token_ids = [token for choice in choices for token in choice["token_ids"]]
    assert replies[-1]["usage"]["completion_tokens"] == len(token_ids)
    return (
        "".join(choice["text"] for choice in choices),
        token_ids,
        choices[-1]["finish_reason"],
        choices[-1]["stop_reason"],
    )


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("depth", range(9))
@pytest.mark.slow_on_cpu(when=lambda depth, **_: depth not in (0, 1, 3, 8))
def test_events_inside_a_run_at_every_depth(server, stream, depth):
    words = COUNTING.split()
    for count in range(2, 11):
        stop, before = " " + words[count], " ".join(words[:count])
        stopped, cut = (complete(server, stream, depth, prompt=">", stop=stop, max_tokens=count + x) for x in (1, 0))
        assert stopped == (before, encode(before + stop), "stop", stop)
        assert cut == (before, encode(before), "length", None)
    assert complete(server, stream, depth, prompt="#")[0] == "a한🙂é"


def test_prompts_as_token_ids_and_in_batches(server):
    assert complete(server, False, prompt=encode(">"))[0] == COUNTING
    assert complete(server, False, prompt=ENDLESS)[::2] == (ENDLESS * 16, "length")
    for prompts in ([">", "#"], [encode(">"), encode("#")]):
        reply = server.openai.completions.create(model=NAME, prompt=prompts, temperature=0)
        assert [(choice.index, choice.text) for choice in reply.choices] == [(0, COUNTING), (1, "a한🙂é")]
        assert reply.usage.total_tokens == 2 + 13 + 11


def test_usage_reports_cached_tokens(server):
    replies = [server.openai.completions.create(model=NAME, prompt="z" * 40) for _ in range(2)]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 32]


def test_models_and_metrics(server):
    assert [(model.id, model.max_model_len) for model in server.openai.models.list()] == [
        (NAME, 65536),
        ("alias", 65536),
    ]
    before = server.metrics()
    complete(server, False, depth=3, prompt=">")
    rise = server.metrics() - before
    expected = {"prompt_tokens": 1, "generation_tokens": 13, "drafts": 3, "draft_tokens": 9, "accepted_tokens": 9}
    expected |= {"accepted_tokens_per_pos/2": 3, "request_success/stop": 1, "time_to_first_token_seconds_count": 1}
    assert {name: rise[name] for name in expected} == expected
    assert r'model_name="team/\"scripted\""' in server.http.get("/metrics").text


BAD_COMPLETIONS = [
    ({"prompt": None}, "prompt"),
    ({"prompt": ""}, "prompt"),
    ({"prompt": []}, "prompt"),
    ({"prompt": [331]}, "prompt"),
    ({"prompt": [2**70]}, "prompt"),
    ({"prompt": [1, "a"]}, "prompt.0.1"),
    ({"prompt": [">", ""]}, "prompt"),
    ({"prompt": "z" * 65536}, "prompt"),
    ({"prompt": "z" * 2_000_000}, "prompt"),
    ({"prompt": "\ud800"}, None),
    ({"max_tokens": 65536}, "max_tokens"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"temperature": -1}, "temperature"),
    ({"temperature": float("nan")}, "temperature"),
    ({"top_p": 0}, "top_p"),
    ({"top_k": -2}, "top_k"),
    ({"min_p": 2}, "min_p"),
    ({"seed": 2**64}, "seed"),
    ({"stop": [""]}, "stop.0"),
    ({"stop_token_ids": [331]}, "stop_token_ids"),
    ({"speculation": {"max_draft_tokens": -1}}, "speculation.max_draft_tokens"),
    ({"stream_options": {"include_usage": True}}, "stream_options"),
    ({"temprature": 1}, "temprature"),
    ({"best_of": 2}, "best_of"),
    ({"n": 0}, "n"),
    ({"n": 128, "prompt": [">"] * 9}, "n"),
    ({"logprobs": -1}, "logprobs"),
    ({"logprobs": 21, "echo": True}, "logprobs"),
    ({"presence_penalty": 2.5}, "presence_penalty"),
    ({"frequency_penalty": -3}, "frequency_penalty"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"logit_bias": {"5": 101}}, "logit_bias.5"),
    ({"logit_bias": {"five": 1}}, "logit_bias.five"),
    ({"logit_bias": {"331": 1}}, "logit_bias"),
    ({"allowed_token_ids": []}, "allowed_token_ids"),
    ({"bad_words": [""]}, "bad_words.0"),
    ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
    ({"thinking_token_budget": -2}, "thinking_token_budget"),
    ({"structured_outputs": {}}, "structured_outputs"),
    ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
    ({"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
    ({"structured_outputs": {"regex": "["}, "stream": True}, "structured_outputs"),
    ({"response_format": {"type": "xml"}}, "response_format.type"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, "response_format"),
    ({"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}}, "response_format"),
]
BAD_CHATS = [
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "user"}]}, "messages.0.content"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"logprobs": 2}, "logprobs"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    ({"min_tokens": 5, "max_completion_tokens": 4}, "min_tokens"),
    ({"tools": [{"type": "function"}]}, "tools.0.function"),
    ({"chat_template_kwargs": {"tokenize": True}}, "chat_template_kwargs"),
    ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
]


def test_bad_requests_get_a_400_and_disturb_no_other(server):
    cases = [("/v1/completions", json.dumps({"prompt": ">"} | body), param) for body, param in BAD_COMPLETIONS]
    cases += [("/v1/chat/completions", json.dumps({"messages": HELLO} | body), param) for body, param in BAD_CHATS]
    cases += [("/v1/completions", raw, None) for raw in (b"", b"{", b"[]", b"\xff", b"[" * 10**5)]
    with ThreadPoolExecutor(1) as pool:
        bystander = pool.submit(complete, server, True, prompt=ENDLESS, max_tokens=1000)
        for path, content, param in cases:
            response = server.http.post(path, content=content)
            error = response.json()["error"]
            assert (response.status_code, error["param"], error["code"]) == (400, param, 400), content[:80]
            assert (param or "") in error["message"]
        assert server.http.post("/v1/completions", content=b" " * 2**25 + b"{}").json()["error"]["code"] == 413
        assert bystander.result()[0] == ENDLESS * 1000


def test_a_stated_length_beyond_the_limit_is_refused_before_the_body(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 33554433\r\n\r\n")
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_values_that_ask_for_nothing_and_extreme_ones_are_served(server):
    idle = {"n": 1, "presence_penalty": 0.0, "logprobs": None, "echo": False, "stop": None, "user": "u", "top_k": 2**80}
    assert complete(server, False, prompt=">", seed=2**64 - 1, **idle)[0] == COUNTING
    extreme = {"prompt": ">", "temperature": 1e-300, "top_p": 1e-300, "min_p": 1e-300}
    assert server.http.post("/v1/completions", json=extreme).json()["choices"][0]["text"] == COUNTING


def test_an_unknown_model_or_route_gets_a_404(server):
    with pytest.raises(openai.NotFoundError, match="is not served here"):
        server.openai.completions.create(model="other", prompt=">")
    assert server.http.get("/v1/other").json()["error"]["code"] == 404


@pytest.mark.parametrize("stream", [True, False])
def test_nan_logits_fail_their_request_with_the_reason(server, stream):
    with pytest.raises(openai.APIError, match="not finite"):
        list(server.openai.completions.create(model=NAME, prompt=POISON, stream=stream))
    assert complete(server, stream, prompt=">")[0] == COUNTING


@pytest.mark.parametrize("stream", [True, False])
def test_disconnects_free_their_blocks_and_no_counter_falls(server, stream):
    before = server.metrics()
    connections = [server.connection_with({**FOR_EVER, "stream": stream}) for _ in range(25)]
    wait_until(lambda: server.metrics()["num_requests_running"] == 25, 60, "the requests to run")
    during = server.metrics()
    assert during["kv_cache_usage_perc"] > 0
    for connection in connections:
        connection.close()
    # This deadline only tells an abort from 60,000 tokens; the benchmarks measure how soon.
    wait_until(lambda: server.metrics()["kv_cache_usage_perc"] == 0, 10, "the blocks to be freed")
    after = server.metrics()
    assert (after - before)["request_success/abort"] == 25
    fallen = {name for name in during - after if "memory_bytes" not in name}
    assert fallen == {"num_requests_running", "kv_cache_usage_perc"}


def test_it_listens_on_loopback_and_contacts_nothing_else(server):
    server.wait_until_announced()
    assert set(re.findall(r"http://127.0.0.1:(\d+)", server.log.read_text())) == {str(server.port)}
    assert not any("Proxy" in title for _, title in titles_of(server.family()))
    connections = [each for process in server.family() for each in process.net_connections("inet")]
    assert {each.laddr.ip for each in connections if each.laddr.port == server.port} == {"127.0.0.1"}
    assert {each.raddr.ip.removeprefix("::ffff:") for each in connections if each.raddr} <= {"127.0.0.1", "::1"}

"""Keys, tracing, and vLLM's smaller routes."""

import json

import httpx
import pytest

from tests.served.clients.script import FOR_EVER, KEY, QUESTION
from tests.support.checkpoints import COUNTING, encode
from tests.support.servers import wait_until


def logged(server, message):
    lines = (json.loads(line) for line in server.log.read_text().split("\n")[:-1] if line.startswith("{"))
    return [line for line in lines if line["message"] == message]


def test_only_probes_and_metrics_need_no_key(server):
    with httpx.Client(base_url=server.http.base_url, trust_env=False, timeout=60) as stranger:
        assert {stranger.get(path).status_code for path in ("/health", "/ping", "/live", "/metrics")} == {200}
        for path in ("/v1/models", "/version", "/debug/hangs", "/v1/responses/a", "/score"):
            assert stranger.get(path).status_code == 401
        for path in ("/v1/completions", "/v1/chat/completions/batch", "/v1/responses/a/cancel", "/tokenize"):
            assert stranger.post(path, headers={"Authorization": f"Bearer {KEY[:-1]}"}).status_code == 401
        assert stranger.get("/version", headers={"x-api-key": "other"}).json()["version"][0].isdigit()


def test_a_request_can_be_traced_and_replayed(server):
    body, request_id = {"prompt": "a", "temperature": 20, "max_tokens": 8, "ignore_eos": True}, 'ticket "7"'
    body["logit_bias"] = {server.http.post("/tokenize", json={"prompt": "!"}).json()["tokens"][0]: -100}
    reply = server.http.post("/v1/completions", json=body, headers={"X-Request-Id": request_id})
    assert reply.headers["X-Request-Id"] == request_id and reply.json()["system_fingerprint"].startswith("outrider-")
    [choice] = reply.json()["choices"]
    again, other = (server.http.post("/v1/completions", json=body | {"seed": choice["seed"] + n}) for n in (0, 1))
    assert again.json()["choices"][0]["text"] == choice["text"] != other.json()["choices"][0]["text"]
    assert again.headers["X-Request-Id"] != other.headers["X-Request-Id"]

    wait_until(lambda: reply.json()["id"] in server.log.read_text(), 30, "the log line")
    [line] = [each for each in logged(server, "Request ended") if each["request_id"] == request_id]
    assert (line["seed"], line["dp_rank"], line["finish_reason"]) == (choice["seed"], 0, "length")
    assert line["acceptance_length"] > 1 and line["replica"] in server.by_replica("outrider:engine_ready")


def test_usage_counts_a_predictions_tokens(server):
    # The draft model knows nothing of this bias, so it cannot outdo the prediction.
    asked = {"model": "m", "messages": QUESTION, "temperature": 0, "logit_bias": {encode("z")[0]: 50}}
    asked |= {"max_tokens": 300, "stream": True, "stream_options": {"include_usage": True}}

    def details(text):
        chunks = list(server.openai.chat.completions.create(**asked, prediction={"content": text}))
        assert "".join(each.choices[0].delta.content for each in chunks[:-1]) == "z" * 300
        counted = chunks[-1].usage.completion_tokens_details
        return counted.accepted_prediction_tokens, counted.rejected_prediction_tokens

    accepted, rejected = details("z" * 300)
    assert 200 < accepted < 300 and rejected == 0
    assert min(details("z" * 100 + "~" * 100)) > 0
    assert details("~~~") == (0, 0)


def test_a_prompt_can_be_cut_to_its_end(server):
    body = {"prompt": "x" * 2**22 + "a>one", "truncate_prompt_tokens": 2, "echo": True, "max_tokens": 1}
    reply = server.http.post("/v1/completions", json=body | {"temperature": 0}).json()
    assert (reply["choices"][0]["text"], reply["usage"]["prompt_tokens"]) == (">one two", 2)


@pytest.mark.slow
def test_a_client_that_does_not_read_holds_up_no_other(server):
    body = {"prompt": "~", "temperature": 0, "max_tokens": 4000, "logprobs": 20, "n": 4, "stream": True}
    before = server.metrics()["request_success/length"]
    with server.connection_with(body):
        wait_until(lambda: server.metrics()["request_success/length"] == before + 4, 120, "its tokens to be made")
        reply = server.http.post("/v1/chat/completions", json={"messages": QUESTION, "temperature": 0})
    assert reply.json()["choices"][0]["message"]["content"] == COUNTING


def test_a_busy_replica_logs_its_status(server):
    server.http.post("/v1/chat/completions", json={"messages": QUESTION}).raise_for_status()
    wait_until(lambda: any(each["output_tokens_per_s"] for each in logged(server, "Status")), 60, "a status line")


def test_the_schema_describes_each_body(server):
    described = server.http.get("/openapi.json").json()
    assert {server.http.post(path, json={}).status_code for path in described["paths"]} == {400}
    assert described["components"]["schemas"]["MessagesBody"]["required"] == ["messages", "max_tokens"]


def test_tokens_go_both_ways(server):
    chat = server.http.post("/tokenize", json={"messages": QUESTION, "return_token_strs": True}).json()
    assert chat["count"] == len(chat["tokens"]) == len(chat["token_strs"]) and chat["max_model_len"] == 65536
    assert server.http.post("/detokenize", json={"tokens": chat["tokens"]}).json() == {"prompt": "|user::Weather?>"}
    for path, body in (("/detokenize", {"tokens": [2**40]}), ("/tokenize", {}), ("/tokenize", {"messages": [{}]})):
        assert server.http.post(path, json=body).status_code == 400


def test_a_batch_has_a_choice_for_each_conversation(server):
    body = {"messages": [QUESTION, FOR_EVER], "temperature": 0, "max_tokens": 20}
    choices = server.http.post("/v1/chat/completions/batch", json=body).json()["choices"]
    assert [(each["index"], each["message"]["content"]) for each in choices] == [(0, COUNTING), (1, "~" * 20)]
    assert server.http.post("/v1/chat/completions/batch", json=body | {"stream": True}).status_code == 400


def test_an_engine_that_is_not_elastic_says_so(server):
    reply = server.http.post("/scale_elastic_ep", json={"new_data_parallel_size": 2})
    assert reply.status_code == 400 and "enable_elastic_ep" in reply.text
    assert server.http.post("/is_scaling_elastic_ep").json()["is_scaling_elastic_ep"] is False


@pytest.mark.parametrize("path", ["/v1/score", "/v1/load_lora_adapter"])
def test_vllms_other_routes_say_why_not(server, path):
    error = server.http.post(path, json={}).json()["error"]
    assert error["code"] == 501 and error["message"].startswith("this route is not built: ")

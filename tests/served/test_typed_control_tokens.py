from tests.support.checkpoints import EOS, tokenizer


def test_every_api_counts_a_typed_control_token_as_text(server):
    def post(path, **body):
        return server.http.post(path, json=body).raise_for_status().json()

    messages = [{"role": "user", "content": "a<eos>b"}]
    token_ids = post("/tokenize", messages=messages)["tokens"]
    assert EOS not in token_ids and tokenizer().decode(token_ids) == "user: a<eos>b\n>"
    response = post("/v1/responses", input=messages, max_output_tokens=16)
    counts = [
        post("/v1/chat/completions", messages=messages, max_tokens=1)["usage"]["prompt_tokens"],
        post("/v1/messages/count_tokens", messages=messages)["input_tokens"],
        response["usage"]["input_tokens"],
    ]
    assert counts == [len(token_ids)] * 3

    answer = {"role": "assistant", "content": response["output"][-1]["content"][0]["text"]}
    later = post("/v1/responses", input=messages, previous_response_id=response["id"], max_output_tokens=16)
    assert later["usage"]["input_tokens"] == post("/tokenize", messages=[*messages, answer, *messages])["count"]

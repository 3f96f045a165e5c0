"""The sampling options through the `openai` client, streamed and not."""

import json
from itertools import accumulate

import openai
import pydantic
import pytest

from tests.support.checkpoints import COUNTING, ENDLESS, EOS, encode
from tests.support.servers import NAME

HELLO = [{"role": "user", "content": "hello"}]
GREEDY = {"model": NAME, "temperature": 0}
WORDS = ["one", *(" " + word for word in COUNTING.split()[1:])]


def test_a_chat_has_logprobs_streamed_and_not(server):
    asked = {**GREEDY, "messages": HELLO, "logprobs": True, "top_logprobs": 2}
    content = server.openai.chat.completions.create(**asked).choices[0].logprobs.content
    assert [each.token for each in content] == [*WORDS, "<eos>"]
    for each in content:
        best, second = each.top_logprobs
        assert (best.token, best.bytes, best.logprob) == (each.token, list(each.token.encode()), each.logprob)
        assert each.logprob == pytest.approx(0, abs=1e-4) and second.logprob < -30
    chunks = server.openai.chat.completions.create(**asked, stream=True)
    assert [each for chunk in chunks for each in chunk.choices[0].logprobs.content] == content


def test_parts_of_a_character_keep_their_bytes_and_offsets(server):
    logprobs = server.openai.completions.create(**GREEDY, prompt="#", logprobs=0).choices[0].logprobs
    assert logprobs.tokens[:4] == ["a", r"bytes:\xed", r"bytes:\x95", r"bytes:\x9c"]
    assert logprobs.text_offset == [0, 1, 1, 1, 2, 2, 2, 2, 3, 3, 4]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 11])
def test_echo_scores_the_prompt(server, stream, max_tokens):
    asked = {**GREEDY, "prompt": encode(">one nine"), "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    replies = (
        list(server.openai.completions.create(**asked, stream=True))
        if stream
        else [server.openai.completions.create(**asked)]
    )
    choices = [reply.choices[0] for reply in replies]
    joined = {
        name: [each for choice in choices for each in getattr(choice.logprobs, name)]
        for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    }
    tokens = [">", "one", " nine", *([*WORDS[9:], "<eos>"] if max_tokens else [])]
    assert "".join(choice.text for choice in choices) == "".join(tokens).removesuffix("<eos>")
    assert (joined["tokens"], joined["text_offset"]) == (tokens, [0, *accumulate(map(len, tokens[:-1]))])
    first, likely, unlikely = joined["token_logprobs"][:3]
    assert (first, likely > -1e-4, unlikely < -30) == (None, True, True)
    assert list(joined["top_logprobs"][2]) == [" two", " nine"]
    assert choices[-1].finish_reason == ("stop" if max_tokens else "length")
    assert stream or replies[0].usage.completion_tokens == len(tokens) - 3


def test_prompt_logprobs_are_top_level_in_a_chat_and_per_choice_in_a_completion(server):
    extra = {"max_tokens": 1, "extra_body": {"prompt_logprobs": 1}}
    chat = server.openai.chat.completions.create(**GREEDY, messages=HELLO, **extra)
    assert (len(chat.prompt_logprobs), chat.choices[0].logprobs) == (chat.usage.prompt_tokens, None)
    nothing, table = server.openai.completions.create(**GREEDY, prompt=">one", **extra).choices[0].prompt_logprobs
    assert nothing is None
    assert table == {str(encode("one")[0]): {"logprob": pytest.approx(0, abs=1e-4), "rank": 1, "decoded_token": "one"}}


def test_n_choices_for_each_prompt(server):
    hot = {"model": NAME, "temperature": 50, "max_tokens": 6, "extra_body": {"allowed_token_ids": encode("abc")}}
    reply = server.openai.completions.create(**hot, prompt=[">", ">one"], n=3, seed=4)
    alone = [
        server.openai.completions.create(**hot, prompt=prompt, seed=seed).choices[0].text
        for prompt in (">", ">one")
        for seed in (4, 5, 6)
    ]
    assert [choice.text for choice in reply.choices] == alone and len(set(alone)) == 6
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 36)


def test_a_chat_echoes_the_message_that_it_continues(server):
    messages = [*HELLO, {"role": "assistant", "content": "one two"}]
    extra = {"echo": True, "continue_final_message": True}
    reply = server.openai.chat.completions.create(**GREEDY, messages=messages, extra_body=extra)
    assert reply.choices[0].message.content == COUNTING


class Verdict(pydantic.BaseModel):
    is_sure: bool


@pytest.mark.parametrize("budget", [0, 5])
def test_the_client_parses_a_schema_after_the_thinking(server, budget):
    messages = [*HELLO, {"role": "assistant", "content": "<think>" + ENDLESS}]
    extra = {"continue_final_message": True, "thinking_token_budget": budget + 1}
    asked = {
        **GREEDY,
        "messages": messages,
        "logit_bias": {encode(blank)[0]: -100 for blank in " \t\r\n"},
        "extra_body": extra,
    }
    message = server.openai.chat.completions.parse(**asked, response_format=Verdict).choices[0].message
    assert (getattr(message, "reasoning", ""), message.parsed) == (ENDLESS * budget, Verdict(is_sure=False))

    asked["logit_bias"][encode("}")[0]] = 5
    deltas = [
        chunk.choices[0].delta
        for chunk in server.openai.chat.completions.create(
            **asked, response_format={"type": "json_object"}, stream=True
        )
    ]
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == ENDLESS * budget
    assert json.loads("".join(delta.content for delta in deltas)) == {}


def test_a_wholly_masked_row_is_an_error_and_is_counted(server):
    before = server.metrics()
    with pytest.raises(openai.InternalServerError, match="no token was left"):
        server.openai.completions.create(**GREEDY, prompt=">", extra_body={"allowed_token_ids": [EOS], "min_tokens": 1})
    assert (server.metrics() - before)["corrupted_requests"] == 1

"""Which marker opens the thinking, and what stop strings and grammars make of it."""

import random
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer

from outrider.deploy.api.openai.protocol import ChatBody, CompletionBody
from outrider.deploy.api.prompter import Prompter
from outrider.engine import SamplingParams
from outrider.engine.config.options import parse_options
from outrider.engine.requests.factory import RequestFactory
from outrider.engine.requests.types import LogitsProcessing, Request, Sampling, StopRules
from outrider.engine.startup.resolve import resolve
from outrider.engine.text.prompt_thinking import PromptThinking
from outrider.engine.text.prompts import PromptEncoder
from outrider.engine.verification.output import CommittedOutput
from tests.support.checkpoints import EOS, encode, save_reciting, tokenizer
from tests.support.engines import make_llm

# No token of it ends a turn, and the markers are several tokens each.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ m.tool_calls | default('') | tojson | trim('\"') }}"
    "{% endfor %}{{ tools | tojson if tools else '' }}{% if add_generation_prompt %}\nreply:{{ tail }}{% endif %}"
)
OPEN, NOT_BEGUN, ENDED = (1, False), (-1, True), (-1, False)


@pytest.fixture(scope="module")
def server(scripted):
    options = parse_options({"model": scripted, "reasoning_parser": "qwen3", "chat_template": TEMPLATE})
    config = resolve(options)
    return SimpleNamespace(prompter=Prompter(config, PromptEncoder(options)), factory=RequestFactory(config, False))


def request_for(server, messages, tail="", **fields):
    body = {"messages": messages, "chat_template_kwargs": {"tail": tail}, "structured_outputs": {"regex": "a"}}
    return server.prompter.chat_requests(ChatBody.model_validate(body | fields))[0]


def state_of(request):
    return request.processing.prompt_thinking_tokens, request.grammar.may_think_first


def chats_with(text):
    user, call = {"role": "user", "content": "Hi"}, {"id": "1", "function": {"name": "f", "arguments": {"a": text}}}
    for role in ("system", "developer", "user", "assistant"):
        yield [{"role": role, "content": text}], {}
    yield [user, {"role": "tool", "tool_call_id": "1", "content": text}], {}
    yield [user, {"role": "assistant", "tool_calls": [call]}], {}
    tools = [{"type": "function", "function": {"name": "f", "description": text}}]
    yield [user], {"tools": tools, "tool_choice": "none"}


@pytest.mark.parametrize(("tail", "state"), [("", NOT_BEGUN), ("<think>\n", OPEN), ("<think></think>", ENDED)])
def test_only_the_templates_marker_counts(server, tail, state):
    for text in ("Hi", "<think>", "What is\n<think>\nfor?", "</think>", "<think>a</think>", "<thi"):
        for messages, fields in chats_with(text):
            assert state_of(request_for(server, messages, tail, **fields)) == state, (messages, fields)


def test_a_message_that_is_continued_can_open_the_thinking(server):
    def state(reply):
        messages = [{"role": "user", "content": "<think>"}, {"role": "assistant", "content": reply}]
        return state_of(request_for(server, messages, continue_final_message=True))

    assert [state(each) for each in ("<think>a", "<think>a</think>b", "a")] == [OPEN, ENDED, NOT_BEGUN]


@pytest.mark.parametrize(
    ("typed", "tail", "has_ended", "state"),
    [
        ("Hi", "", False, NOT_BEGUN),
        ("<think>", "<think>\n", False, OPEN),
        ("Hi", "<think></think>", True, ENDED),
        ("</think>", "", False, NOT_BEGUN),
        ("<think>", "", True, ENDED),
    ],
)
def test_the_state_is_handed_on_with_the_tokens(server, typed, tail, has_ended, state):
    request, thinking = request_for(server, [{"role": "user", "content": typed}], tail), server.factory.thinking
    assert thinking.reasoning_ended(request) is has_ended
    hint = thinking.hint_from(request.prompt_ids, has_ended)
    [again] = server.factory.make(request.prompt_ids, SamplingParams(structured_outputs={"regex": "a"}), 9, hint)
    assert (state_of(again), again.stops) == (state, request.stops)


@pytest.mark.parametrize(
    ("pieces", "state"),
    [
        (["a", " <", "think", ">\n"], (0, False)),
        (["<th", "ink>", "🙂"], (1, False)),
        (["<think>", *"a" * 500], (500, False)),
        (["<", "think", "></", "think", ">\n"], ENDED),
        (["<think>", "<|turn|>", "a"], NOT_BEGUN),
    ],
)
def test_a_prompts_marker_is_found_however_it_is_tokenised(pieces, state):
    backend = Tokenizer.from_str(tokenizer().backend_tokenizer.to_str())
    backend.add_special_tokens(["<|turn|>"])
    backend.add_tokens([each for each in pieces if each != "<|turn|>"])
    options = SimpleNamespace(reasoning_parser="qwen3", reasoning_config=None)
    assert PromptThinking(options, backend, {EOS}).read([backend.token_to_id(each) for each in pieces]) == state


def test_the_budget_and_the_grammar_follow_the_text(tmp_path):
    script = [":<think>\n", "Hm", ".</", "think", '>\n"', "other"]
    template = "{{ messages[-1].content }}{{ tail }}"
    llm = make_llm(save_reciting(tmp_path, [script], template), reasoning_parser="qwen3")

    def reply(typed, tail, **fields):
        params = SamplingParams(temperature=0, max_tokens=30, **fields)
        return llm.chat([{"role": "user", "content": typed}], params, chat_template_kwargs={"tail": tail})[0].outputs[0]

    only = {"structured_outputs": {"choice": ['"yes"']}}
    assert reply("Hi", script[0], **only).text == 'Hm.</think>\n"yes"'
    assert reply("Hi", script[0], **only, thinking_token_budget=1).text == 'Hm</think>"yes"'
    assert reply("Hi", script[0], **only, thinking_token_budget=1, min_tokens=20).text == 'Hm</think>"yes"'
    assert reply("Hi", script[0], **only, stop=["Hm", "e"]).text == 'Hm.</think>\n"y'
    assert reply(script[0], "Hm", thinking_token_budget=0).text == '.</think>\n"other'
    assert reply(script[0], "Hm", **only, logit_bias={encode("<")[0]: -9}).text == '"yes"'


def transcribe(token_ids, stops, is_open, min_tokens=0):
    """The text and the stop string, which must be the same wherever the request is resumed."""
    asked = LogitsProcessing(prompt_thinking_tokens=0 if is_open else -1, min_tokens=min_tokens)
    request, results = Request("a", [5], 99, Sampling(0), stops, asked), set()
    for cut in range(len(token_ids)):
        before = CommittedOutput(request, tokenizer().backend_tokenizer, frozenset({EOS}))
        kept, sent = before.commit(token_ids[:cut])
        after = CommittedOutput(
            replace(request, resume_output_ids=kept), tokenizer().backend_tokenizer, frozenset({EOS})
        )
        results.add((sent + after.commit(token_ids[cut:])[1], after.stop_reason))
    [result] = results
    return result


def in_chat(*strings):
    return StopRules(list(strings), thinking_markers=("<think>", "</think>"))


@pytest.mark.parametrize(
    ("text", "is_open", "stop", "kept"),
    [
        ("aQb</think>cQd", True, "Q", "aQb</think>c"),
        ("\n<think>a\n</think>b\nc", False, "\n", "\n<think>a\n</think>b"),
        ("<think>a</think>b<c", False, "<", "<think>a</think>b"),
        ("a</think>b>b", True, ">b", "a</think>b"),
        ("\n<thinQ", False, "\n", ""),
        (" <thi", False, "th", " <"),
        ("a<think>Q", False, "Q", "a<think>"),
        ("a</think>b", True, "</think>", "a"),
        ("a\n</think>\nb", True, "\n</think>\n", "a"),
    ],
)
def test_a_chats_stop_strings_end_only_the_answer(text, is_open, stop, kept):
    assert transcribe([*encode(text), EOS], in_chat(stop), is_open) == (kept, stop)


def test_stop_strings_in_an_answer_work_as_without_thinking():
    rng = random.Random(0)
    for _ in range(150):
        token_ids = [*encode("".join(rng.choices(["<", "t", "\n", "a", " "], k=7))), EOS]
        stops, min_tokens = in_chat(*rng.sample(["\n", "<", "t\n", "a<", " ", "aa"], 2)), rng.randrange(4)
        plain = replace(stops, thinking_markers=None)
        assert transcribe(token_ids, stops, False, min_tokens) == transcribe(token_ids, plain, False, min_tokens)


def test_a_raw_completions_stop_strings_fire_anywhere(server):
    for stop, kept in (("</think>", "a\n\nb"), ("\n\n", "a")):
        body = CompletionBody.model_validate({"prompt": "<think>", "stop": [stop]})
        [request] = server.prompter.completion_requests(body)
        assert request.processing.prompt_thinking_tokens == 0
        assert transcribe([*encode("a\n\nb</think>c"), EOS], request.stops, is_open=True) == (kept, stop)

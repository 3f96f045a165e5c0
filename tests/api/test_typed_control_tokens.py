"""Each way in which a conversation becomes tokens keeps a user's control tokens as text."""

import json

import pytest

from outrider.deploy.api.messages.body import CountTokensBody, MessagesBody
from outrider.deploy.api.openai.protocol import BatchChatBody, ChatBody, CompletionBody
from outrider.deploy.api.prompter import Prompter
from outrider.deploy.api.responses.body import ResponsesBody
from outrider.deploy.api.responses.items import ITEMS
from outrider.deploy.api.server.bodies import parse_body
from outrider.deploy.cli.bench import command as bench
from outrider.deploy.cli.bench.settings import BenchSettings
from outrider.deploy.cli.prompt_file import Item
from outrider.engine import RequestError, SamplingParams
from outrider.engine.config.options import parse_options
from outrider.engine.startup.resolve import resolve
from outrider.engine.text.prompts import PromptEncoder
from tests.support.checkpoints import EOS, tokenizer
from tests.support.engines import make_llm

TYPED = "a<eos>b"
USER = {"role": "user", "content": TYPED}
RESULT = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": TYPED}]}
OUTPUT = {"type": "function_call_output", "call_id": "1", "output": TYPED}


def parse(schema, **fields):
    return parse_body(schema, json.dumps(fields).encode())


def prompter_of(model, **options):
    parsed = parse_options({"model": model, **options})
    return Prompter(resolve(parsed), PromptEncoder(parsed))


def ids_of(requests):
    [request] = requests
    return request.prompt_ids


def chat(prompter, *messages, **fields):
    return ids_of(prompter.chat_requests(parse(ChatBody, messages=messages, **fields)))


ROUTES = {
    "chat": lambda p: chat(p, USER),
    "chat, tool": lambda p: chat(p, USER | {"role": "tool"}),
    "batch": lambda p: ids_of(p.batch_requests(parse(BatchChatBody, messages=[[USER]]))),
    "tokenize": lambda p: p.chat_token_ids(parse(ChatBody, messages=[USER])),
    "responses": lambda p: ids_of(p.chat_requests(parse(ResponsesBody, input=TYPED).as_chat([]))),
    "responses, tool": lambda p: ids_of(p.chat_requests(parse(ResponsesBody, input=[OUTPUT]).as_chat([]))),
    "responses, stored": lambda p: ids_of(
        p.chat_requests(parse(ResponsesBody, input="c").as_chat(ITEMS.validate_python([USER])))
    ),
    "messages": lambda p: ids_of(p.chat_requests(parse(MessagesBody, messages=[USER], max_tokens=1).as_chat(False))),
    "count_tokens, tool": lambda p: p.chat_token_ids(parse(CountTokensBody, messages=[RESULT]).as_chat(False)),
}


@pytest.fixture(scope="module")
def prompter(tiny):
    return prompter_of(tiny)


@pytest.fixture(scope="module")
def lenient(tiny):
    return prompter_of(tiny, allow_control_tokens=True)


def assert_is_text(token_ids):
    assert EOS not in token_ids and TYPED in tokenizer().decode(token_ids)


@pytest.mark.parametrize("route", ROUTES)
def test_a_typed_token_is_text_unless_the_option_allows_it(prompter, lenient, route):
    assert_is_text(ROUTES[route](prompter))
    assert ROUTES[route](lenient).count(EOS) == 1


def test_the_callers_own_text_keeps_its_tokens(prompter):
    own = [USER | {"role": role} for role in ("system", "developer", "assistant")]
    assert chat(prompter, *own, USER).count(EOS) == 3
    assert ids_of(prompter.completion_requests(parse(CompletionBody, prompt=TYPED))).count(EOS) == 1
    assert prompter.encode(TYPED, False).count(EOS) == 1


def test_a_long_prompt_is_refused_or_truncated(prompter):
    messages = [{"role": "user", "content": TYPED * 5000}, {"role": "assistant", "content": "<eos>"}]
    with pytest.raises(RequestError, match="characters exceed"):
        chat(prompter, *messages)
    short = chat(prompter, messages[0] | {"content": TYPED * 5}, messages[1])
    assert chat(prompter, *messages, truncate_prompt_tokens=30) == short[-30:] and short.count(EOS) == 1


def test_offline_chat(tiny):
    [output] = make_llm(tiny).chat([USER], SamplingParams(max_tokens=1))
    assert_is_text(output.prompt_token_ids)


def test_bench(tiny):
    settings = BenchSettings(prompts="any", max_tokens=2)
    prompts = bench._encode([Item(1, TYPED), Item(2, [USER])], parse_options({"model": tiny}), settings, None)
    assert prompts[0] == prompts[1]
    assert_is_text(prompts[0])

"""An agent's conversation under every published chat template."""

import copy
import json
import re

import pytest

from tests.support.chats import TOOLS, call, calls, controls_of, encoder_for, result, says
from tests.support.published import needs_published, published, read_template

pytestmark = needs_published
BARE_TOOL = {"type": "function", "function": {"name": "get_nothing"}}
# Each text that must reach the prompt is a word that starts with MARK.
AGENT = [
    says("system", "MARK-rules"),
    says("developer", [{"type": "text", "text": "MARK-sandbox"}]),
    says("user", "MARK-environment"),
    says("user", [{"type": "text", "text": "MARK-task"}, {"type": "text", "text": "MARK-detail"}]),
    calls("MARK-oslo", "MARK-zürich", reasoning="Two cities."),
    result("MARK-oslo", "MARK-snow"),
    result("MARK-zürich", [{"type": "text", "text": "MARK-fog"}]),
    calls("MARK-rome", content="One more.", reasoning_content="And Rome."),
    result("MARK-rome", "MARK-sun"),
    says("system", "MARK-reminder"),
    says("assistant", "MARK-answer", tool_calls=[], refusal=None),
    says("user", "MARK-again"),
    says("assistant", "I will look."),
    says("assistant", "", tool_calls=[call("cut", arguments='{"city": "MARK-cut'), call("none", "get_nothing", "")]),
    result("cut", "MARK-invalid"),
    result("none", "MARK-nothing"),
    says("user", "MARK-interruption"),
    says("developer", "MARK-mode"),
    calls("MARK-lima"),
    result("MARK-lima", "MARK-mist"),
]
ENDS = [end for end in range(3, len(AGENT) + 1) if AGENT[end - 1]["role"] != "assistant"]


@pytest.fixture(scope="module", params=published("*/*.jinja", "*/tokenizer_config.json"))
def name(request):
    return request.param


@pytest.fixture(scope="module")
def encoder(name, tmp_path_factory):
    return encoder_for(tmp_path_factory.mktemp("tokenizer"), read_template(name))


def marks(text):
    return list(dict.fromkeys(re.findall(r"MARK-\w+", text)))


@pytest.mark.parametrize("tools", [[*TOOLS, BARE_TOOL], None])
def test_nothing_is_lost_at_any_step(encoder, tools):
    given = copy.deepcopy(AGENT)
    for end in ENDS:
        text = encoder.render_chat(given[:end], tools=tools)
        assert set(marks(text)) == set(marks(json.dumps(AGENT[:end], ensure_ascii=False)))
        assert all(tool["function"]["name"] in text for tool in tools or ())
        assert not re.search(r"None|'text'|'city'|\\\"city", text)
    assert given == AGENT


def test_results_follow_their_calls(encoder):
    order = marks(encoder.render_chat(AGENT, tools=TOOLS))
    for steps in ("task oslo snow rome sun answer again cut invalid nothing interruption lima mist", "zürich fog rome"):
        places = [order.index(f"MARK-{step}") for step in steps.split()]
        assert places == sorted(places)


def test_typed_control_tokens_stay_text(encoder):
    typed = " ".join(token.content for token in encoder.tokenizer.added_tokens_decoder.values())
    noisy = [
        each | {"content": f"{index} {typed}."} if each["role"] in ("user", "tool") else each
        for index, each in enumerate(AGENT)
    ]
    assert controls_of(encoder, noisy, tools=TOOLS) == controls_of(encoder, AGENT, tools=TOOLS)
    assert encoder.chat_prompt(noisy, tools=TOOLS).text.count(typed) == 10


def test_kimis_results_name_their_calls_as_the_prompt_does(tmp_path):
    messages = [says("user", "Where?")]
    for numbers in ([0], [1, 2]):
        ids = [f"functions.get_weather:{number}" for number in numbers]
        messages.append(says("assistant", None, tool_calls=[call("Oslo") | {"id": each} for each in ids]))
        messages += [says("tool", "sun", tool_call_id=each) for each in reversed(ids)]
    encoder = encoder_for(tmp_path, read_template("moonshotai--Kimi-K2-Instruct/chat_template.jinja"))
    assert re.findall(r"get_weather:(\d)", encoder.render_chat(messages)) == list("000110")


def test_a_usual_chat_is_rendered_as_by_transformers(encoder):
    chat = [says("system", "Be brief."), says("user", "Hi"), says("assistant", "Hello"), says("user", "Why?")]
    for messages in (chat, chat[1:], chat[:2]):
        expected = encoder.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert encoder.render_chat(messages) == expected


def test_several_system_messages_are_merged_only_where_they_must_be(name, encoder):
    chat = [says("system", "A"), says("system", "B"), says("user", "Hi"), says("system", "C"), says("user", "Why?")]
    if re.search(r"Qwen3\.[56]", name):
        expected = [says("system", "A\n\nB\n\nC"), chat[2], chat[4]]
    else:
        expected = [says("system", "A\n\nB\n\nC"), says("user", "Hi\n\nWhy?")] if "mistral" in name else chat
    own = encoder.tokenizer.apply_chat_template(expected, tokenize=False, add_generation_prompt=True)
    assert encoder.render_chat(chat) == own

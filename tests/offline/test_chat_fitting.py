"""Conversations are fitted to a template's limits, and only to those."""

import pytest

from outrider.engine.requests.errors import RequestError
from tests.support.chats import TOOLS, call, calls, encoder_for, result, says
from tests.support.local_api import run_with_api

CALLS = "{% for c in m.tool_calls %}({{ c.id }} {{ c.function.arguments | tojson }}){% endfor %}"
TURN = "{{ m.role[0] }}:{{ m.tool_call_id }}{{ m.content }}" + CALLS + "|"


def template(refuses="false", shows="true", turn=TURN):
    guard = f"{{% if {refuses} %}}{{{{ raise_exception('refused') }}}}{{% endif %}}"
    return f"{{% for m in messages %}}{guard}{{% if {shows} %}}{turn}{{% endif %}}{{% endfor %}}"


def chat(layout):
    roles = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}
    return [says(roles[letter], str(index)) for index, letter in enumerate(layout)]


LATER = "(m.role == 'system' and not loop.first)"
SYSTEM = "(messages | selectattr('role', 'eq', 'system') | list)"
AFTER_OTHERS = f"({LATER} and loop.previtem.role != 'system')"
ONLY_FIRST = ["s:0\n\n1|u:2|", "s:1|u:0|", "s:0\n\n3|u:1|a:2|u:4|"]
UNCHANGED = ["s:0|s:1|u:2|", "u:0|s:1|", "s:0|u:1|a:2|s:3|u:4|"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (template(), UNCHANGED),
        (template(refuses=LATER), ONLY_FIRST),
        (template(shows=f"not {LATER}"), ONLY_FIRST),
        (template(refuses=f"{SYSTEM} | length > 1"), [ONLY_FIRST[0], UNCHANGED[1], ONLY_FIRST[2]]),
        (template(shows=f"m.role != 'system' or m == {SYSTEM}[-1]"), [ONLY_FIRST[0], UNCHANGED[1], ONLY_FIRST[2]]),
        (template(refuses=AFTER_OTHERS), [UNCHANGED[0], *ONLY_FIRST[1:]]),
        (template(refuses=LATER, turn="{{ m.role[0] }}:{{ m.content[0].text }}|"), ONLY_FIRST),
    ],
    ids=["any", "refuses later", "drops later", "refuses two", "keeps the last", "leading ones", "reads one part"],
)
def test_system_messages(tmp_path, text, expected):
    encoder = encoder_for(tmp_path, text)
    assert [encoder.render_chat(chat(layout)) for layout in ("sdu", "us", "suasu")] == expected


def test_a_limit_that_holds_only_beside_tools(tmp_path):
    encoder = encoder_for(tmp_path, template(shows=f"not (tools and {LATER})"))
    assert [encoder.render_chat(chat("us"), tools=tools) for tools in (None, TOOLS)] == ["u:0|s:1|", "s:1|u:0|"]


def test_results_get_their_calls_names_where_the_template_needs_them(tmp_path):
    turn = "{{ m.name }}{% if m.role == 'tool' %}={{ m.content }}|{% endif %}{{ m.content if m.role != 'tool' }}"
    asking = says("assistant", "", tool_calls=[call("Oslo"), call("Rome", "get_time")])
    messages = [says("user", ""), asking, result("Rome", "noon"), result("Oslo", "snow")]
    needing = encoder_for(tmp_path / "needing", template(refuses="m.role == 'tool' and 'name' not in m", turn=turn))
    assert needing.render_chat(messages, tools=TOOLS) == "get_weather=snow|get_time=noon|"
    assert encoder_for(tmp_path / "other", template(turn=turn)).render_chat(messages, tools=TOOLS) == "=noon|=snow|"


def test_a_result_that_the_template_would_leave_out_is_refused(tmp_path):
    encoder = encoder_for(tmp_path, template(shows="m.role != 'tool'"))
    assert encoder.render_chat(chat("ua")) == "u:0|a:1|"
    with pytest.raises(RequestError, match="leaves out tool messages"):
        encoder.render_chat([says("user", "Where?"), calls("Oslo"), result("Oslo")])


def test_a_template_without_a_system_role_gives_its_own_reason(tmp_path):
    with pytest.raises(RequestError, match="refused the messages: refused"):
        encoder_for(tmp_path, template(refuses="m.role == 'system'")).render_chat(chat("su"))


def test_a_system_message_that_is_shown_only_before_a_last_user_message(tmp_path):
    encoder = encoder_for(tmp_path, template(shows="m.role != 'system' or messages[-1].role == 'user'"))
    assert encoder.render_chat(chat("suau")) == "s:0|u:1|a:2|u:3|"
    assert encoder.render_chat(chat("suaua")) == "u:1|a:2|u:0\n\n3|a:4|"


@pytest.mark.parametrize(
    ("layout", "expected"), [("uuaau", "u:0\n\n1|a:2\n\n3|u:4|"), ("au", "u:|a:0|u:1|"), ("uau", "u:0|a:1|u:2|")]
)
def test_roles_that_must_alternate(tmp_path, layout, expected):
    encoder = encoder_for(tmp_path, template(refuses="(m.role == 'user') != (loop.index0 is even)"))
    assert encoder.render_chat(chat(layout)) == expected


def test_single_calls_get_their_own_results_in_any_order(tmp_path):
    turn = TURN.replace("{{ c.id }} ", "").replace("{{ m.tool_call_id }}", "")
    encoder = encoder_for(tmp_path, template(refuses="m.tool_calls | length > 1", turn=turn))
    text = encoder.render_chat([says("user", "?"), calls("A", "B", content="So"), result("B", "b"), result("A", "a")])
    assert text == 'u:?|a:So({"city": "A"})|t:a|a:({"city": "B"})|t:b|'


@pytest.mark.parametrize("ids", [("call_abcdefghij1", "call_abcdefghij2"), (None, None), ("123456789", "1")])
def test_short_ids_still_pair_calls_and_results(tmp_path, ids):
    turn = "{{ m.content }} {{ m.tool_call_id }} {% for c in m.tool_calls %}{{ c.id }} "
    turn += "{{ c.function.arguments.values() | first }} {% endfor %}"
    refuses = "m.role == 'tool' and m.tool_call_id | length != 9"
    encoder = encoder_for(tmp_path, template(refuses, turn=turn))
    made = says("assistant", None, tool_calls=[call("A") | {"id": each} for each in ids])
    results = [says("tool", "", tool_call_id=each) for each in ids]
    _, first, _, second, _, *answered = encoder.render_chat([says("user", "?"), made, *results]).split()
    assert answered == [first, second] and first != second and (first + second).isalnum()
    assert (first == ids[0]) == (ids[0] == "123456789")


CALLED = '{"name": "get_weather", "arguments": {"city": "A"}}'


@pytest.mark.parametrize(
    ("parser", "expected"),
    [
        ("granite", f"<|tool_call|>[{CALLED}]"),
        ("hermes", f"<tool_call>\n{CALLED}\n</tool_call>"),
        (None, f"[{CALLED}]"),
    ],
)
def test_a_template_that_shows_tools_and_no_calls_gets_them_as_text(tmp_path, parser, expected):
    text = "{% if tools %}{{ tools[0].function.name }}|{% endif %}" + template(turn="{{ m.content }}|")
    encoder, messages = encoder_for(tmp_path, text, tool_call_parser=parser), [says("user", "?"), calls("A")]
    assert encoder.render_chat([*messages, result("A")], tools=TOOLS) == f"get_weather|?|{expected}|sun over A|"


@pytest.mark.parametrize("written", ["c.function.arguments | tojson", "'' + c.function.arguments"])
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        *[(each, '{"a": "é"}') for each in ('{"a":"\\u00e9"}', {"a": "é"}, '{"a": "é', '{"a": "é", "b')],
        *[(each, "{}") for each in ("", None, "[1]", "so", "[" * 5000)],
    ],
    ids=lambda value: repr(value)[:20],
)
def test_arguments_in_every_form(tmp_path, written, given, expected):
    text = template(turn=f"{{{{ m.content }}}}{{% for c in m.tool_calls %}}{{{{ {written} }}}}{{% endfor %}}")
    made = says("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": given}}])
    assert encoder_for(tmp_path, text).render_chat([says("user", ""), made]) == expected


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        ("Hi", "is not an object with a role"),
        (says("user", [{"type": "image_url", "image_url": {"url": "a.png"}}]), "has a part that is not text"),
        (says("assistant", "", tool_calls="f"), "has tool_calls that are not a list"),
        (says("assistant", "", tool_calls=[{"function": {}}]), "has a tool call without a function's name"),
    ],
)
def test_a_bad_message_is_named(tmp_path, message, fault):
    with pytest.raises(RequestError, match=f"message 1 {fault}"):
        encoder_for(tmp_path, template()).chat_prompt([says("user", "Hi"), message])


def test_a_served_chat_is_fitted(tiny):
    async def scenario(api):
        for messages in (chat("sud"), [says("system", "0\n\n2"), says("user", "1")]):
            reply = await api.call("POST", "/v1/chat/completions", messages=messages, max_tokens=1)
            assert reply.status_code == 200
        assert api.submitted[0].prompt_ids == api.submitted[1].prompt_ids

    run_with_api(scenario, tiny, chat_template=template(refuses=LATER), enforce_eager=True)

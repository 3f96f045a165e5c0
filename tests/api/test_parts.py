"""Parts of the HTTP application that need no server."""

import asyncio
from collections import defaultdict

import pytest
from starlette.exceptions import HTTPException

from outrider.deploy.api.errors import NotFound
from outrider.deploy.api.openai.protocol import ChatBody
from outrider.deploy.api.responses.store import ResponseStore, Stored
from outrider.deploy.api.server.keys import Keys
from outrider.deploy.api.server.tenants import Tenant
from outrider.deploy.runtime.status_line import describe
from outrider.engine.config.api_keys import KEY_VARIABLE
from outrider.engine.config.options import parse_options
from outrider.engine.text.prompts import PromptEncoder


async def route(*_):
    pass


def status_of(guarded, *headers):
    try:
        asyncio.run(guarded({"type": "http", "headers": list(headers)}, None, None))
    except HTTPException as error:
        return error.status_code
    return 200


def test_a_key_from_the_environment_guards_unless_an_option_replaces_it(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "clé\n")
    header = (b"authorization", "bearer clé".encode())
    guarded = Keys(parse_options({"model": "m"})).guard(route)
    assert [status_of(guarded, header), status_of(guarded), status_of(guarded, (b"x-api-key", b""))] == [200, 401, 401]
    assert status_of(Keys(parse_options({"model": "m", "api_key": "own"})).guard(route), header) == 401


@pytest.mark.parametrize("limit", [{"max_responses": 2}, {"max_bytes": 20}])
def test_the_store_drops_what_was_used_longest_ago(limit):
    store, stored = ResponseStore(**limit), Stored(b"12345", b"67890")
    for name in "abac":
        store.put(Tenant(), name, stored)
    assert store.get(Tenant(), "c", "id") == store.get(Tenant(), "a", "id") == stored
    store.put(Tenant(), "d", stored)
    assert store.get(Tenant(), "a", "id")
    for name in "bc":
        with pytest.raises(NotFound):
            store.get(Tenant(), name, "id")


def test_the_status_has_rates_since_the_last_line_and_is_silent_when_idle():
    before = defaultdict(list, generation_tokens=[5, 5], spec_decode_num_drafts=[1])
    now = before | {"generation_tokens": [25, 15], "spec_decode_num_drafts": [11], "num_requests_running": [1, 2]}
    now |= {"spec_decode_num_accepted_tokens": [15], "kv_cache_usage_perc": [0.1, 0.5]}
    expected = {"running": 3, "output_tokens_per_s": 3, "kv_cache_usage": 0.5, "acceptance_length": 2.5}
    assert describe(before, now, 10).items() >= expected.items()
    assert describe(before, before, 10) is None


PARTS_ONLY = "{% for part in messages[0].content %}{{ part.text }}|{% endfor %}"


@pytest.mark.parametrize(
    ("template", "asked", "shown"),
    [(PARTS_ONLY, "auto", "a|b|"), ("{{ messages[0].content }}", "auto", "a\nb"), (PARTS_ONLY, "string", "|||")],
)
def test_a_template_gets_content_in_the_form_that_it_reads(tiny, template, asked, shown):
    options = {"model": tiny, "chat_template": template, "chat_template_content_format": asked}
    encoder = PromptEncoder(parse_options(options))
    body = ChatBody(messages=[{"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}])
    assert encoder.render_chat([body.messages[0].for_template(encoder.wants_parts)]) == shown

"""What one API key can learn of another's requests, and which keys stop the start."""

import pytest

from outrider.deploy.api.errors import NotFound
from outrider.deploy.api.responses.store import ResponseStore, Stored
from outrider.deploy.api.server.keys import Keys
from outrider.deploy.api.server.tenants import Tenant
from outrider.engine import StartupError
from outrider.engine.config.api_keys import KEY_VARIABLE
from outrider.engine.config.options import parse_options
from outrider.engine.requests.types import Request, Sampling
from outrider.engine.transfer.protocol import prompt_digest
from tests.api.test_command_line import options_of
from tests.support.engines import random_prompt
from tests.support.local_api import run_with_api

KEYS = {"api_key": ["old", "new", "other"], "api_key_tenants": ["acme", "acme", "rival"]}
ALICE, BOB = Tenant("a" * 64), Tenant("b" * 64)


@pytest.mark.parametrize("background", [False, True])
def test_a_response_is_there_only_for_its_tenant(scripted, background):
    async def scenario(api):
        api.is_paused = background
        made = await api.call("POST", "/v1/responses", "a", input="hi", background=background)
        path = f"/v1/responses/{made.json()['id']}"
        going_on = {"input": "more", "previous_response_id": made.json()["id"]}
        for method, where, body in [
            ("GET", path, {}),
            ("POST", f"{path}/cancel", {}),
            ("POST", "/v1/responses", going_on),
            ("DELETE", path, {}),
        ]:
            assert (await api.call(method, where, "b", **body)).status_code == 404
        assert (await api.call("GET", path, "a")).json()["status"] == ("in_progress" if background else "completed")
        assert (await api.call("DELETE", path, "a")).status_code == 200

    run_with_api(scenario, scripted, api_key=["a", "b"])


def test_cached_prefixes_and_suffix_drafts_reach_only_keys_that_share(tiny):
    async def scenario(api):
        async def gains(key, **fields):
            before = api.metrics()["accepted_tokens"]
            body = {"prompt": random_prompt(40, 0), "seed": 1, "max_tokens": 40, "ignore_eos": True, **fields}
            reply = (await api.call("POST", "/v1/completions", key, **body)).json()
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"], api.metrics()["accepted_tokens"] - before

        cold = await gains("old")
        assert await gains("other") == cold
        assert await gains("other", cache_salt=api.submitted[0].cache_salt) == cold
        cached, accepted = await gains("new")
        assert (cold[0], cached) == (0, 32) and accepted > cold[1] + 15

    run_with_api(scenario, tiny, "suffix", enable_prompt_tokens_details=True, **KEYS)


@pytest.mark.parametrize("keys", [{}, {"api_key": "a"}, {"api_key": ["a", "b"], "api_key_tenants": ["x", "x"]}])
def test_a_single_tenant_keeps_its_salt(scripted, keys):
    async def scenario(api):
        await api.call("POST", "/v1/completions", "a", prompt=">", cache_salt="mine")
        assert [each.cache_salt for each in api.submitted] == ["mine"]

    run_with_api(scenario, scripted, **keys)


def test_servers_agree_on_whose_lease_it_is_in_any_order_of_keys():
    def digest(keys, key):
        tenant, *_ = Keys(parse_options({"model": "m", "api_key": keys}))._find({"x-api-key": key})
        [request] = tenant.claim([Request("0" * 32, [1, 2], 9, Sampling(0))])
        return prompt_digest(request.prompt_ids, request.cache_salt)

    assert digest(["a", "b"], "a") == digest(["c", "b", "a"], "a") != digest(["a", "b"], "b")


def test_a_hang_report_shows_a_tenant_only_its_own():
    first = Request("0" * 32, [1], 9, Sampling(0))
    own, child = ALICE.claim([first, Request(f"{first.request_id}-1", [1], 9, Sampling(1), follows=first.request_id)])
    [theirs] = BOB.claim([Request("1" * 32, [1], 9, Sampling(0))])
    assert child.follows == own.request_id
    ids = [own.request_id, f"{child.request_id}~2"]
    report = {
        "summary": "rank 0 raised (KeyError: 'a secret')",
        "request_ids": [*ids, theirs.request_id],
        "processes": [{"error": "KeyError: 'a secret'\nTraceback: a secret"}, {"error": None}],
    }
    processes = [{"error": "KeyError"}, {"error": None}]
    assert ALICE.view_of(report) == {"summary": "rank 0 raised (KeyError)", "request_ids": ids, "processes": processes}
    assert Tenant().view_of(report) == report


@pytest.mark.parametrize("limit", [{"max_responses": 10}, {"max_bytes": 100}])
def test_a_flood_leaves_another_tenant_its_share_of_the_store(limit):
    store, stored = ResponseStore(**limit), Stored(b"12345", b"67890")
    for tenant, count in ((ALICE, 10), (BOB, 100)):
        for number in range(count):
            store.put(tenant, str(number), stored)
    assert all(store.get(ALICE, str(number), "id") for number in range(6, 10))
    assert all(store.get(BOB, str(number), "id") for number in range(96, 100))
    with pytest.raises(NotFound):
        store.get(ALICE, "0", "id")


def test_huge_responses_displace_only_each_other():
    store, huge = ResponseStore(), Stored(b"", bytes(30 * 2**20))
    store.put(ALICE, "usual", Stored(b"1", b"2"))
    for number in range(20):
        store.put(ALICE, str(number), huge)
    assert store.get(ALICE, "usual", "id") and store.get(ALICE, "19", "id")
    with pytest.raises(NotFound):
        store.get(ALICE, "11", "id")


PLACEHOLDERS = ["${API_KEY}", "${KEY:-}", "sk-${KEY}", "$API_KEY", "$KEY", "$api_key", "$(KEY)", "{{ .Values.key }}"]


@pytest.mark.parametrize("value", [None, [], "", " \n", ["a", None], ["a", ""], *PLACEHOLDERS])
def test_a_key_that_is_missing_stops_the_start(monkeypatch, value):
    with pytest.raises(StartupError, match="api_key"):
        parse_options({"model": "m", "api_key": value})
    if isinstance(value, str):
        monkeypatch.setenv(KEY_VARIABLE, value)
        with pytest.raises(StartupError, match=f"{KEY_VARIABLE} is (empty|a variable)"):
            Keys(parse_options({"model": "m"}))


@pytest.mark.parametrize("key", ["pa$$word", "$ecret123", "a{b}", "#abc"])
def test_a_key_may_hold_such_characters(key):
    assert Keys(parse_options({"model": "m", "api_key": key}))._find({"x-api-key": key}) == (Tenant(), False, True)


@pytest.mark.parametrize(("named", "expected"), [({}, [False, False]), ({"admin_api_key": "b"}, [False, True])])
def test_of_several_keys_only_a_named_one_may_scale(named, expected):
    elastic = {"enable_expert_parallel": True, "enable_eplb": True, "enable_elastic_ep": True, "data_parallel_size": 2}
    keys = Keys(parse_options({"model": "m", "api_key": ["a", "b"], **elastic, **named}))
    assert [keys._find({"x-api-key": key})[2] for key in "ab"] == expected


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("api_key:", "is empty"),
        ("api-key: #secret", "is empty"),
        ("api_key: ~", "is empty"),
        ("api_key: secret\napi_key:", "twice"),
        ("api_key: secret\napi_key: other", "twice"),
        ("api_key: ${KEY}", "nothing expanded"),
        ("api_key: [secret, b]\napi_key_tenants: [x]", "one name for each"),
        ("api_key: [secret, secret]\napi_key_tenants: [x, y]", "two names"),
    ],
)
def test_keys_in_a_config_file(tmp_path, lines, message):
    (path := tmp_path / "vllm.yaml").write_text(f"model: m\n{lines}\n")
    with pytest.raises(StartupError, match=message) as raised:
        options_of(f"--config {path}")
    assert "secret" not in str(raised.value)

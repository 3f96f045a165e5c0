"""What stands before every route: CORS, the counters and the log of refusals. Also the model cards."""

import asyncio
import json
import logging

import anthropic
import httpx
import openai
import pytest
from starlette.responses import Response
from starlette.routing import Route

from outrider.deploy.api.metrics import collect_ingress_metrics
from outrider.deploy.api.server import refusals
from outrider.deploy.api.server.middleware import make_application
from outrider.deploy.runtime.starting import StartingApi
from outrider.engine.config.options import parse_options
from outrider.engine.metrics import render
from tests.support.engines import read_metrics
from tests.support.local_api import run_with_api

ORIGIN, KEY, SECRET = "https://app.example", "open-sesame", "swordfish"
PREFLIGHT = {"Origin": ORIGIN, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}


@pytest.fixture
def logged():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    handler.addFilter(lambda record: record.getMessage().startswith("Request refused: "))
    refusals.logger.addHandler(handler)
    yield lines
    refusals.logger.removeHandler(handler)


def fields_of(line):
    return json.loads(line.partition(": ")[2])


def counts():
    return read_metrics(render(collect_ingress_metrics()))


def ask(application, method, path, **options):
    async def call():
        transport = httpx.ASGITransport(application, raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return await client.request(method, path, **options)

    return asyncio.run(call())


def starting(**options):
    return StartingApi(parse_options({"model": "m", "api_key": KEY, **options}))


def test_no_origin_is_allowed_by_default():
    for method in ("OPTIONS", "POST"):
        reply = ask(starting(), method, "/v1/completions", headers=PREFLIGHT)
        assert not [name for name in reply.headers if name.startswith("access-control")]


@pytest.mark.parametrize("listed", [ORIGIN, "https://App.example/", "*"])
def test_a_preflight_needs_no_key_and_a_page_can_read_an_error(listed):
    application = starting(allowed_origins=[listed], allowed_methods=["post"], allow_credentials=True)
    preflight = ask(application, "OPTIONS", "/v1/completions", headers=PREFLIGHT)
    assert preflight.status_code == 200 and preflight.headers["access-control-allow-headers"] == "x-api-key"
    refused = ask(application, "POST", "/v1/completions", headers={"Origin": ORIGIN})
    assert refused.status_code == 401 and "Retry-After" in refused.headers["access-control-expose-headers"]
    for reply in (preflight, refused):
        assert reply.headers["access-control-allow-origin"] == ORIGIN
        assert reply.headers["access-control-allow-credentials"] == "true"


@pytest.mark.parametrize(
    "options", [{"allowed_origins": [f"{ORIGIN}.org"]}, {"allowed_methods": ["GET"]}, {"allowed_headers": ["x-other"]}]
)
def test_a_preflight_for_what_is_not_listed_is_refused_and_logged(options, logged):
    application = starting(**{"allowed_origins": [ORIGIN], **options})
    assert ask(application, "OPTIONS", "/v1/completions", headers=PREFLIGHT).status_code == 400
    assert [fields_of(line)["origin"] for line in logged] == [ORIGIN]


def test_a_crash_counts_as_a_500_and_probes_do_not_count(logged):
    routes = [Route("/crash", lambda _: 1 / 0), Route("/health", lambda _: Response(status_code=503))]
    application, before = make_application(routes, parse_options({"model": "m"})), counts()
    assert [ask(application, "GET", path).status_code for path in ("/crash", "/health")] == [500, 503]
    rise = counts() - before
    counted = {name for name in rise if "requests" in name}
    assert counted == {"http_requests//crash/GET/5xx", "refused_requests/500//crash"}
    assert len(logged) == 1


def test_a_flood_of_one_status_is_bounded_and_hides_no_other(logged):
    now_s = 0.0
    log, scope = refusals.RefusalLog(lambda: now_s), {"headers": [], "method": "GET", "path": "/"}
    for status in [401] * 1000 + [400]:
        log.add(scope, status)
    assert [fields_of(line)["status"] for line in logged] == [401] * refusals.BURST_LINES + [400]
    now_s = 1.5
    logged.clear()
    for _ in range(10):
        log.add(scope, 401)
    assert [fields_of(line)["not_logged"] for line in logged] == [1000 - refusals.BURST_LINES]


def test_refusals_are_counted_and_logged_without_keys_or_prompts(scripted, logged):
    chat = {"messages": [{"role": "user", "content": SECRET}]}
    schema = {"json": {"$ref": f"#/{SECRET}"}}
    bad_bodies = [
        ("/v1/chat/completions", chat),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": SECRET}]}]}),
        ("/v1/completions", {"prompt": SECRET * 100}),
        ("/v1/completions", {"prompt": "a", "bad_words": [SECRET * 30]}),
        ("/v1/completions", {"prompt": "a", "structured_outputs": schema}),
        ("/v1/completions", {"prompt": "a", "structured_outputs": {"regex": f"({SECRET}"}}),
        ("/v1/messages", {**chat, "max_tokens": 1}),
    ]

    async def scenario(api):
        before = counts()
        replies = [await api.call("POST", path, KEY, **body) for path, body in bad_bodies]
        assert {each.status_code for each in replies} == {400} and SECRET in replies[0].text
        await api.call("POST", f"/v1/completions?key={KEY}", f"{KEY}x", prompt=SECRET)
        await api.call("GET", "/a%0AINFO%20forged%1B[31m" + "a" * 5000)
        await api.call("BREW", "/v1/completions")
        await api.call("GET", "/v1/models/unheard/of", KEY)
        await api.call("POST", "/v1/completions", KEY, prompt=">", n=2, max_tokens=3, frobnicate=1)
        rise = counts() - before
        assert {name: count for name, count in rise.items() if name.startswith("refused")} == {
            "refused_requests/400//v1/chat/completions": 2,
            "refused_requests/400//v1/completions": 4,
            "refused_requests/400//v1/messages": 1,
            "refused_requests/401//v1/completions": 1,
            "refused_requests/404/none": 1,
            "refused_requests/405//v1/completions": 1,
            "refused_requests/404//v1/models/{name}": 1,
        }
        assert rise["http_requests//v1/completions/POST/2xx"] == rise["http_requests//v1/completions/other/4xx"] == 1
        assert rise["unknown_request_fields"] == 1 and rise["request_params_n_sum"] == 2
        assert [rise[f"request_max_num_generation_tokens_{part}"] for part in ("count", "sum")] == [1, 3]

    run_with_api(scenario, scripted, api_key=KEY, chat_template="{{ raise_exception(messages[0].content) }}")
    assert [fields_of(line)["status"] for line in logged] == [400] * 7 + [401, 404, 405, 404]
    assert all(line.isprintable() and len(line) < 1000 and SECRET not in line and KEY not in line for line in logged)
    assert fields_of(logged[0])["reason"] == "the chat template refused the messages ..."
    assert "too long" in fields_of(logged[2])["reason"] and "API key" in fields_of(logged[7])["reason"]


def test_model_cards_pass_both_sdks(scripted):
    names = ["team/a b", "/models/local", "plain"]

    async def scenario(api):
        page = (await api.call("GET", "/v1/models", KEY)).json()
        for card_type in (openai.types.Model, anthropic.types.ModelInfo):
            assert [card_type.model_validate(each).id for each in page["data"]] == names and not page["has_more"]
        for name, card in zip(names, page["data"], strict=True):
            for spelled in (name, name.replace("/", "%2F")):
                assert (await api.call("GET", f"/v1/models/{spelled}", KEY)).json() == card
        assert (await api.call("GET", "/v1/models/", KEY)).json() == page
        missing = await api.call("GET", "/v1/models/team", KEY)
        assert missing.status_code == 404 and missing.json()["error"]["param"] == "model"
        assert (await api.call("GET", "/v1/models/plain")).status_code == 401

    run_with_api(scenario, scripted, api_key=KEY, served_model_name=names)

"""On a real server with two keys: what one client or one lost process may cost the others."""

import json
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from outrider.engine import SamplingParams
from tests.support.drills import batch_of, body_of, complete, drilled_options, inject, open_streams, reports_of
from tests.support.engines import random_prompt, tiny_options
from tests.support.servers import serve_run, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
CONTEXT, TIMEOUT_S = 8192, 30
ENDLESS = {"prompt": [5], "max_tokens": CONTEXT - 1, "ignore_eos": True, "stream": True}
OTHER = {"Authorization": "Bearer other"}
INGRESS, MODEL = "ServeReplica:outrider:Ingress", "ServeReplica:outrider:Model"


def answers(server):
    with suppress(httpx.TransportError):
        return server.http.get("/health", timeout=5).status_code == 200


@pytest.fixture(scope="module")
def running(tiny, tiny_draft, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    options = tiny_options(tiny_draft, **drilled_options(folder, TIMEOUT_S, max_restarts=4), api_key=["own", "other"])
    options |= {"hf_overrides": {"max_position_embeddings": CONTEXT}, "max_model_len": CONTEXT}
    with serve_run(tiny, options | {"enable_prompt_tokens_details": True}, folder) as server:
        server.http.headers["Authorization"] = "Bearer own"
        yield server


@pytest.fixture
def server(running):
    wait_until(lambda: answers(running), 240, "the server to be back")
    return running


@contextmanager
def following(server):
    """A stream without an end, and the list of its events so far."""
    events, is_done = [], threading.Event()

    def read():
        with server.http.stream("POST", "/v1/completions", json=ENDLESS) as response:
            for line in response.iter_lines():
                events.extend([json.loads(line[6:])] if line.startswith("data: {") else [])
                if is_done.is_set():
                    return

    with ThreadPoolExecutor(1) as pool:
        pool.submit(read)
        try:
            yield events
        finally:
            is_done.set()


def wait_for_tokens(events, count):
    wanted = len(events) + count
    wait_until(lambda: len(events) >= wanted or (events and "error" in events[-1]), 120, "more tokens")
    assert "error" not in events[-1]


def test_another_key_finds_no_response_and_no_cached_prefix(server):
    path = (
        "/v1/responses/" + server.http.post("/v1/responses", json={"input": "a", "max_output_tokens": 2}).json()["id"]
    )
    body = {"prompt": random_prompt(40, 7), "max_tokens": 1}
    replies = [server.http.post("/v1/completions", json=body, headers=each) for each in ({}, OTHER, {})]
    cached = [each.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for each in replies]
    assert (cached, server.http.get(path, headers=OTHER).status_code) == ([0, 0, 32], 404)
    assert server.http.get(path).status_code == 200


def test_a_few_requests_cannot_queue_any_number_of_sequences(server):
    body, statuses = {**ENDLESS, "prompt": [[5]] * 8, "n": 128}, []
    with ExitStack() as stack:
        for _ in range(5):
            statuses.append(stack.enter_context(server.http.stream("POST", "/v1/completions", json=body)).status_code)
    assert statuses == [200, 200, 200, 429, 429]
    wait_until(lambda: not server.metrics()["kv_cache_usage_perc"], 60, "the blocks to be free")


def test_32_clients_with_one_new_schema_start_one_compiler(server):
    fields = {f"field {number}": {"type": "integer"} for number in range(1000)}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    body, compilers = {"prompt": [5], "max_tokens": 2, "structured_outputs": {"json": schema}}, set()
    ingress = server.process_named(INGRESS)
    with ThreadPoolExecutor(32) as pool:
        replies = [pool.submit(server.http.post, "/v1/completions", json=body) for _ in range(32)]
        while not all(each.done() for each in replies):
            for child in ingress.children():
                with suppress(psutil.Error):
                    compilers.update(
                        ([child.pid] if "grammar_trial" in child.cmdline()[-1] else []) if child.cmdline() else []
                    )
    assert {each.result().status_code for each in replies} == {200} and len(compilers) <= 1


def test_an_ingress_that_was_given_up_resumes_its_streams(server):
    batch = batch_of(12, 200)
    expected, aborted = complete(server, *batch), server.metrics()["request_success/abort"]
    with open_streams(server, *batch) as streams, following(server) as events:
        wait_for_tokens(events, 1)
        (ingress := server.process_named(INGRESS)).suspend()
        threading.Event().wait(7)
        ingress.resume()
        wait_until(lambda: server.metrics()["request_success/abort"] > aborted, 20, "the engine to give it up")
        wait_for_tokens(events, 250)
    assert [stream.token_ids for stream in streams] == expected


def test_a_dead_ingress_requests_free_the_pool(server):
    with ExitStack() as stack:
        for _ in range(80):
            stack.enter_context(server.connection_with(ENDLESS))
        wait_until(lambda: server.metrics()["num_requests_waiting"] == 80 - 16, 60, "the requests to queue")
        server.process_named(INGRESS).kill()
        wait_until(lambda: answers(server), 240, "a new ingress")
        wait_until(lambda: not server.metrics()["kv_cache_usage_perc"], 20, "the blocks to be free")
    assert server.http.post("/v1/completions", json=body_of([5], SamplingParams())).status_code == 200


def test_streams_go_on_while_the_draft_actor_is_frozen(server):
    earlier = len(reports_of(server))
    with following(server) as events:
        wait_for_tokens(events, 1)
        (draft := server.actor("Draft0")).suspend()
        wait_for_tokens(events, 100)
        assert len(reports_of(server)) == earlier
        draft.resume()


def test_unrelated_crashes_blame_no_request_and_show_it_to_no_other_key(server):
    with following(server) as events:
        for count in range(len(reports_of(server)), len(reports_of(server)) + 3):
            wait_for_tokens(events, 10)
            inject(server, kind="raise", rank=0)
            wait_until(
                lambda count=count: reports_of(server)[count:] and reports_of(server)[count]["recovery"], 240, "it"
            )
        wait_for_tokens(events, 10)
    assert [f"cmpl-{each}" for each in reports_of(server)[-1]["request_ids"]] == [events[0]["id"]]
    assert server.http.get("/debug/hangs", headers=OTHER).json()["reports"][-1]["request_ids"] == []


def test_lost_watchdogs_cost_no_restart(server):
    replica = server.process_named(MODEL)
    for _ in range(5):
        count = len(reports_of(server))
        wait_until(lambda: server.has_actor("Watchdog"), 60, "a watchdog")
        server.metrics()
        server.actor("Watchdog").kill()
        wait_until(lambda count=count: len(reports_of(server)) > count, 60, "a report")
    assert complete(server, *batch_of(1, 2)) and server.process_named(MODEL) == replica


def folders_of(process):
    paths = (Path(each.laddr) for each in process.net_connections("unix") if each.laddr)
    return {path.parent for path in paths if path.parent.parent == Path(tempfile.gettempdir())}


def test_killed_replicas_leave_no_folder(server):
    [of_model], [of_ingress] = folders_of(server.actor("Scheduler0")), folders_of(server.process_named(INGRESS))
    for name in (MODEL, INGRESS):
        server.process_named(name).kill()
    wait_until(lambda: answers(server), 240, "new replicas")
    wait_until(lambda: not (of_model.exists() or of_ingress.exists()), 20, "their folders to go")

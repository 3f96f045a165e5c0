"""`serve run` with a YAML file: the roles in actors give what they give in one process."""

import operator
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from outrider.engine import SamplingParams
from tests.support.drills import LONG_CONTEXT, batch_of, body_of, complete, drill, drilled_options
from tests.support.engines import (
    GRAMMARS,
    generate_counted,
    make_llm,
    mixed_batch,
    option_batch,
    speculation_with,
    tokens_of,
)
from tests.support.servers import OUTRIDER, ROOT, free_port, running, serve_run, wait_until

SLOW = pytest.mark.slow


# Each server costs minutes. Two others run in CI: one with a draft model, and one with MTP on two groups.
@pytest.fixture(scope="module", params=[pytest.param(each, marks=SLOW) for each in ("mtp", "close", "ngram", None)])
def draft(request, tiny_draft):
    return tiny_draft if request.param == "close" else request.param


@pytest.fixture(scope="module")
def target(request, draft, tiny):
    return request.getfixturevalue("trained")[0] if draft == "mtp" else tiny


@pytest.fixture(scope="module")
def server(target, draft, tmp_path_factory):
    args = {"dtype": "float32", "async_scheduling": True, "max_num_seqs": 16}
    if draft:
        args["speculative_config"] = speculation_with(draft)
    with serve_run(target, args | drilled_options(folder := tmp_path_factory.mktemp("server"), 30), folder) as started:
        yield started


def test_actors_give_the_tokens_and_acceptance_of_one_process(server, target, draft):
    def post(prompt, params):
        return server.http.post("/v1/completions", json=body_of(prompt, params)).json()["choices"][0]["token_ids"]

    before, batch = server.metrics(), list(map(operator.add, mixed_batch(), option_batch(GRAMMARS[:1])))
    with ThreadPoolExecutor(16) as pool:
        served = list(pool.map(post, *batch))
    assert served == tokens_of(make_llm(target).generate(*batch))
    _, counts = generate_counted(make_llm(target, draft), *batch)
    assert (server.metrics() - before)["accepted_tokens"] == counts["accepted_tokens"]
    assert (counts["accepted_tokens"] > 0) == bool(draft)


def test_a_disconnect_frees_the_blocks_and_leaves_no_drafts_behind(server):
    def counted_reply():
        before = server.metrics()
        params = SamplingParams(seed=3, max_tokens=30, ignore_eos=True)
        [choice] = server.http.post("/v1/completions", json=body_of([9], params)).json()["choices"]
        risen = server.metrics() - before
        return choice["token_ids"], risen["draft_tokens"], risen["accepted_tokens"]

    expected, endless = counted_reply(), SamplingParams(max_tokens=500, ignore_eos=True)
    with server.http.stream("POST", "/v1/completions", json={**body_of([5], endless), "stream": True}) as response:
        next(response.iter_lines())
    wait_until(lambda: server.metrics()["request_success/abort"] == 1, 30, "the abort")
    wait_until(lambda: server.metrics()["kv_cache_usage_perc"] == 0, 30, "the blocks to be free")
    assert counted_reply() == expected


def test_serves_proxy_echoes_a_requests_id_once(server):
    reply = server.http.post("/v1/completions", json={"prompt": [5], "max_tokens": 1}, headers={"X-Request-Id": "a-7"})
    assert reply.headers.get_list("X-Request-Id") == ["a-7"]
    wait_until(lambda: '"request_id": "a-7"' in server.log.read_text(), 30, "the log line")


def test_streams_outlive_a_killed_actor(server, target, draft):
    actor, name = ("Rank0", "rank 0") if draft in (None, "mtp") else ("Draft0", "the draft actor")
    batch, doomed = batch_of(3, 400), server.actor(actor)

    def fire():
        doomed.kill()
        if actor == "Draft0":
            wait_until(lambda: server.has_actor(actor) and server.actor(actor) != doomed, 30, "a new draft actor")
            (successor := server.actor(actor)).suspend()
            before = server.metrics()
            assert len(complete(server, *batch_of(1, 20))[0]) == 20
            assert (server.metrics() - before)["draft_tokens"] == 0
            successor.resume()

    report, *_ = drill(server, batch, tokens_of(make_llm(target, **LONG_CONTEXT).generate(*batch)), fire)
    assert report["summary"].startswith(f"{name} died") and report["recovery"]["replaced"] == [name]
    before = server.metrics()
    complete(server, *batch_of(3, 60))
    assert ((server.metrics() - before)["draft_tokens"] > 0) == bool(draft)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-modle-len 5", "Did you mean max_model_len?"),
        ("-dcp 2", "decode_context_parallel_size: not supported yet"),
        ("--port 70000", "option port: Input should be less than"),
        ("--gpu-memory-utilization 1e-9", "too little memory"),
    ],
)
@pytest.mark.slow_on_cpu(when=lambda flags, **_: "memory" in flags)
def test_a_failed_start_ends_with_one_message(tiny, flags, message):
    command = [*OUTRIDER, "serve", tiny, "--port", str(free_port()), *flags.split()]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=240)
    assert done.returncode == 1
    assert done.stdout.count(message) == 1, done.stdout
    assert "Traceback" not in done.stdout


@SLOW
@pytest.mark.timeout(900)
def test_make_serve_streams_a_chat(tmp_path):
    with running(["make", "serve"], 8000, tmp_path, timeout_s=800, cwd=ROOT) as server:
        chunks = server.openai.chat.completions.create(
            model="HuggingFaceTB/SmolLM2-360M-Instruct",
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
            stream=True,
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content for chunk in chunks)
        # Whether the draft model pays depends on the machine. Looking up an answer that was given before always does.
        counting = {"prompt": "Days of the week: Monday,", "temperature": 0, "max_tokens": 32, "ignore_eos": True}
        first, second = (server.http.post("/v1/completions", json=counting).json()["choices"] for _ in range(2))
        assert first[0]["text"] == second[0]["text"] and server.metrics()["accepted_tokens"] > 0

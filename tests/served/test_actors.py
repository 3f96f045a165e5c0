"""`serve run` with a YAML file: the roles in actors give what they give in one process."""

import json
import operator
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from outrider.engine import SamplingParams
from tests.support.engines import (
    GRAMMARS,
    generate_counted,
    make_llm,
    mixed_batch,
    option_batch,
    speculation_with,
    tokens_of,
)
from tests.support.servers import OUTRIDER, free_port, running, wait_until

ROOT = Path(__file__).parents[2]
SLOW = pytest.mark.slow


# Each server costs minutes. The one that the other files share has a draft model.
@pytest.fixture(scope="module", params=["mtp", *(pytest.param(each, marks=SLOW) for each in ("close", "ngram", None))])
def draft(request, tiny_draft):
    return tiny_draft if request.param == "close" else request.param


@pytest.fixture(scope="module")
def target(request, draft, tiny):
    return request.getfixturevalue("trained")[0] if draft == "mtp" else tiny


@pytest.fixture(scope="module")
def server(target, draft, tmp_path_factory):
    args = {"model": target, "dtype": "float32", "async_scheduling": True, "max_num_seqs": 16}
    args |= {"hf_overrides": {"max_position_embeddings": 2048}}
    if draft:
        args["speculative_config"] = speculation_with(draft)
    port, folder = free_port(), tmp_path_factory.mktemp("server")
    application = {"name": "outrider", "import_path": "outrider.deploy.app:build", "args": args}
    config = {"http_options": {"host": "127.0.0.1", "port": port}, "applications": [application]}
    (folder / "serve.yaml").write_text(json.dumps(config))
    command = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()", "run", folder / "serve.yaml"]
    with running(command, port, folder, cwd=ROOT) as started:
        yield started


def body_of(prompt, params):
    return {"prompt": prompt, "return_token_ids": True, **params.model_dump()}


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

    expected, endless = counted_reply(), SamplingParams(max_tokens=2000, ignore_eos=True)
    with server.http.stream("POST", "/v1/completions", json={**body_of([5], endless), "stream": True}) as response:
        next(response.iter_lines())
    wait_until(lambda: server.metrics()["request_success/abort"] == 1, 30, "the abort")
    wait_until(lambda: server.metrics()["kv_cache_usage_perc"] == 0, 30, "the blocks to be free")
    assert counted_reply() == expected


def test_a_stream_outlives_a_killed_actor(server, target, draft):
    victim = {None: "Target", "mtp": "Target", "ngram": "Scheduler"}.get(draft, "Draft")
    params = SamplingParams(seed=7, max_tokens=700, ignore_eos=True)
    reference = make_llm(target, hf_overrides={"max_position_embeddings": 2048}, max_model_len=2048)
    [expected] = reference.generate([9], params)[0].outputs
    doomed, choices = server.actor(victim), []
    with server.http.stream("POST", "/v1/completions", json={**body_of([9], params), "stream": True}) as response:
        for line in filter(lambda line: line.startswith("data: {"), response.iter_lines()):
            choices += json.loads(line.removeprefix("data: "))["choices"]
            if len(choices) == 3:
                doomed.kill()
                wait_until(lambda: not server.is_healthy(), 30, "/health to fail")
    assert [token for choice in choices for token in choice["token_ids"]] == expected.token_ids
    assert "".join(choice["text"] for choice in choices) == expected.text
    assert 0 < server.metrics()["generation_tokens"] < 700
    assert f"the {victim.lower()} actor failed" in server.log.read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-modle-len 5", "Did you mean max_model_len?"),
        ("-tp 2", "tensor_parallel_size: not supported yet"),
        ("--port 70000", "Choose another --host or --port"),
        ("--gpu-memory-utilization 1e-9", "too little memory"),
    ],
)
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
        assert server.metrics()["accepted_tokens"] > 0

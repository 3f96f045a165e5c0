"""Prefill and decode apart, in real processes: as one application, and as two servers behind a proxy."""

import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from outrider.engine import SamplingParams
from tests.support.drills import LONG_CONTEXT, batch_of, body_of, complete, drill, drilled_options
from tests.support.engines import generate_counted, make_llm, random_prompt, tiny_options, tokens_of
from tests.support.servers import OUTRIDER, ROOT, free_port, running, serve_run, wait_until
from tests.support.threaded import layout

SLOW = pytest.mark.slow
LEASE_S = 3


def assert_equal_to_one_engine(server, llm, prompts, params, computed_each):
    before = {side: server.metrics(side) for side in ("prefill", "decode")}
    results, alone = generate_counted(llm, prompts, params)
    assert complete(server, prompts, params) == tokens_of(results)
    wait_until(lambda: server.metrics()["kv_cache_usage_perc"] == 0, 30, "both pools to be free")
    prefill, decode = (server.metrics(side) - values for side, values in before.items())
    assert decode["accepted_tokens"] == alone["accepted_tokens"] > 0
    assert decode["prefill_tokens"] == computed_each * len(prompts)
    assert prefill["kv_leases"] == decode["nixl_xfer_time_seconds_count"] == len(prompts)
    return prefill, decode


def assert_monitoring_finds_its_series(server):
    assert server.http.post("/v1/completions").status_code == 400
    text = server.http.get("/metrics").text
    served = {sample.name for family in text_string_to_metric_families(text) for sample in family.samples}
    files = "".join(path.read_text() for path in (ROOT / "manifests" / "monitoring").iterdir())
    # Only a server with online training has the trainer's series, and its own test looks for them.
    used = set(re.findall(r"(?:vllm:|outrider:(?!trainer_|head_version)|http_requests)\w+", files))
    # On a CPU that one is declared, and has no sample.
    assert used - served <= {"outrider:device_memory_bytes"} and "# TYPE outrider:device_memory_bytes " in text
    assert len(used) > 25


@pytest.mark.timeout(600)
def test_the_whole_shape(trained, tmp_path):
    options = tiny_options("mtp", **layout(dp=2, ep=True), **drilled_options(tmp_path, 30))
    one_rank = make_llm(trained[0], "mtp", **LONG_CONTEXT)
    with serve_run(trained[0], options, tmp_path, "disaggregated") as server:
        lengths = [15, 16, 17, 31, 32, 33, 150, 300]
        batch = [random_prompt(length, length) for length in lengths], batch_of(8, 20)[1]
        _, decode = assert_equal_to_one_engine(server, one_rank, *batch, computed_each=2)
        counters = (
            "draft_steps",
            "generation_tokens",
            "kv_tokens_received",
            "rank_accepted_tokens/0",
            "rank_accepted_tokens/1",
        )
        assert all(decode[name] > 0 for name in counters)

        assert_monitoring_finds_its_series(server)

        batch = batch_of(6, 60)
        # A reader has no port of its own, and so fewer listening sockets.
        readers_first = sorted(
            server.actors("Transfer1"), key=lambda each: sum(c.status == "LISTEN" for c in each.net_connections())
        )
        report, *_ = drill(server, batch, tokens_of(one_rank.generate(*batch)), readers_first[0].kill)
        assert (report["summary"], report["deployment"]) == ("the KV-transfer actor of group 1 died", "decode")
        batch = [random_prompt(40, seed) for seed in (50, 51)], batch_of(2, 20)[1]
        assert_equal_to_one_engine(server, one_rank, *batch, computed_each=2)

        prompts = [random_prompt(20, 60), [7], random_prompt(33, 61)]
        params = SamplingParams(seed=1, n=2, max_tokens=6)
        choices = server.http.post("/v1/completions", json=body_of(prompts, params)).json()["choices"]
        alone = [output.token_ids for result in one_rank.generate(prompts, params) for output in result.outputs]
        assert [choice["token_ids"] for choice in choices] == alone


@SLOW
@pytest.mark.timeout(900)
@pytest.mark.parametrize("connector", ["NixlConnector", "UcxConnector"])
def test_real_smollm2_from_the_shipped_config(connector, tmp_path):
    [application] = yaml.safe_load((ROOT / "deploy" / "disaggregated.yaml").read_text())["applications"]
    options = application["args"] | {"kv_transfer_config": {"kv_connector": connector}, "dtype": "float32"}
    options["speculative_config"] = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "num_speculative_tokens": 3}
    options["speculative_config"]["enable_adaptive_verification"] = False
    llm = make_llm(options["model"], options["speculative_config"]["model"], max_model_len=4096)
    texts = ["The capital of France is", "A river begins high in the hills. " * 12 + "It then"]
    prompts = [
        result.prompt_token_ids for result in make_llm(options["model"]).generate(texts, SamplingParams(max_tokens=1))
    ]
    params = [SamplingParams(temperature=0, max_tokens=24), SamplingParams(seed=1, max_tokens=24)]
    with serve_run(options["model"], options, tmp_path, "disaggregated") as server:
        assert_equal_to_one_engine(server, llm, prompts, params, computed_each=1)


class Proxy:
    """Does what vLLM's example proxy does."""

    def __init__(self, prefill, decode):
        self.prefill, self.decode = prefill, decode

    def lease(self, body):
        blanks = dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))
        params = {"do_remote_decode": True, "do_remote_prefill": False, **blanks}
        reply = self.prefill.http.post("/v1/completions", json=body | {"max_tokens": 1, "kv_transfer_params": params})
        return reply.raise_for_status().json()["kv_transfer_params"]

    def finish(self, body, params):
        return self.decode.http.post("/v1/completions", json=body | {"kv_transfer_params": params})


@pytest.fixture(scope="module", params=["NixlConnector", "UcxConnector"])
def proxy(request, trained, tmp_path_factory):
    config = {"kv_connector": request.param, "kv_role": "kv_both"}
    config["kv_connector_extra_config"] = {"kv_lease_duration": LEASE_S}
    flags = f"{trained[0]} --speculative-config.method mtp --speculative-config.num_speculative_tokens 3"
    flags += " --speculative-config.enable_adaptive_verification false"
    with ExitStack() as stack:
        servers = []
        for side_port in (free_port(), free_port()):
            folder, port = tmp_path_factory.mktemp("server"), free_port()
            own = f"--port {port} --watchdog-config.dump_dir {folder} --watchdog-config.timeout 60"
            command = [*OUTRIDER, "serve", *flags.split(), *own.split(), "--kv-transfer-config", json.dumps(config)]
            # Over TCP, a frozen prefill engine freezes a read.
            variables = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(side_port), "UCX_TLS": "tcp,self"}
            servers.append(stack.enter_context(running(command, port, folder, env=os.environ | variables)))
            servers[-1].side_port = side_port
        yield Proxy(*servers)


@pytest.fixture
def case(request, proxy, trained):
    """A new request, and a check of the reply to it that returns how far decode's metrics rose."""
    prompt, params = random_prompt(70, request.node.name), SamplingParams(seed=1, max_tokens=20, ignore_eos=True)
    [expected], before = tokens_of(make_llm(trained[0]).generate(prompt, params)), proxy.decode.metrics()

    def check(reply):
        assert reply.raise_for_status().json()["choices"][0]["token_ids"] == expected
        return proxy.decode.metrics() - before

    yield body_of(prompt, params), check
    for server in (proxy.prefill, proxy.decode):
        wait_until(lambda: server.is_healthy() and not server.metrics()["kv_cache_usage_perc"], 60, "a free pool")  # noqa: B023


@SLOW
def test_a_proxy_written_for_vllm(proxy, case):
    body, check = case
    params = proxy.lease(body)
    assert (params["remote_host"], params["remote_port"], params["tp_size"]) == (
        "127.0.0.1",
        proxy.prefill.side_port,
        1,
    )
    assert params["do_remote_prefill"] and len(params["remote_block_ids"]) == 5
    # Decode takes no block id from a client.
    risen = check(proxy.finish(body, params | {"remote_block_ids": [9, 8, 7, 6, 5]}))
    assert (risen["kv_tokens_received"], risen["prefill_tokens"]) == (69, 2)


CHAT_LIMITS = ("max_tokens", "max_completion_tokens")


@SLOW
@pytest.mark.parametrize(
    ("route", "limits", "answer"),
    [
        ("completions", CHAT_LIMITS, lambda reply: reply["choices"][0]["text"]),
        ("chat/completions", CHAT_LIMITS, lambda reply: reply["choices"][0]["message"]),
        ("messages", CHAT_LIMITS, lambda reply: reply["content"]),
        ("responses", ("max_output_tokens",), lambda reply: reply["output"][0]["content"]),
    ],
    ids=["completions", "chat", "messages", "responses"],
)
def test_the_bodies_of_llm_ds_sidecar(proxy, route, limits, answer):
    text = f"{route} " * 6
    prompt = {"completions": {"prompt": text}, "responses": {"input": text}}
    body = prompt.get(route, {"messages": [{"role": "user", "content": text}]})
    body |= {limits[0]: 12, "min_tokens": 12, "seed": 1}
    blanks = dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))
    params = {"do_remote_decode": True, "do_remote_prefill": False, **blanks}

    def post(server, **changes):
        reply = server.http.post(f"/v1/{route}", json=body | changes)
        assert reply.status_code == 200, reply.text
        return reply.json()

    prefilled = post(proxy.prefill, **dict.fromkeys(limits, 1), stream=False, kv_transfer_params=params)
    before = proxy.decode.metrics()
    decoded = post(proxy.decode, kv_transfer_params=prefilled["kv_transfer_params"])
    risen = proxy.decode.metrics() - before
    assert risen["kv_tokens_received"] > 0 and (risen["prefill_tokens"], risen["generation_tokens"]) == (2, 12)
    assert answer(decoded) == answer(post(proxy.prefill)) and "kv_transfer_params" not in decoded
    assert proxy.prefill.http.get(f"/v1/responses/{prefilled['id']}").status_code == 404


@SLOW
@pytest.mark.parametrize("wrong", ["remote_engine_id", "remote_request_id", "remote_port"])
def test_wrong_parameters_are_recomputed(proxy, case, wrong):
    body, check = case
    params = proxy.lease(body) | {wrong: proxy.decode.side_port if wrong == "remote_port" else "a" * 64}
    assert check(proxy.finish(body, params))["nixl_num_failed_transfers"] == 1


@SLOW
def test_decode_rejects_the_request_and_the_lease_runs_out(proxy, case):
    before = proxy.prefill.metrics()
    assert proxy.finish(case[0] | {"max_tokens": 10**6}, proxy.lease(case[0])).status_code == 400
    assert proxy.prefill.metrics()["kv_blocks_leased"] == 5
    time.sleep(LEASE_S + 1)
    after = proxy.prefill.metrics()
    assert (after["kv_blocks_leased"], (after - before)["nixl_num_kv_expired_reqs"]) == (0, 1)


@SLOW
@pytest.mark.parametrize(("actor", "ending"), [("Rank0", "resume"), ("Rank0", "kill"), ("Transfer0", "kill")])
def test_prefill_is_frozen_or_killed_in_mid_transfer(proxy, case, actor, ending):
    body, check = case
    params, victim = proxy.lease(body), proxy.prefill.actor(actor)
    time.sleep(0.5)
    victim.suspend()
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(proxy.finish, body, params)
        wait_until(lambda: proxy.decode.metrics()["kv_cache_usage_perc"], 30, "the transfer to begin")
        if ending == "resume":
            wait_until(lambda: proxy.decode.metrics()["kv_blocks_quarantined"], 30, "it to be given up")
        getattr(victim, ending)()
        assert check(reply.result())["nixl_num_failed_transfers"] == 1
    time.sleep(2)
    assert check(proxy.finish(body, None))["prefix_cache_hits"] == 64
    assert proxy.decode.http.get("/debug/hangs").json() == {"reports": []}

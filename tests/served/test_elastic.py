"""Elastic EP in real processes."""

import os
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from transformers import AutoTokenizer

from outrider import SamplingParams
from tests.model.test_real_weights import GRANITE, QUESTIONS
from tests.parallel.test_pipeline import saved  # noqa: F401
from tests.served.test_replicas import wait_for_replicas
from tests.support.drills import LONG_CONTEXT, batch_of, body_of, complete, drilled_options, inject, reports_of
from tests.support.engines import generate_counted, make_llm, tiny_options, tokens_of
from tests.support.nodes import HEAD, cluster
from tests.support.own_ray import own_ray
from tests.support.servers import OUTRIDER, free_port, running, serve_run, wait_until
from tests.support.threaded import eplb, layout

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
BATCH = batch_of(6, 150, temperature=0)


def elastic(folder, dp, most, **options):
    options |= layout(dp=dp, ep=True) | eplb(window_size=10, step_interval=10, num_redundant_experts=2)
    options |= {"enable_elastic_ep": True, "elastic_ep_max_dp_size": most, "async_scheduling": False}
    return tiny_options("mtp", **options, **drilled_options(folder, 20))


def scale(server, size, **fields):
    return server.http.post("/scale_elastic_ep", json={"new_data_parallel_size": size, **fields}, timeout=600)


def state_of(server):
    return server.http.post("/is_scaling_elastic_ep").raise_for_status().json()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpus)])
def test_it_grows_and_shrinks_under_traffic_and_a_failed_change_loses_nothing(trained, tmp_path, device):
    results, alone = generate_counted(make_llm(trained[0], "mtp", async_scheduling=False, **LONG_CONTEXT), *BATCH)

    def under_traffic(size, disturb=lambda: None):
        """No request may be refused, or lose a token."""
        with ThreadPoolExecutor(2) as pool:
            reply, disturbed = pool.submit(scale, server, size), pool.submit(disturb)
            while not reply.done():
                assert complete(server, *BATCH) == tokens_of(results)
            disturbed.result()
        return reply.result()

    def assert_serves_with(size):
        before = server.metrics()
        assert complete(server, *BATCH) == tokens_of(results)
        assert (server.metrics() - before)["accepted_tokens"] == alone["accepted_tokens"]
        assert before["dp_groups_ready"] == size
        wait_until(lambda: sum(each.startswith("Rank") for each in server.actor_names()) == size, 30, "spare ranks")
        pinned = [
            server.http.post("/v1/completions", json=body, headers={"X-data-parallel-rank": str(rank)})
            for rank, body in dict.fromkeys((size - 1, size), body_of(BATCH[0][0], BATCH[1][0])).items()
        ]
        assert [each.status_code for each in pinned] == [200, 400]

    def kill_the_new_rank():
        wait_until(lambda: server.has_actor("Rank2"), 120, "the new rank")
        assert state_of(server)["phase"] == "preparing" and state_of(server)["is_scaling_elastic_ep"]
        time.sleep(3)
        server.actor("Rank2").kill()

    options = elastic(tmp_path, 2, 3, device=device, api_key=["user", "admin"], admin_api_key="admin")
    with serve_run(trained[0], options, tmp_path) as server:
        server.http.headers["Authorization"] = "Bearer user"
        assert scale(server, 3).status_code == 403 and state_of(server)["phase"] == "idle"
        server.http.headers["Authorization"] = "Bearer admin"
        assert [scale(server, size).status_code for size in (1, 4, "3", 2)] == [400, 400, 400, 200]
        kept = server.actor("Rank1")

        assert under_traffic(3, kill_the_new_rank).status_code == 500
        assert state_of(server)["phase"] == "failed" and "rank 2" in state_of(server)["error"]
        assert_serves_with(2)
        assert under_traffic(3).json() == {"message": "Scaled to 3 data parallel engines"}
        assert_serves_with(3)
        inject(server, kind="die", rank=2)
        assert complete(server, *BATCH) == tokens_of(results)
        assert under_traffic(2).status_code == 200
        assert_serves_with(2)
        assert server.actor("Rank1") == kept and len(reports_of(server)) == 2


def test_a_soak_that_resizes_and_rebalances_under_faults_loses_no_token(trained, tmp_path):
    expected, chance = tokens_of(make_llm(trained[0], **LONG_CONTEXT).generate(*BATCH)), random.Random(0)

    def disturb():
        size, num_resizes, end_s = 2, 0, time.monotonic() + int(os.environ.get("SOAK_SECONDS", "90"))
        while time.monotonic() < end_s or num_resizes < 3:
            wait_until(lambda: server.metrics()["engine_ready"], 240, "the engine")
            # A fault in a move fires at any time: before, while or after the new ranks load.
            fault = {"kind": chance.choice(["die", "raise"]), "rank": chance.randrange(size), "phase": "swap"}
            if chance.random() < 0.6:
                server.http.post("/debug/faults", json=fault)
            if scale(server, 5 - size).is_success:
                size, num_resizes = 5 - size, num_resizes + 1
            time.sleep(chance.uniform(0, 5))

    with serve_run(trained[0], elastic(tmp_path, 2, 3), tmp_path) as server, ThreadPoolExecutor(1) as pool:
        disturbing, num_batches = pool.submit(disturb), 0
        while not disturbing.done():
            try:
                assert complete(server, *BATCH) == expected
                num_batches += 1
            except httpx.HTTPStatusError as error:
                # Only a rebuild after a fault may refuse a new request.
                assert error.response.status_code == 503 and "rebuilt" in error.response.text
                time.sleep(0.5)
        disturbing.result()
        values = server.metrics()
        print(num_batches, "batches,", values["rebuilds"], "rebuilds,", values["expert_moves"], "moves")
        assert num_batches > 2 and values["rebuilds"] > 0 and values["expert_moves"] > 0


def test_outrider_soak_resizes_it_and_leaves_it_as_it_was(trained, tmp_path):
    options = elastic(tmp_path, 2, 3, api_key=["a", "b"], admin_api_key="b", num_gpu_blocks_override=96)
    with serve_run(trained[0], options, tmp_path) as server:
        sizes = "--round-seconds 10 --concurrency 8 --max-tokens 48"
        report = server.soak(f"--duration {os.environ.get('SOAK_SECONDS', '180')} {sizes} --api-key a b")
        assert server.metrics()["dp_groups_ready"] == 2
    assert int(re.search(r"resizes +(\d+)", report)[1]) > 1 and re.search(r"experts +\d+ moved", report)


def assert_scales_under_traffic(server, batch, expected, sizes, num_replicas=1):
    for size in sizes:
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(scale, server, size)
            while not reply.done():
                assert complete(server, *batch) == expected
        assert reply.result().status_code == 200, reply.result().text
        assert complete(server, *batch) == expected and server.metrics()["dp_groups_ready"] == size * num_replicas
    assert server.metrics()["expert_moves"] > 0 == server.metrics()["rebuilds"]


def test_real_granite_under_outrider_serve(tmp_path):
    """It starts with three groups, so that two must read the experts that the third takes with it."""
    tokenizer, port = AutoTokenizer.from_pretrained(GRANITE), free_port()
    batch = [tokenizer.encode(each) for each in QUESTIONS], [SamplingParams(temperature=0, max_tokens=24)] * 2
    expected = tokens_of(make_llm(GRANITE).generate(*batch))
    flags = (
        f"--port {port} --max-model-len 128 --num-gpu-blocks-override 64 -dp 3 -ep --enable-eplb --enable-elastic-ep"
    )
    flags += " --eplb-config.num_redundant_experts 16 --eplb-config.step_interval 20"
    with running([*OUTRIDER, "serve", GRANITE, *flags.split()], port, tmp_path) as server:
        assert_scales_under_traffic(server, batch, expected, [2, 3])


def test_with_tensor_parallelism(saved, tmp_path):  # noqa: F811
    model, batch = saved("deepseek-mtp"), batch_of(4, 40)
    expected = tokens_of(make_llm(model, **LONG_CONTEXT).generate(*batch))
    with serve_run(model, elastic(tmp_path, 2, 3) | {"tensor_parallel_size": 2}, tmp_path) as server:
        assert_scales_under_traffic(server, batch, expected, [3, 2])


def test_every_replica_is_scaled(trained, tmp_path):
    batch = batch_of(4, 40)
    expected = tokens_of(make_llm(trained[0], **LONG_CONTEXT).generate(*batch))
    with own_ray(tmp_path, num_cpus=2) as server:
        server.deploy(trained[0], elastic(tmp_path, 2, 3), "app", [{"name": "Model", "num_replicas": 2}])
        wait_for_replicas(server, 2)
        assert_scales_under_traffic(server, batch, expected, [3, 2], num_replicas=2)


def test_it_shrinks_when_a_host_is_lost_and_grows_back(trained, tmp_path):
    """The lost host has the middle group, so the last one's host takes that over."""
    expected = tokens_of(make_llm(trained[0], **LONG_CONTEXT).generate(*BATCH))
    model = {"name": "Model", "placement_group_bundles": [{"CPU": 1, "a": 0.5}, {"CPU": 1, "b": 1}, {"CPU": 1, "a": 1}]}
    ingress = {"name": "Ingress", "ray_actor_options": {"num_cpus": 0, "resources": {"a": 0.5}}}
    application = {"name": "outrider", "import_path": "outrider.deploy.app:build", "deployments": [model, ingress]}
    application["args"] = {"model": trained[0], **elastic(tmp_path, 3, 4)}
    second = {"num-cpus": 1, "resources": "'{\"b\": 1}'", "object-store-memory": 2**27}
    with cluster(tmp_path) as server:
        server.start(second | {"num-cpus": 2, "resources": "'{\"a\": 2}'", "dashboard-host": HEAD})
        node = server.start(second)
        server.apply({"proxy_location": "HeadOnly", "applications": [application]})
        assert scale(server, 4, drain_timeout=2).status_code == 408
        assert complete(server, *BATCH) == expected
        server.kill(node)
        wait_until(lambda: server.metrics()["dp_groups_ready"] == 2, 240, "the engine to shrink")
        assert complete(server, *BATCH) == expected
        node = server.start(second)
        wait_until(lambda: server.metrics()["dp_groups_ready"] == 3, 240, "the engine to grow back")
        assert server.actor("Rank2") in server.processes(node) and complete(server, *BATCH) == expected

"""The application on a Ray that outlives it."""

import re
import time
from collections import Counter
from pathlib import Path

import pytest
import ray
from ray import serve
from ray.cluster_utils import Cluster

from outrider.deploy.app import build, resources_needed
from outrider.engine.config.options import parse_options
from tests.support.checkpoints import COUNTING
from tests.support.drills import LONG_CONTEXT, batch_of, complete, drill, drilled_options, open_streams, reports_of
from tests.support.engines import make_llm, tiny_options, tokens_of
from tests.support.own_ray import own_ray
from tests.support.servers import titles_of, wait_until
from tests.support.threaded import layout

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
BATCH = batch_of(4, 150)


@pytest.fixture(scope="module")
def expected(trained):
    return tokens_of(make_llm(trained[0], **LONG_CONTEXT).generate(*BATCH))


def test_an_update_swaps_the_model_and_a_deletion_leaves_no_actor(scripted, always_wrong, tmp_path):
    with own_ray(tmp_path) as server:
        for model, text in [(scripted, COUNTING), (always_wrong, "?" * 16)]:
            serve.run(build({"model": model, "max_model_len": 64}), name="outrider")
            reply = server.http.post("/v1/completions", json={"model": model, "prompt": ">", "temperature": 0}).json()
            assert reply["choices"][0]["text"] == text
            assert server.actor_names() == ["Rank0", "Scheduler0", "Verifier0", "Watchdog"]
        assert server.http.post("/debug/faults", json={"kind": "die", "rank": 0}).status_code == 404
        serve.delete("outrider")
        server.assert_nothing_is_left()


def test_on_an_exactly_sized_cluster_each_failure_leaves_room_for_the_next_replica(trained, expected, tmp_path):
    options = tiny_options("mtp", **layout(dp=2, ep=True), **drilled_options(tmp_path, 8, max_restarts=1))
    needed = resources_needed(parse_options({"model": trained[0], **options}), False)["CPU"]
    with own_ray(tmp_path, num_cpus=2) as server:
        filler = ray.remote(type("Filler", (), {})).options(num_cpus=round(2 - needed, 2)).remote()
        ray.get(filler.__ray_ready__.remote())

        server.deploy(trained[0], options)
        wait_until(lambda: server.has_actor("Rank1"), 120, "a start to be under way")
        maps = Path(f"/proc/{server.actor('Rank1').pid}/maps")
        wait_until(lambda: "libtorch" in maps.read_text(), 120, "the rank to be loading")
        server.actor("Rank1").suspend()
        wait_until(lambda: serve.status().applications["outrider"].status == "RUNNING", 300, "a second try")
        [report] = (tmp_path / "hangs").iterdir()
        assert "rank 1 is suspended while" in report.read_text()
        report.unlink()
        assert ray.available_resources().get("CPU", 0) < 0.05
        replica = server.process_named("ServeReplica:outrider:Model")
        with open_streams(server, *BATCH) as streams:
            server.actor("Rank0").suspend()
            replica.kill()
        assert [stream.token_ids for stream in streams] == expected

        replica = server.process_named("ServeReplica:outrider:Model")
        drill(server, BATCH, expected, server.actor("Verifier1").kill)
        server.actor("Rank1").kill()
        wait_until(lambda: not replica.is_running(), 120, "Serve to replace a replica that has no restart left")
        wait_until(server.is_healthy, 180, "its successor")
        assert complete(server, *BATCH) == expected and reports_of(server) == []
        assert len(server.actor_names()) == 10
        serve.delete("outrider")
        server.assert_nothing_is_left()


def test_prefill_and_decode_scale_apart_and_stand_in_for_lost_replicas(trained, expected, tmp_path):
    options = tiny_options("mtp", **drilled_options(tmp_path, 30))

    def scale(**counts):
        deployments = [{"name": name, "num_replicas": count} for name, count in counts.items()]
        server.deploy(trained[0], options, "disaggregated", deployments)
        wanted = {name.lower(): count for name, count in counts.items()}
        wait_until(lambda: replicas_with("outrider:steps_total", 0) == wanted, 240, "the replicas")
        wait_until(lambda: len(server.actors("Watchdog")) == sum(counts.values()), 60, "the others to drain")
        wait_until(server.is_healthy, 30, "/health")
        time.sleep(2)

    def replicas_with(name, least):
        # Scrapes without a pause would take the cores from the replicas that start.
        time.sleep(1)
        lines = [line for line in server.http.get("/metrics").text.splitlines() if line.startswith(name + "{")]
        return Counter(re.search(r'deployment="(\w+)"', line)[1] for line in lines if float(line.split()[-1]) >= least)

    with own_ray(tmp_path, num_cpus=4) as server:
        scale(Prefill=1, Decode=1)
        first_ranks = server.actors("Rank0")
        scale(Prefill=2, Decode=2)
        assert all(rank.is_running() for rank in first_ranks), "scaling reloads nothing"
        assert complete(server, *BATCH) == expected
        assert replicas_with("outrider:kv_leases_total", 1) == {"prefill": 2}
        assert replicas_with("outrider:kv_tokens_received_total", 1) == {"decode": 2}

        with open_streams(server, *BATCH) as streams:
            next(
                each for each, title in titles_of(server.family()) if title.startswith("ServeReplica:outrider:Decode")
            ).kill()
        assert [stream.token_ids for stream in streams] == expected

        scale(Prefill=1, Decode=1)
        server.process_named("ServeReplica:outrider:Prefill").kill()
        before = server.metrics("decode")
        assert complete(server, *BATCH) == expected
        assert (server.metrics("decode") - before)["kv_tokens_received"] == 0
        serve.delete("outrider")
        server.assert_nothing_is_left()


def test_groups_on_two_nodes(trained, expected, tmp_path):
    options = tiny_options("mtp", **layout(dp=2, ep=True), **drilled_options(tmp_path, 8))
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
    try:
        with own_ray(tmp_path, cluster.address) as server:
            # It leaves the first node too little room for both groups.
            filler = ray.remote(type("Filler", (), {})).options(num_cpus=0.5).remote()
            ray.get(filler.__ray_ready__.remote())
            cluster.add_node(num_cpus=1, resources={"second": 1})
            other = ray.remote(type("Filler", (), {})).options(num_cpus=0.5, resources={"second": 1}).remote()
            ray.get(other.__ray_ready__.remote())
            serve.run(build({"model": trained[0], **options}), name="outrider")
            assert server.has_actor("Probe")
            report, *_ = drill(server, BATCH, expected, server.actor("Rank1").suspend)
            assert report["summary"].startswith("rank 1 is suspended")
            assert report["recovery"]["replaced"] == ["rank 1"]
            serve.delete("outrider")
            server.assert_nothing_is_left()
    finally:
        cluster.shutdown()

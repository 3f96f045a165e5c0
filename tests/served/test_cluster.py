"""Several Ray nodes, which drain, die and lose their link."""

import re
import time

import pytest
from huggingface_hub import snapshot_download

from tests.support.drills import LONG_CONTEXT, batch_of, complete, drilled_options, open_streams, reports_of
from tests.support.engines import make_llm, tiny_options, tokens_of
from tests.support.manifests import pod_groups, serve_config
from tests.support.nodes import HEAD, cluster
from tests.support.servers import wait_until
from tests.support.threaded import layout

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
BATCH = batch_of(6, 150)
TIMEOUT_S = 8
SMALL = {"object-store-memory": 2**27}


def head_variables():
    return {
        each["name"]: each["value"]
        for each in pod_groups("cpu-trial")["head"]["template"]["spec"]["containers"][0]["env"]
    }


def test_the_cpu_trial_runs_answers_its_probes_and_drains_on_sigterm(tmp_path):
    config, groups = serve_config("cpu-trial"), pod_groups("cpu-trial")
    args = config["applications"][0]["args"]
    # Whether this draft model pays depends on the machine.
    args["speculative_config"]["enable_adaptive_verification"] = False
    for model in (args["model"], args["speculative_config"]["model"]):
        snapshot_download(model, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    containers = {name: group["template"]["spec"]["containers"][0] for name, group in groups.items()}
    # KubeRay takes this one from the container's limit.
    groups["model"]["rayStartParams"]["num-cpus"] = containers["model"]["resources"]["limits"]["cpu"]
    with cluster(tmp_path, HF_HUB_OFFLINE="1", **head_variables()) as server:
        numbers = {name: server.start(group["rayStartParams"]) for name, group in groups.items()}
        server.apply(config)
        for name, container in containers.items():
            for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
                wait_until(lambda: server.probe(numbers[name], container[probe]["httpGet"]), 30, probe)  # noqa: B023
        assert server.process_named("ServeReplica:outrider:Ingress") in server.processes(numbers["ingress"])
        assert server.actor("Rank0") in server.processes(numbers["model"])
        for number in numbers.values():
            assert "haproxy" in {each.name() for each in server.processes(number)}
        assert server.http.get(f"http://{HEAD}:8265/api/serve/applications/").status_code == 401

        server.http.base_url = f"http://10.77.0.{numbers['ingress']}:8000"
        chat = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
        assert "Paris" in server.http.post("/v1/chat/completions", json=chat).json()["choices"][0]["message"]["content"]
        assert server.metrics()["accepted_tokens"] > 0

        # As when the old cluster is deleted after an upgrade.
        with open_streams(server, *batch_of(2, 40, temperature=0)) as streams:
            for node in server.nodes.values():
                node.terminate()
            deadline_s = time.monotonic() + groups["model"]["template"]["spec"]["terminationGracePeriodSeconds"]
            readiness = containers["ingress"]["readinessProbe"]["httpGet"]
            wait_until(lambda: not server.probe(numbers["ingress"], readiness), 45, "the ingress to turn unready")
        assert [len(stream.token_ids) for stream in streams] == [40, 40]
        for node in server.nodes.values():
            node.wait(deadline_s - time.monotonic())


@pytest.mark.parametrize(
    ("sizes", "near", "far", "num_actors"),
    [(layout(dp=2, ep=True), 0, 1, 11), (layout(pp=2), 1, 0, 7), (layout(tp=2) | {"gpus_per_host": 1}, 0, 1, 7)],
    ids=["DP groups", "stages", "one TP group"],
)
def test_ranks_on_two_nodes_survive_a_cut_link_a_lost_node_and_a_drained_one(
    trained, tmp_path, sizes, near, far, num_actors
):
    expected = tokens_of(make_llm(trained[0], **LONG_CONTEXT).generate(*BATCH))
    args = tiny_options("mtp", **sizes, **drilled_options(tmp_path, TIMEOUT_S))
    # Each bundle on a node of its own, and the ingress with the first.
    model = {"name": "Model", "placement_group_bundles": [{"CPU": 1, "first": 0.5}, {"CPU": 1, "second": 1}]}
    ingress = {"name": "Ingress", "ray_actor_options": {"num_cpus": 0, "resources": {"first": 0.5}}}
    application = {"name": "outrider", "import_path": "outrider.deploy.app:build", "deployments": [model, ingress]}
    config = {"proxy_location": "HeadOnly", "applications": [application | {"args": {"model": trained[0], **args}}]}
    second = {"num-cpus": 1, "resources": "'{\"second\": 1}'", **SMALL}

    def survives(fire):
        earlier = {report["time"] for report in reports_of(server)}
        with open_streams(server, *BATCH) as streams:
            fire()
        assert [stream.token_ids for stream in streams] == expected
        wait_until(server.is_healthy, 120, "/health")
        assert complete(server, *BATCH) == expected
        wait_until(lambda: server.metrics()["kv_cache_usage_perc"] == 0, 30, "the blocks to be free")
        reports = [report for report in reports_of(server) if report["time"] not in earlier]
        print(*((report["summary"], report["recovery"]) for report in reports), sep="\n")
        return reports

    def cut_for(seconds):
        server.set_link(node, "down")
        time.sleep(seconds)
        server.set_link(node, "up")

    def replace_node():
        server.kill(node)
        server.start(second)

    def drain_node():
        drained = server.nodes[len(server.nodes)]
        drained.terminate()
        server.start(second)
        drained.wait(60)

    with cluster(tmp_path, RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S="5") as server:
        server.start({"num-cpus": 1, "resources": "'{\"first\": 1}'", "dashboard-host": HEAD, **SMALL})
        node = server.start(second)
        server.apply(config)
        assert server.actor(f"Rank{far}") in server.processes(node) and server.actor(f"Rank{near}") in server.processes(
            1
        )
        logs = "".join(each.read_text() for each in server.ray_folder.glob("ray/*/logs/serve/replica_*Model*"))
        assert ("A TP group spans hosts" in logs) == ("gpus_per_host" in sizes)
        assert survives(lambda: cut_for(TIMEOUT_S / 4)) == []
        summary = survives(lambda: cut_for(TIMEOUT_S * 3))[0]["summary"]
        assert re.fullmatch(rf"the host of rank {far}( \(stage 0\))? does not answer", summary)
        survives(replace_node)
        kept = server.actor(f"Rank{near}")
        assert survives(drain_node) == []
        assert server.actor(f"Rank{near}") == kept and server.actor(f"Rank{far}") in server.processes(len(server.nodes))
        wait_until(lambda: len(server.actor_names()) == num_actors, 30, "no actor to be left over")

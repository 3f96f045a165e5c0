"""What can pass is tried again, what cannot is named, and no request waits for either."""

import os
import shutil

import pytest
from ray import serve

from tests.support.hub import MODEL, NEW, OLD, mock_hub
from tests.support.launches import COMMANDS, launched, session_of
from tests.support.nodes import entered, ip
from tests.support.own_ray import own_ray
from tests.support.servers import still_running, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
REQUEST = {"prompt": [5], "max_tokens": 2}


def post(server, **options):
    return server.http.post("/v1/completions", json=REQUEST, timeout=30, **options)


def application():
    return serve.status().applications["outrider"]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_start_outlasts_an_outage_of_the_hub_and_killed_processes(command, tiny, tmp_path):
    with mock_hub(tiny, 503) as hub:
        env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0"}
        with launched(command, MODEL, {}, tmp_path, env=env) as server:
            server.wait_for_log("Trying again in 2 s")
            if command == "serve run":
                wait_until(lambda: server.status_of("/live") == 200, 60, "the ingress")
                reply = post(server)
                assert reply.status_code == 503 and "is starting" in reply.text and reply.headers["Retry-After"]
                assert server.status_of("/health") == 503
            with launched("outrider serve", tiny, {}, tmp_path / "rival", server.port) as rival:
                assert rival.process.wait(60) == 1 and "cannot listen on" in rival.log.read_text()
            hub.status = 200
            # Under `serve run`, Serve allows a replica three starts.
            for title in [":Model"] * (2 if command == "serve run" else 4) + ["OutriderRank0"]:
                wait_until(lambda: server.titled("OutriderRank0"), 120, "a start to be under way")
                ranks = server.titled("OutriderRank0")
                server.titled(title)[0].kill()
                wait_until(lambda: not still_running(ranks), 60, "its rank to end")  # noqa: B023
            first = post(server.wait_until_healthy()).raise_for_status().json()

            # A replica that starts after a push upstream loads the same commit.
            hub.main, [rank] = NEW, server.titled("OutriderRank0")
            server.titled(":Model")[0].kill()
            wait_until(lambda: server.log.read_text().count("Outrider loaded") == 2, 240, "its successor")
            assert post(server.wait_until_healthy()).json()["system_fingerprint"] == first["system_fingerprint"]
            assert [path.name for path in tmp_path.glob("cache/hub/*/snapshots/*")] == [OLD]
            assert f"model at commit {OLD}" in server.log.read_text() and not still_running([rank])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_modle_len": 5}, "Did you mean max_model_len?"),
        ({"api_key": None}, "api_key: is empty"),
        ({}, "VLLM_API_KEY is empty"),
        ({"gpu_memory_utilization": 1e-9}, "too little memory"),
    ],
    ids=["build", "blank key", "blank variable", "replica"],
)
def test_a_failed_serve_run_ends_and_names_the_cause(tiny, options, cause, tmp_path, monkeypatch):
    if not options:
        monkeypatch.setenv("VLLM_API_KEY", "")
    with launched("serve run", tiny, options, tmp_path) as server:
        assert server.process.wait(180) != 0
        [line] = [each for each in server.log.read_text().splitlines() if each.startswith("outrider: ")]
        assert cause in line
        wait_until(lambda: not session_of(server.process), 30, "its processes to end")


def test_on_a_cluster_a_final_error_loads_once_and_is_told_to_clients(tiny, tmp_path):
    ranks, key = set(), {"headers": {"x-api-key": "secret"}}

    def has_given_up():
        ranks.update(server.actors("Rank0"))
        return application().status == "DEPLOY_FAILED"

    with own_ray(tmp_path) as server:
        server.deploy(tiny, {"gpu_memory_utilization": 1e-9, "api_key": "secret"})
        wait_until(has_given_up, 240, "the start to fail")
        assert len(ranks) == 1
        wait_until(lambda: "too little memory" in post(server, **key).text, 60, "the cause")
        assert post(server, **key).status_code == 503 and post(server).status_code == 401
        health = server.http.get("/health")
        assert health.status_code == 503 and "memory" not in health.text

        server.deploy(tiny, {})
        wait_until(lambda: application().status == "RUNNING", 240, "the mended application")
        assert post(server).status_code == 200

        # A typo in an update costs nothing.
        server.deploy(tiny, {"max_modle_len": 5})
        wait_until(lambda: application().status == "DEPLOY_FAILED", 120, "the update to fail")
        assert post(server).status_code == 200


def test_an_ingress_gets_the_tokenizer_from_the_engine_and_never_asks_the_hub(tiny, tmp_path):
    """As on Kubernetes, where the ingress has no cache. KubeRay moves the traffic at RUNNING."""

    def settings(name, hub):
        variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / name), "HF_HUB_OFFLINE": "0"}
        return {"name": name, "ray_actor_options": {"num_cpus": 0.05, "runtime_env": {"env_vars": variables}}}

    with mock_hub(tiny) as near, mock_hub(tiny, 503) as far, own_ray(tmp_path) as server:
        server.deploy(MODEL, {}, deployments=[settings("Model", near), settings("Ingress", far)])
        wait_until(lambda: application().status == "RUNNING", 240, "the application")
        assert post(server).status_code == 200 and not far.num_refusals


@pytest.mark.skipif(os.geteuid() or not shutil.which("ip"), reason="needs root and iproute2, for a network namespace")
@pytest.mark.parametrize("command", COMMANDS)
def test_listening_on_every_interface_with_no_key_is_warned_of(command, tiny, tmp_path, request):
    ip(f"netns add {(namespace := f'outrider-{os.getpid()}')}")
    request.addfinalizer(lambda: ip(f"netns delete {namespace}"))
    ip(f"-n {namespace} link set lo up")
    with entered(namespace), launched(command, tiny, {}, tmp_path, host="0.0.0.0") as server:
        server.wait_for_log("listens on 0.0.0.0 with no API key")

"""The application on a Ray that outlives it."""

import httpx
import psutil
import pytest
import ray
from ray import serve
from ray.serve.schema import ServeDeploySchema

from outrider.deploy.app import build
from tests.support.checkpoints import COUNTING
from tests.support.servers import free_port, still_running, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def url():
    port = free_port()
    ray.init(address="local", include_dashboard=False)
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    yield f"http://127.0.0.1:{port}/v1/completions"
    serve.shutdown()
    ray.shutdown()


def role_actors():
    children = still_running(psutil.Process().children(recursive=True))
    return [process for process in children if "ray::Outrider" in " ".join(process.cmdline())]


def test_an_update_swaps_the_model_and_a_deletion_leaves_no_actor(url, scripted, always_wrong):
    for model, text in [(scripted, COUNTING), (always_wrong, "?" * 16)]:
        serve.run(build({"model": model, "max_model_len": 64}), name="outrider")
        reply = httpx.post(url, json={"model": model, "prompt": ">", "temperature": 0}, timeout=60).json()
        assert reply["choices"][0]["text"] == text
        assert len(role_actors()) == 3
    serve.delete("outrider")
    wait_until(lambda: not role_actors(), 30, "the actors to end")


def test_several_model_replicas_are_refused(url, scripted):
    application = {"name": "outrider", "import_path": "outrider.deploy.app:build", "args": {"model": scripted}}
    application["deployments"] = [{"name": "Model", "num_replicas": 2}]
    serve.context._get_global_client().deploy_apps(ServeDeploySchema(applications=[application]))
    wait_until(lambda: "Set its num_replicas to 1" in str(serve.status()), 120, "the refusal")

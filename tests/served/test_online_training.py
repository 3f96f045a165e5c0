"""A server that trains its head, through the faults of its trainer and of a rank."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from tests.support.drills import drilled_options
from tests.support.engines import make_llm, tiny_options, tokens_of
from tests.support.servers import ROOT, serve_run, wait_until
from tests.support.threaded import layout
from tests.support.training import traffic, training_keys


class Traffic:
    """Sends new requests until a condition holds, and checks each against plain decoding."""

    def __init__(self, server, model):
        self.server, self.plain, self.seeds = server, make_llm(model), count(0, 8)

    def send(self, key="a"):
        def complete(prompt, params):
            body = {"prompt": prompt, "return_token_ids": True, **params.model_dump(exclude_unset=True)}
            reply = self.server.http.post("/v1/completions", json=body, headers={"x-api-key": key})
            return reply.raise_for_status().json()["choices"][0]["token_ids"]

        batch = traffic(8, next(self.seeds))
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(complete, *batch)) == tokens_of(self.plain.generate(*batch, use_tqdm=False))

    def until(self, condition, what):
        wait_until(lambda: self.send() or condition(self.server.metrics()), 240, what)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("method", "sizes"),
    [
        pytest.param("dspark", layout(), id="one rank"),
        pytest.param("eagle3", layout(tp=2, dp=2, ep=True), marks=pytest.mark.slow, id="TP and DP+EP"),
        pytest.param("eagle3", layout(pp=2), marks=pytest.mark.slow, id="PP"),
        pytest.param("dspark", layout(tp=2) | {"device": "cuda"}, marks=pytest.mark.gpus, id="TP on GPUs"),
        pytest.param("eagle3", layout(dp=2, ep=True) | {"device": "cuda"}, marks=pytest.mark.gpus, id="EP on GPUs"),
    ],
)
def test_it_learns_from_the_named_key_and_outlives_its_trainer_and_a_rank(trained, tmp_path, method, sizes):
    keys = training_keys(tmp_path / "heads", method, {"api_keys": ["a"], "time_share": 0.5, "buffer_gib": 0.05})
    options = tiny_options(speculative_config=keys, api_key=["a", "b"], **drilled_options(tmp_path, 30), **sizes)
    # Of a pipeline's ranks, only the last stage's have a head.
    ranks = [1] if sizes == layout(pp=2) else range(sizes["tensor_parallel_size"] * sizes["data_parallel_size"])

    def versions(metrics):
        return {metrics[f"head_version/{rank}"] for rank in ranks}

    with serve_run(trained[0], options, tmp_path) as server:
        server.http.headers["x-api-key"], users = "a", Traffic(server, trained[0])
        for _ in range(4):
            users.send("b")
        assert server.metrics()["trainer_tokens"] == 0 and versions(server.metrics()) == {0}

        users.until(lambda now: now["accepted_tokens"] > 50, "a head to draft")
        server.actor("Trainer").kill()
        users.until(lambda now: now["trainer_restarts"] == 1, "the trainer's death to be seen")
        steps = server.metrics()["trainer_steps"]
        users.until(lambda now: now["trainer_steps"] > steps, "another trainer")
        assert server.metrics()["rebuilds"] == 0

        before = max(versions(server.metrics()))
        server.http.post("/debug/faults", json={"kind": "die", "rank": ranks[-1], "phase": "swap"}).raise_for_status()
        server.http.post("/debug/faults?actor=trainer", json={"kind": "swap"}).raise_for_status()
        users.until(lambda now: now["rebuilds"] == 1 and len(versions(now)) == 1, "the rank to be replaced")
        now = server.metrics()
        assert min(versions(now)) > before
        users.until(lambda later: later["accepted_tokens"] > now["accepted_tokens"] + 50, "the new rank to draft")

        dashboard = (ROOT / "manifests/monitoring/dashboard.json").read_text()
        shown = set(re.findall(r"outrider:(?:trainer|head)_\w+", dashboard))
        assert len(shown) > 4 and shown <= set(re.findall(r"outrider:\w+", server.http.get("/metrics").text))
    assert os.readlink(tmp_path / "heads/latest").startswith("head-")

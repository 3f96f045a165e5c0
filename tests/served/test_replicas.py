"""Several replicas of the model, and changes to a deployment that serves."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from ray import serve

from outrider.deploy.autoscaling import POLICY
from tests.support.drills import LONG_CONTEXT, batch_of, complete, drilled_options, inject, open_streams, reports_of
from tests.support.engines import make_llm, random_prompt, tiny_options, tokens_of
from tests.support.own_ray import own_ray
from tests.support.servers import titles_of, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
BATCH = batch_of(6, 150)


@pytest.fixture(scope="module")
def expected(trained):
    return tokens_of(make_llm(trained[0], **LONG_CONTEXT).generate(*BATCH))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    # With one CPU booked, each rank has one thread, and the replicas do not fight over the cores.
    with own_ray(tmp_path_factory.mktemp("ray"), num_cpus=1) as started:
        yield started


@pytest.fixture
def deploy(server, trained, tmp_path):
    def apply(changes=(), module="app", waits=True, **settings):
        options = tiny_options("mtp", **drilled_options(tmp_path, 30), shutdown_timeout=90) | dict(changes)
        server.deploy(trained[0], options, module, [{"name": "Model", **settings}] if settings else [])
        if waits:
            wait_for_replicas(server, settings.get("num_replicas", 1 if module == "app" else 2))

    yield apply
    serve.delete("outrider")
    server.assert_nothing_is_left()


def status():
    return serve.status().applications["outrider"]


def wait_for_replicas(server, count):
    def are_there():
        return status().status == "RUNNING" and server.is_healthy() and len(ready(server)) == count

    wait_until(are_there, 240, f"{count} replicas")
    # An ingress learns of a replica at its next poll.
    time.sleep(2)


def ready(server):
    return [name for name, value in server.by_replica("outrider:engine_ready").items() if value]


def owners(server):
    return [each for each, title in titles_of(server.family()) if title.startswith("ServeReplica:outrider:Model")]


def ids_of(streams):
    return [stream.token_ids for stream in streams]


def test_replicas_share_the_load_keep_their_prefixes_and_stand_in_for_each_other(server, deploy, expected):
    deploy(num_replicas=2)
    assert complete(server, *BATCH) == expected
    assert sorted(server.by_replica("vllm:generation_tokens_total").values()) == [450, 450]
    before = server.metrics()
    for seed in (0, 1, 1, 0, 0, 1):
        complete(server, [random_prompt(321, seed)], batch_of(1, 1)[1])
    assert (server.metrics() - before)["prefix_cache_hits"] >= 4 * 320

    for name in ready(server):
        with open_streams(server, *BATCH) as streams:
            server.http.post(f"/debug/faults?replica={name}", json={"kind": "raise", "rank": 0}).raise_for_status()
        assert ids_of(streams) == expected
        wait_for_replicas(server, 2)
    assert sorted(report["replica"] for report in reports_of(server)) == sorted(ready(server))
    assert server.http.post("/debug/faults?replica=x", json={"kind": "die", "rank": 0}).status_code == 400

    with open_streams(server, *BATCH) as streams:
        owners(server)[0].kill()
    assert ids_of(streams) == expected
    wait_for_replicas(server, 2)

    (frozen := owners(server)[0]).suspend()
    assert len(ready(server)) == 1 and server.is_healthy() and complete(server, *BATCH) == expected
    frozen.resume()
    wait_for_replicas(server, 2)

    with open_streams(server, *BATCH) as streams:
        inject(server, kind="compile", rank=0, seconds=5)
        deploy(num_replicas=1)
    assert ids_of(streams) == expected


def test_the_ceiling_changes_live_and_outlives_a_rebuild_and_a_typo(server, deploy, expected):
    def drafts_a_step():
        before = server.metrics()
        assert complete(server, *BATCH) == expected
        risen = server.metrics() - before
        return round(risen["draft_tokens"] / max(1, risen["drafts"])), risen["rank_draft_passes_ended/0"] > 0

    def has(name, value):
        return server.metrics()[name] == value and status().status == "RUNNING"

    def change(user_config, name, value):
        with open_streams(server, *BATCH) as streams:
            deploy(waits=False, num_replicas=1, **({} if user_config is None else {"user_config": user_config}))
            wait_until(lambda: server.http.get("/health").raise_for_status() and has(name, value), 60, "the change")
        assert ids_of(streams) == expected

    deploy(user_config={"num_speculative_tokens": 2})
    rank = server.actor("Rank0")
    assert drafts_a_step() == (2, True)
    change({"num_speculative_tokens": 0}, "draft_ceiling", 0)
    with open_streams(server, *BATCH):
        server.actor("Scheduler0").kill()
    change({"num_speculative_tokens": 4}, "user_config_refused", 1)
    assert drafts_a_step() == (0, False)
    change(None, "draft_ceiling", 3)
    assert drafts_a_step() == (3, True) and server.metrics()["user_config_refused"] == 0
    assert server.actor("Rank0") == rank


@pytest.mark.parametrize("module", ["app", "disaggregated"])
def test_an_update_lets_open_streams_finish(server, deploy, expected, module):
    deploy(module=module)
    ranks = server.actors("Rank0")
    with open_streams(server, *BATCH) as streams:
        inject(server, kind="compile", rank=0, seconds=15)
        deploy({"max_num_seqs": 8}, module, waits=False)
        wait_until(lambda: "STOPPING" in str(status()), 60, "the update to begin")
        assert any(len(stream.token_ids) < 150 for stream in streams)
        # Serve holds new requests for the new ingress.
        assert complete(server, *batch_of(2, 5)) == [tokens[:5] for tokens in expected[:2]]
    assert ids_of(streams) == expected
    wait_until(lambda: not any(rank.is_running() for rank in ranks), 30, "the old ranks to end")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"user_config": {"num_speculative_tokens": 9}}, "built for at most 3"),
        ({"autoscaling_config": {"max_replicas": 2}}, "Set policy.policy_function"),
    ],
)
def test_settings_that_cannot_work_stop_the_start(deploy, settings, message):
    deploy(waits=False, **settings)
    wait_until(lambda: message in str(status()), 120, "the refusal")


def test_four_huge_prompts_scale_up_and_four_tiny_ones_do_not(server, deploy):
    scaling = {"min_replicas": 1, "max_replicas": 2, "upscale_delay_s": 1, "downscale_delay_s": 5}
    scaling |= {"look_back_period_s": 2, "metrics_interval_s": 0.5, "policy": {"policy_function": POLICY}}
    deploy({"max_num_seqs": 1}, autoscaling_config=scaling, user_config={"target_queued_tokens": 500})

    def max_replicas_with(prompt_tokens):
        inject(server, kind="compile", rank=0, seconds=25)
        prompts, counts = [random_prompt(prompt_tokens, seed) for seed in range(4)], []
        with ThreadPoolExecutor() as pool:
            replies = pool.submit(complete, server, prompts, batch_of(4, 4)[1])
            while not replies.done():
                counts.append(sum(status().deployments["Model"].replica_states.values()))
                time.sleep(0.2)
        assert len(replies.result()) == 4
        return max(counts)

    assert max_replicas_with(500) == 2
    wait_until(lambda: status().deployments["Model"].replica_states == {"RUNNING": 1}, 120, "one replica again")
    wait_for_replicas(server, 1)
    assert max_replicas_with(4) == 1

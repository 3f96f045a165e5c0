"""Real processes under DP2+EP+MTP: each fault is named in time, and open streams come through it whole."""

import re
import time
from functools import partial

import pytest

from tests.support.checkpoints import VOCAB_SIZE
from tests.support.drills import (
    LONG_CONTEXT,
    WAVES,
    batch_of,
    complete,
    drill,
    drilled_options,
    inject,
    open_streams,
    reports_of,
    run_wave,
)
from tests.support.engines import generate_counted, make_llm, random_prompt, tiny_options, tokens_of
from tests.support.servers import serve_run, wait_until
from tests.support.threaded import layout

SLOW = pytest.mark.slow
TIMEOUT_S = 8
BATCH = batch_of(20, 60)
ACTORS = [
    "Coordinator",
    "Draft0",
    "Draft1",
    "Rank0",
    "Rank1",
    "Scheduler0",
    "Scheduler1",
    "Verifier0",
    "Verifier1",
    "Watchdog",
]


@pytest.fixture(scope="module")
def plain(trained):
    return make_llm(trained[0], **LONG_CONTEXT)


@pytest.fixture(scope="module")
def expected(plain):
    return tokens_of(plain.generate(*BATCH))


@pytest.fixture(scope="module")
def running(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    options = tiny_options("mtp", **layout(dp=2, ep=True), **drilled_options(folder, TIMEOUT_S))
    with serve_run(trained[0], options, folder) as server:
        yield server
        num_reports = len(reports_of(server))
    assert len(list((folder / "hangs").iterdir())) == num_reports, "shutting down is no hang"


@pytest.fixture
def server(running):
    yield running
    wait_until(lambda: running.actor_names() == ACTORS, 30, "no actor to be missing or left over")


def test_two_waves_raise_every_ranks_counters_and_equal_one_rank(server, trained, plain):
    for sampling in WAVES:
        batch = batch_of(8, 20, **sampling)
        tokens, risen = run_wave(server, 2, *batch)
        assert tokens == tokens_of(plain.generate(*batch))
        _, alone = generate_counted(make_llm(trained[0], "mtp", **LONG_CONTEXT), *batch)
        assert risen["accepted_tokens"] == alone["accepted_tokens"] > 0
    assert server.http.get("/metrics").text.count("# TYPE vllm:num_requests_running ") == 1


def test_a_header_picks_the_group(server):
    def post(group):
        return server.http.post("/v1/completions", json={"prompt": [5]}, headers={"X-data-parallel-rank": group})

    before = server.metrics()
    assert [post(group).status_code for group in ("1", "1", "2", "one")] == [200, 200, 400, 400]
    risen = server.metrics() - before
    assert risen["rank_draft_tokens/1"] > 0 == risen["rank_draft_tokens/0"]


@pytest.mark.parametrize(
    ("fault", "param"),
    [
        ({"kind": "die", "rank": 2}, "rank"),
        ({"kind": "melt", "rank": 0}, "kind"),
        ({"kind": "skip_draft_pass", "rank": 0, "draft_pass": 4}, "draft_pass"),
        ({"kind": "skip_draft_pass", "rank": 0, "phase": "verify"}, "phase"),
        ({"kind": "die", "rank": 0, "seconds": 1}, "seconds"),
    ],
)
def test_a_fault_that_cannot_strike_is_refused(server, fault, param):
    reply = server.http.post("/debug/faults", json=fault)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    ("fault", "sentence"),
    [
        ({"kind": "raise", "draft_pass": 2}, r"rank 1 raised in draft pass 2 of step \d+ \(InjectedFault: a drill\)"),
        *(
            pytest.param(*case, marks=SLOW)
            for case in [
                ({"kind": "skip_draft_pass", "draft_pass": 3}, r"rank 1 ran 2 of 3 draft passes in step \d+"),
                ({"kind": "stall", "draft_pass": 3}, r"rank 1 stalled in draft pass 3 .*all-to-all of pass 3$"),
                ({"kind": "stall", "phase": "verify"}, r"rank 1 stalled in verification of step \d+; rank 0 waits"),
                ({"kind": "die"}, r"rank 1 died in the forward pass .*; rank 0 waits in the expert all-to-all"),
            ]
        ),
    ],
)
def test_an_injected_fault(server, expected, fault, sentence):
    def fire():
        inject(server, rank=1, **fault)
        wait_until(lambda: not server.is_healthy(), 60, "/health to fail")
        assert server.http.get("/live").status_code == 200

    report, delay_s, streams = drill(server, BATCH, expected, fire)
    assert re.match(sentence, report["summary"])
    assert (report["culprits"], report["phase"]) == (
        ["rank 1"],
        "draft" if "draft_pass" in fault else fault.get("phase", "forward"),
    )
    assert delay_s < TIMEOUT_S + 2
    assert set(report["request_ids"]) == {stream.request_id for stream in streams}
    ranks = [process for process in report["processes"] if process["role"] == "target"]
    assert all(rank["counters"]["steps"] > 0 and rank["collectives"] for rank in ranks)
    if fault["kind"] == "stall":
        assert "in fire" in ranks[1]["stack"] and "in dispatch" in ranks[0]["stack"]
        assert all(stream.num_keep_alives for stream in streams)
    # gloo can end a process that is sent more than it expects.
    if fault["kind"] != "skip_draft_pass":
        assert report["recovery"]["replaced"] == ["rank 1"]


def test_a_short_soak(server):
    report = server.soak("--duration 1 --round-seconds 1 --concurrency 6 --max-tokens 24 --timeout 120")
    assert "1 (1 raise)" in report and re.search(r"drafts +[1-9]", report)


@SLOW
@pytest.mark.parametrize("action", ["kill", "suspend"])
@pytest.mark.parametrize(
    ("actor", "name"),
    [
        ("Rank0", "rank 0"),
        ("Scheduler1", "the scheduler of group 1"),
        ("Verifier0", "the verifier of group 0"),
        ("Draft1", "the draft actor of group 1"),
        ("Coordinator", "the coordinator"),
        ("Watchdog", "the watchdog"),
    ],
)
def test_each_role_in_turn(server, expected, actor, name, action):
    report, delay_s, _ = drill(server, BATCH, expected, getattr(server.actor(actor), action))
    assert report["culprits"] == [name] and report["summary"].startswith(name)
    if actor != "Watchdog":
        assert delay_s < TIMEOUT_S + 2
        assert report["recovery"]["replaced"] == [name]


@SLOW
def test_an_idle_rank_that_is_suspended_is_found_and_its_counters_stay_readable(server, expected):
    complete(server, *batch_of(2, 4))
    earlier, steps = len(reports_of(server)), server.metrics()["rank_steps/1"]
    server.actor("Rank1").suspend()
    assert server.metrics()["rank_steps/1"] >= steps > 0
    wait_until(lambda: len(reports_of(server)) > earlier and reports_of(server)[-1]["recovery"], 120, "the recovery")
    assert re.fullmatch(r"rank 1 is suspended before step \d+", reports_of(server)[-1]["summary"])
    wait_until(server.is_healthy, 10, "/health")
    assert complete(server, *BATCH) == expected


@SLOW
def test_no_false_alarm_under_saturation_and_a_compile(server):
    earlier = len(reports_of(server))
    inject(server, kind="compile", rank=0, seconds=TIMEOUT_S + 3)
    prompts, params = batch_of(96, 12)
    prompts[::8] = [random_prompt(499, seed) for seed in range(12)]
    assert all(len(tokens) == 12 for tokens in complete(server, prompts, params))
    assert len(reports_of(server)) == earlier


@SLOW
@pytest.mark.timeout(900)
def test_a_request_that_crashes_the_engine_fails_alone(server, plain):
    prompts, params = batch_of(6, 200)
    poison = next(token for token in range(1, VOCAB_SIZE) if all(token not in prompt for prompt in prompts))
    prompts[4].append(poison)
    with open_streams(server, prompts, params) as streams:
        for rank in (0, 1):
            inject(server, kind="raise", rank=rank, token_id=poison)
    server.http.delete("/debug/faults").raise_for_status()
    assert "brought the engine down" in streams.pop(4).error["message"]
    del prompts[4], params[4]
    assert [stream.token_ids for stream in streams] == tokens_of(plain.generate(prompts, params))


@SLOW
@pytest.mark.timeout(900)
def test_a_rebuild_outlasts_serves_health_checks(server, expected):
    """Serve gives a replica up after three failed checks, two seconds apart, and lets one take 30 s."""
    replica = server.process_named("ServeReplica:outrider:Model")

    def fire():
        inject(server, kind="stall", rank=0)
        old = server.actor("Rank0")
        wait_until(lambda: not old.is_running(), 60, "the rank to be killed")
        wait_until(partial(server.has_actor, "Rank0"), 60, "its successor")
        # A trickle of time is enough to look alive, and not enough to load.
        new, end_s = server.actor("Rank0"), time.monotonic() + 40
        while time.monotonic() < end_s:
            new.suspend()
            time.sleep(TIMEOUT_S - 2)
            new.resume()
            time.sleep(0.3)

    report, _, streams = drill(server, BATCH, expected, fire)
    assert report["recovery"]["seconds"] > 40 and all(stream.num_keep_alives > 10 for stream in streams)
    assert server.process_named("ServeReplica:outrider:Model") == replica

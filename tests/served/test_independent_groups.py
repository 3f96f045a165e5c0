"""Data parallelism without expert parallelism, in real processes, as a router such as llm-d's sees it."""

import time

import msgspec
import pytest
import zmq

from tests.support.drills import LONG_CONTEXT, batch_of, body_of, drilled_options, inject, open_streams, reports_of
from tests.support.engines import make_llm, random_prompt, tokens_of
from tests.support.servers import serve_run, wait_until
from tests.support.threaded import layout

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
PROMPT = random_prompt(70, 1)


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dp")
    events = {"enable_kv_cache_events": True, "endpoint": f"ipc://{folder}/e", "replay_endpoint": f"ipc://{folder}/r"}
    options = {**layout(dp=2), **drilled_options(folder, 8), "num_gpu_blocks_override": 400}
    with serve_run(tiny, options | {"kv_events_config": events, "enable_prompt_tokens_details": True}, folder) as each:
        yield each


def cached_tokens(server, dp_rank):
    body = body_of(PROMPT, batch_of(1, 2)[1][0])
    reply = server.http.post("/v1/completions", json=body, headers={"X-data-parallel-rank": str(dp_rank)})
    return reply.raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def events_of(server, suffix):
    with zmq.Context() as context, context.socket(zmq.DEALER) as asker:
        asker.rcvtimeo, events = 20_000, []
        asker.connect(f"ipc://{server.log.parent}/r{suffix}")
        asker.send_multipart([b"", bytes(8)])
        while payload := asker.recv_multipart()[-1]:
            events += msgspec.msgpack.decode(payload)[1]
        return events


def test_a_fault_in_one_group_leaves_the_other_serving_with_its_cache(server, tiny):
    batch = batch_of(6, 300)
    expected = tokens_of(make_llm(tiny, **LONG_CONTEXT).generate(*batch))
    assert [cached_tokens(server, dp_rank) for dp_rank in (0, 1, 0, 1)] == [0, 0, 64, 64]
    with open_streams(server, *batch) as streams:
        inject(server, kind="stall", rank=1)
        wait_until(lambda: reports_of(server), 60, "a report")
        wait_until(lambda: server.metrics()["dp_groups_ready"] == 1, 10, "the group to be down")
        num_served = 0
        while not reports_of(server)[0]["recovery"]:
            assert server.is_healthy() and cached_tokens(server, 0) == 64
            num_served += 1
            time.sleep(0.2)
    assert [stream.token_ids for stream in streams] == expected and num_served > 1
    [report] = reports_of(server)
    assert (report["recovery"]["replaced"], {each["group"] for each in report["processes"]}) == (["rank 1"], {1})
    assert [cached_tokens(server, dp_rank) for dp_rank in (0, 1)] == [64, 0]

    for suffix, num_epochs in (("", 1), ("_dp1", 2)):
        events = events_of(server, suffix)
        assert sum(each["type"] == "AllBlocksCleared" for each in events) == num_epochs
        assert sum(each.get("token_ids") == PROMPT[:64] for each in events) == num_epochs


def test_both_groups_are_rebuilt_at_once(server):
    earlier = len(reports_of(server))
    for name in ("Rank0", "Scheduler1"):
        server.actor(name).kill()
    wait_until(lambda: sum(bool(each["recovery"]) for each in reports_of(server)) == earlier + 2, 120, "both")
    replaced = sorted(each["recovery"]["replaced"] for each in reports_of(server)[earlier:])
    assert replaced == [["rank 0"], ["the scheduler of group 1"]]
    assert [cached_tokens(server, dp_rank) for dp_rank in (0, 1)] == [0, 0]


def test_a_scrape_describes_each_groups_cache(server):
    lines = [each for each in server.http.get("/metrics").text.splitlines() if each.startswith("vllm:cache_config")]
    assert len(lines) == 2
    assert all('block_size="16"' in each and 'num_gpu_blocks="400"' in each for each in lines)

"""Each of the soak's checks on metrics can fail."""

import subprocess

import pytest

from outrider.deploy.cli.soak.audits import CounterWatch, MemoryWatch, idle_violations
from outrider.deploy.cli.soak.cases import Case
from outrider.deploy.cli.soak.judge import kept_counts
from outrider.deploy.cli.soak.server import Series
from tests.support.servers import OUTRIDER, free_port


def series(name, value, **labels):
    return Series(name, {"replica": "a", **labels}, value, name.endswith("_total"))


def test_an_idle_server_holds_no_block_and_its_ranks_agree():
    def unrest(shares_experts, *others):
        return idle_violations([series("outrider:engine_info", 1, expert_parallel=shares_experts), *others])

    steps = [series("outrider:rank_steps_total", 7 + group, engine=str(group)) for group in (0, 1)]
    assert unrest("false", *steps, series("vllm:kv_cache_usage_perc", 0)) == []
    assert unrest("true", *steps) == ["the ranks of replica a count [7, 8] steps"]
    passes = [
        series(f"outrider:rank_draft_passes_{end}_total", len(end) + (end == "begun"), engine="0")
        for end in ("begun", "ended")
    ]
    assert unrest("false", *passes) == ["the ranks of replica a count [6, 5] draft passes"]
    assert unrest("false", series("vllm:kv_cache_usage_perc", 0.01)) == [
        "vllm:kv_cache_usage_perc{replica='a'} is 0.01"
    ]


def test_a_counter_may_not_fall_even_after_a_gap():
    watch = CounterWatch()
    scrapes = [[series("x_total", 5), series("gauge", 9)], [series("x_total", 8), series("gauge", 1)], []]
    assert not any(map(watch.falls_in, scrapes)) and watch.risen == {"x_total": 3}
    assert watch.falls_in([series("x_total", 7)]) == ["x_total{replica='a'} fell from 8 to 7"]


@pytest.mark.parametrize(
    ("sizes_mib", "verdicts"),
    [
        ([300, 330, 360, 390, 420, 450], [True]),
        ([300, 400, 405, 300, 400, 410], [False]),
        ([300, 900, 2700], []),
    ],
)
def test_memory_may_settle_and_not_climb(sizes_mib, verdicts):
    watch = MemoryWatch()
    for size in sizes_mib:
        watch.note([series("outrider:process_memory_bytes", size * 2**20, process="rank 0")])
    assert [growth.exceeds(0.05) for growth in watch.growths()] == verdicts


@pytest.mark.parametrize(
    ("logprobs", "top_p", "counts"),
    [
        ([-1, -2, -3, -4], 0.99, (3, 3)),
        ([-1, -2, -3, -3.005], 0.99, (2, 4)),  # at the edge of top-k
        ([-1, -2, -3, -4], 0.8, (2, 2)),
        ([-1, -2, -3, -4], 0.91, (2, 3)),  # the first two hold 0.90997
    ],
)
def test_only_a_token_at_a_filters_edge_is_in_doubt(logprobs, top_p, counts):
    assert kept_counts(Case(0, "", [], 1, 0, temperature=1, top_k=3, top_p=top_p), logprobs, 0.01) == counts


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("localhost:8000", "is no address like"),
        ("http://127.0.0.1:{port} --duraton 5", "Did you mean duration?"),
        ("http://127.0.0.1:{port} --concurrency 0", "option concurrency"),
        ("http://127.0.0.1:{port}/v1/ --timeout 0.5", "GET /health failed"),
        ("", "URL is required"),
    ],
)
def test_a_soak_that_cannot_run_says_why(flags, message):
    command = [*OUTRIDER, "soak", *flags.format(port=free_port()).split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and "Traceback" not in done.stderr

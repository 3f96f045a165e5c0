"""Recovery with the symmetric-memory back ends, between real processes on a CPU."""

import pytest

from tests.support.drills import LONG_CONTEXT, batch_of, drill, drilled_options, inject
from tests.support.engines import make_llm, tiny_options, tokens_of
from tests.support.servers import serve_run
from tests.support.threaded import SYMMETRIC, layout

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.mark.parametrize("sizes", [layout(dp=2, ep=True), layout(tp=2)], ids=["exchange", "all-reduce"])
def test_a_rank_that_waits_for_a_lost_one_keeps_its_weights(trained, tmp_path, sizes):
    options = tiny_options("mtp", device="cpu", **sizes, **SYMMETRIC, **drilled_options(tmp_path, 5))
    batch = batch_of(4, 100)
    expected = tokens_of(make_llm(trained[0], device="cpu", **LONG_CONTEXT).generate(*batch))
    with serve_run(trained[0], options, tmp_path) as server:
        for fault in ({"kind": "stall", "draft_pass": 3}, {"kind": "die"}):
            report, *_ = drill(server, batch, expected, lambda: inject(server, rank=1, **fault))  # noqa: B023
            waiting = next(each for each in report["processes"] if each["name"] == "rank 0")
            assert "in barrier" in waiting["stack"] and report["recovery"]["replaced"] == ["rank 1"]

"""EPLB in real processes."""

import re

import pytest

from tests.support.drills import LONG_CONTEXT, batch_of, complete, drilled_options, inject
from tests.support.engines import generate_counted, make_llm, tiny_options, tokens_of
from tests.support.servers import serve_run, wait_until
from tests.support.threaded import eplb, layout

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param(layout(dp=2, ep=True), id="DP+EP"),
        pytest.param(layout(tp=2, ep=True, pp=2), marks=pytest.mark.slow, id="TP+EP and PP"),
        pytest.param(layout(dp=2, ep=True) | {"device": "cuda"}, marks=pytest.mark.gpus, id="on GPUs"),
    ],
)
def test_experts_move_while_serving_and_a_rank_that_dies_in_a_move_gets_the_map(trained, tmp_path, sizes):
    one_rank, batch = (
        make_llm(trained[0], "mtp", async_scheduling=False, **LONG_CONTEXT),
        batch_of(6, 150, temperature=0),
    )
    results, alone = generate_counted(one_rank, *batch)
    options = eplb(window_size=10, step_interval=10, num_redundant_experts=2, log_balancedness=True)
    options |= sizes | drilled_options(tmp_path, 8) | {"async_scheduling": False}
    with serve_run(trained[0], tiny_options("mtp", **options), tmp_path) as server:
        inject(server, kind="die", rank=1, phase="swap")

        def has_moved_on():
            assert complete(server, *batch) == tokens_of(results)
            return server.metrics()["rebuilds"] == 1 and server.metrics()["expert_moves"] > 0

        wait_until(has_moved_on, 240, "a move, and the rank's replacement")
        before = server.metrics()
        assert complete(server, *batch) == tokens_of(results)
        assert (server.metrics() - before)["accepted_tokens"] == alone["accepted_tokens"]
        assert server.metrics()["expert_imbalance"] >= 1
    assert re.search(r"The busiest EP rank had 1\.\d\d times the mean load", server.log.read_text())

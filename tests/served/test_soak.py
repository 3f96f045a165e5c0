"""Soaks with faults. SOAK_SECONDS makes them as long as a release deserves."""

import os
import re

import pytest

from tests.support.drills import drilled_options
from tests.support.engines import tiny_options
from tests.support.servers import serve_run
from tests.support.threaded import layout
from tests.support.training import training_keys

DURATION_S = int(os.environ.get("SOAK_SECONDS", "90"))
pytestmark = [pytest.mark.slow, pytest.mark.timeout(DURATION_S + 900)]


@pytest.mark.parametrize(("module", "tp_size", "pp_size"), [("app", 2, 1), ("app", 1, 2), ("disaggregated", 1, 1)])
def test_a_soak_of_dp_ep_mtp(trained, tmp_path, module, tp_size, pp_size):
    options = drilled_options(tmp_path, 10, max_restarts=1000) | layout(tp=tp_size, dp=2, ep=True, pp=pp_size)
    # Few enough blocks for a burst to be preempted.
    options = tiny_options("mtp", num_gpu_blocks_override=96, api_key=["a", "b"], **options)
    with serve_run(trained[0], options, tmp_path, module) as server:
        sizes = "--round-seconds 15 --concurrency 12 --max-tokens 48"
        report = server.soak(f"--duration {DURATION_S} {sizes} --api-key a b")
    assert "ingress die" in report and "between 2 keys" in report
    assert int(re.search(r"faults +(\d+)", report)[1]) > DURATION_S // 90


def test_a_soak_while_a_head_is_trained(trained, tmp_path):
    keys = training_keys(tmp_path / "heads", training={"api_keys": ["a"], "time_share": 0.3})
    options = drilled_options(tmp_path, 10, max_restarts=1000) | layout(dp=2, ep=True)
    options = tiny_options(speculative_config=keys, api_key=["a", "b"], **options)
    with serve_run(trained[0], options, tmp_path) as server:
        sizes = "--round-seconds 6 --concurrency 8 --max-tokens 48"
        report = server.soak(f"--duration {max(420, DURATION_S)} {sizes} --api-key a b")
    assert "swap with a death" in report and "trainer die" in report

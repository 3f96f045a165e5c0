"""Hidden states from live traffic."""

import json

import pytest

from tests.support.captures import assert_captured, capturing, read_records
from tests.support.drills import LONG_CONTEXT, batch_of, complete, drill, drilled_options, inject
from tests.support.engines import make_llm, tiny_options, tokens_of
from tests.support.servers import OUTRIDER, free_port, running, serve_run, wait_until
from tests.support.threaded import layout


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_records_are_whole_after_a_recovery_and_a_ctrl_c(trained, tmp_path):
    options = drilled_options(tmp_path, 20) | layout(2, 2, True) | capturing(tmp_path / "states", write_interval=100)
    batch = batch_of(10, 90)
    expected = tokens_of(make_llm(trained[0], **LONG_CONTEXT).generate(*batch))
    with serve_run(trained[0], tiny_options("mtp", **options), tmp_path) as server:
        drill(server, batch, expected, lambda: inject(server, kind="die", rank=0))
        wait_until(lambda: server.metrics()["capture_records/saved"] == 10, 30, "the records")
        assert server.metrics()["capture_active"] == 2 and not read_records(tmp_path / "states")
    assert_captured(tmp_path / "states", trained[0], batch[0], expected)


@pytest.mark.slow
def test_sigterm_publishes_the_last_records(tiny, tmp_path):
    port, [config], batch = free_port(), capturing(tmp_path / "states").values(), batch_of(3, 8)
    flags = [f"--port={port}", "--dtype=float32", "--save-hidden-states-config", json.dumps(config)]
    with running([*OUTRIDER, "serve", tiny, *flags], port, tmp_path) as server:
        outputs = complete(server, *batch)
        server.process.terminate()
        assert server.process.wait(30) == 0
    assert_captured(tmp_path / "states", tiny, batch[0], outputs)

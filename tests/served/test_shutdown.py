"""Signals to `outrider serve` and its ingress."""

import json
import os
import re
import signal
import time
from contextlib import contextmanager

import pytest

from tests.support.drills import LONG_CONTEXT, batch_of, complete, drilled_options, inject, open_streams
from tests.support.engines import make_llm, tokens_of
from tests.support.servers import OUTRIDER, free_port, running, still_running, wait_until


@contextmanager
def terminated(model, folder, batch, timeout_s, pause_s):
    """Sends the signal amid open streams, which a pause of the rank keeps open."""
    port, options = free_port(), drilled_options(folder, 60) | {"shutdown_timeout": timeout_s}
    del options["enable_fault_injection"]
    flags = [f"--{name}={json.dumps(value)}" for name, value in options.items()]
    with running(
        [*OUTRIDER, "serve", model, f"--port={port}", "--enable-fault-injection", *flags], port, folder
    ) as server:
        family = server.family()
        with open_streams(server, *batch) as streams:
            inject(server, kind="compile", rank=0, seconds=pause_s)
            server.process.terminate()
            began_s = time.monotonic()
            wait_until(lambda: not server.is_healthy(), 10, "/health to fail")
            refusal = server.http.post("/v1/completions", json={"prompt": "a"})
            assert refusal.status_code == 503 and "shutting down" in refusal.text
            assert server.http.get("/live").status_code == 200 and server.metrics()["num_requests_running"] > 0
        assert server.process.wait(began_s + timeout_s - time.monotonic()) == 0
        print(f"it ended after {time.monotonic() - began_s:.1f} s")
        wait_until(lambda: not still_running(family), 10, "its processes to end")
        yield streams
    # Not any traceback: Ray prints one of its own when an answer arrives for a call that was just cancelled.
    assert not re.search("Request failed|A worker died|Exception during", server.log.read_text())
    assert not list((folder / "hangs").iterdir())


@pytest.mark.slow_on_cpu
def test_open_streams_finish_and_new_work_gets_a_503(tiny, tmp_path):
    batch = batch_of(20, 100)
    with terminated(tiny, tmp_path, batch, timeout_s=120, pause_s=3) as streams:
        assert [stream.token_ids for stream in streams] == tokens_of(make_llm(tiny, **LONG_CONTEXT).generate(*batch))


@pytest.mark.slow
def test_two_signals_at_once_end_it_though_another_thread_takes_them(tiny, tmp_path):
    port = free_port()
    with running([*OUTRIDER, "serve", tiny, f"--port={port}"], port, tmp_path) as server:
        server.wait_until_announced()
        family, thread_id = server.family(), next(x.id for x in server.process.threads() if x.id != server.process.pid)
        for number in (signal.SIGINT, signal.SIGTERM):
            os.kill(thread_id, number)
        assert server.process.wait(30) == 0
        wait_until(lambda: not still_running(family), 10, "its processes to end")
    assert "Traceback" not in server.log.read_text()


@pytest.mark.slow
def test_a_killed_ingress_comes_back_on_the_same_port(tiny, tmp_path):
    port = free_port()
    with running([*OUTRIDER, "serve", tiny, f"--port={port}"], port, tmp_path) as server:
        # The port answers a moment before Serve counts the start as done, and a death until then fails the start.
        server.wait_until_announced()
        expected, ingress = complete(server, *batch_of(2, 8)), server.process_named("ServeReplica:outrider:Ingress")
        ingress.kill()
        wait_until(lambda: not still_running([ingress]) and server.is_healthy(), 120, "a new ingress")
        assert complete(server, *batch_of(2, 8)) == expected


@pytest.mark.slow
def test_streams_that_outlast_the_timeout_end_with_an_error(tiny, tmp_path):
    with terminated(tiny, tmp_path, batch_of(20, 400), timeout_s=10, pause_s=600) as streams:
        assert all("shutting down" in stream.error["message"] for stream in streams)

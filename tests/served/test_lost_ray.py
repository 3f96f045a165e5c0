"""Ray's own processes die or freeze under a server."""

import time

import psutil
import pytest

from tests.support.drills import batch_of, drilled_options, inject, open_streams
from tests.support.launches import COMMANDS, kill_session, launched, session_of
from tests.support.servers import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("fire", ["kill", "suspend"])
@pytest.mark.parametrize(
    ("program", "name"), [("/raylet", "Ray's raylet"), ("/gcs_server", "Ray's GCS")], ids=["raylet", "gcs"]
)
def test_streams_end_with_an_error_and_the_command_fails(command, fire, program, name, tiny, tmp_path):
    with launched(command, tiny, drilled_options(tmp_path, 30), tmp_path) as server:
        [victim] = server.wait_until_healthy().titled(program)
        with open_streams(server, *batch_of(4, 400)) as streams:
            inject(server, kind="compile", rank=0, seconds=600)
            getattr(victim, fire)()
            began_s = time.monotonic()
            try:
                assert server.process.wait(90) != 0
            except psutil.TimeoutExpired:
                kill_session(server.process)
                raise
        print(f"it ended after {time.monotonic() - began_s:.1f} s")
        assert all(name in stream.error["message"] for stream in streams)
        assert f"outrider: {name}" in server.log.read_text()
        wait_until(lambda: not session_of(server.process), 30, "its processes to end")

"""What a start shows, what it leaves out, and the environment that it gives OpenMP."""

import io
import logging
import os
import subprocess
import sys

import pytest

from outrider.deploy.api.server.listener import HttpAddress
from outrider.deploy.loopback import loopback_environment
from outrider.deploy.runtime.announcement import announcement, describe_engine
from outrider.deploy.runtime.quiet import QuietStream
from outrider.engine.startup import download_progress, stages
from outrider.engine.startup.hub import fetch
from tests.support.engines import make_llm
from tests.support.hub import MODEL, mock_hub, use_hub

WHEN = "2026-01-02 03:04:05,678"
NOTICES = [
    f"{WHEN}\tINFO worker.py:2016 -- Started a local Ray instance. View the dashboard at \x1b[1m\x1b[32mhttp://a",
    f"{WHEN}\tSUCC scripts.py:562 -- \x1b[32mSubmitted deploy config successfully.\x1b[39m",
    f"INFO {WHEN} controller build_a_1 -- Importing application 'a' with arguments {{'api_key': 'secret'}}.",
    f"INFO {WHEN} outrider_Ingress a1 -- Started <ray.serve._private.router.SharedRouterLongPollClient object>.",
    f"WARNING {WHEN} controller 1 -- Deployment 'Model' has 1 replicas that have taken more than 30s to initialize.",
]
NEWS = [
    f"ERROR {WHEN} controller 1 -- Exception in Replica(id='a'), the replica will be stopped.",
    f"WARNING {WHEN} controller 1 -- Deployment 'Model' has 1 replicas that have taken more than 30s to be scheduled.",
    f"{WHEN}\tWARNING worker.py:1 -- A worker died or was killed while executing a task",
    f'WARNING {WHEN} outrider_Ingress a1 -- Request refused: {{"path": "INFO {WHEN} controller "}}',
    "Traceback (most recent call last):",
    "",
]


@pytest.fixture
def shown(caplog, monkeypatch):
    """Every step of a stage has its line."""
    monkeypatch.setattr(stages, "PERIOD_S", 0)
    caplog.set_level(logging.INFO, "outrider")
    return caplog


def test_only_notices_and_colours_are_left_out():
    stream = QuietStream(passed := io.StringIO())
    for line in (*NOTICES, *NEWS, "\x1b[33m(raylet)\x1b[0m out of disk"):
        print(line, file=stream)
    print("\r40%", end="", file=stream, flush=True)
    assert passed.getvalue().split("\n") == [*NEWS, "(raylet) out of disk", "\r40%"]


def test_a_stage_has_a_line_only_every_few_seconds(caplog):
    caplog.set_level(logging.INFO, "outrider")
    stage = stages.Stage("Loading", 12, clock=iter(range(100)).__next__)
    for _ in range(12):
        stage.advance()
    assert caplog.messages == ["Loading.", "Loading: 41% after 5 s.", "Loading: 83% after 10 s."]


def test_weights_and_warm_up_are_shown_and_the_last_line_has_the_facts(tiny, tiny_draft, shown):
    adaptive = {"enable_adaptive_verification": True, "lookup": "suffix"}
    llm = make_llm(tiny, tiny_draft, draft_options=adaptive, served_model_name="m")
    for role in ("model", "draft model"):
        first, *steps = (each for each in shown.messages if each.startswith(f"Loading the {role}'s weights"))
        shares = [int(each.rpartition(": ")[2].partition("%")[0]) for each in steps]
        assert "GiB" in first and shares == sorted(shares) and shares[0] < 10 and 90 < shares[-1] < 100
        assert f"Warming up the {role}, and timing its passes." in shown.messages
    line = announcement(HttpAddress("::1", 80).url(True), describe_engine(llm._factory._config, 100))
    assert line.startswith("Outrider is serving at https://[::1]:80/v1 with model 'm' on ")
    assert line.endswith(f"drafter draft_model {tiny_draft!r} + suffix (up to 3 tokens), KV cache for 1,600 tokens.")


def test_a_download_shows_in_a_pipe_but_not_once_it_is_cached(tmp_path, shown, monkeypatch):
    (tmp_path / "weights").write_bytes(bytes(25_000_000))
    monkeypatch.setattr(download_progress, "SHOWN_BYTES", 1_000_000)
    with mock_hub(tmp_path) as hub:
        use_hub(hub, monkeypatch)
        fetch(MODEL, None, str(tmp_path / "cache"), ["weights"])
        first, *steps = (each for each in shown.messages if each.startswith("Downloading"))
        assert first == f"Downloading {MODEL}." and steps and all(" of 25 MB after " in each for each in steps)
        shown.clear()
        fetch(MODEL, None, str(tmp_path / "cache"), ["weights"])
        assert "Downloading" not in shown.text


def test_rays_token_is_private_and_is_kept(tmp_path):
    def token():
        path = tmp_path / loopback_environment({"HOME": str(tmp_path)})["HOME"] / ".ray" / "auth_token"
        assert path.stat().st_mode & 0o077 == 0 and list(path.parent.iterdir()) == [path]
        return path.read_text()

    assert len(first := token()) == 64 and token() == first


@pytest.mark.parametrize(
    ("module", "given", "expected"), [("engine.llm", {}, "0"), ("engine", {"OMP_WAIT_POLICY": "ACTIVE"}, "30000000000")]
)
def test_openmp_does_not_spin_unless_it_is_told_to(module, given, expected):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))}
    env |= {"OMP_DISPLAY_ENV": "VERBOSE", **given}
    command = [sys.executable, "-c", f"import outrider.{module}, torch"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200, check=True)
    assert f"GOMP_SPINCOUNT = '{expected}'" in done.stderr

"""`outrider bench`, as a user runs it."""

import json
import subprocess
import threading
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from outrider.deploy.cli.bench import contenders, rounds
from outrider.deploy.cli.bench.clients import Reply
from outrider.deploy.cli.bench.command import run_bench
from outrider.deploy.cli.bench.contenders import Contender, Lineup
from outrider.deploy.cli.bench.figures import speed_up, summarise
from outrider.deploy.cli.bench.rounds import Turn
from outrider.deploy.cli.bench.settings import BenchSettings
from outrider.models.errors import StartupError
from tests.support.servers import OUTRIDER

NGRAM = {"method": "ngram", "num_speculative_tokens": 2}


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_it_compares_two_drafters_with_plain_decoding(tiny, tmp_path):
    (tmp_path / "prompts.txt").write_text("one\n" + "too long " * 2000 + "\ntwo\nthree\n")
    drafter = {"model": str(tiny), "num_speculative_tokens": 2, "enable_adaptive_verification": False}
    flags = (
        "--concurrency 1 3 --num-requests 4 --max-tokens 10 --ignore-eos --temperature 1 --dtype float32 --repeats 2"
    )
    command = [*OUTRIDER, "bench", tiny, "prompts.txt", *flags.split(), "--speculative-config", json.dumps(drafter)]
    done = subprocess.run([*command, "--drafters", json.dumps(NGRAM)], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "line 2 is skipped" in done.stderr and done.stdout.count("8/8") == 4
    runs = json.loads((tmp_path / "bench/results.json").read_text())["runs"]
    found = [(run["concurrency"], run["tokens"], run["acceptance_by_position"], run["equal_answers"]) for run in runs]
    assert found[:4] == [(1, 80, [], None), (3, 80, [], None), (1, 80, [1, 1], 8), (3, 80, [1, 1], 8)]
    assert [run["server"] for run in runs[::2]] == ["plain", "draft_model", "ngram"]
    assert (tmp_path / "bench/plot.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "bench/servers.log").read_text().count("Outrider is serving") == 3


@contextmanager
def other_server(asked, choices=({"token_ids": [7]}, {"token_ids": [8, 9], "finish_reason": "length"})):
    """One that needs a key and a model's name, and has no metrics."""

    class Handler(BaseHTTPRequestHandler):
        def reply(self, text):
            is_allowed = self.headers["Authorization"] == "Bearer sesame"
            self.send_response(401 if not is_allowed else 200 if text else 404)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            self.reply(json.dumps({"data": [{"id": "theirs", "max_model_len": 64}]}) * (self.path == "/v1/models"))

        def do_POST(self):
            asked.append((self.server.server_port, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            events = [*({"choices": [each]} for each in choices), {"choices": [], "usage": {}}]
            self.reply("".join(f"data: {json.dumps(each)}\n\n" for each in events) + "data: [DONE]\n\n")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def by_url(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    (tmp_path / "prompts.txt").write_text("one\n" + "x" * 70)
    given = {"model": str(tiny), "prompts": "prompts.txt", "concurrency": [1], "num_requests": 1, "max_tokens": 3}
    return lambda *urls, **changes: run_bench(given | {"urls": list(urls), "api_key": ["sesame"]} | changes)


def test_running_servers_take_turns(by_url, tmp_path, capsys):
    asked = []
    with other_server(asked) as first, other_server(asked) as second:
        assert by_url(first, f"{second}/v1/") == 0
    timed = [(f"http://127.0.0.1:{port}", body) for port, body in asked if body["cache_salt"] != "warm-up"]
    assert [url for url, _ in timed] == [second, first, first, second, second, first]
    assert {body["model"] for _, body in timed} == {"theirs"} and len({body["cache_salt"] for _, body in timed}) == 6
    saved = (tmp_path / "bench/results.json").read_text()
    found = [(run["server"], run["tokens"], run["equal_answers"]) for run in json.loads(saved)["runs"]]
    assert found == [(first, 9, None), (second, 9, 3)] and "api_key" not in saved
    assert "line 2 is skipped" in capsys.readouterr().err


def test_a_running_server_that_cannot_be_measured_is_named(by_url, capsys):
    with other_server([], [{"text": "a", "finish_reason": "stop"}]) as url:
        with pytest.raises(StartupError, match=r"cannot list the models of http://127.* \(.*401"):
            by_url(url, api_key=["wrong"])
        with pytest.raises(StartupError, match="option dtype: it cannot change a server that is already running"):
            by_url(url, dtype="float32")
        with pytest.raises(StartupError, match="holds a user name"):
            by_url(url.replace("//", "//me:secret@"))
        assert by_url(url) == 1 and "must support return_token_ids" in capsys.readouterr().err


@pytest.mark.parametrize(("num_blocks", "run_together"), [(10**6, True), (10, False)])
def test_servers_run_together_only_if_they_fit(tiny, tmp_path, monkeypatch, num_blocks, run_together):
    monkeypatch.setattr(contenders, "_blocks_together", lambda _: num_blocks)
    settings = BenchSettings.parse({"prompts": "p", "drafters": [NGRAM, json.dumps(NGRAM)]})
    lineup = contenders.OwnServers({"model": str(tiny)}, settings).lineup(100, tmp_path)
    assert lineup.run_together == run_together
    assert [each.name for each in lineup.contenders] == ["plain", "ngram #2", "ngram #3"]


def test_servers_that_do_not_fit_together_never_overlap(monkeypatch):
    events = []

    @contextmanager
    def server(name):
        events.append(f"+{name}")
        yield name
        events.append(f"-{name}")

    monkeypatch.setattr(rounds, "_take_turn", lambda name, _, load, __: events.append(f"{name}{load}"))
    lineup = Lineup([Contender(name, lambda name=name: server(name)) for name in "ab"], "", None, run_together=False)
    rounds.run_rounds(lineup, [[1]], BenchSettings.parse({"prompts": "p", "concurrency": [8, 1], "repeats": 2}))
    assert " ".join(events) == "+b b1 b8 -b +a a1 a8 a1 a8 -a +b b1 b8 -b"


@pytest.fixture
def run():
    replies = [Reply([1] * 5, 0, 0.1, 0.5, [0.1, 0.3]), Reply([1] * 3, 1, 1.3, 2, [0.7])]
    counts = {"drafts_total": 2, "accepted_tokens_total": 3}
    counts |= {"accepted_tokens_per_pos_total0": 2, "accepted_tokens_per_pos_total1": 1}
    turn = Turn(replies, {f"vllm:spec_decode_num_{name}": count for name, count in counts.items()})
    return summarise(Contender("a", None), 1, [turn, turn])


def test_the_figures_of_a_run(run):
    assert (run.tokens_per_second, run.acceptance_length, run.acceptance_by_position) == (4, 2.5, [1, 0.5])
    assert (run.first_token.median_ms, run.per_token.median_ms, run.drafted_share) == pytest.approx((200, 225, 2 / 3))
    assert (run.inter_token.median_ms, run.tokens_per_step) == pytest.approx((300, 2))


@pytest.mark.parametrize(
    ("rates", "interval", "noise"),
    [
        # The intervals are scipy.stats.t.interval's, on the logarithms.
        ([1.5, 1.6, 1.55], (1.430, 1.679), None),
        ([0.8, 0.82, 0.81, 0.8], (0.792, 0.823), None),
        ([4.46, 1.47, 1.1], (0.308, 12.106), "the rounds differ"),
        ([4.4, 4.5], (3.858, 5.133), "allows at most 2.00x"),
        ([1.5], None, "one round"),
    ],
)
def test_a_speed_up_says_when_it_is_noise(run, rates, interval, noise):
    gain = speed_up(*(replace(run, round_tokens_per_second=each) for each in (rates, [1] * len(rates))), True)
    assert (gain.low, gain.high) == (pytest.approx(interval, rel=0.005) if interval else (None, None))
    assert noise in gain.noise if noise else gain.noise is None


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"speculative_config": None}, "no drafter to compare"),
        ({"concurrency": [0]}, "concurrency"),
        ({"drafters": ['{"method": "ngarm"}']}, "ngarm"),
        ({"drafters": ["{"]}, "drafters.*not valid JSON"),
        ({"prompts": "missing.jsonl"}, "cannot read 'missing.jsonl'"),
        ({"output_directory": "earlier"}, "holds a results.json"),
        ({"max_tokens": 10**6}, "no prompt of 'prompts.txt' can be used"),
    ],
)
def test_bad_input_is_refused_before_a_server_starts(tiny, tmp_path, monkeypatch, changes, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.txt").write_text("one\n")
    (tmp_path / "earlier").mkdir()
    (tmp_path / "earlier/results.json").write_text("kept")
    with pytest.raises(StartupError, match=cause):
        run_bench({"model": str(tiny), "prompts": "prompts.txt", "speculative_config": NGRAM} | changes)
    assert (tmp_path / "earlier/results.json").read_text() == "kept"

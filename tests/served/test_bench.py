"""`outrider bench`, as a user runs it."""

import json
import subprocess

import pytest

from outrider.deploy.cli.bench.clients import Reply
from outrider.deploy.cli.bench.command import run_bench
from outrider.deploy.cli.bench.figures import summarise
from outrider.models.errors import StartupError
from tests.support.servers import OUTRIDER

NGRAM = {"method": "ngram", "num_speculative_tokens": 2}


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_it_compares_two_servers(tiny, tmp_path):
    (tmp_path / "prompts.txt").write_text("one\n" + "too long " * 2000 + "\ntwo\nthree\n")
    drafter = {"model": str(tiny), "num_speculative_tokens": 2, "enable_adaptive_verification": False}
    flags = "--concurrency 1 3 --num-requests 4 --max-tokens 10 --ignore-eos --temperature 1 --dtype float32"
    command = [*OUTRIDER, "bench", tiny, "prompts.txt", *flags.split(), "--speculative-config", json.dumps(drafter)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "line 2 is skipped" in done.stderr and done.stdout.count("4/4") == 2
    runs = json.loads((tmp_path / "bench/results.json").read_text())["runs"]
    found = [(run["concurrency"], run["tokens"], run["acceptance_by_position"], run["equal_answers"]) for run in runs]
    assert found == [(1, 40, [], None), (3, 40, [], None), (1, 40, [1, 1], 4), (3, 40, [1, 1], 4)]
    assert (tmp_path / "bench/plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_figures_of_a_run():
    replies = [Reply([1] * 5, 0, 0.1, 0.5), Reply([1] * 3, 1, 1.3, 2)]
    counts = {"drafts_total": 2, "accepted_tokens_total": 3}
    counts |= {"accepted_tokens_per_pos_total0": 2, "accepted_tokens_per_pos_total1": 1}
    run = summarise(replies, 1, {f"vllm:spec_decode_num_{name}": count for name, count in counts.items()}, 2)
    assert (run.tokens_per_second, run.acceptance_length, run.acceptance_by_position) == (4, 2.5, [1, 0.5])
    assert (run.first_token.median_ms, run.per_token.median_ms, run.drafted_share) == pytest.approx((200, 225, 2 / 3))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"speculative_config": None}, "no drafter to compare"),
        ({"concurrency": [0]}, "concurrency"),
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

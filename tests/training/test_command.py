"""`outrider train`."""

import json
import os
import signal

import pytest

from outrider.deploy.cli.flags import parse_flags
from outrider.deploy.cli.train import run as run_module
from outrider.deploy.cli.train.command import _parse, run_train
from outrider.engine import StartupError
from outrider.engine.training import local
from outrider.engine.training import trainer as trainer_module
from outrider.engine.training.pacer import Pacer
from tests.support.checkpoints import tokenizer
from tests.support.engines import random_prompt
from tests.support.training import SMALL

PROMPTS = [f"secret {tokenizer().decode(random_prompt(6, seed))}" for seed in range(80)]


@pytest.fixture
def train(trained, tmp_path, monkeypatch, small_batches):
    monkeypatch.setattr(run_module, "time", local.time)
    monkeypatch.setattr(run_module, "_POLL_S", 0.5)
    monkeypatch.setattr(run_module, "_REST_S", 0)

    def run(prompts, flags=f"--output-directory {tmp_path}/heads"):
        (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, prompts)))
        flags += " --max-tokens 40 --max-model-len 128 --max-num-seqs 8 --raw-prompts --gpu-memory-utilization 0.5"
        flags += " --speculative-config.online_training.buffer_gib 0.01"
        return run_train(parse_flags(["train", trained[0], f"{tmp_path}/in.jsonl", *flags.split()]))

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield run
    for pair in handlers.items():
        signal.signal(*pair)


def history_in(folder):
    return json.loads((folder / "heads/train.json").read_text())


def test_an_interrupted_run_goes_on_and_a_finished_one_takes_only_new_prompts(train, tmp_path, monkeypatch, capsys):
    save = run_module.save_history

    def interrupting(folder, history, title):
        save(folder, history, title)
        if history.learnt:
            os.kill(os.getpid(), signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(run_module, "save_history", interrupting)
        assert train(PROMPTS[:64]) == 130
    first = history_in(tmp_path)
    assert 0 < len(first["learnt"]) < 64 and (tmp_path / "heads/latest/config.json").exists()

    capsys.readouterr()
    assert train([*PROMPTS[:64], "x" * 500]) == 0
    output, second = capsys.readouterr(), history_in(tmp_path)
    assert f"{64 - len(first['learnt'])} prompts were answered" in output.out and "line 65 is skipped" in output.err
    assert len(second["learnt"]) == 64 and second["points"][: len(first["points"])] == first["points"]
    # One judgement has a few answers, and varies by 0.1 either way.
    lengths = [point["length"] for point in second["points"][len(first["points"]) :]]
    assert max(lengths) > 1.15 and f"{lengths[-1]:.2f} on held-out" in output.out
    assert (tmp_path / "heads/acceptance.png").read_bytes().startswith(b"\x89PNG")

    assert train(PROMPTS) == 0
    assert "16 prompts were answered" in capsys.readouterr().out
    assert not [path for path in (tmp_path / "heads").rglob("*.*") if b"secret" in path.read_bytes()]


def test_answers_wait_for_a_trainer_that_is_behind(train, tmp_path, monkeypatch):
    """The buffer holds a quarter of the answers, and the trainer works only while the engine is idle."""
    monkeypatch.setattr(Pacer, "may_work", lambda self, now_s, is_idle: is_idle)
    for module in (run_module, trainer_module):
        monkeypatch.setattr(module, "buffer_rows", lambda config: 900)
    assert train(PROMPTS, f"--output-directory {tmp_path}/heads --temperature 0") == 0
    # One answer in eight is held out, and each token of the others is an anchor four times.
    expected = len(PROMPTS) * 7 / 8 * 40 * 4 / (SMALL.num_windows * SMALL.num_anchors)
    assert history_in(tmp_path)["points"][-1]["steps"] > 0.7 * expected


def test_too_few_prompts_fail_and_say_so(train, capsys):
    assert train(PROMPTS[:1]) == 1
    assert "no head has beaten plain decoding" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"), [("", "give it once"), ("--output-directory {}/in.jsonl/x", "Not a dir")]
)
def test_it_needs_a_folder(train, tmp_path, flags, message):
    with pytest.raises(StartupError, match=f"output_directory: .*{message}"):
        train(PROMPTS, flags.format(tmp_path))


def test_it_takes_vllms_flags_for_the_drafter():
    flags = "train m p.jsonl --output-directory heads --spec-method eagle3 --spec-tokens 3"
    speculation = _parse(parse_flags(flags.split()))[1].speculative_config
    assert (speculation.method, speculation.depth, speculation.online_training.time_share) == ("eagle3", 3, 0.5)

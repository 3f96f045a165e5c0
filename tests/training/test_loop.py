"""From no head to a saved one, in an `LLM` on the toy language."""

import json
import math
import os
import shutil
import stat
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from outrider.engine.config.parallel import DRAFT, TARGET, ActorId
from outrider.engine.messages import StepResult
from outrider.engine.training import folder as folder_module
from outrider.engine.training.feed.reader import RingReader
from outrider.engine.training.learning.learner import Learner
from outrider.models.heads.trainable.head import Windows
from tests.support.engines import generate_counted, make_llm, read_metrics, tokens_of
from tests.support.head_references import import_reference
from tests.support.training import settle, traffic, training_llm, use_small_batches

pytestmark = pytest.mark.usefixtures("small_batches")


def length_of(llm, batch):
    _, counts = generate_counted(llm, *batch)
    return 1 + counts["accepted_tokens"] / counts["drafts"]


def learn(llm, rounds=2, first_seed=0):
    outputs = []
    for number in range(rounds):
        outputs += tokens_of(llm.generate(*traffic(16, first_seed + 16 * number)))
        metrics = settle(llm)
    return outputs, metrics


def test_a_step_after_the_trainers_work_is_not_timed(trained, tmp_path, monkeypatch):
    llm, events = training_llm(trained[0], tmp_path / "heads"), []
    rank, step = llm._engine.roles[ActorId(TARGET)], Learner.step
    send = rank.send

    def note_result(actor_id, message):
        if actor_id.role == DRAFT and isinstance(message, StepResult):
            events.append("untimed" if message.time_s is None else "timed")
        send(actor_id, message)

    monkeypatch.setattr(rank, "send", note_result)
    monkeypatch.setattr(Learner, "step", lambda *args: events.append("work") or step(*args))
    for number in range(2):
        llm.generate(*traffic(16, 16 * number))
    pairs = set(pairwise(events))
    assert {("work", "untimed"), ("untimed", "timed")} <= pairs and ("work", "timed") not in pairs


@pytest.mark.parametrize("method", ["dspark", "eagle3"])
def test_it_learns_changes_no_token_and_goes_on_after_a_restart(trained, tmp_path, method):
    plain, heads, unseen = make_llm(trained[0]), tmp_path / "heads", traffic(32, 1000)
    llm = training_llm(trained[0], heads, method, {"keep_last": 2})
    assert generate_counted(llm, *traffic(1, 999))[1]["draft_tokens"] == 0
    outputs, metrics = learn(llm, 4)
    assert outputs == tokens_of(plain.generate(*traffic(64)))
    # A rollback takes a version too.
    version = int(metrics["trainer_saved_version"])
    assert version - metrics["trainer_rollbacks"] == metrics["trainer_promotions"] > 2
    assert metrics["trainer_held_out_length"] > 1.5

    assert sorted(os.listdir(heads)) == [
        ".lock",
        f"head-{version - 1:06}",
        f"head-{version:06}",
        "heads.json",
        "latest",
    ]
    assert not [path for path in (heads, *heads.rglob("*")) if stat.S_IMODE(path.stat().st_mode) & 0o077]
    served = length_of(make_llm(trained[0], str(heads / "latest")), unseen)
    assert served > 1.6

    # This one learns no more, so it must draft exactly as the saved head does.
    restarted = training_llm(trained[0], heads, method)
    restarted._engine._training.tick = lambda: None
    assert length_of(restarted, unseen) == served
    assert read_metrics(restarted.metrics())["head_version/0"] == version

    # speculators imports this only while it loads, when its dependencies are no longer on the path.
    import_reference("speculators.utils.loading")
    loaded = import_reference("speculators").SpeculatorModel.from_pretrained(heads / "latest")
    assert loaded.config.speculators_model_type == method
    assert all(each.isfinite().all() for each in loaded.parameters())


def test_a_running_request_goes_on_across_swaps_under_the_adaptive_policy(trained, tmp_path):
    options = {"batch_invariant": True, "dtype": "bfloat16"}
    llm = training_llm(
        trained[0], tmp_path, training={"time_share": 1}, keys={"enable_adaptive_verification": True}, **options
    )
    assert llm._config.lookup_method == "suffix"
    batch = traffic(96, max_tokens=40)
    assert tokens_of(llm.generate(*batch)) == tokens_of(make_llm(trained[0], **options).generate(*batch))
    assert read_metrics(llm.metrics())["head_version/0"] >= 2


@pytest.fixture(scope="module")
def learnt(trained, tmp_path_factory):
    """A folder with a good head."""
    heads = tmp_path_factory.mktemp("learnt")
    with pytest.MonkeyPatch.context() as patch:
        use_small_batches(patch)
        learn(training_llm(trained[0], heads), 3)
    return heads


@pytest.fixture
def resumed(trained, learnt, tmp_path):
    llm = training_llm(trained[0], shutil.copytree(learnt, tmp_path / "heads", symlinks=True))
    return llm, llm._engine._training._trainer


@pytest.mark.parametrize(("temperature", "tolerance"), [(0, 0.02), (1, 0.08)])
def test_the_judge_finds_the_length_that_serving_does(resumed, temperature, tolerance):
    llm, trainer = resumed
    llm._engine._training.tick = lambda: None
    reader, (prompts, params) = RingReader(llm._engine.roles[ActorId(TARGET)].tap.ring, 999), traffic(16, 1000, 110)
    served = length_of(llm, (prompts, [each.clone(temperature=temperature) for each in params]))
    trainer._model.__init__(trainer._model.spec, 3, trainer._teacher.embedding, 128)
    pieces = [piece.rows for piece in reader.read(0) + reader.read(9)]
    padded = (
        pad_sequence([*field, field[0].new_zeros(128, *field[0].shape[1:])], True, -1)[:-1]
        for field in zip(*pieces, strict=True)
    )
    windows = Windows._make(padded)
    windows.next_tokens.clamp_(min=0)
    assert trainer._judge.lengths([trainer._current], windows) == [pytest.approx(served, rel=tolerance)]


def test_a_worse_candidate_is_not_promoted(resumed, monkeypatch):
    (llm, trainer), candidate = resumed, Learner.candidate
    version = trainer.head.version
    monkeypatch.setattr(Learner, "candidate", lambda self: {name: 0 * each for name, each in candidate(self).items()})
    _, metrics = learn(llm)
    assert metrics["trainer_candidate_length"] < metrics["trainer_held_out_length"]
    assert metrics["trainer_promoted_version"] == version


def test_a_head_that_turns_out_worse_is_rolled_back(trained, learnt, resumed, monkeypatch, tmp_path):
    (llm, trainer), candidate = resumed, Learner.candidate
    good, lengths = (tmp_path / "heads/latest/model.safetensors").read_bytes(), trainer._judge.lengths
    monkeypatch.setattr(
        Learner, "candidate", lambda self: {name: each.roll(1, -1) for name, each in candidate(self).items()}
    )
    lucky = iter([[9.0, 2.0]])
    trainer._judge.lengths = lambda *args: next(lucky, None) or lengths(*args)
    version, (_, metrics) = trainer.head.version, learn(llm)
    assert (metrics["trainer_promotions"], metrics["trainer_rollbacks"]) == (1, 1)
    assert os.readlink(tmp_path / "heads/latest") == f"head-{version + 2:06}"
    assert (tmp_path / "heads/latest/model.safetensors").read_bytes() == good
    before = make_llm(trained[0], str(learnt / "latest"))
    assert length_of(llm, traffic(8, 1000)) == length_of(before, traffic(8, 1000)) > 1.5


@pytest.mark.parametrize("fault", ["nan", "out of memory"])
def test_a_trainer_that_fails_is_replaced_and_keeps_the_head(resumed, monkeypatch, fault):
    (llm, trainer), loss, faults = resumed, Learner._losses, [fault]
    version = trainer.head.version

    def failing(*args):
        kind = faults.pop() if faults else None
        if kind == "out of memory":
            raise torch.OutOfMemoryError("no more")
        return tuple(each * (math.nan if kind else 1) for each in loss(*args))

    monkeypatch.setattr(Learner, "_losses", failing)
    _, metrics = learn(llm)
    assert metrics["trainer_restarts"] == 1 and metrics["trainer_steps"] > 0
    assert metrics["trainer_promoted_version"] >= version
    assert length_of(llm, traffic(8, 1000)) > 1.5


def test_a_heads_length_stays_in_the_metrics_until_a_new_trainer_has_judged(resumed):
    llm, _ = resumed
    _, before = learn(llm, rounds=1)
    llm._engine._training._tick_trainer = partial(next, iter([None]), False)
    assert settle(llm)["trainer_held_out_length"] == before["trainer_held_out_length"] > 1
    assert "held_out_length" not in llm._engine._training._trainer.status().gauges


def test_a_full_disk_stops_only_the_saving(trained, tmp_path, monkeypatch, caplog):
    write = folder_module.write_private
    monkeypatch.setattr(
        folder_module, "write_private", lambda path, data: write("/dev/full" if len(data) > 9999 else path, data)
    )
    llm = training_llm(trained[0], tmp_path)
    _, metrics = learn(llm, 3)
    assert metrics["trainer_failed_saves"] and not metrics["trainer_saved_version"]
    assert "No space left on device" in caplog.text
    assert length_of(llm, traffic(8, 1000)) > 1.4
    assert not list(tmp_path.glob("head-*")) and json.loads((tmp_path / "heads.json").read_text())["version"] == 1

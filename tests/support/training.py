"""Online training at a size that tiny models learn from in seconds."""

import time
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest

from outrider.engine import SamplingParams
from outrider.engine.config import training
from outrider.engine.training import local
from outrider.engine.training.trainer import Trainer
from tests.support.engines import make_llm, random_prompt, read_metrics

SMALL = training.BatchShape(num_windows=2, window_rows=96, num_anchors=48, num_tokens=64, max_steps_unjudged=20)
_TICK_S = 1 / 256
# More than it takes the trainer to see that the engine is idle.
_QUIET_TURNS = 100


def use_small_batches(monkeypatch):
    for device in training.BATCH_SHAPES:
        monkeypatch.setitem(training.BATCH_SHAPES, device, SMALL)
    # Time passes only as it is read, so that a busy machine trains the same head as an idle one.
    clock = partial(next, count(0.0, _TICK_S))
    monkeypatch.setattr(local, "time", SimpleNamespace(monotonic=clock, sleep=time.sleep))
    monkeypatch.setattr(local, "Trainer", partial(Trainer, clock=clock))


@pytest.fixture
def small_batches(monkeypatch):
    use_small_batches(monkeypatch)


def training_keys(folder, method="dspark", training=(), **keys):
    own = {"output_directory": str(folder), "buffer_gib": 0.01, "max_recorded_requests": 16, **dict(training)}
    fixed = {"num_speculative_tokens": 3, "enable_adaptive_verification": False}
    return {"method": method, **fixed, "online_training": own, **keys}


def training_llm(model, folder, method="dspark", training=(), keys=(), **options):
    return make_llm(model, speculative_config=training_keys(folder, method, training, **dict(keys)), **options)


def traffic(count, first_seed=0, max_tokens=48):
    seeds = range(first_seed, first_seed + count)
    params = [SamplingParams(seed=n, temperature=0.7 * (n % 2), max_tokens=max_tokens, ignore_eos=True) for n in seeds]
    return [random_prompt(3 + seed % 9, seed) for seed in seeds], params


def settle(llm):
    """Lets the trainer take in every row, use up its steps and save. Returns the metrics."""
    host, deadline_s, num_quiet = llm._engine._training, time.monotonic() + 120, 0
    while num_quiet < _QUIET_TURNS:
        llm._engine.advance()
        if saving := host._trainer.saver._job:
            saving.result()
        num_quiet = 0 if host._trainer.status().gauges["steps_due"] else num_quiet + 1
        assert time.monotonic() < deadline_s
    return read_metrics(llm.metrics())

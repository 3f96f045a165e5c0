"""Online training at a size that tiny models learn from in seconds."""

import time

import pytest

from outrider.engine import SamplingParams
from outrider.engine.config import training
from outrider.engine.training.feed import reader
from tests.support.engines import make_llm, random_prompt, read_metrics

SMALL = training.BatchShape(num_windows=2, window_rows=96, num_anchors=48, num_tokens=64, max_steps_unjudged=20)


def use_small_batches(monkeypatch):
    for device in training.BATCH_SHAPES:
        monkeypatch.setitem(training.BATCH_SHAPES, device, SMALL)
    monkeypatch.setattr(reader, "_IDLE_S", 0.05)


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
    deadline_s, quiet_s = time.monotonic() + 120, time.monotonic() + 0.3
    while True:
        llm._engine.advance()
        metrics = read_metrics(llm.metrics())
        is_saved = metrics["trainer_saved_version"] == metrics["trainer_promoted_version"]
        if metrics["trainer_steps_due"] or not (is_saved or metrics["trainer_failed_saves"]):
            quiet_s = time.monotonic() + 0.1
        elif time.monotonic() > quiet_s:
            return metrics
        assert time.monotonic() < deadline_s

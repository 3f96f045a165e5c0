"""The benchmarks that time one rank alone, at sizes that a CPU can run."""

import re
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch

from outrider.engine.config.options import parse_options
from outrider.engine.startup.resolve import resolve
from tests.support.drills import LONG_CONTEXT
from tests.support.engines import imitate_graphs, tiny_options
from tests.support.threaded import eplb, layout


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return import_module


@pytest.mark.parametrize("seed", range(10))
def test_the_projection_is_what_a_pipeline_with_those_times_does(load, seed):
    stages, chance = load("gpu_stages"), np.random.default_rng(seed)
    times, turn = chance.uniform(4, 6, chance.integers(2, 5)), chance.uniform(0, 4)
    free, ready = np.zeros(len(times)), np.zeros(len(times))
    for _ in range(num_rounds := 1000):
        for batch, now in enumerate(ready):
            for stage, took in enumerate(times):
                now = free[stage] = max(now + stages.LINK_MS * (stage > 0), free[stage]) + took
            ready[batch] = now + stages.LINK_MS + turn
    assert stages.busy_shares(list(times), turn) == pytest.approx(num_rounds * len(times) * times / free[-1], rel=0.01)


@pytest.mark.parametrize("stage", [0, 1])
def test_a_stage_is_timed_in_its_graphs(load, trained, stage, monkeypatch):
    replayed, options = imitate_graphs(monkeypatch), tiny_options("mtp", device="cpu", **layout(tp=2, pp=2))
    config = replace(resolve(parse_options({"model": trained[0], **options, **LONG_CONTEXT})), graph_sizes=(2, 4, 8))
    monkeypatch.setattr(stages := load("gpu_stages"), "route_evenly", load("lone_rank").route)
    step_ms, turn_ms = stages.time_stage(config, stage, 2, 20)
    assert step_ms > 0 and turn_ms != 0
    assert replayed == {"forward"} if stage == 0 else replayed > {"forward", "verify"}


def test_the_layer_of_the_eplb_benchmark_is_evened_out(load, trained, monkeypatch):
    monkeypatch.setattr(benchmark := load("gpu_eplb"), "median_ms", lambda work, _: float(work().numel()))
    options = layout(tp=2, ep=True) | eplb(num_redundant_experts=2) | {"device": "cpu"}
    torch.manual_seed(0)
    layer = benchmark.Layer(resolve(parse_options({"model": trained[0], **options})), exponent=3)

    def busiest():
        return float(re.search(r"([\d.]+) times the mean pairs", layer.measure(1024))[1])

    before = busiest()
    assert layer.rebalance(256) > 0 and before > 1.1 > busiest()

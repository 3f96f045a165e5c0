"""The adaptive policy on a fake clock: nothing here depends on how fast the machine is."""

import numpy as np
import pytest
from msgspec.structs import replace

from outrider.engine.config.parallel import DRAFT, ActorId
from outrider.engine.drafting.adaptive.output_lengths import OutputLengths
from outrider.engine.drafting.adaptive.policy import DecodeLoad, DraftModelLag
from outrider.engine.drafting.lookup import Proposal
from outrider.engine.drafting.ngram import NgramDrafter
from outrider.engine.messages import PassTimes
from outrider.engine.metrics import render
from tests.support.engines import read_metrics
from tests.support.fake_clock_engine import SIZES, Priced

METHODS = ["mtp", "draft_model", "ngram"]
SWINGING = [1, *[24] * 24, 2, 2, 1]


def draft_metrics(world):
    return read_metrics(render(world.roles[ActorId(DRAFT)].registry.collect()))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("limits", "free_rows"), [([1, 1], 128), ([1, 1], 3), ([64] * 64, 128), (SWINGING, 16)])
def test_a_drafter_that_is_always_wrong_costs_under_three_percent(monkeypatch, method, limits, free_rows):
    plain = Priced(monkeypatch, "", free_rows).rate(limits)
    assert Priced(monkeypatch, method, free_rows).rate(limits) > 0.97 * plain
    assert Priced(monkeypatch, method, free_rows, enable_adaptive_verification=False).rate(limits) < 0.95 * plain


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("limits", "free_rows"), [([1] * 3, 128), ([1] * 3, 2), ([16] * 32, 32)])
def test_it_comes_near_the_best_fixed_depth(monkeypatch, method, limits, free_rows):
    fixed = {"enable_adaptive_verification": False}
    rates = [
        Priced(monkeypatch, method, free_rows, num_speculative_tokens=k, **fixed).rate(limits, 0.8) for k in (1, 4)
    ]
    assert Priced(monkeypatch, method, free_rows).rate(limits, 0.8) > 0.9 * max(rates)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("method", METHODS)
def test_it_stops_and_comes_back(monkeypatch, method, device):
    world = Priced(monkeypatch, method, device=device)
    before = world.rate([1] * 2, 0.9)
    world.rate([1] * 4, 0)
    world.plans, world.num_passes = [], 0
    assert world.rate([1] * 2, 0) > 0.97
    assert sum(plan.max_drafts > 0 for plan in world.plans) < len(world.plans) / 4
    assert world.num_passes < len(world.plans) / 10
    world.rate([1] * 4, 0.9)
    assert world.rate([1] * 2, 0.9) > 0.85 * before > 1.4


def test_a_cost_that_start_up_missed_is_learnt(monkeypatch):
    world = Priced(monkeypatch, "draft_model", wait_s=0.8, misjudged=0.3)
    world.rate([1] * 2, 0.5)
    assert world.rate([1] * 4, 0.5) > 0.96


@pytest.mark.parametrize(("slow_size", "context_s"), [(2, 0), (None, 1e-3)], ids=["one size", "the context"])
def test_timings_that_another_process_disturbed_do_little_harm(monkeypatch, slow_size, context_s):
    def rates(is_disturbed):
        world = Priced(monkeypatch, "mtp")
        _, timings = world.mail.pop()
        times_s = [
            each * (4 if rows == slow_size else 1) for rows, each in zip(SIZES, timings.target.times_s, strict=True)
        ]
        target = PassTimes(SIZES, times_s, context_s) if is_disturbed else timings.target
        world.mail.append((ActorId(DRAFT), replace(timings, target=target)))
        return np.array([world.rate([1], 1), world.rate([128] * 128, 0)])

    assert (rates(True) > 0.97 * rates(False)).all()


def test_probes_stay_rare_where_start_up_missed_a_jump_in_cost(monkeypatch):
    def rate(method):
        world = Priced(monkeypatch, method, free_rows=512, misjudged=0.1)
        world.rows_s = lambda rows: max(1 if rows <= 256 else 1.3, rows / 512)
        return world.rate([256] * 256)

    assert rate("mtp") > 0.97 * rate("")


def test_a_lookup_that_finds_nothing_soon_stops_making_steps_wait(monkeypatch):
    world = Priced(monkeypatch, "ngram")
    monkeypatch.setattr(NgramDrafter, "propose", lambda *_: Proposal([]))
    world.rate([1])
    assert sum(plan.awaits_drafts for plan in world.plans) < 5


def test_a_probe_spares_a_short_answer_and_does_not_pass_to_the_next_request_in_its_slot(monkeypatch):
    world = Priced(monkeypatch, "draft_model")
    world.rate([1], 0)
    policy = world.roles[ActorId(DRAFT)]._planner._policy

    def catches_up(lag, remaining=100):
        lag_info = DraftModelLag(np.array([lag]), np.array([remaining]))
        return policy.neural_depths(DecodeLoad(1, 0), np.array([0]), np.array([[0.01]]), np.zeros(1), lag_info)[1][0]

    assert not any(catches_up(10, remaining=10) for _ in range(2000))
    assert any(catches_up(10) for _ in range(2000)) and catches_up(8000)
    policy.forget(0)
    assert not catches_up(8000)


def test_an_answer_is_expected_to_be_among_the_shorter_of_those_that_got_as_far():
    answers = OutputLengths()
    for length in (20, 20, 20, 500, 500, 500, 500):
        answers.note(length)
    assert answers.remaining(np.array([0, 15, 20, 300, 600])).tolist() == [20, 15, 480, 300, 600]


def test_a_collapse_is_told_once_and_its_metric_falls_again(monkeypatch, caplog):
    world = Priced(monkeypatch, "mtp")
    world.rate([32] * 32, 0.7)
    assert not draft_metrics(world)["draft_acceptance_collapsed"] and not caplog.text
    world.rate([32] * 64, 0)
    assert draft_metrics(world)["draft_acceptance_collapsed"] and caplog.text.count("has collapsed") == 1
    world.rate([32] * 64, 0.7)
    assert not draft_metrics(world)["draft_acceptance_collapsed"]


@pytest.mark.parametrize("adapts", [False, True])
@pytest.mark.parametrize(("clients", "depth"), [(2, 4), (3, 2), (6, 2), (8, 0), (12, 0)])
def test_the_table_by_batch_size_is_a_ceiling(monkeypatch, adapts, clients, depth):
    table = {"num_speculative_tokens_per_batch_size": [[8, 10, 0], [1, 2, 9], [3, 4, 2]]}
    world = Priced(monkeypatch, "mtp", enable_adaptive_verification=adapts, **table)
    world.rate([clients] * clients, 1)
    assert max(plan.max_drafts for plan in world.plans if len(plan.entries) == clients) == depth


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("limits", [[200] * 200, [*[100] * 100, *[220] * 120]], ids=["steady", "growing"])
def test_drafts_take_no_step_out_of_its_graph(monkeypatch, method, limits):
    # A prompt that starts alone may not be worth a draft model's catch-up. Its slow tail would then decide the rate.
    monkeypatch.setattr("outrider.engine.scheduling.prefill_budget._MIN_SHARE", 8192)

    def run(**speculation):
        world = Priced(monkeypatch, method, free_rows=512, **speculation)
        world.eager_factor = 2
        return world, world.rate(limits, 0.7)

    (adaptive, rate), (_, depth_one_rate) = run(), run(num_speculative_tokens=1, enable_adaptive_verification=False)
    assert all(plan.header.use_graph for plan in adaptive.plans if all(each.start < 0 for each in plan.entries))
    assert rate > 0.95 * depth_one_rate

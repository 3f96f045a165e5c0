"""The adaptive policy with a block drafter, on a fake clock."""

import numpy as np
import pytest

from outrider.engine.config.parallel import DRAFT, ActorId
from outrider.engine.drafting.adaptive.calibration import Calibration
from outrider.engine.drafting.adaptive.policy import DecodeLoad, DraftModelLag, Policy
from tests.support.fake_clock_engine import Priced, PricedBlocks


@pytest.mark.parametrize(
    ("limits", "free_rows"), [([1, 1], 128), ([1, 1], 3), ([64] * 64, 128), ([1, *[24] * 24, 1], 16)]
)
def test_a_head_that_is_sure_and_always_wrong_costs_under_three_percent(monkeypatch, limits, free_rows):
    plain = Priced(monkeypatch, "", free_rows).rate(limits)
    world = PricedBlocks(monkeypatch, free_rows, chances=[0], bias=9)
    assert world.rate(limits) > 0.97 * plain


def test_a_cut_by_confidence_beats_any_depth_that_was_chosen_before(monkeypatch):
    """The head's estimate is far too high, so this also needs the calibration. At best it gains 14%."""
    limits, settings = [32] * 160, {"free_rows": 64, "chances": [0.02, 0.98], "bias": 3}
    cut = PricedBlocks(monkeypatch, **settings).rate(limits)
    monkeypatch.setattr(Policy, "cut_gain", 1.0)
    assert cut > 1.07 * PricedBlocks(monkeypatch, **settings).rate(limits)


def test_no_step_waits_for_a_cut_where_rows_are_free(monkeypatch):
    world = PricedBlocks(monkeypatch, 128, chances=[0.1, 0.98, 0.98, 0.98])
    assert world.rate([1] * 4) > 2.3
    assert sum(plan.awaits_drafts for plan in world.plans) < len(world.plans) / 20
    assert {plan.header.head_passes for plan in world.plans} == {0, 1}


def test_only_the_request_whose_context_costs_more_than_its_drafts_gain_stops_drafting(monkeypatch):
    world = PricedBlocks(monkeypatch, 128, chances=[0.5])
    world.rate([1])
    policy = world.roles[ActorId(DRAFT)]._planner._policy
    policy._costs._pass_context_s, chances = 1e-5, np.array([[0.6, 0.3], [0.5, 0.2], [0.5, 0.2]])

    def depths(contexts):
        lag_info = DraftModelLag(np.zeros(3, int), np.full(3, 100))
        return policy.neural_depths(DecodeLoad(3, 0), np.arange(3), chances, np.array(contexts), lag_info)[0].tolist()

    assert depths([100, 100, 100]) == [2, 2, 2]
    assert depths([100_000, 100, 100]) == [0, 2, 2]
    assert sum(map(any, (depths([100_000] * 3) for _ in range(200)))) < 5


@pytest.mark.parametrize("is_estimate", [True, False])
def test_the_calibration_finds_the_true_odds_of_greedy_and_of_sampled_requests(is_estimate):
    rng, calibration, indices = np.random.default_rng(0), Calibration(16, is_estimate), np.arange(16)
    is_sampled = indices % 2 == 1
    for _ in range(300):
        values = rng.normal(1, 1.5, (16, 4))
        features = calibration.features(values if is_estimate else np.exp(values), is_sampled)
        truth = 1 / (1 + np.exp(np.where(is_sampled, 1.5, -0.5)[:, None] - 0.6 * features[..., 0]))
        num_accepted = (rng.random((16, 4)) < truth).cumprod(1).sum(1)
        calibration.learn(indices, features, np.minimum(num_accepted + 1, 4), num_accepted)
    assert np.abs(calibration.accept_probs(indices, features) - truth.cumprod(1)).mean() < 0.04

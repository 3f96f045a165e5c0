"""The adaptive policy where a step is too brief to hide the host's work, on a fake clock."""

import pytest

from outrider.engine.config.parallel import DRAFT, ActorId
from outrider.engine.drafting.adaptive.cost_model import CostModel
from outrider.engine.drafting.adaptive.policy import Policy
from outrider.engine.drafting.ngram import NgramDrafter
from tests.support.fake_clock_engine import Priced, PricedBlocks

BRIEF = {"step_s": 1e-3, "wait_s": 0.5}
SWINGING = [1, *[24] * 24, 2, 2, 1]


def count_calls(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or method(*args))
    return calls


@pytest.mark.parametrize(("step_s", "least", "most"), [(1e-3, 0.05, 0.2), (4e-3, 0.9, 1.1)])
def test_the_policy_works_in_few_brief_steps_and_in_all_longer_ones(monkeypatch, step_s, least, most):
    decisions = count_calls(monkeypatch, Policy, "neural_depths")
    corrections = count_calls(monkeypatch, CostModel, "correct")
    world = PricedBlocks(monkeypatch, 128, chances=[0.8], step_s=step_s)
    assert world.rate([1] * 4) > 2.3
    for calls in (decisions, corrections, [plan for plan in world.plans if plan.reports_confidences] or decisions):
        assert least < len(calls) / len(world.plans) < most


def test_steps_that_a_trainer_slowed_do_not_sway_the_depth(monkeypatch):
    corrections = count_calls(monkeypatch, CostModel, "correct")
    world = PricedBlocks(monkeypatch, 128, chances=[0.55], **BRIEF)
    world.is_disturbed = lambda now_s: now_s % 300 < 30
    world.rate([1] * 12)
    assert max(took_s for _, _, took_s in corrections) < 1.4 * BRIEF["step_s"]
    assert sum(plan.max_drafts == 4 for plan in world.plans) > 0.92 * len(world.plans)


def test_blocks_are_cut_once_the_load_makes_steps_long(monkeypatch):
    world = PricedBlocks(monkeypatch, 8, chances=[0.02, 0.98], step_s=1e-3)
    for limits, is_cut in (([1] * 2, False), ([32] * 96, True)):
        world.plans = []
        world.rate(limits)
        assert any(plan.awaits_drafts for plan in world.plans) == is_cut


@pytest.mark.parametrize("method", ["mtp", "ngram"])
@pytest.mark.parametrize(("limits", "free_rows"), [([1] * 3, 128), ([64] * 64, 128), (SWINGING, 16)])
def test_a_drafter_that_is_always_wrong_costs_under_three_percent(monkeypatch, method, limits, free_rows):
    plain = Priced(monkeypatch, "", free_rows).rate(limits)
    assert Priced(monkeypatch, method, free_rows, **BRIEF).rate(limits) > 0.97 * plain


@pytest.mark.parametrize("method", ["mtp", "ngram"])
def test_it_stops_and_comes_back(monkeypatch, method):
    world = Priced(monkeypatch, method, **BRIEF)
    before = world.rate([1] * 3, 0.9)
    world.rate([1] * 4, 0)
    assert world.rate([1] * 2, 0) > 0.97
    world.rate([1] * 6, 0.9)
    assert world.rate([1] * 2, 0.9) > 0.85 * before > 1.4


def test_lookups_stop_where_many_of_them_take_longer_than_they_save(monkeypatch):
    plain, world = Priced(monkeypatch, "", 512).rate([64] * 128), Priced(monkeypatch, "ngram", 512, **BRIEF)
    world.lookup_s = 0.05
    assert world.rate([1] * 3, 0.7) > 1.4
    assert world.rate([64] * 128, 0.7) > 0.95 * plain


def test_a_draft_role_that_is_far_behind_catches_up_without_learning(monkeypatch):
    world, learnt = Priced(monkeypatch, "ngram", **BRIEF), count_calls(monkeypatch, NgramDrafter, "learn")
    role = world.roles[ActorId(DRAFT)]
    monkeypatch.setattr(role, "tick", lambda: False)
    world.rate([1])
    type(role).tick(role)
    assert len(world.plans) > 200 and 0 < len(learnt) < 20

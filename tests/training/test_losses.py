import pytest
import torch

from outrider.engine.training.learning.losses import distillation_losses, draft_shares
from outrider.models.heads.trainable.head import Drafted

SIZES = (2, 5, 4)


def random(*sizes, seed=0):
    return torch.randn(*SIZES, *sizes, generator=torch.Generator().manual_seed(seed))


def test_a_draft_counts_as_much_as_it_moves_the_expected_length():
    overlaps = random().sigmoid()
    log_chances = (0.5 + 0.5 * overlaps).log().requires_grad_()
    log_chances.cumsum(-1).exp().sum().backward()
    shares = draft_shares(overlaps, torch.ones(SIZES, dtype=torch.bool))
    torch.testing.assert_close(shares, log_chances.grad / log_chances.grad.sum())


def test_drafts_beyond_a_requests_end_teach_nothing():
    logits, is_known = random(9).requires_grad_(), torch.arange(4) < torch.arange(5)[:, None]
    distillation_losses(Drafted(random(8)), logits, random(9, seed=1), is_known, None).total.backward()
    assert torch.equal(logits.grad.any(-1), is_known.expand(SIZES))


def test_no_state_beyond_a_requests_end_changes_the_loss():
    is_known = (torch.arange(4) < torch.arange(5)[:, None]).expand(SIZES)
    states = random(8, seed=2), torch.where(is_known[..., None], random(8, seed=2), 1e3)
    totals = [distillation_losses(Drafted(random(8)), random(9), random(9), is_known, each).total for each in states]
    assert totals[0] == totals[1]


def test_a_batch_without_anchors_has_a_finite_gradient():
    logits, states = random(9).requires_grad_(), random(8).requires_grad_()
    is_known, constant = torch.zeros(SIZES, dtype=torch.bool), torch.zeros(*SIZES, 8)
    distillation_losses(Drafted(states), logits, random(9, seed=1), is_known, constant).total.backward()
    assert not logits.grad.any() and not states.grad.any()


@pytest.mark.parametrize("differing", ["logits", "states"])
def test_the_target_itself_has_the_least_loss(differing):
    logits, states, is_known = random(9), random(8), torch.ones(SIZES, dtype=torch.bool)
    least = distillation_losses(Drafted(states), logits, logits, is_known, states)
    assert least.divergence == pytest.approx(0, abs=1e-6)
    own_logits = logits + 0.3 * random(9, seed=1) * (differing == "logits")
    own_states = states + 0.3 * random(8, seed=1) * (differing == "states")
    assert distillation_losses(Drafted(own_states), own_logits, logits, is_known, states).total > least.total + 0.02

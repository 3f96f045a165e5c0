"""What a step minimises. Tensors are [windows, anchors, drafts, ...]."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ....models.heads.trainable.head import Drafted

# Cross-entropy teaches a new head fastest, but only the overlap with the target's distribution is accepted.
_CROSS_ENTROPY_SHARE = 0.3
_MIN_OVERLAP = 0.02
_STATE_WEIGHT = 3.0
# Without this floor, the later drafts of a new head would never count.
_MIN_CHANCE = 0.5


class Losses(NamedTuple):
    total: Tensor
    divergence: Tensor  # KL, from the target


def draft_shares(overlaps: Tensor, is_known: Tensor) -> Tensor:
    """Each draft counts by the tokens that rest on it: itself and all later ones, times their chance of acceptance."""
    chances = (_MIN_CHANCE + (1 - _MIN_CHANCE) * overlaps).cumprod(-1)
    shares = chances.flip(-1).cumsum(-1).flip(-1) * is_known
    return shares / shares.sum().clamp(min=1e-6)


def _state_distances(states: Tensor, wanted: Tensor, is_known: Tensor) -> Tensor:
    """Cosine distances, without the few large channels that all states share."""
    # The other rows may be a prompt's, whose final states a rank need not compute.
    shares = is_known.flatten() / is_known.sum().clamp(min=1)
    states, wanted = (each - shares @ each.flatten(0, 2) for each in (states.float(), wanted.float()))
    spread = (shares @ wanted.square().flatten(0, 2)).sqrt() + 1e-6
    return 1 - functional.cosine_similarity(states / spread, wanted / spread, -1)


def distillation_losses(
    drafted: Drafted, logits: Tensor, target_logits: Tensor, is_known: Tensor, target_states: Tensor | None
) -> Losses:
    """With `target_states`, the head's own are drawn towards them, which teaches more for each token."""
    logprobs, wanted = logits.log_softmax(-1, dtype=torch.float32), target_logits.softmax(-1, dtype=torch.float32)
    cross_entropies = -(wanted * logprobs).sum(-1)
    overlaps = torch.minimum(wanted, logprobs.exp()).sum(-1).clamp(max=1)
    losses = torch.lerp(-(overlaps + _MIN_OVERLAP).log(), cross_entropies, _CROSS_ENTROPY_SHARE)
    if target_states is not None:
        losses = losses + _STATE_WEIGHT * _state_distances(drafted.states, target_states, is_known)
    if drafted.confidences is not None:
        losses = losses + functional.binary_cross_entropy_with_logits(
            drafted.confidences.float(), overlaps.detach(), reduction="none"
        )
    with torch.no_grad():
        shares = draft_shares(overlaps, is_known)
        divergence = ((cross_entropies + torch.xlogy(wanted, wanted).sum(-1)) * shares).sum()
    return Losses((losses * shares).sum(), divergence)

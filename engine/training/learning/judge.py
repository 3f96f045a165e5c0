"""Measures heads' acceptance lengths on the same held-out rows, as a server at a fixed depth would find them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ....models.heads.trainable.head import Drafted, Tensors, TrainableHead, Windows, at
from .learner import usable_anchors
from .teacher import Teacher

# Logits that are held at once.
_MAX_LOGITS = 2**25


class Judge:
    def __init__(self, head: TrainableHead, teacher: Teacher) -> None:
        self._head, self._teacher = head, teacher
        self._generator = torch.Generator(teacher.embedding.device).manual_seed(0)
        self._num_anchors = max(1, _MAX_LOGITS // (head.depth * len(teacher.target.rows)))

    @torch.no_grad()
    def lengths(self, heads: Sequence[Tensors], windows: Windows) -> list[float] | None:
        """None if the windows hold no anchor."""
        dtype = self._teacher.embedding.dtype
        heads = [{name: each.to(dtype) for name, each in weights.items()} for weights in heads]
        totals = torch.zeros(len(heads), 2)
        for number in range(len(windows.runs)):
            window = Windows._make(each[number : number + 1] for each in windows).in_dtype(dtype)
            is_anchor, is_known = usable_anchors(window, self._head.depth)
            if len(anchors := is_anchor[0].nonzero()[:, 0]):
                is_right = self._matches(heads, window, anchors) & is_known[0, anchors]
                counts = is_right.cumprod(-1).sum(-1).tolist()
                totals += torch.tensor([_walk(anchors.tolist(), each) for each in counts])
        return (totals[:, 0] / totals[:, 1]).tolist() if totals.any() else None

    def _matches(self, heads: Sequence[Tensors], window: Windows, anchors: Tensor) -> Tensor:
        """[heads, anchors, drafts]: whether a head draws what the target does, under the same new noise."""
        teacher, parts = self._teacher, []
        # cuDNN would compile for each number of anchors.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            drafted = [self._head(weights, window, anchors[None], self._head.depth) for weights in heads]
        offsets = torch.arange(1, self._head.depth + 1, device=anchors.device)
        for first in range(0, len(anchors), self._num_anchors):
            own = slice(first, first + self._num_anchors)
            # Neighbours share most of their rows.
            rows, places = (anchors[own, None] + offsets).unique(return_inverse=True)
            logits = teacher.target(at(window.final_states, rows[None])[0]).float()
            noise = torch.empty_like(logits).exponential_(generator=self._generator).log_()
            noise *= -at(window.temperatures, rows[None])[0, :, None].clamp(min=0)
            wanted, noise = (logits + noise).argmax(-1)[places], noise[:, teacher.target_ids][places]
            matches = []
            for weights, whole in zip(heads, drafted, strict=True):
                part = Drafted._make(None if each is None else each[0, own] for each in whole)
                drawn = (teacher.vocabulary.draft_logits(weights, part) + noise).argmax(-1)
                matches.append(teacher.target_ids[drawn] == wanted)
            parts.append(torch.stack(matches))
        return torch.cat(parts, 1)


def _walk(anchors: list[int], num_accepted: list[int]) -> tuple[int, int]:
    """The tokens and steps of a server, which skips the anchors that it has accepted. Those are the easier ones."""
    num_tokens = num_steps = next_anchor = 0
    for anchor, count in zip(anchors, num_accepted, strict=True):
        if anchor >= next_anchor:
            num_tokens, num_steps, next_anchor = num_tokens + count + 1, num_steps + 1, anchor + count + 1
    return num_tokens, num_steps

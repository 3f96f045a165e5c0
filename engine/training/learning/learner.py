"""The weights in training, their optimisers and their running average. A step distils the target's next tokens."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ....models.heads.loading import head_shapes
from ....models.heads.trainable.head import Tensors, TrainableHead, Windows, at
from ...config.training import BatchShape
from .losses import Losses, distillation_losses
from .muon import Muon
from .teacher import FROZEN, MARKOV_OUTPUTS, Teacher

_MARKOV_INPUTS, _FC = "markov_head.markov_w1.weight", "fc.weight"
# A matrix's rate is relative to its initial size. All fall as training goes on, but never so far that it cannot adapt.
_MATRIX_RATE, _MARKOV_RATE, _OTHER_RATE = 0.2, 3e-3, 1e-2
_FULL_RATE_STEPS, _MIN_RATE_SHARE = 150, 0.25
_WEIGHT_DECAY = 0.05
_WARM_UP_STEPS, _TUNING_WARM_UP_STEPS = 8, 40
_MAX_AVERAGED_STEPS = 64
_SHORT_DEPTH, _FULL_DEPTH_EVERY = 3, 4
_COUNT_DECAY, _UNSEEN_COUNT = 0.99, 0.03
# Greedy requests gain only from the best token, but a head learns faster from the runners-up too.
_GREEDY_TEMPERATURE = 0.5


class Diverged(ArithmeticError):
    pass


def usable_anchors(windows: Windows, depth: int) -> tuple[Tensor, Tensor]:
    """[windows, rows]: whether a row is an anchor with a draft to check. [windows, rows, depth]: which drafts."""
    runs = functional.pad(windows.runs, (0, depth), value=-1).unfold(1, depth + 1, 1)
    is_known = (runs[..., 1:] == runs[..., :1]) & (windows.temperatures >= 0)[..., None]
    return is_known[..., 0], is_known


def _uses_muon(name: str, weight: Tensor) -> bool:
    return weight.dim() == 2 and name.startswith(("layers.", "fc."))


def _peak_rate(name: str) -> float:
    return _MARKOV_RATE if name in (_MARKOV_INPUTS, MARKOV_OUTPUTS) else _OTHER_RATE


class Learner:
    """It starts from `given`, or else from random weights that suit the target's states in `sample`."""

    def __init__(
        self, head: TrainableHead, teacher: Teacher, shape: BatchShape, sample: Windows, given: Tensors | None
    ) -> None:
        self._head, self._teacher, self._shape, self._dtype = head, teacher, shape, teacher.embedding.dtype
        self._device = device = teacher.embedding.device
        self._generator = torch.Generator(device).manual_seed(0)
        # The residual stream's channels differ in size by orders of magnitude. `fc` is trained as if they did not.
        sizes = sample.aux_states.flatten(0, 1).abs().median(0).values.float()
        is_normed = head.spec.eagle and (head.spec.eagle.norm_before_fc or head.spec.eagle.fc_norm)
        self._input_scales = torch.ones_like(sizes) if is_normed else 1 / (sizes + 0.1 * sizes.median() + 1e-6)
        shapes = {name: each for name, each in head_shapes(head.spec).items() if name not in FROZEN}
        if given:
            self._weights = {name: given[name].to(device, torch.float32, copy=True) for name in shapes}
            # Its size stays one that the learning rate suits.
            fc = self._weights[_FC].div_(self._input_scales)
            size = (fc.square().mean() * fc.shape[1]).sqrt().clamp(min=1e-12)
            fc /= size
            self._input_scales *= size
        else:
            self._weights = {name: self._initial(name, each, sample) for name, each in shapes.items()}
        self._average = {name: each.clone() for name, each in self._weights.items()}
        matrices = [each.requires_grad_() for name, each in self._weights.items() if _uses_muon(name, each)]
        others = {name: each.requires_grad_() for name, each in self._weights.items() if not _uses_muon(name, each)}
        groups = [
            {"params": [each for name, each in others.items() if _peak_rate(name) == rate], "peak_lr": rate}
            for rate in (_MARKOV_RATE, _OTHER_RATE)
        ]
        self._muon = Muon(matrices, _WEIGHT_DECAY, self._dtype)
        self._adamw = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0, fused=True)
        self._is_tuning = bool(given)
        self._token_counts = torch.zeros(len(teacher.target.rows), device=device)
        self._num_steps = 0

    def _initial(self, name: str, shape: tuple[int, ...], sample: Windows) -> Tensor:
        def random(*sizes: int) -> Tensor:
            return torch.randn(sizes, device=self._device, generator=self._generator)

        if name == "norm.weight":
            is_output = sample.temperatures.flatten() >= min(0, sample.temperatures.max().item())
            return 0.1 * sample.final_states.flatten(0, 1)[is_output].abs().median(0).values.float()
        if name == _MARKOV_INPUTS:
            # Tokens that the target takes for alike start alike.
            embedding = self._teacher.embedding
            projected = (embedding @ random(embedding.shape[1], shape[1]).to(self._dtype)).float()
            return functional.rms_norm(projected - projected.mean(0), shape[1:])
        if name == MARKOV_OUTPUTS or name.endswith(".bias") or name.startswith("confidence_head."):
            return torch.zeros(shape, device=self._device)
        if len(shape) == 1:
            return torch.ones(shape, device=self._device)
        return (
            random(*shape) * shape[1] ** -0.5 * (0.1 if name.endswith(("o_proj.weight", "down_proj.weight")) else 0.5)
        )

    def _as_served(self, weights: Tensors, dtype: torch.dtype) -> dict[str, Tensor]:
        return {name: (each * self._input_scales if name == _FC else each).to(dtype) for name, each in weights.items()}

    def candidate(self) -> dict[str, Tensor]:
        """The running average, which is better than any one step's weights."""
        return self._as_served(self._average, torch.bfloat16)

    def step(self, windows: Windows) -> float:
        """Returns the KL divergence from the target."""
        self._num_steps += 1
        loss, divergence = self._losses(self._as_served(self._weights, self._dtype), windows)
        loss.backward()
        weights = list(self._weights.values())
        if not math.isfinite(torch.nn.utils.clip_grad_norm_(weights, 1.0).item()):
            raise Diverged("the gradient is not finite")
        self._muon.step(_MATRIX_RATE / math.sqrt(self._head.spec.blocks.hidden_size) * self._rate_share())
        for group in self._adamw.param_groups:
            group["lr"] = group["peak_lr"] * self._rate_share()
        self._adamw.step()
        self._adamw.zero_grad()
        with torch.no_grad():
            share = 1 / min(_MAX_AVERAGED_STEPS, 1 + self._num_steps / 8)
            torch._foreach_lerp_(list(self._average.values()), weights, share)
        return divergence.item()

    def _rate_share(self) -> float:
        if self._is_tuning:
            return _MIN_RATE_SHARE * min(1, self._num_steps / _TUNING_WARM_UP_STEPS)
        falling = max(_MIN_RATE_SHARE, math.sqrt(_FULL_RATE_STEPS / self._num_steps))
        return min(1, self._num_steps / _WARM_UP_STEPS, falling)

    def _columns(self, windows: Windows) -> Tensor:
        """The frequent tokens and some random ones. The target's own logits are the optimum on any such subset."""
        tokens, counts = windows.next_tokens.flatten(), self._token_counts.mul_(_COUNT_DECAY)
        counts.index_add_(0, tokens, torch.ones_like(tokens, dtype=counts.dtype))
        noise = torch.empty_like(counts).exponential_(generator=self._generator)
        scores = ((counts + _UNSEEN_COUNT) / noise).index_fill_(0, tokens, math.inf)[self._teacher.target_ids]
        return scores.topk(min(len(scores), self._shape.num_tokens), sorted=False).indices

    def _losses(self, weights: Tensors, windows: Windows) -> Losses:
        depth, num_anchors, windows = self._head.depth, self._shape.num_anchors, windows.in_dtype(self._dtype)
        # Most blocks end early, so most steps train only their first drafts, and more of those.
        if self._head.is_causal and depth > _SHORT_DEPTH and self._num_steps % _FULL_DEPTH_EVERY != 1:
            depth, num_anchors = _SHORT_DEPTH, min(self._shape.window_rows, num_anchors * depth // _SHORT_DEPTH)
        is_anchor, is_known = usable_anchors(windows, depth)
        chances = torch.rand(is_anchor.shape, device=self._device, generator=self._generator)
        anchors = (chances + is_anchor).topk(num_anchors, sorted=False).indices
        vocabulary = self._teacher.vocabulary.narrowed(self._columns(windows))
        drafted = self._head(weights, windows, anchors, depth)
        states = at(windows.final_states, anchors[..., None] + 1 + torch.arange(depth, device=self._device))
        is_greedy = at(windows.temperatures, anchors)[..., None, None] == 0
        target_logits = vocabulary.target(states) * torch.where(is_greedy, 1 / _GREEDY_TEMPERATURE, 1).to(self._dtype)
        # A given head's states may mean something else, as they do with an LM head of its own.
        target_states = None if self._is_tuning else states
        logits = vocabulary.draft_logits(weights, drafted)
        return distillation_losses(drafted, logits, target_logits, at(is_known, anchors), target_states)

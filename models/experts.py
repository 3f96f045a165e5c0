"""A mixture-of-experts feed-forward block, from any of the published layouts."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..kernels import dispatch
from ..kernels.experts import ExpertWeights, PackedExperts, mix_experts_triton
from ..kernels.routing import Routes, RoutingRule, route
from .layers import GatedMlp
from .spec import ExpertSpec, ModelSpec
from .weights import Weights


def _load_experts(weights: Weights, prefix: str, spec: ExpertSpec, hidden_size: int) -> ExpertWeights:
    width, names = spec.width, spec.layout.matrices
    shapes = ((spec.count, 2 * width, hidden_size), (spec.count, hidden_size, width))
    if spec.layout.is_stacked:
        return ExpertWeights(
            *(weights.take(f"{prefix}.{name}.weight", *shape) for name, shape in zip(names, shapes, strict=True))
        )
    # Filled in place, since a second copy of a layer may not fit.
    stacks = ExpertWeights(*(torch.empty(shape, dtype=weights.dtype, device=weights.device) for shape in shapes))
    for expert in range(spec.count):
        for name, place in zip(names, (*stacks.gate_up[expert].chunk(2), stacks.down[expert]), strict=True):
            place.copy_(weights.take(f"{prefix}.experts.{expert}.{name}.weight", *place.shape))
    return stacks


class ExpertMlp:
    def __init__(self, weights: Weights, layer_prefix: str, model: ModelSpec) -> None:
        assert model.experts is not None
        spec, layout = model.experts, model.experts.layout
        prefix = f"{layer_prefix}.{layout.block}"
        self._rule = RoutingRule(spec.per_token, spec.uses_sigmoid, *spec.groups, spec.normalises, spec.scale)
        # In float32 whatever the model's dtype: rounding here would change which experts are chosen.
        self._router = weights.take(f"{prefix}.{layout.router}", spec.count, model.hidden_size, dtype=torch.float32)
        self._bias = None
        if layout.choice_bias:
            shape = (1, spec.count) if layout.is_bias_a_row else (spec.count,)
            self._bias = weights.take(f"{prefix}.{layout.choice_bias}", *shape, dtype=torch.float32).flatten()
        stacks = _load_experts(weights, prefix, spec, model.hidden_size)
        self._mix: Callable[[Tensor, Routes], Tensor] = partial(mix_experts_triton, stacks)
        if not stacks.down.is_meta and not dispatch.runs_triton(stacks.down):
            self._mix = PackedExperts(stacks)
        self._shared = (
            GatedMlp(weights, f"{prefix}.shared_experts", model, spec.shared_width) if spec.shared_width else None
        )

    def __call__(self, hidden: Tensor) -> Tensor:
        mixed = self._mix(hidden, route(hidden.float() @ self._router.T, self._bias, self._rule))
        return mixed if self._shared is None else mixed.add_(self._shared(hidden))

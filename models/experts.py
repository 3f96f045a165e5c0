"""A mixture-of-experts feed-forward block, from any of the published layouts."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..kernels import dispatch
from ..kernels.activation import apply_gate
from ..kernels.experts import ExpertWeights, PackedExperts, mix_experts_triton
from ..kernels.fp8_experts import mix_fp8_experts_triton
from ..kernels.fp8_matrix import Fp8Matrix, as_dtype, joined, stacked
from ..kernels.ordered import ordered_product, ordered_sum
from ..kernels.routing import Routes, RoutingRule, route
from .exchange import ExpertExchange
from .layers import Mlp, Projections, load_linear, load_partial
from .spec import ExpertSpec, ModelSpec
from .stored import ALL
from .weights import Weights


def _load_experts(weights: Weights, prefix: str, spec: ExpertSpec, outer: int) -> ExpertWeights:
    """Some experts whole under expert parallelism, and otherwise some columns of each."""
    width, (*up_names, down_name), shard = spec.width, spec.layout.matrices, weights.peers.shard
    own = [f"{prefix}.experts.{index}" for index in range(spec.count)[shard.experts(spec.count)]]
    columns, take = shard.columns(width) if shard.expert_size == 1 else ALL, weights.take_matrix
    ups = (joined([take(f"{at}.{name}.weight", width, outer, part=(columns,)) for name in up_names]) for at in own)
    downs = (take(f"{at}.{down_name}.weight", outer, width, part=(ALL, columns)) for at in own)
    up, down = (stacked(each, len(own), weights.dtype) for each in (ups, downs))
    if type(up) is not type(down):
        return ExpertWeights(as_dtype(up, weights.dtype), as_dtype(down, weights.dtype))
    return ExpertWeights(up, down)


class ExpertMlp:
    def __init__(self, weights: Weights, prefix: str, model: ModelSpec) -> None:
        assert model.experts is not None
        spec, layout, width = model.experts, model.experts.layout, model.hidden_size
        self._spec, self._peers, choices = spec, weights.peers, spec.count + spec.num_identities
        self._rule = RoutingRule(spec.per_token, spec.uses_sigmoid, *spec.groups, spec.normalises, spec.scale)
        # In float32 whatever the model's dtype: rounding here would change which experts are chosen.
        self._router = weights.take(f"{prefix}.{layout.router}", choices, width, dtype=torch.float32)
        self._bias = None
        if layout.choice_bias:
            shape = (1, choices) if layout.is_bias_a_row else (choices,)
            self._bias = weights.take(f"{prefix}.{layout.choice_bias}", *shape, dtype=torch.float32).flatten()
        self._mix = self._mixer(_load_experts(weights, prefix, spec, spec.latent_width or width))
        self._narrow = self._widen = self._shared_gate = None
        if inner := spec.latent_width:
            self._narrow = load_linear(weights, prefix, {"fc1_latent_proj": inner}, width, model.mlp_bias)
            self._widen = load_partial(weights, f"{prefix}.fc2_latent_proj", (width, inner), ALL, model.mlp_bias)
        self._shared = (
            Mlp(weights, f"{prefix}.{layout.shared}", model, spec.shared_width) if spec.shared_width else None
        )
        if layout.shared_gate:
            pieces = [(f"{prefix}.{layout.shared_gate}", 1, ALL)]
            self._shared_gate = Projections(weights, pieces, width, may_be_fp8=False).product()

    def _mixer(self, stacks: ExpertWeights) -> Callable[[Tensor, Routes], Tensor]:
        is_spread = self._peers.shard.expert_size > 1
        kernels = mix_fp8_experts_triton if isinstance(stacks.down, Fp8Matrix) else mix_experts_triton
        mix: Callable[[Tensor, Routes], Tensor]
        mix = partial(kernels, stacks, is_partial=is_spread or self._spec.num_identities > 0)
        if not self._router.is_meta and not dispatch.runs_triton(self._router):
            mix = PackedExperts(stacks, self._peers.is_invariant)
        return ExpertExchange(self._peers, self._spec.count, mix, self._router) if is_spread else mix

    def __call__(self, hidden: Tensor) -> Tensor:
        if not self._shared:
            return self._peers.sum(self._routed_part(hidden))
        mixed, shared = self._peers.side_stream.both(self._routed_part, self._shared_part, hidden)
        return self._peers.sum(mixed.add_(shared))

    def _shared_part(self, hidden: Tensor) -> Tensor:
        assert self._shared is not None
        shared = self._shared.partial(hidden)
        return apply_gate(shared, self._shared_gate(hidden)) if self._shared_gate else shared

    def _routed_part(self, hidden: Tensor) -> Tensor:
        shard = self._peers.shard
        mixed = self._mix_own_rows(hidden) if min(shard.tensor_size, shard.expert_size) > 1 else self._routed(hidden)
        return self._widen(mixed) if self._widen else mixed

    def _routed(self, hidden: Tensor) -> Tensor:
        if self._peers.is_invariant:
            logits = ordered_product(hidden.float()[:, None], self._router[None])[:, 0]
        else:
            logits = hidden.float() @ self._router.T
        routes, count = route(logits, self._bias, self._rule), self._spec.count
        real = routes._replace(counts=routes.counts[:count], pairs=routes.pairs[:count])
        mixed = self._mix(self._narrow(hidden) if self._narrow else hidden, real)
        # Ranks that cut each expert all have this row, and their results are summed.
        if self._spec.num_identities and (self._peers.is_leader or self._peers.shard.expert_size > 1):
            mixed.addcmul_(hidden, ordered_sum((routes.weights * (routes.chosen >= count))[..., None]))
        return mixed

    def _mix_own_rows(self, hidden: Tensor) -> Tensor:
        """Tensor-parallel ranks hold the same rows, so each sends an equal part, and leaves the rest zero."""
        shard, rows = self._peers.shard, len(hidden)
        size = -(-rows // shard.tensor_size)
        own = slice(shard.tensor_rank * size, (shard.tensor_rank + 1) * size)
        padded = torch.nn.functional.pad(hidden, (0, 0, 0, -rows % shard.tensor_size))
        mixed = padded.new_zeros(len(padded), self._spec.latent_width or hidden.shape[1])
        mixed[own] = self._routed(padded[own])
        return mixed[:rows]

"""The MoE layer, for all the published checkpoint layouts."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...kernels import dispatch
from ...kernels.activation import apply_gate
from ...kernels.attention.metadata import AttentionMetadata
from ...kernels.linear.batch_invariant import invariant_matmul, invariant_sum
from ...kernels.linear.fp8_matrix import Fp8Matrix, as_dtype, concat_outputs, stack_experts
from ...kernels.moe.fused_moe import ExpertWeights, PackedExperts, fused_experts_triton
from ...kernels.moe.fused_moe_fp8 import fused_experts_fp8_triton
from ...kernels.moe.routing import Routing, RoutingRule, route
from ..spec import ExpertSpec, ModelSpec
from ..weights.checkpoint import Weights
from ..weights.stored import ALL
from .all_to_all import ExpertAllToAll
from .linear import MergedProjections, load_column_parallel, load_row_parallel
from .mlp import Mlp


def _load_experts(weights: Weights, prefix: str, spec: ExpertSpec, outer: int) -> ExpertWeights:
    """Under EP a rank holds some whole experts. Otherwise it holds a TP shard of each."""
    width, (*up_names, down_name), shard = spec.width, spec.layout.matrices, weights.parallel.shard
    own = [f"{prefix}.experts.{index}" for index in range(spec.count)[shard.experts(spec.count)]]
    columns, take = shard.columns(width) if shard.ep_size == 1 else ALL, weights.take_matrix
    ups = (
        concat_outputs([take(f"{at}.{name}.weight", width, outer, part=(columns,)) for name in up_names]) for at in own
    )
    downs = (take(f"{at}.{down_name}.weight", outer, width, part=(ALL, columns)) for at in own)
    up, down = (stack_experts(each, len(own), weights.dtype) for each in (ups, downs))
    if type(up) is not type(down):
        return ExpertWeights(as_dtype(up, weights.dtype), as_dtype(down, weights.dtype))
    return ExpertWeights(up, down)


class MoE:
    def __init__(self, weights: Weights, prefix: str, model: ModelSpec) -> None:
        assert model.experts is not None
        spec, layout, width = model.experts, model.experts.layout, model.hidden_size
        self._spec, self._parallel, choices = spec, weights.parallel, spec.count + spec.num_identities
        self._rule = RoutingRule(spec.per_token, spec.uses_sigmoid, *spec.groups, spec.normalises, spec.scale)
        # In float32 whatever the model's dtype: rounding here would change which experts are chosen.
        self._router = weights.take(f"{prefix}.{layout.router}", choices, width, dtype=torch.float32)
        self._bias = None
        if layout.choice_bias:
            shape = (1, choices) if layout.is_bias_a_row else (choices,)
            self._bias = weights.take(f"{prefix}.{layout.choice_bias}", *shape, dtype=torch.float32).flatten()
        self._experts = self._fused_experts(_load_experts(weights, prefix, spec, spec.latent_width or width))
        self._all_to_all = None
        if self._parallel.shard.ep_size > 1:
            self._all_to_all = ExpertAllToAll(self._parallel, spec.count, self._experts, self._router)
        self._to_latent = self._from_latent = self._shared_gate = None
        if inner := spec.latent_width:
            self._to_latent = load_column_parallel(weights, prefix, {"fc1_latent_proj": inner}, width, model.mlp_bias)
            self._from_latent = load_row_parallel(
                weights, f"{prefix}.fc2_latent_proj", (width, inner), ALL, model.mlp_bias
            )
        self._shared = (
            Mlp(weights, f"{prefix}.{layout.shared}", model, spec.shared_width) if spec.shared_width else None
        )
        if layout.shared_gate:
            pieces = [(f"{prefix}.{layout.shared_gate}", 1, ALL)]
            self._shared_gate = MergedProjections(weights, pieces, width, may_be_fp8=False).linear()

    def _fused_experts(self, stacks: ExpertWeights) -> Callable[[Tensor, Routing], Tensor]:
        uses_ep = self._parallel.shard.ep_size > 1
        kernels = fused_experts_fp8_triton if isinstance(stacks.down, Fp8Matrix) else fused_experts_triton
        experts: Callable[[Tensor, Routing], Tensor]
        experts = partial(kernels, stacks, is_partial=uses_ep or self._spec.num_identities > 0)
        if not self._router.is_meta and not dispatch.runs_triton(self._router):
            experts = PackedExperts(stacks, self._parallel.is_invariant)
        return experts

    def __call__(self, hidden: Tensor, batch: AttentionMetadata) -> Tensor:
        routed_part = partial(self._routed_part, is_padded=batch.is_padded)
        if not self._shared:
            return self._parallel.sum(routed_part(hidden))
        mixed, shared = self._parallel.side_stream.both(routed_part, self._shared_part, hidden)
        return self._parallel.sum(mixed.add_(shared))

    def _shared_part(self, hidden: Tensor) -> Tensor:
        assert self._shared is not None
        shared = self._shared.partial(hidden)
        return apply_gate(shared, self._shared_gate(hidden)) if self._shared_gate else shared

    def _routed_part(self, hidden: Tensor, is_padded: bool) -> Tensor:
        shard = self._parallel.shard
        if shard.tp_size > 1 and shard.ep_size > 1:
            mixed = self._routed_tp_part(hidden, is_padded)
        else:
            mixed = self._routed(hidden, is_padded)
        return self._from_latent(mixed) if self._from_latent else mixed

    def _routed(self, hidden: Tensor, is_padded: bool) -> Tensor:
        if self._parallel.is_invariant:
            logits = invariant_matmul(hidden.float()[:, None], self._router[None])[:, 0]
        else:
            logits = hidden.float() @ self._router.T
        routing, count = route(logits, self._bias, self._rule), self._spec.count
        real = routing._replace(counts=routing.counts[:count], pairs=routing.pairs[:count])
        inputs = self._to_latent(hidden) if self._to_latent else hidden
        mixed = self._all_to_all(inputs, real, is_padded) if self._all_to_all else self._experts(inputs, real)
        # Without EP every TP rank has this row and the results are all-reduced, so only one adds the identity.
        if self._spec.num_identities and (self._parallel.is_leader or self._parallel.shard.ep_size > 1):
            mixed.addcmul_(hidden, invariant_sum((routing.weights * (routing.topk_ids >= count))[..., None]))
        return mixed

    def _routed_tp_part(self, hidden: Tensor, is_padded: bool) -> Tensor:
        """TP ranks hold the same rows, so each dispatches an equal part of them and leaves the rest zero."""
        shard, rows = self._parallel.shard, len(hidden)
        size = -(-rows // shard.tp_size)
        own = slice(shard.tp_rank * size, (shard.tp_rank + 1) * size)
        padded = torch.nn.functional.pad(hidden, (0, 0, 0, -rows % shard.tp_size))
        mixed = padded.new_zeros(len(padded), self._spec.latent_width or hidden.shape[1])
        mixed[own] = self._routed(padded[own], is_padded)
        return mixed[:rows]

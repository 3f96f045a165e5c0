"""The MoE layer, for all the published checkpoint layouts."""

from functools import partial

import torch
from torch import Tensor

from ...kernels.activation import apply_gate
from ...kernels.attention.metadata import AttentionMetadata
from ...kernels.linear.batch_invariant import invariant_matmul, invariant_sum
from ...kernels.linear.layer import has_own_gemm, own_gemm
from ...kernels.moe.expert_gemv import SharedExpert
from ...kernels.moe.routing import RoutingRule, route
from ..spec import ModelSpec
from ..weights.checkpoint import Weights
from ..weights.stored import ALL
from .balanced_experts import BalancedExperts
from .experts import RoutedExperts
from .linear import MergedProjections, load_column_parallel, load_row_parallel
from .mlp import Mlp


class _RouterLogits:
    """In float32 whatever the model's dtype: rounding here would change which experts are chosen."""

    def __init__(self, weights: Weights, name: str, shape: tuple[int, int]) -> None:
        self._weight = weights.take(name, *shape, dtype=torch.float32)
        self._is_invariant = weights.parallel.is_invariant
        # Most checkpoints store it in 16 bits. Tensor cores multiply those exactly, and sum in float32.
        if self._weight.is_cuda and not self._is_invariant:
            narrow = self._weight.to(weights.dtype)
            self._weight = narrow if torch.equal(narrow.float(), self._weight) else self._weight

    def __call__(self, hidden: Tensor) -> Tensor:
        if self._is_invariant:
            return invariant_matmul(hidden.float()[:, None], self._weight[None])[:, 0]
        if has_own_gemm(self._weight, len(hidden)):
            return own_gemm(hidden, self._weight, dtype=torch.float32)
        if self._weight.dtype != torch.float32:
            return torch.mm(hidden, self._weight.T, out_dtype=torch.float32)
        return hidden.float() @ self._weight.T


class MoE:
    def __init__(self, weights: Weights, prefix: str, model: ModelSpec) -> None:
        assert model.experts is not None
        spec, layout, width = model.experts, model.experts.layout, model.hidden_size
        self._spec, self._parallel, choices = spec, weights.parallel, spec.count + spec.num_identities
        self._rule = RoutingRule(spec.per_token, spec.uses_sigmoid, *spec.groups, spec.normalises, spec.scale)
        self._router_logits = _RouterLogits(weights, f"{prefix}.{layout.router}", (choices, width))
        self._bias = self._router_bias = self._scales = None
        if layout.scales:
            self._scales = weights.take(f"{prefix}.{layout.scales}", choices, dtype=torch.float32)
        if layout.router_bias:
            self._router_bias = weights.take(f"{prefix}.{layout.router_bias}", choices, dtype=torch.float32)
        if layout.choice_bias:
            shape = (1, choices) if layout.is_bias_a_row else (choices,)
            self._bias = weights.take(f"{prefix}.{layout.choice_bias}", *shape, dtype=torch.float32).flatten()
        kind = RoutedExperts if weights.parallel.shard.num_redundant is None else BalancedExperts
        self._experts = kind(weights, prefix, spec, spec.latent_width or width)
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
            self._shared_gate = MergedProjections(weights, pieces, width, stays_quantized=False).linear()
        shared = self._shared.as_shared_expert(self._shared_gate) if self._shared and not spec.latent_width else None
        self._fused_shared = shared if shared and self._experts.can_fuse(shared) else None

    def __call__(self, hidden: Tensor, batch: AttentionMetadata) -> Tensor:
        routed_part = partial(self.routed_part, batch=batch)
        if not self._shared or (self._fused_shared and len(hidden) == 1):
            return self._parallel.sum(routed_part(hidden, shared=self._fused_shared))
        mixed, beside = self._parallel.side_stream.both(routed_part, self._shared_part, hidden)
        shared, gate = beside
        return self._parallel.sum(mixed.add_(shared) if gate is None else apply_gate(shared, gate, mixed))

    def _shared_part(self, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        assert self._shared is not None
        return self._shared.partial(hidden), self._shared_gate(hidden) if self._shared_gate else None

    def routed_part(
        self,
        hidden: Tensor,
        batch: AttentionMetadata,
        shared: SharedExpert | None = None,
        for_router: Tensor | None = None,
    ) -> Tensor:
        """This rank's term, which the TP ranks then sum. The router reads `for_router`, or else `hidden`."""
        assert batch.is_live is not None
        listed = self._experts.listed(len(hidden))
        logits = self._router_logits(hidden if for_router is None else for_router)
        logits = logits if self._router_bias is None else logits.add_(self._router_bias)
        routing = route(logits, self._bias, self._rule, batch.is_live, listed, self._scales)
        mixed = self._experts(self._to_latent(hidden) if self._to_latent else hidden, routing, batch.ep_rows, shared)
        # Every TP rank has this row and the results are all-reduced, so only one adds the identity.
        if self._spec.num_identities and self._parallel.is_leader:
            is_identity = routing.topk_ids >= self._spec.count
            mixed.addcmul_(hidden, invariant_sum((routing.weights * is_identity)[..., None]))
        return self._from_latent(mixed) if self._from_latent else mixed

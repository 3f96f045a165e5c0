"""A mixture-of-experts feed-forward block, from any of the published layouts."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..kernels import dispatch
from ..kernels.experts import ExpertWeights, PackedExperts, mix_experts_triton
from ..kernels.ordered import ordered_product
from ..kernels.routing import Routes, RoutingRule, route
from .exchange import ExpertExchange
from .layers import GatedMlp
from .spec import ExpertSpec, ModelSpec
from .weights import ALL, Weights


def _load_experts(weights: Weights, prefix: str, spec: ExpertSpec, hidden_size: int) -> ExpertWeights:
    """Some experts whole under expert parallelism, and otherwise some columns of each."""
    width, names, shard = spec.width, spec.layout.matrices, weights.peers.shard
    own = shard.experts(spec.count)
    columns = shard.columns(width) if shard.expert_size == 1 else slice(0, width)
    count, own_width = own.stop - own.start, columns.stop - columns.start
    # Filled in place, since a second copy of a layer may not fit.
    shapes = ((count, 2 * own_width, hidden_size), (count, hidden_size, own_width))
    stacks = ExpertWeights(*(torch.empty(shape, dtype=weights.dtype, device=weights.device) for shape in shapes))
    gate, up = stacks.gate_up.chunk(2, dim=1)
    if spec.layout.is_stacked:
        gate_up, down = (f"{prefix}.{name}.weight" for name in names)
        for place, rows in ((gate, columns), (up, slice(width + columns.start, width + columns.stop))):
            place.copy_(weights.take(gate_up, spec.count, 2 * width, hidden_size, part=(own, rows)))
        stacks.down.copy_(weights.take(down, spec.count, hidden_size, width, part=(own, ALL, columns)))
        return stacks
    for index in range(count):
        gate_name, up_name, down_name = (f"{prefix}.experts.{own.start + index}.{name}.weight" for name in names)
        for place, name in ((gate, gate_name), (up, up_name)):
            place[index].copy_(weights.take(name, width, hidden_size, part=(columns,)))
        stacks.down[index].copy_(weights.take(down_name, hidden_size, width, part=(ALL, columns)))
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
        self._peers, is_spread = weights.peers, weights.peers.shard.expert_size > 1
        self._mix: Callable[[Tensor, Routes], Tensor] = partial(mix_experts_triton, stacks, is_partial=is_spread)
        if not stacks.down.is_meta and not dispatch.runs_triton(stacks.down):
            self._mix = PackedExperts(stacks, self._peers.is_invariant)
        if is_spread:
            self._mix = ExpertExchange(weights.peers, spec.count, self._mix, self._router)
        self._shared = (
            GatedMlp(weights, f"{prefix}.shared_experts", model, spec.shared_width) if spec.shared_width else None
        )

    def __call__(self, hidden: Tensor) -> Tensor:
        shard = self._peers.shard
        mixed = self._mix_own_rows(hidden) if min(shard.tensor_size, shard.expert_size) > 1 else self._routed(hidden)
        return self._peers.sum(mixed if self._shared is None else mixed.add_(self._shared.partial(hidden)))

    def _routed(self, hidden: Tensor) -> Tensor:
        if self._peers.is_invariant:
            logits = ordered_product(hidden.float()[:, None], self._router[None])[:, 0]
        else:
            logits = hidden.float() @ self._router.T
        return self._mix(hidden, route(logits, self._bias, self._rule))

    def _mix_own_rows(self, hidden: Tensor) -> Tensor:
        """Tensor-parallel ranks hold the same rows, so each sends an equal part, and leaves the rest zero."""
        shard, rows = self._peers.shard, len(hidden)
        size = -(-rows // shard.tensor_size)
        own = slice(shard.tensor_rank * size, (shard.tensor_rank + 1) * size)
        padded = torch.nn.functional.pad(hidden, (0, 0, 0, -rows % shard.tensor_size))
        mixed = torch.zeros_like(padded)
        mixed[own] = self._routed(padded[own])
        return mixed[:rows]

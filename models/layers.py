"""The layers that decoders are composed from. Each takes its own tensors at load."""

import torch
from torch import Tensor

from ..kernels.activation import silu_mul
from ..kernels.attention import paged_attention
from ..kernels.linear import Linear
from ..kernels.norm import add_rms_norm
from ..kernels.paged import LayerCache, PagedBatch
from ..kernels.rope import HeadNorm, rope_and_cache
from .spec import ModelSpec, RopeSpec
from .weights import Weights


def load_linear(weights: Weights, prefix: str, outputs: dict[str, int], width: int, has_bias: bool) -> Linear:
    """One product that serves all the named projections, with their outputs side by side."""

    def joined(kind: str, *inner: int) -> Tensor:
        parts = [weights.take(f"{prefix}.{name}.{kind}", size, *inner) for name, size in outputs.items()]
        return parts[0] if len(parts) == 1 or parts[0].is_meta else torch.cat(parts)

    return Linear(joined("weight", width), joined("bias") if has_bias else None)


def rope_table(rope: RopeSpec, num_positions: int, device: torch.device) -> Tensor:
    angles = torch.outer(torch.arange(num_positions, dtype=torch.float32), torch.tensor(rope.inverse_frequencies))
    return (torch.cat([angles.cos(), angles.sin()], dim=-1) * rope.amplitude).to(device)


class ResidualNorm:
    def __init__(self, weights: Weights, prefix: str, spec: ModelSpec) -> None:
        self._weight = weights.take(f"{prefix}.weight", spec.hidden_size)
        self._eps = spec.norm_eps

    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        return add_rms_norm(residual, update, self._weight, self._eps)


class Attention:
    def __init__(self, weights: Weights, prefix: str, spec: ModelSpec, window: int | None, cos_sin: Tensor) -> None:
        query_width, kv_width = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        projections = {"q_proj": query_width, "k_proj": kv_width, "v_proj": kv_width}
        self._qkv = load_linear(weights, prefix, projections, spec.hidden_size, spec.qkv_bias)
        self._output = load_linear(weights, prefix, {"o_proj": spec.hidden_size}, query_width, spec.output_bias)
        self._window = window
        self._cos_sin = cos_sin
        self._head_norm = None
        if spec.head_norm:
            query_weight, key_weight = (weights.take(f"{prefix}.{x}_norm.weight", spec.head_dim) for x in "qk")
            self._head_norm = HeadNorm(query_weight, key_weight, spec.norm_eps)

    def __call__(self, hidden: Tensor, cache: LayerCache, batch: PagedBatch) -> Tensor:
        queries = rope_and_cache(self._qkv(hidden), self._cos_sin, self._head_norm, cache, batch)
        return self._output(paged_attention(queries, cache, batch, self._window).flatten(1))


class GatedMlp:
    def __init__(self, weights: Weights, prefix: str, spec: ModelSpec) -> None:
        inner, outer = spec.intermediate_size, spec.hidden_size
        self._gate_up = load_linear(weights, prefix, {"gate_proj": inner, "up_proj": inner}, outer, spec.mlp_bias)
        self._down = load_linear(weights, prefix, {"down_proj": outer}, inner, spec.mlp_bias)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._down(silu_mul(self._gate_up(hidden)))

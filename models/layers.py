"""The layers that decoders are composed from. Each takes its own tensors at load."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..kernels.activation import silu_mul
from ..kernels.attention import paged_attention
from ..kernels.linear import Linear
from ..kernels.norm import add_rms_norm
from ..kernels.paged import LayerCache, PagedBatch
from ..kernels.rope import HeadNorm, rope_and_cache
from .spec import ModelSpec, RopeSpec
from .weights import ALL, Weights


def load_linear(
    weights: Weights,
    prefix: str,
    outputs: dict[str, int],
    width: int,
    has_bias: bool,
    order: list[int] | None = None,
    own: Mapping[str, slice] = {},
) -> Linear:
    """One product that serves all the named projections, with their outputs side by side, or in `order`.

    `own` has this rank's outputs of each projection that is cut.
    """

    def joined(kind: str, *inner: int) -> Tensor:
        parts = [
            weights.take(f"{prefix}.{name}.{kind}", size, *inner, part=(own.get(name, ALL),))
            for name, size in outputs.items()
        ]
        if parts[0].is_meta:
            return parts[0]
        whole = parts[0] if len(parts) == 1 else torch.cat(parts)
        return whole if order is None or order == sorted(order) else whole[order]

    return Linear(joined("weight", width), joined("bias") if has_bias else None, weights.peers.is_invariant)


def load_partial(weights: Weights, name: str, shape: tuple[int, int], inputs: slice, has_bias: bool) -> Linear:
    """A product over this rank's `inputs`. The sum over the ranks is the whole, so only one adds the bias."""
    bias = weights.take(f"{name}.bias", shape[0]) if has_bias and weights.peers.is_leader else None
    return Linear(weights.take(f"{name}.weight", *shape, part=(ALL, inputs)), bias, weights.peers.is_invariant)


def rotary_order(rope: RopeSpec, head_dim: int) -> list[int]:
    """The kernels turn dimension i with i + head_dim / 2. Queries and keys are loaded in this order to suit them."""
    turned = 2 * len(rope.inverse_frequencies)
    low, high = (
        (range(0, turned, 2), range(1, turned, 2))
        if rope.is_interleaved
        else (range(turned // 2), range(turned // 2, turned))
    )
    return [*low, *range(turned, head_dim, 2), *high, *range(turned + 1, head_dim, 2)]


def rope_table(rope: RopeSpec, head_dim: int, num_positions: int, device: torch.device) -> Tensor:
    if device.type == "meta":
        return torch.empty(num_positions, head_dim, device=device)
    angles = torch.outer(torch.arange(num_positions, dtype=torch.float32), torch.tensor(rope.inverse_frequencies))
    unturned = torch.ones(num_positions, head_dim // 2 - angles.shape[1])
    return torch.cat([angles.cos() * rope.amplitude, unturned, angles.sin() * rope.amplitude, unturned * 0], 1).to(
        device
    )


class ResidualNorm:
    def __init__(self, weights: Weights, prefix: str, spec: ModelSpec) -> None:
        self._weight = weights.take(f"{prefix}.weight", spec.hidden_size)
        self._eps = spec.norm_eps

    def __call__(self, residual: Tensor, update: Tensor | None = None) -> Tensor:
        return add_rms_norm(residual, update, self._weight, self._eps)


class Attention:
    def __init__(
        self, weights: Weights, prefix: str, spec: ModelSpec, window: int | None, cos_sin: Tensor, input_width: int
    ) -> None:
        query_width, kv_width = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        projections = {"q_proj": query_width, "k_proj": kv_width, "v_proj": kv_width}
        self._peers, shard = weights.peers, weights.peers.shard
        own = {name: shard.heads(width // spec.head_dim, spec.head_dim) for name, width in projections.items()}
        held = shard.attention_of(spec)
        order = rotary_order(spec.rope, spec.head_dim)
        turned_width = (held.num_heads + held.num_kv_heads) * spec.head_dim
        rows = [start + dim for start in range(0, turned_width, spec.head_dim) for dim in order]
        rows += range(turned_width, turned_width + held.num_kv_heads * spec.head_dim)
        self._qkv = load_linear(weights, prefix, projections, input_width, spec.qkv_bias, rows, own)
        self._scale = spec.attention_scale
        self._output = load_partial(
            weights, f"{prefix}.o_proj", (spec.hidden_size, query_width), own["q_proj"], spec.output_bias
        )
        self._window = window
        self._cos_sin = cos_sin
        self._head_norm = None
        if spec.head_norm:
            query_weight, key_weight = (weights.take(f"{prefix}.{x}_norm.weight", spec.head_dim)[order] for x in "qk")
            self._head_norm = HeadNorm(query_weight, key_weight, spec.norm_eps)

    def fill_cache(self, hidden: Tensor, cache: LayerCache, batch: PagedBatch) -> None:
        keys_and_values = self._qkv.last_outputs(hidden, 2 * cache.keys[0].numel())
        rope_and_cache(keys_and_values, self._cos_sin, self._head_norm, cache, batch)

    def __call__(self, hidden: Tensor, cache: LayerCache, batch: PagedBatch) -> Tensor:
        queries = rope_and_cache(self._qkv(hidden), self._cos_sin, self._head_norm, cache, batch)
        attended = paged_attention(queries, cache, batch, self._window, self._scale)
        return self._peers.sum(self._output(attended.flatten(1)))


class GatedMlp:
    def __init__(self, weights: Weights, prefix: str, spec: ModelSpec, width: int) -> None:
        self._peers, columns, outer = weights.peers, weights.peers.shard.columns(width), spec.hidden_size
        outputs = {"gate_proj": width, "up_proj": width}
        own = dict.fromkeys(outputs, columns)
        self._gate_up = load_linear(weights, prefix, outputs, outer, spec.mlp_bias, own=own)
        self._down = load_partial(weights, f"{prefix}.down_proj", (outer, width), columns, spec.mlp_bias)

    def partial(self, hidden: Tensor) -> Tensor:
        return self._down(silu_mul(self._gate_up(hidden)))

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._peers.sum(self.partial(hidden))

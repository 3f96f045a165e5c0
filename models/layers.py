"""The layers that decoders are composed from. Each takes its own tensors at load."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..kernels.activation import activate, apply_gate
from ..kernels.attention import paged_attention
from ..kernels.fp8_matrix import joined
from ..kernels.linear import Product, product_of
from ..kernels.norm import add_rms_norm
from ..kernels.paged import LayerCache, PagedBatch
from ..kernels.rope import HeadNorm, rope_and_cache
from .spec import ModelSpec, RopeSpec
from .stored import ALL
from .weights import Weights

# A matrix's name, all its outputs, and those of them that this rank holds.
Piece = tuple[str, int, slice]


class Projections:
    """Pieces of matrices that read one input, with their outputs side by side."""

    def __init__(
        self, weights: Weights, pieces: Sequence[Piece], width: int, has_bias: bool = False, may_be_fp8: bool = True
    ) -> None:
        take, self._is_invariant = weights.take_matrix if may_be_fp8 else weights.take, weights.peers.is_invariant
        self._matrix = joined([take(f"{name}.weight", size, width, part=(own,)) for name, size, own in pieces])
        biases = [weights.take(f"{name}.bias", size, part=(own,)) for name, size, own in pieces if has_bias]
        self._has_values = weights.device.type != "meta"
        self._bias = torch.cat(biases) if has_bias and self._has_values else None
        self._num_outputs = sum(len(range(size)[own]) for _, size, own in pieces)

    def product(self, outputs: list[int] | None = None) -> Product:
        """For all outputs, or for these in their order."""
        if outputs is None or not self._has_values or outputs == [*range(self._num_outputs)]:
            return product_of(self._matrix, self._bias, self._is_invariant)
        return product_of(
            self._matrix[outputs], None if self._bias is None else self._bias[outputs], self._is_invariant
        )


def load_linear(
    weights: Weights, prefix: str, outputs: Mapping[str, int], width: int, has_bias: bool = False, own: slice = ALL
) -> Product:
    """One product that serves all the named projections, with this rank's `own` outputs of each."""
    pieces = [(f"{prefix}.{name}", size, own) for name, size in outputs.items()]
    return Projections(weights, pieces, width, has_bias).product()


def load_partial(weights: Weights, name: str, shape: tuple[int, int], inputs: slice, has_bias: bool) -> Product:
    """A product over this rank's `inputs`. The sum over the ranks is the whole, so only one adds the bias."""
    bias = weights.take(f"{name}.bias", shape[0]) if has_bias and weights.peers.is_leader else None
    matrix = weights.take_matrix(f"{name}.weight", *shape, part=(ALL, inputs))
    return product_of(matrix, bias, weights.peers.is_invariant)


def take_norm(weights: Weights, prefix: str, width: int, offset: float = 0, scale: float = 1) -> Tensor:
    """A weight that is changed stays in float32, so that it is not rounded again."""
    weight = weights.take(f"{prefix}.weight", width, dtype=None if (offset, scale) == (0, 1) else torch.float32)
    return weight if weight.is_meta else weight.add_(offset).mul_(scale)


def in_each_head(dims: Sequence[int], num_heads: int, head_width: int, start: int = 0) -> list[int]:
    return [start + head * head_width + dim for head in range(num_heads) for dim in dims]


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
        self._weight = take_norm(weights, prefix, spec.hidden_size, spec.norm_offset)
        self._eps = spec.norm_eps

    def __call__(self, residual: Tensor, update: Tensor | None = None) -> Tensor:
        return add_rms_norm(residual, update, self._weight, self._eps)


class Attention:
    def __init__(
        self, weights: Weights, prefix: str, spec: ModelSpec, window: int | None, cos_sin: Tensor, input_width: int
    ) -> None:
        self._peers, shard, dim = weights.peers, weights.peers.shard, spec.head_dim
        held, order = shard.attention_of(spec), rotary_order(spec.rope, dim)
        # A head's gate lies after its query.
        query_dim = dim * (1 + spec.gates_attention)
        sizes = {"q": (spec.num_heads, query_dim), "k": (spec.num_kv_heads, dim), "v": (spec.num_kv_heads, dim)}
        pieces = [(f"{prefix}.{x}_proj", size[0] * size[1], shard.heads(*size)) for x, size in sizes.items()]
        projections = Projections(weights, pieces, input_width, spec.qkv_bias)
        rows = in_each_head(order, held.num_heads, query_dim)
        rows += in_each_head(order, held.num_kv_heads, dim, held.num_heads * query_dim)
        rows += in_each_head(range(dim), held.num_kv_heads, dim, held.num_heads * query_dim + held.num_kv_heads * dim)
        self._qkv = projections.product(rows)
        gates = in_each_head(range(dim, query_dim), held.num_heads, query_dim)
        self._gate = projections.product(gates) if gates else None
        self._scale = spec.attention_scale
        shape, inputs = (spec.hidden_size, spec.num_heads * dim), shard.heads(spec.num_heads, dim)
        self._output = load_partial(weights, f"{prefix}.o_proj", shape, inputs, spec.output_bias)
        self._window = window
        self._cos_sin = cos_sin
        self._head_norm = None
        if spec.head_norm:
            query_weight, key_weight = (
                take_norm(weights, f"{prefix}.{x}_norm", dim, spec.norm_offset)[order] for x in "qk"
            )
            self._head_norm = HeadNorm(query_weight, key_weight, spec.norm_eps)

    def fill_cache(self, hidden: Tensor, cache: LayerCache, batch: PagedBatch) -> None:
        keys_and_values = self._qkv.last_outputs(hidden, 2 * cache.keys[0].numel())
        rope_and_cache(keys_and_values, self._cos_sin, self._head_norm, cache, batch)

    def __call__(self, hidden: Tensor, cache: LayerCache, batch: PagedBatch) -> Tensor:
        queries = rope_and_cache(self._qkv(hidden), self._cos_sin, self._head_norm, cache, batch)
        attended = paged_attention(queries, cache, batch, self._window, self._scale).flatten(1)
        return self._peers.sum(self._output(apply_gate(attended, self._gate(hidden)) if self._gate else attended))


class Mlp:
    def __init__(self, weights: Weights, prefix: str, spec: ModelSpec, width: int) -> None:
        self._peers, columns, outer = weights.peers, weights.peers.shard.columns(width), spec.hidden_size
        outputs, self._is_gated = dict.fromkeys(["gate_proj"] * spec.gates_mlp + ["up_proj"], width), spec.gates_mlp
        self._up = load_linear(weights, prefix, outputs, outer, spec.mlp_bias, columns)
        self._down = load_partial(weights, f"{prefix}.down_proj", (outer, width), columns, spec.mlp_bias)

    def partial(self, hidden: Tensor) -> Tensor:
        return self._down(activate(self._up(hidden), self._is_gated))

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._peers.sum(self.partial(hidden))

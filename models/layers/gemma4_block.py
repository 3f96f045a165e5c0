"""One layer of Gemma 4: attention, an MLP with perhaps experts beside it, and perhaps a per-layer input."""

from functools import partial

import torch
from torch import Tensor

from ...kernels.attention.metadata import AttentionMetadata, LayerCache
from ...kernels.attention.normed_rope import HeadNorms, normed_rope_and_cache
from ...kernels.post_norm import PostNorm, add_post_norm
from ..spec import Layer, ModelSpec, Sublayer
from ..weights.checkpoint import Weights
from .block import Caches
from .linear import MergedProjections, load_row_parallel
from .mlp import Mlp
from .moe import MoE
from .norm import ResidualNorm, take_norm
from .per_layer_inputs import PER_LAYER_INPUTS, PerLayerMlp
from .rotary import RopeTables


class _Attention:
    def __init__(self, weights: Weights, own: Sublayer, spec: ModelSpec, cos_sin: Tensor) -> None:
        self._parallel, shard, dim, prefix = weights.parallel, weights.parallel.shard, spec.head_dim, own.name
        self._cos_sin, self._window, self._scale = cos_sin, own.window, spec.attention_scale
        parts = "q" if own.shares_kv else "qk" if spec.full_keys_are_values and not own.window else "qkv"
        heads = {x: spec.num_heads if x == "q" else spec.num_kv_heads for x in parts}
        pieces = [(f"{prefix}.{x}_proj", count * dim, shard.heads(count, dim)) for x, count in heads.items()]
        self._project = MergedProjections(weights, pieces, spec.hidden_size, spec.qkv_bias).linear()
        self._kv_width = (len(parts) - 1) * shard.local_spec(spec).num_kv_heads * dim
        shape, inputs = (spec.hidden_size, spec.num_heads * dim), shard.heads(spec.num_heads, dim)
        self._output = load_row_parallel(weights, f"{prefix}.o_proj", shape, inputs, spec.output_bias)
        query_weight, key_weight = (take_norm(weights, f"{prefix}.{x}_norm", dim) if x in parts else None for x in "qk")
        assert query_weight is not None
        self._norms = HeadNorms(query_weight, key_weight, spec.norm_eps, keys_are_values=parts == "qk")

    def fill_cache(self, hidden: Tensor, cache: LayerCache, batch: AttentionMetadata) -> None:
        keys_and_values = self._project.last_outputs(hidden, self._kv_width)
        normed_rope_and_cache(keys_and_values, self._cos_sin, self._norms, cache, batch.for_table(cache.table))

    def __call__(self, hidden: Tensor, cache: LayerCache, batch: AttentionMetadata) -> Tensor:
        batch = batch.for_table(cache.table)
        queries = normed_rope_and_cache(self._project(hidden), self._cos_sin, self._norms, cache, batch)
        attended = batch.backend.attend(queries, cache, batch, self._window, self._scale)
        return self._parallel.sum(self._output(attended.flatten(1)))


class Gemma4Block:
    """It has `Block`'s methods. A layer scales the whole residual, so it leaves no update for the next one to add."""

    def __init__(self, weights: Weights, layer: Layer, spec: ModelSpec, ropes: RopeTables) -> None:
        (attention, mlp, *experts), width, eps = layer, spec.hidden_size, spec.norm_eps
        prefix, self._parallel, self._shares_kv = mlp.name.rpartition(".")[0], weights.parallel, attention.shares_kv

        def take(*names: str | None) -> Tensor:
            return torch.stack([weights.take(f"{name}.weight", width, dtype=torch.float32) for name in names])

        self._input_norm = ResidualNorm(weights, str(attention.norm), spec)
        self._attention = _Attention(weights, attention, spec.for_attention(attention), ropes[spec.rope_of(attention)])
        self._mlp = Mlp(weights, mlp.name, spec, mlp.width or spec.intermediate_size)
        next_weights, branch_weights = take(*(each.norm for each in layer[1:])), None
        self._moe = MoE(weights, prefix, spec) if experts else None
        if experts:
            router_scale = weights.take(f"{prefix}.router.scale", width, dtype=torch.float32) * width**-0.5
            next_weights = torch.cat([next_weights, router_scale[None]])
            branch_weights = take(f"{mlp.post_norm}_1", f"{mlp.post_norm}_2")
        self._after_attention = PostNorm(take(attention.post_norm)[0], eps, next_weights=next_weights)
        scalar = weights.take(f"{prefix}.layer_scalar", 1, dtype=torch.float32)
        self._per_layer = PerLayerMlp(weights, prefix, spec) if spec.per_layer_width else None
        self._after_mlp = PostNorm(
            take(mlp.post_norm)[0], eps, None if self._per_layer else scalar, None, branch_weights
        )
        if self._per_layer:
            self._after_per_layer = PostNorm(take(f"{prefix}.post_per_layer_input_norm")[0], eps, scalar)

    def fill_cache(self, x: Tensor, cache: LayerCache, batch: AttentionMetadata, update: Tensor | None = None) -> None:
        if not self._shares_kv:
            self._attention.fill_cache(self._input_norm(x, update), cache, batch)

    def __call__(self, residual: Tensor, update: Tensor | None, caches: Caches, batch: AttentionMetadata) -> None:
        attended = self._attention(self._input_norm(residual, update), next(caches["attention"]), batch)
        for_mlp, *for_moe = add_post_norm(residual, attended, self._after_attention)
        if self._moe:
            for_experts, for_router = for_moe
            routed_part = partial(self._moe.routed_part, for_experts, batch, for_router=for_router)
            routed, dense = self._parallel.side_stream.both(lambda _: routed_part(), self._mlp.partial, for_mlp)
            add_post_norm(residual, self._parallel.sum(dense), self._after_mlp, self._parallel.sum(routed))
        else:
            add_post_norm(residual, self._mlp(for_mlp), self._after_mlp)
        if self._per_layer:
            add_post_norm(residual, self._per_layer(residual, next(caches[PER_LAYER_INPUTS])), self._after_per_layer)

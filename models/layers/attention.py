"""Multi-head and grouped-query attention (MHA, GQA), with an optional QK norm, output gate, window and sinks."""

from itertools import accumulate

import torch
from torch import Tensor

from ...kernels.activation import apply_gate
from ...kernels.attention.metadata import AttentionMetadata, LayerCache
from ...kernels.attention.rope import QKNorm, rope_and_cache
from ..parallel.sharding import Shard
from ..spec import ModelSpec, Sublayer
from ..weights.checkpoint import Weights
from .linear import MergedProjections, Piece, in_each_head, load_row_parallel
from .norm import FullQKNorm, take_norm
from .rotary import rotary_order


def _qkv_pieces(prefix: str, spec: ModelSpec, shard: Shard, query_dim: int) -> list[Piece]:
    heads = [(spec.num_heads, query_dim), *[(spec.num_kv_heads, spec.head_dim)] * 2]
    sizes, parts = [count * dim for count, dim in heads], [shard.heads(*each) for each in heads]
    if not spec.has_fused_projections:
        return [(f"{prefix}.{x}_proj", size, own) for x, size, own in zip("qkv", sizes, parts, strict=True)]
    *starts, total = accumulate(sizes, initial=0)
    return [
        (f"{prefix}.qkv_proj", total, slice(start + own.start, start + own.stop))
        for start, own in zip(starts, parts, strict=True)
    ]


class Attention:
    def __init__(self, weights: Weights, own: Sublayer, spec: ModelSpec, cos_sin: Tensor, input_width: int) -> None:
        self._parallel, shard, dim = weights.parallel, weights.parallel.shard, spec.head_dim
        prefix, held, order = own.name, shard.local_spec(spec), rotary_order(spec.rope_of(own), dim)
        # Each head's output gate follows its query.
        query_dim = 2 * dim if spec.gates_attention else dim
        projections = MergedProjections(
            weights, _qkv_pieces(prefix, spec, shard, query_dim), input_width, spec.qkv_bias
        )
        rows = in_each_head(order, held.num_heads, query_dim)
        rows += in_each_head(order, held.num_kv_heads, dim, held.num_heads * query_dim)
        rows += in_each_head(range(dim), held.num_kv_heads, dim, held.num_heads * query_dim + held.num_kv_heads * dim)
        self._qkv = projections.linear(rows)
        gates = in_each_head(range(dim, query_dim), held.num_heads, query_dim)
        self._gate = projections.linear(gates) if gates else None
        self._scale = spec.attention_scale
        shape, inputs = (spec.hidden_size, spec.num_heads * dim), shard.heads(spec.num_heads, dim)
        self._output = load_row_parallel(weights, f"{prefix}.o_proj", shape, inputs, spec.output_bias)
        self._window = own.window
        self._cos_sin, self._sinks = cos_sin, None
        if spec.has_sinks:
            part = (shard.heads(spec.num_heads, 1),)
            self._sinks = weights.take(f"{prefix}.sinks", spec.num_heads, dtype=torch.float32, part=part)
        self._qk_norm = self._full_qk_norm = None
        if spec.qk_norm and spec.qk_norm_spans_heads:
            self._full_qk_norm = FullQKNorm(weights, prefix, spec, order)
        elif spec.qk_norm:
            query_weight, key_weight = (
                take_norm(weights, f"{prefix}.{x}_norm", dim, spec.norm_offset)[order] for x in "qk"
            )
            self._qk_norm = QKNorm(query_weight, key_weight, spec.norm_eps)

    def _rope_and_cache(self, qkv: Tensor, cache: LayerCache, batch: AttentionMetadata) -> Tensor:
        if self._full_qk_norm:
            self._full_qk_norm(qkv)
        return rope_and_cache(qkv, self._cos_sin, self._qk_norm, cache, batch)

    def fill_cache(self, hidden: Tensor, cache: LayerCache, batch: AttentionMetadata) -> None:
        keys_and_values = self._qkv.last_outputs(hidden, 2 * cache.keys[0].numel())
        self._rope_and_cache(keys_and_values, cache, batch.for_table(cache.table))

    def __call__(self, hidden: Tensor, cache: LayerCache, batch: AttentionMetadata) -> Tensor:
        batch = batch.for_table(cache.table)
        queries = self._rope_and_cache(self._qkv(hidden), cache, batch)
        attended = batch.backend.attend(queries, cache, batch, self._window, self._scale, sinks=self._sinks).flatten(1)
        return self._parallel.sum(self._output(apply_gate(attended, self._gate(hidden)) if self._gate else attended))

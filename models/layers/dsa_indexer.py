"""The indexer layer of DeepSeek sparse attention (DSA). It is replicated on every TP rank."""

from dataclasses import replace

from torch import Tensor

from ...kernels.attention.dsa_indexer import KeyNorm, cache_index
from ...kernels.attention.dsa_top_k import selected_batch
from ...kernels.attention.metadata import AttentionMetadata, LayerCache
from ..spec import ModelSpec
from ..weights.checkpoint import Weights
from ..weights.stored import ALL
from .linear import MergedProjections, in_each_head
from .rotary import rotary_order


class Indexer:
    def __init__(self, weights: Weights, prefix: str, spec: ModelSpec, cos_sin: Tensor) -> None:
        assert spec.indexer and spec.latent and spec.latent.query_rank
        self._spec, self._cos_sin = spec.indexer, cos_sin
        heads, width, hidden_size = spec.indexer.num_heads, spec.indexer.head_dim, spec.hidden_size
        rope = replace(spec.rope, is_interleaved=spec.indexer.is_interleaved)
        order = [*rotary_order(rope, spec.head_dim), *range(spec.head_dim, width)]
        queries = MergedProjections(weights, [(f"{prefix}.wq_b", heads * width, ALL)], spec.latent.query_rank)
        self._queries = queries.linear(in_each_head(order, heads, width))
        self._keys = MergedProjections(weights, [(f"{prefix}.wk", width, ALL)], hidden_size).linear(order)
        self._norm = KeyNorm(*(weights.take(f"{prefix}.k_norm.{kind}", width)[order] for kind in KeyNorm._fields))
        # The published scores have a constant factor too, which changes no choice.
        pieces = [(f"{prefix}.weights_proj", heads, ALL)]
        self._head_weights = MergedProjections(weights, pieces, hidden_size, stays_quantized=False).linear()

    def fill_cache(
        self, hidden: Tensor, cache: LayerCache, batch: AttentionMetadata, queries: Tensor | None = None
    ) -> Tensor:
        """Caches the index keys, and returns the queries with RoPE applied."""
        assert cache.index_keys is not None
        shape = (len(hidden), self._spec.num_heads, self._spec.head_dim)
        queries = hidden.new_empty(shape) if queries is None else queries.view(shape)
        return cache_index(queries, self._keys(hidden), self._norm, self._cos_sin, cache.index_keys, batch)

    def __call__(
        self, hidden: Tensor, query_source: Tensor, cache: LayerCache, batch: AttentionMetadata
    ) -> AttentionMetadata:
        assert cache.index_keys is not None
        queries = self.fill_cache(hidden, cache, batch, self._queries(query_source))
        return selected_batch(queries, self._head_weights(hidden), cache.index_keys, batch, self._spec.top_k)

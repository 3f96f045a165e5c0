"""Sparse attention's choice of positions. Every tensor-parallel rank makes it whole, and alike."""

from dataclasses import replace

from torch import Tensor

from ..kernels.indexer import KeyNorm, cache_index
from ..kernels.paged import LayerCache, PagedBatch
from ..kernels.selection import selected_batch
from .layers import Projections, in_each_head, rotary_order
from .spec import ModelSpec
from .stored import ALL
from .weights import Weights


class Indexer:
    def __init__(self, weights: Weights, prefix: str, spec: ModelSpec, cos_sin: Tensor) -> None:
        assert spec.indexer and spec.latent and spec.latent.query_rank
        self._spec, self._cos_sin = spec.indexer, cos_sin
        heads, width, hidden_size = spec.indexer.num_heads, spec.indexer.head_dim, spec.hidden_size
        rope = replace(spec.rope, is_interleaved=spec.indexer.is_interleaved)
        order = [*rotary_order(rope, spec.head_dim), *range(spec.head_dim, width)]
        queries = Projections(weights, [(f"{prefix}.wq_b", heads * width, ALL)], spec.latent.query_rank)
        self._queries = queries.product(in_each_head(order, heads, width))
        self._keys = Projections(weights, [(f"{prefix}.wk", width, ALL)], hidden_size).product(order)
        self._norm = KeyNorm(*(weights.take(f"{prefix}.k_norm.{kind}", width)[order] for kind in KeyNorm._fields))
        # The published scores have a constant factor too, which changes no choice.
        pieces = [(f"{prefix}.weights_proj", heads, ALL)]
        self._head_weights = Projections(weights, pieces, hidden_size, may_be_fp8=False).product()

    def fill_cache(self, hidden: Tensor, cache: LayerCache, batch: PagedBatch, queries: Tensor | None = None) -> Tensor:
        """Returns the queries, rotated."""
        assert cache.index_keys is not None
        shape = (len(hidden), self._spec.num_heads, self._spec.head_dim)
        queries = hidden.new_empty(shape) if queries is None else queries.view(shape)
        return cache_index(queries, self._keys(hidden), self._norm, self._cos_sin, cache.index_keys, batch)

    def __call__(self, hidden: Tensor, query_source: Tensor, cache: LayerCache, batch: PagedBatch) -> PagedBatch:
        assert cache.index_keys is not None
        queries = self.fill_cache(hidden, cache, batch, self._queries(query_source))
        return selected_batch(queries, self._head_weights(hidden), cache.index_keys, batch, self._spec.top_k)

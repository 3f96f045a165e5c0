"""DeepSeek's attention, which caches one compressed latent for all heads.

The matrices that would expand the latent are absorbed into the queries and the output, so it is never expanded.
"""

from functools import partial

import torch
from torch import Tensor

from ..kernels.attention import paged_attention
from ..kernels.latent import LatentNorm, cache_latent
from ..kernels.norm import add_rms_norm
from ..kernels.ordered import ordered_product
from ..kernels.paged import LayerCache, PagedBatch
from .indexer import Indexer
from .layers import Projections, in_each_head, load_linear, load_partial, rotary_order, take_norm
from .spec import ModelSpec, Sublayer
from .stored import ALL
from .weights import Weights


class LatentAttention:
    def __init__(self, weights: Weights, own: Sublayer, spec: ModelSpec, cos_sin: Tensor, input_width: int) -> None:
        assert spec.latent is not None
        prefix, latent, heads, hidden_size = own.name, spec.latent, spec.num_heads, spec.hidden_size
        plain, rotary, order = latent.plain_dim, spec.head_dim, rotary_order(spec.rope, spec.head_dim)
        self._peers, shard = weights.peers, weights.peers.shard
        self._num_heads, self._scale, self._cos_sin = heads // shard.tensor_size, spec.attention_scale, cos_sin
        self._indexer = Indexer(weights, f"{prefix}.indexer", spec, cos_sin) if own.has_indexer else None

        self._query_down = None
        if latent.query_rank:
            self._query_down = load_linear(weights, prefix, {"q_a_proj": latent.query_rank}, input_width, spec.qkv_bias)
            self._query_norm = take_norm(weights, f"{prefix}.q_a_layernorm", latent.query_rank, 0, latent.query_scale)
        name, width = f"{prefix}.{'q_b_proj' if latent.query_rank else 'q_proj'}", plain + rotary
        pieces = [(name, heads * width, shard.heads(heads, width))]
        queries = Projections(weights, pieces, latent.query_rank or input_width)
        self._plain_queries = queries.product(in_each_head(range(plain), self._num_heads, width))
        self._rotary_queries = queries.product(in_each_head(order, self._num_heads, width, plain))

        pieces = [(f"{prefix}.kv_a_proj_with_mqa", latent.rank + rotary, ALL)]
        compressed_order = [*range(latent.rank), *(latent.rank + dim for dim in order)]
        self._compress = Projections(weights, pieces, input_width, spec.qkv_bias).product(compressed_order)
        # The config's epsilon, as in vLLM and SGLang. transformers fixes this one and the queries' at 1e-6.
        norm_weight = take_norm(weights, f"{prefix}.kv_a_layernorm", latent.rank, 0, latent.latent_scale)
        self._latent_norm = LatentNorm(norm_weight, spec.norm_eps)
        # Never in FP8: absorbed, its scales would run along the sums.
        name, width = f"{prefix}.kv_b_proj.weight", plain + latent.value_dim
        rows = weights.take(name, heads * width, latent.rank, part=(shard.heads(heads, width),))
        expansion = rows.unflatten(0, (self._num_heads, -1))
        to_keys, to_values = expansion.split([plain, latent.value_dim], dim=1)
        self._to_keys, self._to_values = to_keys.mT.contiguous(), to_values.contiguous()
        shape, inputs = (hidden_size, heads * latent.value_dim), shard.heads(heads, latent.value_dim)
        self._output = load_partial(weights, f"{prefix}.o_proj", shape, inputs, spec.output_bias)

    def fill_cache(self, hidden: Tensor, cache: LayerCache, batch: PagedBatch) -> None:
        unread_queries = hidden.new_empty(len(hidden), self._num_heads, cache.keys.shape[2])
        cache_latent(unread_queries, self._compress(hidden), self._latent_norm, self._cos_sin, cache, batch)
        if self._indexer:
            self._indexer.fill_cache(hidden, cache, batch)

    def __call__(self, hidden: Tensor, cache: LayerCache, batch: PagedBatch) -> Tensor:
        source = hidden
        if self._query_down is not None:
            source = add_rms_norm(self._query_down(hidden), None, self._query_norm, self._latent_norm.eps)
        cache_and_select = partial(self._cache_and_select, hidden, cache, batch)
        rotary, absorbed = self._peers.side_stream.both(cache_and_select, self._absorbed_queries, source)
        attended = paged_attention(rotary, cache, batch.selected or batch, None, self._scale, absorbed)
        return self._peers.sum(self._output(self._by_head(attended, self._to_values).flatten(1)))

    def _cache_and_select(self, hidden: Tensor, cache: LayerCache, batch: PagedBatch, source: Tensor) -> Tensor:
        """Returns the queries' rotary part."""
        rotary = self._rotary_queries(source).view(len(source), self._num_heads, -1)
        rotary = cache_latent(rotary, self._compress(hidden), self._latent_norm, self._cos_sin, cache, batch)
        if self._indexer:
            batch.selected = self._indexer(hidden, source, cache, batch)
        return rotary

    def _absorbed_queries(self, source: Tensor) -> Tensor:
        plain = self._plain_queries(source).view(len(source), self._num_heads, -1)
        return self._by_head(plain, self._to_keys).contiguous()

    def _by_head(self, x: Tensor, matrices: Tensor) -> Tensor:
        return ordered_product(x, matrices) if self._peers.is_invariant else torch.einsum("rhw,hcw->rhc", x, matrices)

"""Multi-head latent attention (MLA), which caches one compressed latent for all heads."""

from functools import partial

from torch import Tensor

from ...kernels.attention.metadata import AttentionMetadata, LayerCache, MLAQueries, UpProjections
from ...kernels.attention.mla import LatentNorm, cache_latent
from ...kernels.norm import add_rms_norm
from ..spec import ModelSpec, Sublayer
from ..weights.checkpoint import Weights
from ..weights.stored import ALL
from .dsa_indexer import Indexer
from .linear import MergedProjections, in_each_head, load_column_parallel, load_row_parallel
from .norm import take_norm
from .rotary import rotary_order


class MLAttention:
    def __init__(self, weights: Weights, own: Sublayer, spec: ModelSpec, cos_sin: Tensor, input_width: int) -> None:
        assert spec.latent is not None
        prefix, latent, heads, hidden_size = own.name, spec.latent, spec.num_heads, spec.hidden_size
        plain, rotary, order = latent.plain_dim, spec.head_dim, rotary_order(spec.rope, spec.head_dim)
        self._parallel, shard = weights.parallel, weights.parallel.shard
        self._num_heads, self._scale, self._cos_sin = heads // shard.tp_size, spec.attention_scale, cos_sin
        self._indexer = Indexer(weights, f"{prefix}.indexer", spec, cos_sin) if own.has_indexer else None

        self._query_down = None
        if latent.query_rank:
            self._query_down = load_column_parallel(
                weights, prefix, {"q_a_proj": latent.query_rank}, input_width, spec.qkv_bias
            )
            self._query_norm = take_norm(weights, f"{prefix}.q_a_layernorm", latent.query_rank, 0, latent.query_scale)
        name, width = f"{prefix}.{'q_b_proj' if latent.query_rank else 'q_proj'}", plain + rotary
        pieces = [(name, heads * width, shard.heads(heads, width))]
        queries = MergedProjections(weights, pieces, latent.query_rank or input_width)
        self._nope_queries = queries.linear(in_each_head(range(plain), self._num_heads, width))
        self._rope_queries = queries.linear(in_each_head(order, self._num_heads, width, plain))

        pieces = [(f"{prefix}.kv_a_proj_with_mqa", latent.rank + rotary, ALL)]
        compressed_order = [*range(latent.rank), *(latent.rank + dim for dim in order)]
        self._kv_down = MergedProjections(weights, pieces, input_width, spec.qkv_bias).linear(compressed_order)
        # The config's epsilon, as in vLLM and SGLang. transformers fixes this one and the queries' at 1e-6.
        norm_weight = take_norm(weights, f"{prefix}.kv_a_layernorm", latent.rank, 0, latent.latent_scale)
        self._latent_norm = LatentNorm(norm_weight, spec.norm_eps)
        # Never quantized: once absorbed, its scales would lie along the summed axis.
        name, width = f"{prefix}.kv_b_proj.weight", plain + latent.value_dim
        rows = weights.take(name, heads * width, latent.rank, part=(shard.heads(heads, width),))
        expansion = rows.unflatten(0, (self._num_heads, -1))
        w_uk, w_uv = expansion.split([plain, latent.value_dim], dim=1)
        self._up = UpProjections(w_uk.mT.contiguous(), w_uv.contiguous())
        shape, inputs = (hidden_size, heads * latent.value_dim), shard.heads(heads, latent.value_dim)
        self._output = load_row_parallel(weights, f"{prefix}.o_proj", shape, inputs, spec.output_bias)

    def fill_cache(self, hidden: Tensor, cache: LayerCache, batch: AttentionMetadata) -> None:
        unread_queries = hidden.new_empty(len(hidden), self._num_heads, cache.keys.shape[2])
        cache_latent(unread_queries, self._kv_down(hidden), self._latent_norm, self._cos_sin, cache, batch)
        if self._indexer:
            self._indexer.fill_cache(hidden, cache, batch)

    def __call__(self, hidden: Tensor, cache: LayerCache, batch: AttentionMetadata) -> Tensor:
        if self._query_down is None:
            source, compressed = hidden, self._kv_down(hidden)
        else:
            source, compressed = self._parallel.side_stream.both(self._compressed_queries, self._kv_down, hidden)
        cache_and_select = partial(self._cache_and_select, hidden, compressed, cache, batch)
        rotary, rest = self._parallel.side_stream.both(cache_and_select, partial(self._absorb, batch), source)
        batch = batch.selected or batch
        attended = batch.backend.attend_latent(MLAQueries(rotary, *rest), cache, batch, self._up, self._scale)
        return self._parallel.sum(self._output(attended.flatten(1)))

    def _compressed_queries(self, hidden: Tensor) -> Tensor:
        assert self._query_down is not None
        return add_rms_norm(self._query_down(hidden), None, self._query_norm, self._latent_norm.eps)

    def _cache_and_select(
        self, hidden: Tensor, compressed: Tensor, cache: LayerCache, batch: AttentionMetadata, source: Tensor
    ) -> Tensor:
        """Returns the queries' RoPE part."""
        rotary = self._rope_queries(source).view(len(source), self._num_heads, -1)
        rotary = cache_latent(rotary, compressed, self._latent_norm, self._cos_sin, cache, batch)
        if self._indexer:
            batch.selected = self._indexer(hidden, source, cache, batch)
        return rotary

    def _absorb(self, batch: AttentionMetadata, source: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the queries' NoPE part, and its absorbed form."""
        nope = self._nope_queries(source).view(len(source), self._num_heads, -1)
        return nope, batch.backend.absorb(nope, self._up, batch)

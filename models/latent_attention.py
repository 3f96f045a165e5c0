"""DeepSeek's attention, which caches one compressed latent for all heads.

The matrices that would expand the latent are absorbed into the queries and the output, so it is never expanded.
"""

import torch
from torch import Tensor

from ..kernels.attention import paged_attention
from ..kernels.latent import LATENT_NORM_EPS, cache_latent
from ..kernels.linear import Linear
from ..kernels.norm import add_rms_norm
from ..kernels.ordered import ordered_product
from ..kernels.paged import LayerCache, PagedBatch
from .layers import load_linear, load_partial, rotary_order
from .spec import ModelSpec
from .weights import Weights


class LatentAttention:
    def __init__(self, weights: Weights, prefix: str, spec: ModelSpec, cos_sin: Tensor) -> None:
        assert spec.latent is not None
        latent, heads, hidden_size = spec.latent, spec.num_heads, spec.hidden_size
        plain, rotary, order = latent.plain_dim, spec.head_dim, rotary_order(spec.rope, spec.head_dim)
        self._peers, shard = weights.peers, weights.peers.shard
        self._num_heads, self._scale, self._cos_sin = heads // shard.tensor_size, spec.attention_scale, cos_sin

        def take_heads(name: str, head_rows: int, width: int) -> Tensor:
            rows = weights.take(
                f"{prefix}.{name}.weight", heads * head_rows, width, part=(shard.heads(heads, head_rows),)
            )
            return rows.unflatten(0, (self._num_heads, -1))

        self._query_down = None
        if latent.query_rank:
            self._query_down = load_linear(weights, prefix, {"q_a_proj": latent.query_rank}, hidden_size, spec.qkv_bias)
            self._query_norm = weights.take(f"{prefix}.q_a_layernorm.weight", latent.query_rank)
        name = "q_b_proj" if latent.query_rank else "q_proj"
        queries = take_heads(name, plain + rotary, latent.query_rank or hidden_size)
        plain_rows, rotary_rows = queries.split([plain, rotary], dim=1)
        self._plain_queries = Linear(plain_rows.flatten(0, 1).clone(), None, self._peers.is_invariant)
        self._rotary_queries = Linear(rotary_rows[:, order].flatten(0, 1), None, self._peers.is_invariant)

        compressed_order = [*range(latent.rank), *(latent.rank + dim for dim in order)]
        outputs = {"kv_a_proj_with_mqa": latent.rank + rotary}
        self._compress = load_linear(weights, prefix, outputs, hidden_size, spec.qkv_bias, compressed_order)
        self._latent_norm = weights.take(f"{prefix}.kv_a_layernorm.weight", latent.rank)
        expansion = take_heads("kv_b_proj", plain + latent.value_dim, latent.rank)
        to_keys, to_values = expansion.split([plain, latent.value_dim], dim=1)
        self._to_keys, self._to_values = to_keys.mT.contiguous(), to_values.contiguous()
        shape, inputs = (hidden_size, heads * latent.value_dim), shard.heads(heads, latent.value_dim)
        self._output = load_partial(weights, f"{prefix}.o_proj", shape, inputs, spec.output_bias)

    def fill_cache(self, hidden: Tensor, cache: LayerCache, batch: PagedBatch) -> None:
        unread_queries = hidden.new_empty(len(hidden), self._num_heads, cache.keys.shape[2])
        cache_latent(unread_queries, self._compress(hidden), self._latent_norm, self._cos_sin, cache, batch)

    def __call__(self, hidden: Tensor, cache: LayerCache, batch: PagedBatch) -> Tensor:
        source, by_head = hidden, (len(hidden), self._num_heads, -1)
        if self._query_down is not None:
            source = add_rms_norm(self._query_down(hidden), None, self._query_norm, LATENT_NORM_EPS)
        rotary = self._rotary_queries(source).view(by_head)
        rotary = cache_latent(rotary, self._compress(hidden), self._latent_norm, self._cos_sin, cache, batch)
        absorbed = self._by_head(self._plain_queries(source).view(by_head), self._to_keys).contiguous()
        attended = paged_attention(rotary, cache, batch, None, self._scale, absorbed)
        return self._peers.sum(self._output(self._by_head(attended, self._to_values).flatten(1)))

    def _by_head(self, x: Tensor, matrices: Tensor) -> Tensor:
        return ordered_product(x, matrices) if self._peers.is_invariant else torch.einsum("rhw,hcw->rhc", x, matrices)

"""Multi-head and grouped-query attention (MHA, GQA), with an optional QK norm, output gate and sliding window."""

from torch import Tensor

from ...kernels.activation import apply_gate
from ...kernels.attention.metadata import AttentionMetadata, LayerCache
from ...kernels.attention.rope import QKNorm, rope_and_cache
from ..spec import ModelSpec
from ..weights.checkpoint import Weights
from .linear import MergedProjections, in_each_head, load_row_parallel
from .norm import take_norm
from .rotary import rotary_order


class Attention:
    def __init__(
        self, weights: Weights, prefix: str, spec: ModelSpec, window: int | None, cos_sin: Tensor, input_width: int
    ) -> None:
        self._parallel, shard, dim = weights.parallel, weights.parallel.shard, spec.head_dim
        held, order = shard.local_spec(spec), rotary_order(spec.rope, dim)
        # Each head's output gate follows its query.
        query_dim = 2 * dim if spec.gates_attention else dim
        sizes = {"q": (spec.num_heads, query_dim), "k": (spec.num_kv_heads, dim), "v": (spec.num_kv_heads, dim)}
        pieces = [(f"{prefix}.{x}_proj", size[0] * size[1], shard.heads(*size)) for x, size in sizes.items()]
        projections = MergedProjections(weights, pieces, input_width, spec.qkv_bias)
        rows = in_each_head(order, held.num_heads, query_dim)
        rows += in_each_head(order, held.num_kv_heads, dim, held.num_heads * query_dim)
        rows += in_each_head(range(dim), held.num_kv_heads, dim, held.num_heads * query_dim + held.num_kv_heads * dim)
        self._qkv = projections.linear(rows)
        gates = in_each_head(range(dim, query_dim), held.num_heads, query_dim)
        self._gate = projections.linear(gates) if gates else None
        self._scale = spec.attention_scale
        shape, inputs = (spec.hidden_size, spec.num_heads * dim), shard.heads(spec.num_heads, dim)
        self._output = load_row_parallel(weights, f"{prefix}.o_proj", shape, inputs, spec.output_bias)
        self._window = window
        self._cos_sin = cos_sin
        self._qk_norm = None
        if spec.qk_norm:
            query_weight, key_weight = (
                take_norm(weights, f"{prefix}.{x}_norm", dim, spec.norm_offset)[order] for x in "qk"
            )
            self._qk_norm = QKNorm(query_weight, key_weight, spec.norm_eps)

    def fill_cache(self, hidden: Tensor, cache: LayerCache, batch: AttentionMetadata) -> None:
        keys_and_values = self._qkv.last_outputs(hidden, 2 * cache.keys[0].numel())
        rope_and_cache(keys_and_values, self._cos_sin, self._qk_norm, cache, batch)

    def __call__(self, hidden: Tensor, cache: LayerCache, batch: AttentionMetadata) -> Tensor:
        queries = rope_and_cache(self._qkv(hidden), self._cos_sin, self._qk_norm, cache, batch)
        attended = batch.backend.attend(queries, cache, batch, self._window, self._scale).flatten(1)
        return self._parallel.sum(self._output(apply_gate(attended, self._gate(hidden)) if self._gate else attended))

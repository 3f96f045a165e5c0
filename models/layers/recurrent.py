"""A recurrent layer, Gated DeltaNet or Mamba-2. It keeps a state of fixed size instead of a KV cache."""

from itertools import accumulate

import torch
from torch import Tensor

from ...kernels.attention.metadata import AttentionMetadata, LayerState
from ...kernels.linear import few_rows
from ...kernels.linear.layer import LinearLayer
from ...kernels.norm import gated_norm
from ...kernels.recurrent.convolution import ConvWeights, convolve, save_inputs
from ...kernels.recurrent.scan import Recurrence, scan
from ..parallel.sharding import Shard
from ..spec import ModelSpec, RecurrentSpec
from ..weights.checkpoint import Weights
from .linear import MergedProjections, in_each_head, load_row_parallel


def _own_parts(shard: Shard, **widths: int) -> dict[str, slice]:
    """This rank's slice of each of some concatenated parts."""
    starts, own = accumulate(widths.values(), initial=0), map(shard.columns, widths.values())
    return {name: slice(at + part.start, at + part.stop) for name, at, part in zip(widths, starts, own, strict=False)}


def _load_inputs(weights: Weights, prefix: str, spec: RecurrentSpec, width: int) -> tuple[LinearLayer, LinearLayer]:
    """Two linear layers: for queries, keys, values and the output gate, and for the heads' time steps and betas."""
    shard, heads = weights.parallel.shard, spec.num_heads
    keys, values = spec.num_groups * spec.key_dim, heads * spec.value_dim
    outputs = gate_outputs = None
    if spec.layout == "mamba":
        own, size = _own_parts(shard, z=values, v=values, k=keys, q=keys, a=heads), spec.num_channels + values + heads
        pieces, gates = ([(f"{prefix}.in_proj", size, own[x]) for x in names] for names in ("qkvz", "a"))
    elif spec.layout == "qwen3_5":
        parts = _own_parts(shard, q=keys, k=keys, v=values).values()
        pieces = [(f"{prefix}.in_proj_qkv", spec.num_channels, part) for part in parts]
        pieces.append((f"{prefix}.in_proj_z", values, shard.columns(values)))
        gates = [(f"{prefix}.in_proj_{x}", heads, shard.columns(heads)) for x in "ab"]
    else:
        # Each group has its own query, key, values and gates together.
        size, groups, members = 2 * (keys + values), spec.num_groups // shard.tp_size, heads // spec.num_groups
        pieces = [(f"{prefix}.in_proj_qkvz", size, shard.columns(size))]
        gates = [(f"{prefix}.in_proj_ba", 2 * heads, shard.columns(2 * heads))]
        sizes = [spec.key_dim] * 2 + [members * spec.value_dim] * 2
        starts = zip(sizes, accumulate(sizes, initial=0), strict=False)
        outputs = [row for each, at in starts for row in in_each_head(range(each), groups, sum(sizes), at)]
        gate_outputs = [row for at in (members, 0) for row in in_each_head(range(members), groups, 2 * members, at)]
    return (
        MergedProjections(weights, pieces, width, spec.has_bias).linear(outputs),
        MergedProjections(weights, gates, width, spec.has_bias, stays_quantized=False).linear(gate_outputs),
    )


def _load_filter(weights: Weights, prefix: str, spec: RecurrentSpec) -> ConvWeights:
    widths = {"q": spec.num_groups * spec.key_dim, "k": spec.num_groups * spec.key_dim}
    widths["v"] = spec.num_heads * spec.value_dim
    own = _own_parts(weights.parallel.shard, **{x: widths[x] for x in ("vkq" if spec.layout == "mamba" else "qkv")})

    def take(kind: str, *inner: int) -> Tensor:
        parts = [weights.take(f"{prefix}.{kind}", spec.num_channels, *inner, part=(own[x],)) for x in "qkv"]
        return parts[0] if parts[0].is_meta else torch.cat(parts)

    return ConvWeights(
        take("weight", 1, spec.num_taps)[:, 0].T.contiguous(), take("bias") if spec.has_conv_bias else None
    )


class RecurrentMixer:
    def __init__(self, weights: Weights, prefix: str, model: ModelSpec) -> None:
        assert model.recurrent is not None
        spec, self._parallel, self._eps = model.recurrent, weights.parallel, model.norm_eps
        self._is_mamba, shard, width = spec.layout == "mamba", weights.parallel.shard, spec.num_heads * spec.value_dim
        self._is_silu = spec.gates_with_silu
        self._inputs, self._gates = _load_inputs(weights, prefix, spec, model.hidden_size)
        self._filter = _load_filter(weights, f"{prefix}.conv1d", spec)

        def by_head(name: str) -> Tensor:
            own = (shard.columns(spec.num_heads),)
            return weights.take(f"{prefix}.{name}", spec.num_heads, dtype=torch.float32, part=own)

        logs = by_head("A_log")
        rates = logs if logs.is_meta else -logs.exp()
        self._rule = Recurrence(rates, by_head("dt_bias"), by_head("D") if self._is_mamba else None)
        if self._is_mamba:
            norm = weights.take(f"{prefix}.norm.weight", width, part=(shard.columns(width),))
            self._norm = norm.view(spec.num_groups // shard.tp_size, -1)
        else:
            self._norm = weights.take(f"{prefix}.norm.weight", spec.value_dim).expand(len(rates), -1).contiguous()
        shape = (model.hidden_size, width)
        self._output = load_row_parallel(weights, f"{prefix}.out_proj", shape, shard.columns(width), spec.has_bias)

    def __call__(self, hidden: Tensor, state: LayerState, batch: AttentionMetadata) -> Tensor:
        if len(hidden) <= few_rows.MAX_ROWS:
            # These GEMMs overlap by PDL, which a second stream would end.
            gates, raw = self._gates(hidden), self._inputs(hidden)
        else:
            raw, gates = self._parallel.side_stream.both(self._inputs, self._gates, hidden)
        mixed = convolve(raw, gates, self._filter, state, batch)
        scanned = scan(mixed, self._rule, state, batch)
        save_inputs(raw, mixed, state, batch)
        normed = gated_norm(scanned, raw[:, -scanned.shape[1] :], self._norm, self._eps, self._is_mamba, self._is_silu)
        return self._parallel.sum(self._output(normed))

"""A block drafter: Qwen3 layers over the anchor and some mask tokens, whose context is the target's hidden states."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from ....kernels.activation import soft_cap
from ....kernels.attention.metadata import AttentionMetadata, LayerCache
from ....kernels.block_convolution import convolve_blocks
from ...layers.attention import Attention
from ...layers.block import scaled
from ...layers.linear import load_column_parallel
from ...layers.mlp import Mlp
from ...layers.norm import ResidualNorm
from ...layers.rotary import RopeTables, rope_tables
from ...spec import Layer
from ...weights.checkpoint import Weights
from ..head import HeadContext
from ..spec import BlockHeadSpec, BlockMask
from ..vocabulary import load_embedding, load_lm_head, load_target_ids
from .chain import Chain, ConfidenceHead, MarkovHead, Selector

_Sublayer = Callable[[Tensor], Tensor]


class _Convolution:
    """DFlash 2's filters along a block, before and after a sublayer. Each row's input decides its taps."""

    def __init__(self, weights: Weights, prefix: str, spec: BlockHeadSpec) -> None:
        assert spec.convolution is not None
        (num_taps, group_size), width = spec.convolution, spec.blocks.hidden_size
        self._block_rows, self._shape = spec.rows_per_request, (2, num_taps, width // group_size)
        self._base = weights.take(f"{prefix}.base_kernel", 2, num_taps, width)
        outputs = {"kernel_projection": 2 * num_taps * width // group_size}
        self._projection = load_column_parallel(weights, prefix, outputs, width)

    def __call__(self, sublayer: _Sublayer, hidden: Tensor) -> Tensor:
        before, after = self._projection(hidden).unflatten(1, self._shape).unbind(1)
        update = sublayer(convolve_blocks(hidden, self._base[0], before, self._block_rows))
        return convolve_blocks(update, self._base[1], after, self._block_rows)


def _unfiltered(sublayer: _Sublayer, hidden: Tensor) -> Tensor:
    return sublayer(hidden)


class _Layer:
    def __init__(self, weights: Weights, layer: Layer, spec: BlockHeadSpec, ropes: RopeTables) -> None:
        blocks, (attention, mlp) = spec.blocks, layer
        self._attention_norm, self._mlp_norm = (ResidualNorm(weights, str(each.norm), blocks) for each in layer)
        self.attention = Attention(weights, attention, blocks, ropes[blocks.rope], blocks.hidden_size)
        self._mlp, prefix = Mlp(weights, mlp.name, blocks, blocks.intermediate_size), mlp.name.removesuffix("mlp")
        self._around_attention, self._around_mlp = (
            _Convolution(weights, prefix + name, spec) if spec.convolution else _unfiltered
            for name in ("attention_conv", "mlp_conv")
        )

    def __call__(self, residual: Tensor, update: Tensor | None, cache: LayerCache, batch: AttentionMetadata) -> Tensor:
        """Returns an update that is not yet in `residual`."""
        attend = partial(self.attention, cache=cache, batch=batch)
        update = self._around_attention(attend, self._attention_norm(residual, update))
        return self._around_mlp(self._mlp, self._mlp_norm(residual, update))


class BlockHead:
    def __init__(self, context: HeadContext) -> None:
        spec = context.spec
        assert isinstance(spec, BlockHeadSpec)
        blocks, weights, self._spec, self._dtype = spec.blocks, context.weights, spec, context.weights.dtype
        self._fc = load_column_parallel(
            weights, "", {"fc": blocks.hidden_size}, len(spec.aux_layers) * spec.target_width
        )
        self._context_norm, self._norm = (ResidualNorm(weights, name, blocks) for name in ("hidden_norm", "norm"))
        # It writes KV for every position of the target, even beyond where it stops drafting.
        ropes = rope_tables(blocks, context.num_positions, weights.device)
        self._layers = [_Layer(weights, layer, spec, ropes) for layer in blocks.layers]
        self._embed = load_embedding(context) if spec.has_embedding else context.embed
        self._mask_embedding = torch.tensor(spec.mask_embedding, dtype=weights.dtype, device=weights.device)
        self._lm_head = load_lm_head(context) if spec.has_lm_head else context.lm_head
        self.target_ids = load_target_ids(context)
        markov = MarkovHead(weights, spec) if spec.markov else None
        self.chain = markov or (Selector(weights, spec) if spec.selector else Chain())
        self.confidence = ConfidenceHead(weights, spec, markov) if spec.confidence_inputs else None

    def write_context(self, target_states: Tensor, cache: Sequence[LayerCache], batch: AttentionMetadata) -> None:
        """One vector for each position gives every layer its key and value."""
        context = self._context_norm(self._fc(target_states.to(self._dtype)))
        for layer, own in zip(self._layers, cache, strict=True):
            layer.attention.fill_cache(context, own, batch)

    def __call__(
        self, tokens: Tensor, cache: Sequence[LayerCache], batches: Mapping[BlockMask, AttentionMetadata]
    ) -> Tensor:
        """[requests * rows] tokens to the [drafts, requests, hidden] states that give the drafts' logits."""
        spec, update = self._spec, None
        residual = self._embed(tokens).to(self._dtype)
        if spec.mask_embedding:
            residual.unflatten(0, (-1, spec.rows_per_request))[:, 1:] = self._mask_embedding
        residual = scaled(residual, spec.blocks.embedding_scale)
        for layer, own, mask in zip(self._layers, cache, spec.masks, strict=True):
            update = layer(residual, update, own, batches[mask])
        states = self._norm(residual, update).unflatten(0, (-1, spec.rows_per_request))
        return states[:, -spec.num_drafts :].transpose(0, 1).contiguous()

    def logits(self, states: Tensor) -> Tensor:
        """For any of `__call__`'s drafts, before the chain rescores them."""
        blocks = self._spec.blocks
        logits = self._lm_head(scaled(states.flatten(0, 1), blocks.logits_scale)).to(self._dtype).contiguous()
        if self.target_ids is not None and not self._spec.has_lm_head:
            logits = logits.index_select(1, self.target_ids)
        logits = soft_cap(logits, blocks.logits_soft_cap) if blocks.logits_soft_cap else logits
        return logits.unflatten(0, states.shape[:2])

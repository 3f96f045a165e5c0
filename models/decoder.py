"""The decoder that every family shares."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from ..kernels.paged import LayerCache, PagedBatch
from .experts import ExpertMlp
from .fp8 import open_checkpoint
from .latent_attention import LatentAttention
from .layers import Attention, GatedMlp, ResidualNorm, rope_table
from .peers import Peers
from .sharding import WHOLE, Shard
from .spec import ModelSpec
from .vocabulary import Embedding, Logits, take_token_rows
from .weights import RandomWeights, ShapeRecorder, Weights


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


class BareBlock:
    """A block without its first norm, since a head's first block has an input of its own making."""

    def __init__(
        self,
        weights: Weights,
        prefix: str,
        spec: ModelSpec,
        window: int | None,
        cos_sin: Tensor,
        has_experts: bool = False,
        input_width: int | None = None,
    ) -> None:
        self._update_scale = spec.update_scale
        self.attention = (
            LatentAttention(weights, f"{prefix}.self_attn", spec, cos_sin)
            if spec.latent
            else Attention(weights, f"{prefix}.self_attn", spec, window, cos_sin, input_width or spec.hidden_size)
        )
        self._mlp_norm = ResidualNorm(weights, f"{prefix}.post_attention_layernorm", spec)
        self._mlp = (
            ExpertMlp(weights, prefix, spec)
            if has_experts
            else GatedMlp(weights, f"{prefix}.mlp", spec, spec.intermediate_size)
        )

    def attend_and_mix(self, residual: Tensor, normed: Tensor, cache: LayerCache, batch: PagedBatch) -> Tensor:
        """Returns an update that the next norm adds to `residual`."""
        update = _scaled(self.attention(normed, cache, batch), self._update_scale)
        return _scaled(self._mlp(self._mlp_norm(residual, update)), self._update_scale)


class Block(BareBlock):
    def __init__(
        self,
        weights: Weights,
        prefix: str,
        spec: ModelSpec,
        window: int | None,
        cos_sin: Tensor,
        has_experts: bool = False,
    ) -> None:
        self.attention_norm = ResidualNorm(weights, f"{prefix}.input_layernorm", spec)
        super().__init__(weights, prefix, spec, window, cos_sin, has_experts)

    def __call__(self, residual: Tensor, update: Tensor | None, cache: LayerCache, batch: PagedBatch) -> Tensor:
        return self.attend_and_mix(residual, self.attention_norm(residual, update), cache, batch)


class Decoder:
    def __init__(self, spec: ModelSpec, weights: Weights, num_positions: int) -> None:
        self._spec = spec
        self.peers, shape = weights.peers, (spec.vocab_size, spec.hidden_size)
        token_rows = take_token_rows(weights, "model.embed_tokens.weight", *shape)
        self.embed = Embedding(self.peers, token_rows, spec.vocab_size)
        cos_sin = rope_table(spec.rope, spec.head_dim, num_positions, weights.device)
        sparse = spec.experts.layers if spec.experts else ()
        self._blocks = [
            Block(weights, f"model.layers.{index}", spec, window, cos_sin, index in sparse)
            for index, window in enumerate(spec.layer_windows)
        ]
        self._norm = ResidualNorm(weights, "model.norm", spec)
        if not spec.tied_embeddings:
            token_rows = take_token_rows(weights, "lm_head.weight", *shape)
        self._head = Logits(self.peers, token_rows, spec.vocab_size)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(_scaled(hidden, self._spec.logits_scale))

    def __call__(
        self, tokens: Tensor, cache: list[LayerCache], batch: PagedBatch, taps: Mapping[int, Tensor]
    ) -> Tensor:
        """[rows] token ids to [rows, hidden] states, after the final norm.

        Each of `taps` gets the states that enter its layer. The final norm counts as one more layer.
        """
        residual, update = _scaled(self.embed(tokens), self._spec.embedding_scale), None
        if 0 in taps:
            taps[0].copy_(residual)
        for next_layer, (block, layer_cache) in enumerate(zip(self._blocks, cache, strict=True), 1):
            update = block(residual, update, layer_cache, batch)
            self.peers.pulse()
            if next_layer in taps:
                torch.add(residual, update, out=taps[next_layer])
        return self._norm(residual, update)


@cache
def _record(spec: ModelSpec, shard: Shard) -> ShapeRecorder:
    recorder = ShapeRecorder(shard)
    Decoder(spec, recorder, num_positions=1)
    return recorder


def weight_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    return _record(spec, WHOLE).shapes


def weight_bytes(spec: ModelSpec, dtype: torch.dtype, device: torch.device, shard: Shard) -> int:
    # A CPU keeps a tied embedding twice: plain for look-ups, packed for the logits.
    is_twice = spec.tied_embeddings and device.type == "cpu"
    packed_copy = shard.tokens_each(spec.vocab_size) * spec.hidden_size if is_twice else 0
    return (_record(spec, shard).num_values + packed_copy) * dtype.itemsize


def open_weights(
    spec: ModelSpec, folder: Path | None, dtype: torch.dtype, device: torch.device, peers: Peers
) -> Weights:
    """The checked checkpoint in `folder`, or random weights without one."""
    if folder is None:
        return RandomWeights(dtype, device, peers)
    checkpoint = open_checkpoint(spec.fp8, folder, dtype, device, peers)
    head_prefixes = tuple(layer.prefix for layer in spec.mtp_layers)

    def is_spare(name: str) -> bool:
        # Older checkpoints store their RoPE frequencies, and a second copy of a tied embedding.
        return name.endswith("rotary_emb.inv_freq") or name == "lm_head.weight" or name.startswith(head_prefixes)

    checkpoint.check(weight_shapes(spec), is_spare)
    return checkpoint

"""The decoder that every family shares."""

import math
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from ..kernels.linear import Linear
from ..kernels.paged import LayerCache, PagedBatch
from .experts import ExpertMlp
from .latent_attention import LatentAttention
from .layers import Attention, GatedMlp, ResidualNorm, rope_table
from .spec import ModelSpec
from .weights import Checkpoint, RandomWeights, ShapeRecorder, Weights


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


class Block:
    def __init__(self, weights: Weights, index: int, spec: ModelSpec, cos_sin: Tensor) -> None:
        prefix = f"model.layers.{index}"
        self._update_scale = spec.update_scale
        self._attention_norm = ResidualNorm(weights, f"{prefix}.input_layernorm", spec)
        self._attention = (
            LatentAttention(weights, f"{prefix}.self_attn", spec, cos_sin)
            if spec.latent
            else Attention(weights, f"{prefix}.self_attn", spec, spec.layer_windows[index], cos_sin)
        )
        self._mlp_norm = ResidualNorm(weights, f"{prefix}.post_attention_layernorm", spec)
        self._mlp = (
            ExpertMlp(weights, prefix, spec)
            if spec.experts and index in spec.experts.layers
            else GatedMlp(weights, f"{prefix}.mlp", spec, spec.intermediate_size)
        )

    def __call__(self, residual: Tensor, update: Tensor | None, cache: LayerCache, batch: PagedBatch) -> Tensor:
        """Returns an update that the next norm adds to `residual`."""
        update = _scaled(self._attention(self._attention_norm(residual, update), cache, batch), self._update_scale)
        return _scaled(self._mlp(self._mlp_norm(residual, update)), self._update_scale)


class Decoder:
    def __init__(self, spec: ModelSpec, weights: Weights, num_positions: int) -> None:
        self._spec = spec
        self._embedding = weights.take("model.embed_tokens.weight", spec.vocab_size, spec.hidden_size)
        cos_sin = rope_table(spec.rope, spec.head_dim, num_positions, weights.device)
        self._blocks = [Block(weights, index, spec, cos_sin) for index in range(len(spec.layer_windows))]
        self._norm = ResidualNorm(weights, "model.norm", spec)
        tied = spec.tied_embeddings
        self._head = Linear(self._embedding if tied else weights.take("lm_head.weight", *self._embedding.shape))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(_scaled(hidden, self._spec.logits_scale))

    @property
    def cache_bytes_per_token(self) -> int:
        return sum(map(math.prod, self._cache_shapes(1))) * self._embedding.element_size()

    def new_cache(self, num_cells: int) -> list[LayerCache]:
        # No cell is read before it is written, so a CPU commits pages only as they are used.
        return list(map(LayerCache, *map(self._embedding.new_empty, self._cache_shapes(num_cells))))

    def _cache_shapes(self, num_cells: int) -> list[tuple[int, ...]]:
        spec = self._spec
        widths = (spec.head_dim, spec.latent.rank if spec.latent else spec.head_dim)
        return [(len(self._blocks), num_cells, spec.num_kv_heads, width) for width in widths]

    def __call__(self, tokens: Tensor, cache: list[LayerCache], batch: PagedBatch) -> Tensor:
        """[rows] token ids to [rows, hidden] states, after the final norm."""
        residual, update = _scaled(self._embedding.index_select(0, tokens), self._spec.embedding_scale), None
        for block, layer_cache in zip(self._blocks, cache, strict=True):
            update = block(residual, update, layer_cache, batch)
        return self._norm(residual, update)


@cache
def weight_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    recorder = ShapeRecorder()
    Decoder(spec, recorder, num_positions=1)
    return recorder.shapes


def weight_bytes(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> int:
    # A CPU keeps a tied embedding twice: plain for look-ups, packed for the logits.
    packed_copy = spec.vocab_size * spec.hidden_size if spec.tied_embeddings and device.type == "cpu" else 0
    return (sum(map(math.prod, weight_shapes(spec).values())) + packed_copy) * dtype.itemsize


def open_weights(spec: ModelSpec, folder: Path | None, dtype: torch.dtype, device: torch.device) -> Weights:
    """The checked checkpoint in `folder`, or random weights without one."""
    if folder is None:
        return RandomWeights(dtype, device)
    checkpoint = Checkpoint(folder, dtype, device)

    def is_spare(name: str) -> bool:
        # Older checkpoints store their RoPE frequencies, and a second copy of a tied embedding.
        return name.endswith("rotary_emb.inv_freq") or name == "lm_head.weight" or name.startswith(spec.head_prefixes)

    checkpoint.check(weight_shapes(spec), is_spare)
    return checkpoint

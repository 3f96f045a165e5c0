"""The dense decoder that Llama, Mistral, Qwen2 and Qwen3 share."""

import math
from pathlib import Path

import torch
from torch import Tensor

from ..kernels.linear import Linear
from ..kernels.paged import LayerCache, PagedBatch
from .layers import Attention, GatedMlp, ResidualNorm, rope_table
from .spec import ModelSpec
from .weights import Checkpoint, RandomWeights, ShapeRecorder, Weights


class Block:
    def __init__(self, weights: Weights, prefix: str, spec: ModelSpec, window: int | None, cos_sin: Tensor) -> None:
        self._attention_norm = ResidualNorm(weights, f"{prefix}.input_layernorm", spec)
        self._attention = Attention(weights, f"{prefix}.self_attn", spec, window, cos_sin)
        self._mlp_norm = ResidualNorm(weights, f"{prefix}.post_attention_layernorm", spec)
        self._mlp = GatedMlp(weights, f"{prefix}.mlp", spec)

    def __call__(self, residual: Tensor, update: Tensor | None, cache: LayerCache, batch: PagedBatch) -> Tensor:
        """Returns an update that the next norm adds to `residual`."""
        update = self._attention(self._attention_norm(residual, update), cache, batch)
        return self._mlp(self._mlp_norm(residual, update))


class Decoder:
    def __init__(self, spec: ModelSpec, weights: Weights, num_positions: int) -> None:
        self._spec = spec
        self._embedding = weights.take("model.embed_tokens.weight", spec.vocab_size, spec.hidden_size)
        cos_sin = rope_table(spec.rope, num_positions, weights.device)
        self._blocks = [
            Block(weights, f"model.layers.{index}", spec, window, cos_sin)
            for index, window in enumerate(spec.layer_windows)
        ]
        self._norm = ResidualNorm(weights, "model.norm", spec)
        tied = spec.tied_embeddings
        self.logits = Linear(self._embedding if tied else weights.take("lm_head.weight", *self._embedding.shape))

    @property
    def cache_bytes_per_token(self) -> int:
        return math.prod(self._cache_shape(1)) * self._embedding.element_size()

    def new_cache(self, num_cells: int) -> list[LayerCache]:
        # No cell is read before it is written, so a CPU commits pages only as they are used.
        return [LayerCache(*layer) for layer in self._embedding.new_empty(self._cache_shape(num_cells))]

    def _cache_shape(self, num_cells: int) -> tuple[int, ...]:
        return (len(self._blocks), 2, num_cells, self._spec.num_kv_heads, self._spec.head_dim)

    def __call__(self, tokens: Tensor, cache: list[LayerCache], batch: PagedBatch) -> Tensor:
        """[rows] token ids to [rows, hidden] states, after the final norm."""
        residual, update = self._embedding.index_select(0, tokens), None
        for block, layer_cache in zip(self._blocks, cache, strict=True):
            update = block(residual, update, layer_cache, batch)
        return self._norm(residual, update)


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
    # Older checkpoints store their RoPE frequencies, and a second copy of a tied embedding.
    checkpoint.check(weight_shapes(spec), lambda name: name.endswith("rotary_emb.inv_freq") or name == "lm_head.weight")
    return checkpoint

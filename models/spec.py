"""A model's shape as plain numbers, so that roles without a model need neither torch nor transformers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RopeSpec:
    inverse_frequencies: tuple[float, ...]
    amplitude: float


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    layer_windows: tuple[int | None, ...]  # for each layer, its sliding window, or None for full attention
    max_positions: int
    norm_eps: float
    rope: RopeSpec
    tied_embeddings: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norm: bool = False

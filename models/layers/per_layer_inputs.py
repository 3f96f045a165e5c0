"""Gemma 4's per-layer embeddings: a small input for each layer, from the token and from its main embedding."""

from torch import Tensor

from ...kernels.activation import gelu_gate
from ...kernels.norm import add_rms_norm
from ..spec import ModelSpec
from ..weights.checkpoint import Weights
from .linear import load_column_parallel
from .norm import take_norm
from .vocabulary import Embedding, load_vocab_shard, rounded

# Their key in a pass's `Caches`, from which each layer takes the next.
PER_LAYER_INPUTS = "per-layer inputs"


class PerLayerEmbedding:
    def __init__(self, weights: Weights, spec: ModelSpec) -> None:
        width, self._eps = spec.per_layer_width, spec.norm_eps
        self._shape, total = (len(spec.layers), width), len(spec.layers) * width
        rows = load_vocab_shard(weights, "model.embed_tokens_per_layer.weight", spec.vocab_size, total)
        self._embed = Embedding(weights.parallel, rows, spec.vocab_size)
        self._project = load_column_parallel(weights, "model", {"per_layer_model_projection": total}, spec.hidden_size)
        # The projection is divided by the root of its inputs before its norm, which only changes the epsilon.
        self._eps *= spec.hidden_size
        # The sum of the two parts is divided by the root of 2.
        self._norm_weight = take_norm(weights, "model.per_layer_projection_norm", width, scale=0.5**0.5)
        self._token_scale = rounded(width**0.5, weights.dtype) * 0.5**0.5

    def __call__(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        """[rows, layers, width]."""
        projected = self._project(embedded).reshape(-1, self._shape[1])
        normed = add_rms_norm(projected, None, self._norm_weight, self._eps).view(len(tokens), -1)
        return normed.add_(self._embed(tokens), alpha=self._token_scale).unflatten(1, self._shape)


class PerLayerMlp:
    """The residual gates the layer's input. It is small, so every TP rank computes all of it."""

    def __init__(self, weights: Weights, prefix: str, spec: ModelSpec) -> None:
        inner, outer = spec.per_layer_width, spec.hidden_size
        self._gate = load_column_parallel(weights, prefix, {"per_layer_input_gate": inner}, outer)
        self._project = load_column_parallel(weights, prefix, {"per_layer_projection": outer}, inner)

    def __call__(self, residual: Tensor, inputs: Tensor) -> Tensor:
        return self._project(gelu_gate(self._gate(residual), inputs))

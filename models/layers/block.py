"""One layer of a model, composed from the sublayers that its spec lists."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from ...kernels.attention.metadata import AttentionMetadata, LayerCache, LayerState
from ..spec import Layer, ModelSpec, Sublayer
from ..weights.checkpoint import Weights
from .attention import Attention
from .mla import MLAttention
from .mlp import Mlp
from .moe import MoE
from .norm import ResidualNorm
from .recurrent import RecurrentMixer

# By kind of sublayer. Each sublayer takes the next cache of its kind.
Caches = dict[str, Iterator[Any]]


def iter_caches(cache: Iterable[LayerCache], states: Iterable[LayerState] = ()) -> Caches:
    return {"attention": iter(cache), "recurrent": iter(states)}


def scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


def _load(weights: Weights, own: Sublayer, spec: ModelSpec, cos_sin: Tensor, input_width: int) -> Any:
    if own.kind == "attention" and spec.latent:
        return MLAttention(weights, own, spec, cos_sin, input_width)
    if own.kind == "attention":
        return Attention(weights, own.name, spec, own.window, cos_sin, input_width)
    if own.kind == "recurrent":
        return RecurrentMixer(weights, own.name, spec)
    if own.kind == "dense":
        return Mlp(weights, own.name, spec, spec.intermediate_size)
    return MoE(weights, own.name, spec)


class Block:
    def __init__(
        self, weights: Weights, layer: Layer, spec: ModelSpec, cos_sin: Tensor, input_width: int | None = None
    ) -> None:
        """A draft head's first block may lack its first norm. It then makes its own input, of `input_width`."""
        self._update_scale = spec.update_scale
        self._steps = [
            (
                each.kind,
                ResidualNorm(weights, each.norm, spec) if each.norm else None,
                _load(weights, each, spec, cos_sin, input_width or spec.hidden_size),
            )
            for each in layer
        ]

    def fill_cache(self, x: Tensor, cache: LayerCache, batch: AttentionMetadata, update: Tensor | None = None) -> None:
        """Writes the KV of the block's first attention, and skips the rest. Its norm adds `update` to `x`."""
        _, norm, attention = self._steps[0]
        attention.fill_cache(norm(x, update) if norm else x, cache, batch)

    def __call__(self, residual: Tensor, update: Tensor | None, caches: Caches, batch: AttentionMetadata) -> Tensor:
        """Returns an update that the next norm adds to `residual`. Without a first norm, `update` is the input."""
        normed, shortcut = update, None
        for kind, norm, sublayer in self._steps:
            normed = norm(residual, update) if norm else normed
            if kind in caches:
                result = sublayer(normed, next(caches[kind]), batch)
            elif kind == "dense":
                result = sublayer(normed)
            else:
                result = sublayer(normed, batch)
            if kind == "shortcut":
                shortcut = result
            else:
                update = scaled(result, self._update_scale)
        assert update is not None
        return update if shortcut is None else update.add_(shortcut)

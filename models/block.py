"""One layer of a model, composed from the sublayers that its spec lists."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from ..kernels.paged import LayerCache, LayerState, PagedBatch
from .experts import ExpertMlp
from .latent_attention import LatentAttention
from .layers import Attention, Mlp, ResidualNorm
from .recurrent import RecurrentMixer
from .spec import Layer, ModelSpec, Sublayer
from .weights import Weights

# By the kind of sublayer. Each one that runs takes the next.
Caches = dict[str, Iterator[Any]]


def in_turn(cache: Iterable[LayerCache], states: Iterable[LayerState] = ()) -> Caches:
    return {"attention": iter(cache), "recurrent": iter(states)}


def scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


def _load(weights: Weights, own: Sublayer, spec: ModelSpec, cos_sin: Tensor, input_width: int) -> Any:
    if own.kind == "attention" and spec.latent:
        return LatentAttention(weights, own, spec, cos_sin, input_width)
    if own.kind == "attention":
        return Attention(weights, own.name, spec, own.window, cos_sin, input_width)
    if own.kind == "recurrent":
        return RecurrentMixer(weights, own.name, spec)
    if own.kind == "dense":
        return Mlp(weights, own.name, spec, spec.intermediate_size)
    return ExpertMlp(weights, own.name, spec)


class Block:
    def __init__(
        self, weights: Weights, layer: Layer, spec: ModelSpec, cos_sin: Tensor, input_width: int | None = None
    ) -> None:
        """A head's first block may lack its first norm, and then has an input of its own making and width."""
        self._update_scale = spec.update_scale
        self._steps = [
            (
                each.kind,
                ResidualNorm(weights, each.norm, spec) if each.norm else None,
                _load(weights, each, spec, cos_sin, input_width or spec.hidden_size),
            )
            for each in layer
        ]

    def fill_cache(self, x: Tensor, cache: LayerCache, batch: PagedBatch) -> None:
        """Of the attention that the block starts with."""
        _, norm, attention = self._steps[0]
        attention.fill_cache(norm(x) if norm else x, cache, batch)

    def __call__(self, residual: Tensor, update: Tensor | None, caches: Caches, batch: PagedBatch) -> Tensor:
        """Returns an update that the next norm adds to `residual`. Without a first norm, `update` is the input."""
        normed, shortcut = update, None
        for kind, norm, sublayer in self._steps:
            normed = norm(residual, update) if norm else normed
            result = sublayer(normed, next(caches[kind]), batch) if kind in caches else sublayer(normed)
            if kind == "shortcut":
                shortcut = result
            else:
                update = scaled(result, self._update_scale)
        assert update is not None
        return update if shortcut is None else update.add_(shortcut)

"""One layer of a model, composed from the sublayers that its spec lists."""

from collections.abc import Callable, Iterable, Iterator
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
from .rotary import RopeTables

# By kind of sublayer. Each sublayer takes the next cache of its kind.
Caches = dict[str, Iterator[Any]]


def iter_caches(cache: Iterable[LayerCache], states: Iterable[LayerState] = ()) -> Caches:
    return {"attention": iter(cache), "recurrent": iter(states)}


def scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


def _load(weights: Weights, own: Sublayer, spec: ModelSpec, ropes: RopeTables, input_width: int) -> Any:
    if own.kind == "attention":
        return (MLAttention if spec.latent else Attention)(weights, own, spec, ropes[spec.rope_of(own)], input_width)
    if own.kind == "recurrent":
        return RecurrentMixer(weights, own.name, spec)
    if own.kind == "dense":
        return Mlp(weights, own.name, spec, spec.intermediate_size)
    return MoE(weights, own.name, spec)


def _add(residual: Tensor, update: Tensor | None) -> Tensor:
    return residual if update is None else residual.add_(update)


def _input_maker(weights: Weights, own: Sublayer, spec: ModelSpec) -> Callable[[Tensor, Tensor | None], Tensor] | None:
    """It adds an update to the residual, and returns the sublayer's input. None if the sublayer is given its input."""
    if own.norm:
        return ResidualNorm(weights, own.norm, spec)
    return _add if own.post_norm else None


class Block:
    def __init__(
        self, weights: Weights, layer: Layer, spec: ModelSpec, ropes: RopeTables, input_width: int | None = None
    ) -> None:
        """A draft head's first block may lack its first norm. It then makes its own input, of `input_width`."""
        self._update_scale = spec.update_scale
        self._steps = [
            (
                each.kind,
                _input_maker(weights, each, spec),
                _load(weights, each, spec, ropes, input_width or spec.hidden_size),
                ResidualNorm(weights, each.post_norm, spec) if each.post_norm else None,
            )
            for each in layer
        ]

    def fill_cache(self, x: Tensor, cache: LayerCache, batch: AttentionMetadata, update: Tensor | None = None) -> None:
        """Writes the KV of the block's first attention, and skips the rest. It adds `update` to `x`."""
        _, make_input, attention, _ = self._steps[0]
        attention.fill_cache(make_input(x, update) if make_input else x, cache, batch)

    def __call__(self, residual: Tensor, update: Tensor | None, caches: Caches, batch: AttentionMetadata) -> Tensor:
        """Returns an update that is not yet in `residual`. A first sublayer without norms reads `update` itself."""
        hidden, shortcut = update, None
        for kind, make_input, sublayer, post_norm in self._steps:
            hidden = make_input(residual, update) if make_input else hidden
            if kind in caches:
                result = sublayer(hidden, next(caches[kind]), batch)
            elif kind == "dense":
                result = sublayer(hidden)
            else:
                result = sublayer(hidden, batch)
            if kind == "shortcut":
                shortcut = result
            else:
                update = scaled(post_norm(result) if post_norm else result, self._update_scale)
        assert update is not None
        return update if shortcut is None else update.add_(shortcut)

"""The KV cache of a model's layers, or a head's, and the state of its recurrent layers."""

import math

import torch
from torch import Tensor

from ..kernels.attention.metadata import LayerCache, LayerState
from ..kernels.linear.fp8_matrix import FP8
from .cache_layout import CacheLayout, TableView, plane_width, single_table
from .spec import ModelSpec

# The keys' and the values', for each attention layer.
Scales = tuple[tuple[float, float], ...]


def _shares_planes(spec: ModelSpec, layout: CacheLayout) -> bool:
    """Whether layers of two KV shapes lie in the same tensors."""
    return spec.full_kv is not None and layout.num_tables > 1


def _shapes(spec: ModelSpec, num_slots: int, layout: CacheLayout) -> list[tuple[int, ...]]:
    layers = spec.sublayers("attention")
    if _shares_planes(spec, layout):
        return [(layout.num_planes, num_slots, 1, plane_width(spec))] * 2
    shapes: list[tuple[int, ...]] = []
    for index, own in enumerate(spec.by_kv_shape()):
        planes = {
            at.plane for each, at in zip(layers, layout.places, strict=True) if spec.kv_shape_index(each) == index
        }
        widths = (own.head_dim, own.latent.rank if own.latent else own.head_dim)
        shapes += [(max(len(planes), layout.min_planes), num_slots, own.num_kv_heads, each) for each in widths]
    if spec.indexer and layers:
        shapes.append((sum(each.has_indexer for each in layers), num_slots, 1, spec.indexer.head_dim))
    return shapes


def cache_bytes(spec: ModelSpec, num_slots: int, dtype: torch.dtype, layout: CacheLayout | None = None) -> int:
    return sum(map(math.prod, _shapes(spec, num_slots, layout or single_table(spec)))) * dtype.itemsize


class Cache(list[LayerCache]):
    """One entry for each attention layer, in order. Layers of different block tables share their tensors."""

    def __init__(
        self, spec: ModelSpec, tensors: list[Tensor], block_size: int, layout: CacheLayout, scales: Scales | None
    ) -> None:
        # Keys, values and perhaps index keys, each [planes, slots, kv_heads, width]. FP8 is in bytes here, since few of
        # torch's operations take it.
        self.tensors = tensors
        # The same memory, as the layers of each KV shape see it.
        self.by_kv_shape = [tensors[:2], tensors[2:]] if spec.full_kv else [tensors]
        if _shares_planes(spec, layout):
            shapes = [(layout.num_planes, -1, own.num_kv_heads, own.head_dim) for own in spec.by_kv_shape()]
            self.by_kv_shape = [[each.view(shape) for each in tensors] for shape in shapes]
        typed = [[each.view(FP8) if scales else each for each in own] for own in self.by_kv_shape]
        index_keys, views = (layer for whole in typed[0][2:] for layer in whole), layout.views
        for number, (each, place) in enumerate(zip(spec.sublayers("attention"), layout.places, strict=True)):
            keys, values = (
                whole[place.plane, place.part * block_size :] for whole in typed[spec.kv_shape_index(each)][:2]
            )
            indexed = next(index_keys) if each.has_indexer else None
            table = views.index(TableView(place.table, place.num_parts))
            self.append(LayerCache(keys, values, indexed, table, *(scales[number] if scales else ())))


def new_cache(
    spec: ModelSpec,
    num_blocks: int,
    block_size: int,
    dtype: torch.dtype,
    device: torch.device,
    layout: CacheLayout | None = None,
    scales: Scales | None = None,
) -> Cache:
    """With `scales`, it is in FP8."""
    layout, dtype = layout or single_table(spec), torch.uint8 if scales else dtype
    # No slot is read before it is written, so a CPU commits pages only as they are used.
    tensors = [torch.empty(each, dtype=dtype, device=device) for each in _shapes(spec, num_blocks * block_size, layout)]
    return Cache(spec, tensors, block_size, layout, scales)


def new_states(spec: ModelSpec, num_requests: int, lag: int, dtype: torch.dtype, device: torch.device) -> LayerState:
    """Of all recurrent layers, along a first dimension. `lag` is the most rows of a pass that may be rejected."""
    assert spec.recurrent is not None
    own, sizes = spec.recurrent, (len(spec.sublayers("recurrent")), num_requests)
    kept = lag + own.num_taps - 1
    return LayerState(
        torch.empty(*sizes, own.num_heads, own.value_dim, own.key_dim, dtype=torch.float32, device=device),
        torch.empty(*sizes, kept, own.num_channels, dtype=dtype, device=device),
        torch.empty(*sizes, kept, own.num_channels + own.num_gates, dtype=dtype, device=device),
    )


def state_bytes(spec: ModelSpec, num_requests: int, lag: int, dtype: torch.dtype) -> int:
    parts = new_states(spec, num_requests, lag, dtype, torch.device("meta")) if spec.recurrent else ()
    return sum(part.nbytes for part in parts)

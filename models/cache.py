"""The KV cache of a model's layers, or a head's, and the state of its recurrent layers."""

import math

import torch
from torch import Tensor

from ..kernels.attention.metadata import LayerCache, LayerState
from ..kernels.linear.fp8_matrix import FP8
from .cache_layout import CacheLayout, single_table
from .spec import ModelSpec

# The keys' and the values', for each attention layer.
Scales = list[tuple[float, float]]


def _shapes(spec: ModelSpec, num_slots: int, layout: CacheLayout) -> list[tuple[int, ...]]:
    widths = (spec.head_dim, spec.latent.rank if spec.latent else spec.head_dim)
    shapes: list[tuple[int, ...]] = [(layout.layers_in_block, num_slots, spec.num_kv_heads, each) for each in widths]
    if spec.indexer and (layers := spec.sublayers("attention")):
        shapes.append((sum(each.has_indexer for each in layers), num_slots, 1, spec.indexer.head_dim))
    return shapes


def cache_bytes(spec: ModelSpec, num_slots: int, dtype: torch.dtype, layout: CacheLayout | None = None) -> int:
    return sum(map(math.prod, _shapes(spec, num_slots, layout or single_table(spec)))) * dtype.itemsize


class Cache(list[LayerCache]):
    """One entry for each attention layer, in order. Layers of different block tables share their tensors."""

    def __init__(self, spec: ModelSpec, tensors: list[Tensor], layout: CacheLayout, scales: Scales | None) -> None:
        # Keys, values and perhaps index keys, each [layers in a block, slots, kv_heads, width]. FP8 is in bytes here,
        # since few of torch's operations take it.
        self.tensors = tensors
        tensors = [each.view(FP8) for each in tensors] if scales else tensors
        index_keys = (layer for whole in tensors[2:] for layer in whole)
        for number, (each, (table, layer)) in enumerate(zip(spec.sublayers("attention"), layout.places, strict=True)):
            indexed = next(index_keys) if each.has_indexer else None
            self.append(
                LayerCache(tensors[0][layer], tensors[1][layer], indexed, table, *(scales[number] if scales else ()))
            )


def new_cache(
    spec: ModelSpec,
    num_slots: int,
    dtype: torch.dtype,
    device: torch.device,
    layout: CacheLayout | None = None,
    scales: Scales | None = None,
) -> Cache:
    """With `scales`, it is in FP8."""
    layout, dtype = layout or single_table(spec), torch.uint8 if scales else dtype
    # No slot is read before it is written, so a CPU commits pages only as they are used.
    tensors = [torch.empty(each, dtype=dtype, device=device) for each in _shapes(spec, num_slots, layout)]
    return Cache(spec, tensors, layout, scales)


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

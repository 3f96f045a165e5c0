"""The KV cache of a model's layers, or a head's, and the state of its recurrent layers."""

import math

import torch
from torch import Tensor

from ..kernels.attention.metadata import LayerCache, LayerState
from .spec import ModelSpec


def _shapes(spec: ModelSpec, num_slots: int) -> list[tuple[int, ...]]:
    layers = spec.sublayers("attention")
    widths = (spec.head_dim, spec.latent.rank if spec.latent else spec.head_dim)
    shapes: list[tuple[int, ...]] = [(len(layers), num_slots, spec.num_kv_heads, width) for width in widths]
    if spec.indexer and layers:
        shapes.append((sum(each.has_indexer for each in layers), num_slots, 1, spec.indexer.head_dim))
    return shapes


def cache_bytes(spec: ModelSpec, num_slots: int, dtype: torch.dtype) -> int:
    return sum(map(math.prod, _shapes(spec, num_slots))) * dtype.itemsize


class Cache(list[LayerCache]):
    """One entry for each attention layer, in order."""

    def __init__(self, spec: ModelSpec, tensors: list[Tensor]) -> None:
        self.tensors = tensors  # keys, values and perhaps index keys, each [layers, slots, kv_heads, width]
        index_keys = (layer for whole in tensors[2:] for layer in whole)
        for each, keys, values in zip(spec.sublayers("attention"), tensors[0], tensors[1], strict=True):
            self.append(LayerCache(keys, values, next(index_keys) if each.has_indexer else None))


def new_cache(spec: ModelSpec, num_slots: int, dtype: torch.dtype, device: torch.device) -> Cache:
    # No slot is read before it is written, so a CPU commits pages only as they are used.
    return Cache(spec, [torch.empty(each, dtype=dtype, device=device) for each in _shapes(spec, num_slots)])


def new_states(
    spec: ModelSpec, num_requests: int, lag: int, dtype: torch.dtype, device: torch.device
) -> list[LayerState]:
    """`lag` is the most rows of a pass that may be rejected."""
    if not (own := spec.recurrent):
        return []
    kept = lag + own.num_taps - 1
    return [
        LayerState(
            torch.empty(num_requests, own.num_heads, own.value_dim, own.key_dim, dtype=torch.float32, device=device),
            torch.empty(num_requests, kept, own.num_channels, dtype=dtype, device=device),
            torch.empty(num_requests, kept, own.num_channels + own.num_gates, dtype=dtype, device=device),
        )
        for _ in spec.sublayers("recurrent")
    ]


def state_bytes(spec: ModelSpec, num_requests: int, lag: int, dtype: torch.dtype) -> int:
    return sum(
        part.nbytes for state in new_states(spec, num_requests, lag, dtype, torch.device("meta")) for part in state
    )

"""The KV cache of a model's layers, or a head's."""

import math

import torch
from torch import Tensor

from ..kernels.paged import LayerCache
from .spec import ModelSpec


def _shapes(spec: ModelSpec, num_cells: int) -> list[tuple[int, ...]]:
    widths = (spec.head_dim, spec.latent.rank if spec.latent else spec.head_dim)
    return [(len(spec.layer_windows), num_cells, spec.num_kv_heads, width) for width in widths]


def cache_bytes(spec: ModelSpec, num_cells: int, dtype: torch.dtype) -> int:
    return sum(map(math.prod, _shapes(spec, num_cells))) * dtype.itemsize


class Cache(list[LayerCache]):
    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__(map(LayerCache, keys, values))
        self.wholes = (keys, values)  # [layers, cells, kv_heads, width]


def new_cache(spec: ModelSpec, num_cells: int, dtype: torch.dtype, device: torch.device) -> Cache:
    # No cell is read before it is written, so a CPU commits pages only as they are used.
    return Cache(*(torch.empty(each, dtype=dtype, device=device) for each in _shapes(spec, num_cells)))

"""Attention on a CPU, and the twin of the other back ends."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..kv_slots import read_slots
from ..metadata import AttentionBackend, AttentionMetadata, LayerCache
from ..tiling import Tiles
from .absorbed import AbsorbingBackend


class _HostTile(NamedTuple):
    rows: slice
    slot_mapping: Tensor  # of the context that any of the rows sees
    mask: Tensor | None  # [rows * group, context]; None for a single row


def _host_tile(batch: AttentionMetadata, rows: slice, window: int | None, group: int) -> _HostTile:
    positions, mask = batch.causal_ends[rows], None
    starts = (positions if batch.window_ends is None else batch.window_ends[rows]) - window + 1 if window else None
    first, end = max(batch.first_position, 0 if starts is None else int(starts[0])), int(positions[-1]) + 1
    context = torch.arange(min(first, end), end, device=positions.device)
    if len(positions) > 1:
        mask = context <= positions[:, None]
        mask = (mask if starts is None else mask & (context >= starts[:, None])).repeat_interleave(group, dim=0)
    return _HostTile(rows, batch.slots_of(int(batch.request_indices[rows.start]), context), mask)


def _with_sinks(mask: Tensor | None, sinks: Tensor, length: int) -> Tensor:
    """What to add to the scores, for a context whose last key is zero. `sinks` is [kv_heads, group]."""
    kv_heads, group = sinks.shape
    added = sinks.new_zeros(1, kv_heads, group if mask is None else len(mask), length)
    if mask is not None:
        added[..., :-1].masked_fill_(~mask, -torch.inf)
    added[..., -1] = sinks.repeat(1, added.shape[2] // group)
    return added


class TorchAttention(AbsorbingBackend):
    def __init__(self, parts: Sequence[Tiles]) -> None:
        self._parts = parts
        self._by_window: dict[tuple[int, int | None], list[_HostTile]] = {}

    def for_single_rows(self, rows: Tensor, is_live: Tensor) -> AttentionBackend:
        return TorchAttention([self._parts[0]._replace(starts=rows, lengths=is_live)])

    def _tiles(self, batch: AttentionMetadata, table: int, window: int | None, group: int) -> list[_HostTile]:
        if (table, window) not in self._by_window:
            tiles = (
                _host_tile(batch, slice(start, start + length), window, group)
                for part in self._parts
                for start, length in zip(part.starts.tolist(), part.lengths.tolist(), strict=True)
                if length
            )
            self._by_window[table, window] = [tile for tile in tiles if len(tile.slot_mapping)]
        return self._by_window[table, window]

    def attend(
        self,
        queries: Tensor,
        cache: LayerCache,
        batch: AttentionMetadata,
        window: int | None = None,
        scale: float | None = None,
        latent_queries: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if latent_queries is not None:
            scale, queries = scale or queries.shape[2] ** -0.5, torch.cat([queries, latent_queries], dim=2)
        out = queries.new_zeros(*queries.shape[:2], cache.values.shape[2])
        kv_heads, head_dim = cache.keys.shape[1], queries.shape[2]
        group = queries.shape[1] // kv_heads
        for rows, slots, mask in self._tiles(batch, cache.table, window, group):
            # A GQA group's heads become extra rows, so that each key is read once.
            grouped = queries[rows].unflatten(1, (kv_heads, group)).transpose(0, 1).reshape(1, kv_heads, -1, head_dim)
            keys = read_slots(cache.keys, slots, cache.key_scale, queries.dtype).transpose(0, 1)[None]
            values = read_slots(cache.values, slots, cache.value_scale, queries.dtype).transpose(0, 1)[None]
            if latent_queries is not None:
                keys = torch.cat([keys, values], dim=3)
            if sinks is not None:
                keys, values = (torch.nn.functional.pad(part, (0, 0, 0, 1)) for part in (keys, values))
                mask = _with_sinks(mask, sinks.view(kv_heads, group).to(keys.dtype), keys.shape[2])
            attended = torch.nn.functional.scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
            out[rows] = attended[0].unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)
        return out

"""How a pass's rows map onto the paged KV cache."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

NO_CELL = -1


class LayerCache(NamedTuple):
    """One layer's cache. A cell holds one token; block b owns the cells from b * block_size."""

    keys: Tensor  # [cells, kv_heads, head_dim]
    values: Tensor  # under latent attention, the latents, beside one head of rotary keys


class Tiling(NamedTuple):
    """The shape of an attention launch. It depends on the number of rows, never on a sequence's length."""

    tile_rows: int  # the most rows in one tile
    num_splits: int  # programs that share the cache of one tile
    is_invariant: bool = False  # the cache is cut alike for every batch, and a lone program takes the splits in turn


@dataclass
class PagedBatch:
    """The rows of one pass. A tile is a run of consecutive rows of one request; padding tiles are empty."""

    slots: Tensor  # [rows] each row's line in the block table
    positions: Tensor  # [rows] a row attends to positions up to its own
    cells: Tensor  # [rows] where the row's key and value go, or NO_CELL
    tile_starts: Tensor  # [tiles]
    tile_lengths: Tensor  # [tiles]
    block_table: Tensor  # [slots, blocks]
    block_size: int
    tiling: Tiling
    first_position: int = 0  # a head's cache has nothing before it

    @cached_property
    def host_tiles(self) -> list[tuple[slice, Tensor]]:
        """Each tile's rows and the cells of its context, found once for all layers. For torch twins only."""
        tiles = []
        for start, length in zip(self.tile_starts.tolist(), self.tile_lengths.tolist(), strict=True):
            if length:
                context = torch.arange(int(self.positions[start + length - 1]) + 1, device=self.slots.device)
                blocks = self.block_table[int(self.slots[start]), context // self.block_size]
                tiles.append((slice(start, start + length), blocks * self.block_size + context % self.block_size))
        return tiles

    @cached_property
    def host_writes(self) -> tuple[Tensor, Tensor]:
        """The rows that write to the cache, and their cells. For torch twins only."""
        rows = (self.cells != NO_CELL).nonzero().flatten()
        return rows, self.cells[rows].long()

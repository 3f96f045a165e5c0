"""How a pass's rows map onto the paged KV cache."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

NO_CELL = -1


class LayerCache(NamedTuple):
    """One layer's cache. A cell holds one token; block b owns the cells from b * block_size."""

    keys: Tensor  # [cells, kv_heads, head_dim]
    values: Tensor  # under latent attention, the latents, beside one head of rotary keys
    index_keys: Tensor | None = None  # [cells, 1, width], in a layer with an indexer


class LayerState(NamedTuple):
    """A recurrent layer's cache, by slot. The lines of position p are at p mod `kept`."""

    matrices: Tensor  # float32 [slots, heads, value_dim, key_dim]
    raw_lines: Tensor  # [slots, kept, channels]: what the convolution reads
    mixed_lines: Tensor  # [slots, kept, channels + gates]: what the scan reads


class StateRuns(NamedTuple):
    """One int32 for each request in a pass."""

    first_rows: Tensor
    lengths: Tensor  # of its live rows
    bases: Tensor  # its matrices hold the positions before this one
    next_bases: Tensor  # and after the pass, before this one
    distances: Tensor  # one for each row instead: how many live rows of its request follow it, or -1 if it is dead
    offsets: Tensor  # likewise: how many come before it


class Tiling(NamedTuple):
    """The shape of an attention launch. It depends on the number of rows, never on a sequence's length."""

    tile_rows: int  # the most rows in one tile
    num_splits: int  # programs that share the cache of one tile
    is_invariant: bool = False  # the cache is cut alike for every batch, and a lone program takes the splits in turn


class HostTile(NamedTuple):
    rows: slice
    cells: Tensor  # of the context that any of the rows sees
    mask: Tensor | None  # [rows * group, cells]; a lone row sees them all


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
    runs: "StateRuns | None" = None  # for recurrent layers
    has_prompts: bool = False  # likewise: some request may have many rows
    selected: "PagedBatch | None" = None  # what the last indexer chose, which later layers may share
    _host_tiles: dict[tuple[int | None, int], list[HostTile]] = field(default_factory=dict, init=False)

    def host_tiles(self, window: int | None, group: int) -> list[HostTile]:
        """Found once for all layers. `group` query heads share a key. For torch twins only."""
        if (window, group) not in self._host_tiles:
            pairs = zip(self.tile_starts.tolist(), self.tile_lengths.tolist(), strict=True)
            tiles = (self._host_tile(slice(start, start + length), window, group) for start, length in pairs if length)
            self._host_tiles[window, group] = [tile for tile in tiles if len(tile.cells)]
        return self._host_tiles[window, group]

    def _host_tile(self, rows: slice, window: int | None, group: int) -> HostTile:
        positions, mask = self.positions[rows], None
        first, end = max(self.first_position, int(positions[0]) - window + 1 if window else 0), int(positions[-1]) + 1
        context = torch.arange(min(first, end), end, device=positions.device)
        blocks = self.block_table[int(self.slots[rows.start]), context // self.block_size]
        if len(positions) > 1:
            distance = positions[:, None] - context
            mask = ((distance >= 0) & (distance < (window or end))).repeat_interleave(group, dim=0)
        return HostTile(rows, blocks * self.block_size + context % self.block_size, mask)

    @cached_property
    def host_writes(self) -> tuple[Tensor, Tensor]:
        """The rows that write to the cache, and their cells. For torch twins only."""
        rows = (self.cells != NO_CELL).nonzero().flatten()
        return rows, self.cells[rows].long()

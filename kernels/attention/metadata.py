"""The attention metadata: how a pass's rows map onto the paged KV cache."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

PAD_SLOT_ID = -1


class LayerCache(NamedTuple):
    """One layer's KV cache. A slot holds one token, and block b starts at slot b * block_size."""

    keys: Tensor  # [slots, kv_heads, head_dim]; under MLA, one head of RoPE keys
    values: Tensor  # under MLA, the latents
    index_keys: Tensor | None = None  # [slots, 1, width], in a layer with a DSA indexer


class LayerState(NamedTuple):
    """A recurrent layer's state, by request index. Position p's inputs are at p mod `kept` in the ring buffers."""

    matrices: Tensor  # float32 [requests, heads, value_dim, key_dim]
    conv_inputs: Tensor  # [requests, kept, channels]
    scan_inputs: Tensor  # [requests, kept, channels + gates]


class StateRuns(NamedTuple):
    """One int32 for each request in a pass."""

    first_rows: Tensor
    lengths: Tensor  # of its live rows
    bases: Tensor  # the state covers the positions before this one
    next_bases: Tensor  # the same after this pass
    distances: Tensor  # for each row: the live rows of its request after it, or -1 if it is dead
    offsets: Tensor  # for each row: the rows of its request before it


class Tiling(NamedTuple):
    """The shape of an attention launch. It depends on the number of rows, never on a sequence's length."""

    tile_rows: int  # the most rows in one tile
    num_splits: int  # split-KV: programs that share one tile's context
    is_invariant: bool = False  # the same splits for every batch; a lone program loops over them


class HostTile(NamedTuple):
    rows: slice
    slot_mapping: Tensor  # of the context that any of the rows sees
    mask: Tensor | None  # [rows * group, context]; None for a single row


@dataclass
class AttentionMetadata:
    """The attention metadata of one pass. A tile is some consecutive rows of one request. Padding tiles are empty."""

    request_indices: Tensor  # [rows] each row's row of the block table
    positions: Tensor  # [rows] a row attends to positions up to its own
    slot_mapping: Tensor  # [rows] the KV slot that the row writes, or PAD_SLOT_ID
    tile_starts: Tensor  # [tiles]
    tile_lengths: Tensor  # [tiles]
    block_table: Tensor  # [requests, blocks]
    block_size: int
    tiling: Tiling
    first_position: int = 0  # a draft head's cache has no KV before this position
    is_live: Tensor | None = None  # for MoE layers, [rows]: 0 for padding
    ep_rows: int = 0  # under DP+EP: the rows of the largest DP group's batch, if this one may have fewer
    runs: "StateRuns | None" = None  # for recurrent layers
    has_prompts: bool = False  # for recurrent layers: some request may be in prefill
    selected: "AttentionMetadata | None" = None  # the last DSA indexer's top-k, which later layers may reuse
    _host_tiles: dict[tuple[int | None, int], list[HostTile]] = field(default_factory=dict, init=False)

    def host_tiles(self, window: int | None, group: int) -> list[HostTile]:
        """Computed once for all layers. `group` is the GQA group size. For torch twins only."""
        if (window, group) not in self._host_tiles:
            pairs = zip(self.tile_starts.tolist(), self.tile_lengths.tolist(), strict=True)
            tiles = (self._host_tile(slice(start, start + length), window, group) for start, length in pairs if length)
            self._host_tiles[window, group] = [tile for tile in tiles if len(tile.slot_mapping)]
        return self._host_tiles[window, group]

    def _host_tile(self, rows: slice, window: int | None, group: int) -> HostTile:
        positions, mask = self.positions[rows], None
        first, end = max(self.first_position, int(positions[0]) - window + 1 if window else 0), int(positions[-1]) + 1
        context = torch.arange(min(first, end), end, device=positions.device)
        blocks = self.block_table[int(self.request_indices[rows.start]), context // self.block_size]
        if len(positions) > 1:
            distance = positions[:, None] - context
            mask = ((distance >= 0) & (distance < (window or end))).repeat_interleave(group, dim=0)
        return HostTile(rows, blocks * self.block_size + context % self.block_size, mask)

    @cached_property
    def host_writes(self) -> tuple[Tensor, Tensor]:
        """The rows that write KV, and their slots. For torch twins only."""
        rows = (self.slot_mapping != PAD_SLOT_ID).nonzero().flatten()
        return rows, self.slot_mapping[rows].long()

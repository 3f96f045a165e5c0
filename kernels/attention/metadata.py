"""The attention metadata: how a pass's rows map onto the paged KV cache, and which back end attends to them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .. import pdl

PAD_SLOT_ID = -1


class LayerCache(NamedTuple):
    """One layer's KV cache. A slot holds one token, and block b starts at slot b * block_size."""

    keys: Tensor  # [slots, kv_heads, head_dim]; under MLA, one head of RoPE keys
    values: Tensor  # under MLA, the latents
    index_keys: Tensor | None = None  # [slots, 1, width], in a layer with a DSA indexer
    table: int = 0  # the block table that its slots go by, among those on the device
    # Only for a cache in FP8. Under MLA they are equal.
    key_scale: float | None = None
    value_scale: float | None = None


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


class UpProjections(NamedTuple):
    """MLA's W_UK and W_UV, which make each head's key and value from a latent."""

    keys: Tensor  # [heads, rank, NoPE dims]
    values: Tensor  # [heads, value_dim, rank]


class MLAQueries(NamedTuple):
    """Each is [rows, heads, dims]."""

    rope: Tensor
    nope: Tensor
    absorbed: Tensor  # as the back end's `absorb` gave them


@dataclass
class AttentionMetadata:
    """The attention metadata of one pass."""

    request_indices: Tensor  # [rows] each row's row of the block table
    positions: Tensor  # [rows] a row attends to positions up to its own
    slot_mapping: Tensor  # [rows] the KV slot that the row writes, or PAD_SLOT_ID
    block_table: Tensor  # [requests, blocks]
    block_size: int
    backend: "AttentionBackend"
    is_invariant: bool = False
    first_position: int = 0  # a draft head's cache has no KV before this position
    is_live: Tensor | None = None  # for MoE layers, [rows]: 0 for padding
    ep_rows: int = 0  # under DP+EP: the rows of the largest DP group's batch, if this one may have fewer
    runs: "StateRuns | None" = None  # for recurrent layers
    has_prompts: bool = False  # for recurrent layers: some request may be in prefill
    selected: "AttentionMetadata | None" = None  # the last DSA indexer's top-k, which later layers may reuse
    other_tables: Tensor | None = None  # [tables - 1, requests, blocks], for layers of other cache groups
    writes_kv: bool = True  # otherwise no layer needs a slot mapping
    last_visible: Tensor | None = None  # [rows], for a block drafter: in place of `positions` in the causal mask
    window_ends: Tensor | None = None  # [rows], for a block drafter: where a row's window ends, if not there
    _by_table: list["AttentionMetadata"] = field(default_factory=list, init=False)

    @property
    def causal_ends(self) -> Tensor:
        return self.positions if self.last_visible is None else self.last_visible

    def for_table(self, table: int) -> "AttentionMetadata":
        """The same pass, with that block table and its slot mapping."""
        if not table:
            return self
        assert self.other_tables is not None
        if not self.writes_kv:
            return replace(self, block_table=self.other_tables[table - 1])
        if not self._by_table:
            rows, positions = len(self.positions), self.positions
            blocks = self.other_tables[:, self.request_indices, positions // self.block_size]
            # Triton compiles again for a pointer that is not a multiple of 16 bytes.
            slots = blocks.new_empty(len(blocks), rows + -rows % 4)[:, :rows]
            torch.add(positions % self.block_size, blocks, alpha=self.block_size, out=slots)
            slots.masked_fill_(self.slot_mapping == PAD_SLOT_ID, PAD_SLOT_ID)
            pdl.fence(slots.device)
            pairs = zip(self.other_tables, slots, strict=True)
            self._by_table = [replace(self, block_table=own, slot_mapping=mapping) for own, mapping in pairs]
        return self._by_table[table - 1]

    def slots_of(self, request_index: int, positions: Tensor) -> Tensor:
        blocks = self.block_table[request_index].index_select(0, positions // self.block_size)
        return blocks * self.block_size + positions % self.block_size

    @cached_property
    def host_writes(self) -> tuple[Tensor, Tensor]:
        """The rows that write KV, and their slots. For torch twins only."""
        rows = (self.slot_mapping != PAD_SLOT_ID).nonzero().flatten()
        return rows, self.slot_mapping[rows].long()


class AttentionBackend(ABC):
    """For one pass, so it may keep what its first layer works out. The rows' own KV is already in the cache."""

    @abstractmethod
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
        """Causal attention of `queries` [rows, heads, head_dim], over the last `window` positions or all of them.

        For MLA, the score adds the dot product of `latent_queries` with the cached latents. `sinks` is a float32 logit
        for each head, which joins the softmax and has no value.
        """

    @abstractmethod
    def absorb(self, nope: Tensor, up: UpProjections, batch: AttentionMetadata) -> Tensor:
        """MLA's queries in the latent's space. It needs no KV, so it can overlap the cache's write."""

    @abstractmethod
    def attend_latent(
        self, queries: MLAQueries, cache: LayerCache, batch: AttentionMetadata, up: UpProjections, scale: float | None
    ) -> Tensor:
        """MLA, to [rows, heads, value_dim]."""

    @abstractmethod
    def for_single_rows(self, rows: Tensor, is_live: Tensor) -> "AttentionBackend":
        """For a batch in which each row is a request of its own. `rows` counts from 0."""

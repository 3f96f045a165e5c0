"""Attention with long prefill chunks in cuDNN, for eager passes. Another back end takes the other rows.

A chunk's context is first copied out of its blocks, which costs about 2% of its attention. So cuDNN never reads a slot
that the request has not written. MLA expands the latents there, which needs under a third of the absorbed form's FLOPs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..cudnn import DenseAttention, Layout
from ..kv_slots import read_slots
from ..metadata import AttentionBackend, AttentionMetadata, LayerCache, MLAQueries, UpProjections
from .absorbed import multiply_by_head

# MLA expands as many heads at a time as fit in this.
MAX_EXPANDED_BYTES = 2**30


class Chunk(NamedTuple):
    rows: slice
    request_index: int
    start: int

    @property
    def end(self) -> int:
        return self.start + self.rows.stop - self.rows.start


def head_counts(heads: int, head_bytes: int) -> list[int]:
    """The numbers of heads that MLA may expand at once, largest first. `head_bytes` is for the longest context."""
    counts = [heads]
    while counts[-1] > 1 and counts[-1] * head_bytes > MAX_EXPANDED_BYTES:
        counts.append(next(count for count in range(max(1, counts[-1] // 4), 0, -1) if heads % count == 0))
    return counts


class CudnnAttention(AttentionBackend):
    """Its buffers are always sized for the longest context, so that the warm-up finds the most memory that it needs."""

    def __init__(self, chunks: Sequence[Chunk], others: AttentionBackend, dense: DenseAttention) -> None:
        self._chunks, self._others, self._dense = chunks, others, dense
        self._slots: dict[tuple[int, int], Tensor] = {}
        self._lengths: dict[tuple[int, int, Layout], Tensor] = {}

    def for_single_rows(self, rows: Tensor, is_live: Tensor) -> AttentionBackend:
        return self._others.for_single_rows(rows, is_live)

    def _other_rows(self, num_rows: int) -> list[slice]:
        starts = [0, *(chunk.rows.stop for chunk in self._chunks)]
        stops = [*(chunk.rows.start for chunk in self._chunks), num_rows]
        return [slice(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]

    def _context(
        self, chunk: Chunk, cache: LayerCache, batch: AttentionMetadata, dtype: torch.dtype, first: int = 0
    ) -> list[Tensor]:
        """The keys and the values from position `first` on."""
        if (key := (cache.table, chunk.rows.start)) not in self._slots:
            positions = torch.arange(chunk.end, device=batch.positions.device)
            self._slots[key] = batch.slots_of(chunk.request_index, positions)
        slots = self._slots[key][first:]
        parts = ((cache.keys, cache.key_scale), (cache.values, cache.value_scale))
        return [read_slots(part, slots, scale, dtype, self._dense.max_len) for part, scale in parts]

    def _run(
        self, tensors: Sequence[Tensor], window: int | None, scale: float | None, sinks: Tensor | None = None
    ) -> None:
        layout = Layout.of(tensors, window, scale, sinks)
        key = (len(tensors[0]), len(tensors[1]), layout)
        if key not in self._lengths:
            self._lengths[key] = self._dense.upload_lengths(*key)
        self._dense(tensors, layout, self._lengths[key], sinks)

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
        assert latent_queries is None
        out = self._others.attend(queries, cache, batch, window, scale, sinks=sinks)
        for chunk in self._chunks:
            first = max(0, chunk.start - window + 1) if window else 0
            keys, values = self._context(chunk, cache, batch, out.dtype, first)
            self._run((queries[chunk.rows], keys, values, out[chunk.rows]), window, scale, sinks)
        return out

    def absorb(self, nope: Tensor, up: UpProjections, batch: AttentionMetadata) -> Tensor:
        other_rows = self._other_rows(len(nope))
        absorbed = nope.new_empty(other_rows[-1].stop if other_rows else 0, *up.keys.shape[:2])
        for rows in other_rows:
            multiply_by_head(nope[rows], up.keys, absorbed[rows])
        return absorbed

    def attend_latent(
        self, queries: MLAQueries, cache: LayerCache, batch: AttentionMetadata, up: UpProjections, scale: float | None
    ) -> Tensor:
        out = queries.nope.new_empty(len(queries.nope), *up.values.shape[:2])
        if end := len(queries.absorbed):
            attended = self._others.attend(queries.rope[:end], cache, batch, None, scale, queries.absorbed)
            for rows in self._other_rows(len(out)):
                multiply_by_head(attended[rows], up.values, out[rows])
            del attended
        for chunk in self._chunks:
            whole = torch.cat([queries.nope[chunk.rows], queries.rope[chunk.rows]], dim=2)
            rope_keys, latents = self._context(chunk, cache, batch, out.dtype)
            self._attend_expanded(whole, rope_keys, latents, up, scale, out[chunk.rows])
        return out

    def _attend_expanded(
        self, queries: Tensor, rope_keys: Tensor, latents: Tensor, up: UpProjections, scale: float | None, out: Tensor
    ) -> None:
        (_, heads, head_dim), nope_dim, length = queries.shape, up.keys.shape[2], len(latents)
        width, max_len = head_dim + out.shape[2], self._dense.max_len
        counts = head_counts(heads, max_len * width * out.itemsize)
        room = max(min(MAX_EXPANDED_BYTES // out.itemsize, heads * max_len * width), counts[-1] * max_len * width)
        count = next(each for each in counts if each * length * width <= room)
        keys, values = out.new_empty(room)[: length * count * width].tensor_split([length * count * head_dim])
        keys, values = keys.view(length, count, -1), values.view(length, count, -1)
        keys[..., nope_dim:] = rope_keys
        for own in (slice(first, first + count) for first in range(0, heads, count)):
            multiply_by_head(latents.expand(-1, count, -1), up.keys[own].mT, keys[..., :nope_dim])
            multiply_by_head(latents.expand(-1, count, -1), up.values[own], values)
            self._run((queries[:, own], keys, values, out[:, own]), None, scale)

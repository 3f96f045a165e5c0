"""Attention with our own kernel. It is portable, batch-invariant on request, and fit for CUDA graphs."""

from collections.abc import Sequence

from torch import Tensor

from ... import pdl
from ..metadata import AttentionBackend, AttentionMetadata, LayerCache
from ..paged_attention import paged_attention
from ..split_kv import WorkList, split_tiles
from ..tiling import Tiles
from .absorbed import AbsorbingBackend


class TritonAttention(AbsorbingBackend):
    """Each part is one launch, so that the decoding rows of a step with prefill keep their narrow tiles."""

    def __init__(self, parts: Sequence[Tiles]) -> None:
        self._parts = parts
        self._work: list[WorkList] | None = None

    def for_single_rows(self, rows: Tensor, is_live: Tensor) -> AttentionBackend:
        return TritonAttention([Tiles(rows, is_live, self._parts[0].tiling._replace(tile_rows=1))])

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
        if self._work is None:
            self._work = [split_tiles(batch.causal_ends, batch, part) for part in self._parts[::-1] if len(part.starts)]
            pdl.fence(queries.device)
        return paged_attention(queries, latent_queries, cache, batch, self._work, window, scale, sinks)

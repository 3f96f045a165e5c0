"""MLA in its absorbed form, which expands no latent. It is ordinary attention between two products for each head."""

import torch
from torch import Tensor

from ...linear.batch_invariant import invariant_matmul
from ..metadata import AttentionBackend, AttentionMetadata, LayerCache, MLAQueries, UpProjections


def multiply_by_head(x: Tensor, matrices: Tensor, out: Tensor | None = None) -> Tensor:
    """[rows, heads, width] by [heads, columns, width], to [rows, heads, columns]."""
    out = x.new_empty(*x.shape[:2], matrices.shape[1]) if out is None else out
    # cuBLAS writes through the transposed view, which spares a copy.
    torch.bmm(x.transpose(0, 1), matrices.mT, out=out.transpose(0, 1))
    return out


class AbsorbingBackend(AttentionBackend):
    def absorb(self, nope: Tensor, up: UpProjections, batch: AttentionMetadata) -> Tensor:
        return (invariant_matmul if batch.is_invariant else multiply_by_head)(nope, up.keys)

    def attend_latent(
        self, queries: MLAQueries, cache: LayerCache, batch: AttentionMetadata, up: UpProjections, scale: float | None
    ) -> Tensor:
        attended = self.attend(queries.rope, cache, batch, None, scale, queries.absorbed)
        return (invariant_matmul if batch.is_invariant else multiply_by_head)(attended, up.values)

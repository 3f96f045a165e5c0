"""Sums each row's outputs from the local experts, in float32 and in the order of the router's choices."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import pdl
from ..dispatch import by_device
from ..linear.batch_invariant import invariant_sum_torch

_BLOCK = 1024


class ExpertOutputs(NamedTuple):
    pairs: Tensor  # [rows, top_k, hidden]; those of other ranks' experts are never written
    topk_ids: Tensor
    local: range


def sum_pairs_torch(out: Tensor, outputs: ExpertOutputs, writes_zeros: bool = True) -> Tensor:
    """Fills `out` [rows, hidden]. A row with no local expert gets zeros, or else is left as it is."""
    pairs, topk_ids, local = outputs
    is_local = (topk_ids >= local.start) & (topk_ids < local.stop)
    rows = is_local.any(1).nonzero()[:, 0]
    sums = invariant_sum_torch(torch.where(is_local[rows, :, None], pairs[rows], 0)).to(out.dtype)
    return (out.zero_() if writes_zeros else out).index_copy_(0, rows, sums)


@triton.jit(do_not_specialize=["first_local", "end_local"])
def _sum_pairs(
    pairs: tl.tensor,
    topk_ids: tl.tensor,
    out: tl.tensor,
    first_local: tl.tensor,
    end_local: tl.tensor,
    TOP_K: tl.constexpr,
    IDS_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    WRITES_ZEROS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl.wait_and_launch_next()
    row = (tl.program_id(0) // tl.cdiv(WIDTH, BLOCK)).to(tl.int64)
    columns = tl.program_id(0) % tl.cdiv(WIDTH, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    total, is_written = tl.zeros([BLOCK], tl.float32), tl.full([], WRITES_ZEROS, tl.int1)
    for choice in tl.static_range(TOP_K):
        expert = tl.load(topk_ids + row * IDS_STRIDE + choice)
        is_local = (expert >= first_local) & (expert < end_local)
        line = pairs + (row * TOP_K + choice) * WIDTH
        total += tl.load(line + columns, mask=is_local & (columns < WIDTH), other=0.0).to(tl.float32)
        is_written |= is_local
    tl.store(out + row * WIDTH + columns, total.to(out.dtype.element_ty), mask=is_written & (columns < WIDTH))


def sum_pairs_triton(out: Tensor, outputs: ExpertOutputs, writes_zeros: bool = True) -> Tensor:
    pairs, topk_ids, local = outputs
    rows, top_k, width = pairs.shape
    _sum_pairs[(rows * triton.cdiv(width, _BLOCK),)](
        pairs,
        topk_ids,
        out,
        local.start,
        local.stop,
        TOP_K=top_k,
        IDS_STRIDE=topk_ids.stride(0),
        WIDTH=width,
        WRITES_ZEROS=writes_zeros,
        BLOCK=_BLOCK,
        num_warps=2,
        launch_pdl=pdl.has_pdl(out.device),
    )
    return out


sum_pairs = by_device(sum_pairs_triton, sum_pairs_torch)

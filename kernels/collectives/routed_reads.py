"""EP's dispatch and combine over symmetric memory. A rank reads only the rows that the routing gives it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..device_trace import TAG_WIDTH
from ..dispatch import by_device
from .packed_rows import PackedRows, copy_words

_TAG_WIDTH = tl.constexpr(TAG_WIDTH)
_BLOCK = 1024


def _has_expert_in(topk_ids: Tensor, experts: range) -> Tensor:
    return ((topk_ids >= experts.start) & (topk_ids < experts.stop)).any(1)


def read_rows_torch(own: Tensor, sent: tuple[Tensor, ...], local: range, out: PackedRows) -> None:
    """Fills `out` with each rank's `sent` words in turn. A row with no `local` expert gets only its header.

    `own` is this rank's part of `sent`.
    """
    header_words = out.format.header_words
    for source, target in zip(sent, out.words.split(len(own)), strict=True):
        target[:, :header_words] = source[:, :header_words]
        is_needed = _has_expert_in(out._replace(words=target).topk_ids, local)
        target[is_needed] = source[is_needed]


def sum_replies_torch(out: Tensor, replies: tuple[Tensor, ...], topk_ids: Tensor, experts: tuple[range, ...]) -> None:
    """Sums each rank's reply to this rank's rows, in rank order. A rank replies only to rows for its `experts`."""
    total = torch.zeros_like(out, dtype=torch.float32)
    for reply, own in zip(replies, experts, strict=True):
        total += torch.where(_has_expert_in(topk_ids, own)[:, None], reply, 0)
    out.copy_(total)


@triton.jit
def _load_ids(line: tl.tensor, TOP_K: tl.constexpr) -> tl.tensor:
    return tl.load(line + tl.minimum(tl.arange(0, triton.next_power_of_2(TOP_K)), TOP_K - 1))


@triton.jit
def _any_between(ids: tl.tensor, first: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.max(((ids >= first) & (ids < end)).to(tl.int32), 0) > 0


@triton.jit(do_not_specialize=["first_local", "end_local"])
def _read_rows(
    sent: tl.tuple,
    out: tl.tensor,
    first_local: tl.tensor,
    end_local: tl.tensor,
    TOP_K: tl.constexpr,
    HEADER_WORDS: tl.constexpr,
    ROW_WORDS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    for rank in tl.static_range(len(sent)):
        if tl.program_id(1) == rank:
            source, target = sent[rank] + row * ROW_WORDS, out + (rank * tl.num_programs(0) + row) * ROW_WORDS
            copy_words(source, target, HEADER_WORDS)
            if _any_between(_load_ids(source + _TAG_WIDTH, TOP_K), first_local, end_local):
                copy_words(source + HEADER_WORDS, target + HEADER_WORDS, ROW_WORDS - HEADER_WORDS)


@triton.jit
def _sum_replies(
    out: tl.tensor,
    replies: tl.tuple,
    topk_ids: tl.tensor,
    bounds: tl.tuple,
    TOP_K: tl.constexpr,
    IDS_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    ids, total = _load_ids(topk_ids + row * IDS_STRIDE, TOP_K), tl.zeros([BLOCK], tl.float32)
    for rank in tl.static_range(len(replies)):
        has_reply = _any_between(ids, bounds[rank], bounds[rank + 1]) & (columns < WIDTH)
        total += tl.load(replies[rank] + row * WIDTH + columns, mask=has_reply, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, total.to(out.dtype.element_ty), mask=columns < WIDTH)


def read_rows_triton(own: Tensor, sent: tuple[Tensor, ...], local: range, out: PackedRows) -> None:
    sizes = (out.format.top_k, out.format.header_words, out.format.row_words)
    _read_rows[(len(own), len(sent))](sent, out.words, local.start, local.stop, *sizes)


def sum_replies_triton(out: Tensor, replies: tuple[Tensor, ...], topk_ids: Tensor, experts: tuple[range, ...]) -> None:
    (rows, width), bounds = out.shape, (*(each.start for each in experts), experts[-1].stop)
    sizes = (topk_ids.shape[1], topk_ids.stride(0), width, _BLOCK)
    _sum_replies[(rows, triton.cdiv(width, _BLOCK))](out, replies, topk_ids, bounds, *sizes)


read_rows = by_device(read_rows_triton, read_rows_torch)
sum_replies = by_device(sum_replies_triton, sum_replies_torch)

"""The rows of an EP dispatch, packed as int32 words so that one collective carries all of it.

A row is its sender's tag, its expert ids, their weights, its FP8 scales if it has any, and then its values.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..device_trace import TAG_WIDTH
from ..dispatch import by_device
from ..linear.fp8_matrix import FP8, GROUP, Fp8Matrix, Rows
from ..moe.routing import NO_EXPERT, Routing

_TAG_WIDTH, _NO_EXPERT = tl.constexpr(TAG_WIDTH), tl.constexpr(NO_EXPERT)
# A cache line, so that the experts' GEMM reads the values where they are.
_ALIGNMENT_WORDS = 32


def _aligned(words: int) -> int:
    return triton.cdiv(words, _ALIGNMENT_WORDS) * _ALIGNMENT_WORDS


class RowFormat(NamedTuple):
    top_k: int
    width: int
    dtype: torch.dtype  # of the values

    @property
    def num_scales(self) -> int:
        return triton.cdiv(self.width, GROUP) if self.dtype == FP8 else 0

    @property
    def header_words(self) -> int:
        return _aligned(TAG_WIDTH + 2 * self.top_k + self.num_scales)

    @property
    def value_words(self) -> int:
        return self.width * self.dtype.itemsize // 4

    @property
    def row_words(self) -> int:
        return self.header_words + _aligned(self.value_words)


class PackedRows(NamedTuple):
    words: Tensor  # int32 [rows, row_words]
    format: RowFormat

    @property
    def topk_ids(self) -> Tensor:
        return self.words.narrow(1, TAG_WIDTH, self.format.top_k)

    @property
    def weights(self) -> Tensor:
        return self.words.narrow(1, TAG_WIDTH + self.format.top_k, self.format.top_k).view(torch.float32)

    @property
    def rows(self) -> Rows:
        form = self.format
        values = self.words.narrow(1, form.header_words, form.value_words).view(form.dtype)
        scales = self.words.narrow(1, TAG_WIDTH + 2 * form.top_k, form.num_scales).view(torch.float32)
        return Fp8Matrix(values, scales.T) if form.num_scales else values


def pack_rows_torch(tag: Tensor, rows: Rows, routing: Routing, sent: range, out: PackedRows) -> None:
    """Fills `out` with the rows that `sent` names, and then with rows that go to no expert."""
    out.words[:, :TAG_WIDTH] = tag
    out.topk_ids.fill_(NO_EXPERT)
    own, packed = slice(sent.start, sent.start + len(sent)), out._replace(words=out.words[: len(sent)])
    packed.topk_ids.copy_(routing.topk_ids[own])
    packed.weights.copy_(routing.weights[own])
    if isinstance(rows, Fp8Matrix) and isinstance(packed.rows, Fp8Matrix):
        packed.rows.values.copy_(rows.values[own])
        packed.rows.scales.copy_(rows.scales[:, own])
    elif isinstance(rows, Tensor) and isinstance(packed.rows, Tensor):
        packed.rows.copy_(rows[own])


@triton.jit
def copy_words(source: tl.tensor, target: tl.tensor, COUNT: tl.constexpr, source_stride: tl.tensor = 1) -> None:
    places = tl.arange(0, triton.next_power_of_2(COUNT))
    tl.store(target + places, tl.load(source + places * source_stride, mask=places < COUNT), mask=places < COUNT)


@triton.jit(do_not_specialize=["first_row", "num_sent", "num_rows"])
def _pack_rows(
    tag: tl.tensor,
    topk_ids: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    first_row: tl.tensor,
    num_sent: tl.tensor,
    num_rows: tl.tensor,
    TOP_K: tl.constexpr,
    NUM_SCALES: tl.constexpr,
    HEADER_WORDS: tl.constexpr,
    VALUE_WORDS: tl.constexpr,
    ROW_WORDS: tl.constexpr,
) -> None:
    row, line = first_row.to(tl.int64) + tl.program_id(0), out + tl.program_id(0).to(tl.int64) * ROW_WORDS
    copy_words(tag, line, _TAG_WIDTH)
    if tl.program_id(0) < num_sent:
        copy_words(values + row * VALUE_WORDS, line + HEADER_WORDS, VALUE_WORDS)
        copy_words(topk_ids + row * TOP_K, line + _TAG_WIDTH, TOP_K)
        copy_words(weights + row * TOP_K, line + _TAG_WIDTH + TOP_K, TOP_K)
        if scales is not None:
            copy_words(scales + row, line + _TAG_WIDTH + 2 * TOP_K, NUM_SCALES, num_rows)
    else:
        choices = tl.arange(0, triton.next_power_of_2(TOP_K))
        tl.store(line + _TAG_WIDTH + choices, _NO_EXPERT, mask=choices < TOP_K)


def pack_rows_triton(tag: Tensor, rows: Rows, routing: Routing, sent: range, out: PackedRows) -> None:
    values, scales = (rows.values, rows.scales.view(torch.int32)) if isinstance(rows, Fp8Matrix) else (rows, None)
    _pack_rows[(len(out.words),)](
        tag,
        routing.topk_ids,
        routing.weights.view(torch.int32),
        scales,
        values.view(torch.int32),
        out.words,
        first_row=sent.start,
        num_sent=len(sent),
        num_rows=len(values),
        TOP_K=out.format.top_k,
        NUM_SCALES=out.format.num_scales,
        HEADER_WORDS=out.format.header_words,
        VALUE_WORDS=out.format.value_words,
        ROW_WORDS=out.format.row_words,
    )


pack_rows = by_device(pack_rows_triton, pack_rows_torch)

"""A one-shot all-reduce over symmetric memory: each rank publishes its tensor, and sums those of all in rank order.

A buffer has two halves, taken in turn by the count of barriers. So a rank can publish while a slower one still reads.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..dispatch import by_device

_BLOCK = 1024


def publish_torch(x: Tensor, buffer: Tensor, count: Tensor) -> None:
    """Before the barrier. `buffer` is [2, capacity], and `count` holds the barriers that this rank has entered."""
    buffer[(int(count) + 1) % 2, : x.numel()] = x.flatten()


def sum_published_torch(out: Tensor, buffers: tuple[Tensor, ...], count: Tensor) -> None:
    """After the barrier."""
    first, *rest = (each[int(count) % 2, : out.numel()].float() for each in buffers)
    out.copy_(sum(rest, first).view_as(out))


@triton.jit(do_not_specialize=["count"])
def _publish(
    x: tl.tensor, buffer: tl.tensor, count: tl.tensor, size: tl.tensor, CAPACITY: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    half = buffer + (tl.load(count) + 1) % 2 * CAPACITY
    tl.store(half + places, tl.load(x + places, mask=places < size), mask=places < size)


@triton.jit(do_not_specialize=["count"])
def _sum_published(
    out: tl.tensor, buffers: tl.tuple, count: tl.tensor, size: tl.tensor, CAPACITY: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    half, total = tl.load(count) % 2 * CAPACITY, tl.zeros([BLOCK], tl.float32)
    for rank in tl.static_range(len(buffers)):
        total += tl.load(buffers[rank] + half + places, mask=places < size).to(tl.float32)
    tl.store(out + places, total.to(out.dtype.element_ty), mask=places < size)


def publish_triton(x: Tensor, buffer: Tensor, count: Tensor) -> None:
    _publish[(triton.cdiv(x.numel(), _BLOCK),)](x, buffer, count, x.numel(), buffer.shape[1], _BLOCK)


def sum_published_triton(out: Tensor, buffers: tuple[Tensor, ...], count: Tensor) -> None:
    _sum_published[(triton.cdiv(out.numel(), _BLOCK),)](out, buffers, count, out.numel(), buffers[0].shape[1], _BLOCK)


publish = by_device(publish_triton, publish_torch)
sum_published = by_device(sum_published_triton, sum_published_torch)

"""Writes and reads a cache's slots. An FP8 cache holds each value divided by its layer's scale.

Attention widens what it reads, and never multiplies in FP8. Hopper's FP8 sums are too coarse for a long context.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..linear.fp8_matrix import FP8, LARGEST

_LARGEST = tl.constexpr(LARGEST)


def has_fp8_cache(device: torch.device) -> bool:
    """Triton converts FP8 only from sm_89 on."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


def write_slots(part: Tensor, slots: Tensor, values: Tensor, scale: float | None) -> None:
    if scale is None:
        part.index_copy_(0, slots, values)
    else:
        narrow = (values.float() * (1 / scale)).clamp_(-LARGEST, LARGEST).to(FP8)
        part.view(torch.uint8).index_copy_(0, slots, narrow.view(torch.uint8))


def read_slots(part: Tensor, slots: Tensor, scale: float | None, dtype: torch.dtype, capacity: int = 0) -> Tensor:
    """The result is the start of a buffer of at least `capacity` slots."""

    def buffer(of: torch.dtype) -> Tensor:
        return part.new_empty(max(capacity, len(slots)), *part.shape[1:], dtype=of)[: len(slots)]

    if scale is None:
        return torch.index_select(part, 0, slots, out=buffer(part.dtype))
    narrow = torch.index_select(part.view(torch.uint8), 0, slots, out=buffer(torch.uint8))
    return buffer(dtype).copy_(narrow.view(FP8)).mul_(scale)


@triton.jit
def to_cache(x: tl.tensor, inverse_scale: tl.tensor) -> tl.tensor:
    """`x` is in the model's dtype. NaN stays NaN."""
    if inverse_scale is not None:
        scaled = x.to(tl.float32) * inverse_scale
        x = tl.clamp(scaled, -_LARGEST, _LARGEST, propagate_nan=tl.PropagateNan.ALL).to(tl.float8e4nv)
    return x


@triton.jit
def from_cache(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Exactly, in the dtype of `like`, and without the scale."""
    if x.dtype == tl.float8e4nv:
        x = x.to(tl.float16).to(like.dtype)
    return x


@triton.jit
def load_in_pairs(
    part: tl.tensor, rows: tl.tensor, is_wanted: tl.tensor, WIDTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr
) -> tl.tensor:
    """FP8 rows as pairs of dims, since shared memory transposes only 16-bit items at full speed."""
    places = tl.arange(0, BLOCK_WIDTH // 2)[None, :]
    lines = part.to(tl.pointer_type(tl.uint16)) + rows[:, None] * (WIDTH // 2)
    return tl.load(lines + places, is_wanted[:, None] & (places < WIDTH // 2), 0)


@triton.jit
def _one_of_each_pair(pairs: tl.tensor, IS_ODD: tl.constexpr) -> tl.tensor:
    """In float16. The interpreter runs no PTX."""
    if tl.target_info.is_cuda():
        SORT: tl.constexpr = "{ .reg .b32 t; .reg .b16 a, b; prmt.b32 t, $1, 0, 0x3120; mov.b32 {a, b}, t; "
        PTX: tl.constexpr = SORT + ("cvt.rn.f16x2.e4m3x2 $0, b; }" if IS_ODD else "cvt.rn.f16x2.e4m3x2 $0, a; }")
        result = tl.inline_asm_elementwise(PTX, "=r,r", [pairs], tl.float16, True, 2)
    else:
        result = (pairs >> 8 * IS_ODD).to(tl.uint8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
    return result


@triton.jit
def dot_with_pairs(weights: tl.tensor, pairs: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """`acc` and the result have the even dims before the odd ones."""
    even, odd = acc.reshape(acc.shape[0], 2, pairs.shape[1]).permute(0, 2, 1).split()
    even, odd = tl.dot(weights, _one_of_each_pair(pairs, 0), even), tl.dot(weights, _one_of_each_pair(pairs, 1), odd)
    return tl.join(even, odd).permute(0, 2, 1).reshape(acc.shape)


def inverse(scale: float | None) -> float | None:
    return None if scale is None else 1 / scale

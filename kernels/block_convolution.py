"""DFlash 2's causal convolution along each block of rows, with taps that differ by row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import pdl
from .dispatch import by_device

_BLOCK = 1024


def convolve_blocks_torch(x: Tensor, base: Tensor, taps: Tensor, block_rows: int) -> Tensor:
    """Row j becomes the sum over t of (base[t] + taps[j, t]) * x[j - t], where rows before its block are zero.

    `x` is [rows, width], `base` [taps, width], and `taps` [rows, taps, groups of channels].
    """
    blocks, factors = x.float().unflatten(0, (-1, block_rows)), taps.float().unflatten(0, (-1, block_rows))
    factors = factors.repeat_interleave(x.shape[1] // taps.shape[2], 3) + base
    out = torch.zeros_like(blocks)
    for tap in range(min(len(base), block_rows)):
        out[:, tap:] += factors[:, tap:, tap] * blocks[:, : block_rows - tap]
    return out.flatten(0, 1).to(x.dtype)


@triton.jit
def _convolve_blocks(
    x: tl.tensor,
    base: tl.tensor,
    taps: tl.tensor,
    out: tl.tensor,
    TAPS_STRIDE: tl.constexpr,
    NUM_TAPS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl.wait_and_launch_next()
    row, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(NUM_TAPS):
        wanted = (channels < WIDTH) & (row % BLOCK_ROWS >= tap)
        own = tl.load(taps + row * TAPS_STRIDE + tap * GROUPS + channels // (WIDTH // GROUPS), wanted, 0.0)
        factor = own.to(tl.float32) + tl.load(base + tap * WIDTH + channels, wanted, 0.0).to(tl.float32)
        total += factor * tl.load(x + (row - tap) * WIDTH + channels, wanted, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + channels, total.to(out.dtype.element_ty), channels < WIDTH)


def convolve_blocks_triton(x: Tensor, base: Tensor, taps: Tensor, block_rows: int) -> Tensor:
    out, (rows, width) = torch.empty_like(x), x.shape
    sizes = (taps.stride(0), *taps.shape[1:], width, block_rows, _BLOCK)
    _convolve_blocks[(rows, triton.cdiv(width, _BLOCK))](x, base, taps, out, *sizes, launch_pdl=pdl.has_pdl(x.device))
    return out


convolve_blocks = by_device(convolve_blocks_triton, convolve_blocks_torch)

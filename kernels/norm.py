"""RMS norm, fused with the residual sum before it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dispatch import by_device


def rms_norm_torch(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)


def add_rms_norm_torch(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    """Adds `update` to `residual` [rows, width] in place, and returns the norm of the sum."""
    if update is not None:
        residual += update
    return rms_norm_torch(residual, weight, eps)


@triton.jit
def _add_rms_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(residual + offsets, mask=inside, other=0.0).to(tl.float32)
    scale = tl.load(weight + columns, mask=inside, other=0.0).to(tl.float32)
    if update is not None:
        x += tl.load(update + offsets, mask=inside, other=0.0).to(tl.float32)
        stored = x.to(residual.dtype.element_ty)
        tl.store(residual + offsets, stored, mask=inside)
        x = stored.to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x, 0) / WIDTH + eps) * scale
    tl.store(out + offsets, normed.to(out.dtype.element_ty), mask=inside)


def add_rms_norm_triton(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    rows, width = residual.shape
    out = torch.empty_like(residual)
    block = triton.next_power_of_2(width)
    warps = max(1, min(16, block // 512))
    _add_rms_norm[(rows,)](residual, update, weight, out, eps, WIDTH=width, BLOCK=block, num_warps=warps)
    return out


add_rms_norm = by_device(add_rms_norm_triton, add_rms_norm_torch)

"""RMSNorm, fused with the residual add or with a gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import pdl
from .activation import sigmoid_torch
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
    scale = tl.load(weight + columns, mask=inside, other=0.0).to(tl.float32)
    pdl.wait_and_launch_next()
    x = tl.load(residual + offsets, mask=inside, other=0.0).to(tl.float32)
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
    _add_rms_norm[(rows,)](
        residual, update, weight, out, eps, width, block, num_warps=warps, launch_pdl=pdl.has_pdl(out.device)
    )
    return out


def gated_norm_torch(x: Tensor, gate: Tensor, weight: Tensor, eps: float, gates_first: bool, is_silu: bool) -> Tensor:
    """Normalises each of a row's groups, and multiplies by `gate`'s SiLU or sigmoid. `weight` is [groups, width]."""
    gate_value = (sigmoid_torch(gate.float()) * (gate if is_silu else 1)).unflatten(1, weight.shape)
    groups = x.float().unflatten(1, weight.shape)
    normed = torch.rms_norm(groups * gate_value if gates_first else groups, weight.shape[1:], None, eps) * weight
    return (normed if gates_first else normed * gate_value).flatten(1).to(x.dtype)


@triton.jit
def _gated_norm(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    GATES_FIRST: tl.constexpr,
    SILU: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(WIDTH))
    columns, inside = tl.program_id(1) * WIDTH + dims, dims < WIDTH
    pdl.wait_and_launch_next()
    group = tl.load(x + row * GROUPS * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    gate_value = tl.load(gate + row * GATE_STRIDE + columns, mask=inside, other=0.0).to(tl.float32)
    gate_value = gate_value * tl.sigmoid(gate_value) if SILU else tl.sigmoid(gate_value)
    if GATES_FIRST:
        group *= gate_value
    group *= tl.rsqrt(tl.sum(group * group, 0) / WIDTH + eps) * tl.load(weight + columns, mask=inside).to(tl.float32)
    if not GATES_FIRST:
        group *= gate_value
    tl.store(out + row * GROUPS * WIDTH + columns, group.to(out.dtype.element_ty), mask=inside)


def gated_norm_triton(x: Tensor, gate: Tensor, weight: Tensor, eps: float, gates_first: bool, is_silu: bool) -> Tensor:
    out, sizes = torch.empty_like(x), (gate.stride(0), gates_first, is_silu, *weight.shape)
    _gated_norm[(len(x), len(weight))](x, gate, weight, out, eps, *sizes, num_warps=1, launch_pdl=pdl.has_pdl(x.device))
    return out


add_rms_norm = by_device(add_rms_norm_triton, add_rms_norm_torch)
gated_norm = by_device(gated_norm_triton, gated_norm_torch)

"""MLP activations, sigmoid gates, and the soft cap of logits."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from . import pdl
from .dispatch import by_device

# GELU's tanh form is x * sigmoid(x * (a + b * x * x)), since (1 + tanh(y)) / 2 is sigmoid(2 * y).
_GELU_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
_GELU_CUBIC = tl.constexpr(0.044715 * _GELU_LINEAR.value)


def sigmoid_torch(x: Tensor) -> Tensor:
    """torch's own sigmoid and SiLU round the last few values of a tensor differently from the rest."""
    return x.neg().exp_().add_(1).reciprocal_()


def silu_mul_torch(gate_up: Tensor) -> Tensor:
    """[rows, 2 * width] to [rows, width]."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    return sigmoid_torch(gate).mul_(gate).mul_(up).to(gate_up.dtype)


@triton.jit
def load_activated(
    x: tl.tensor, row: tl.tensor, dims: tl.tensor, WIDTH: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    """Some of a row in float32. With `GATED` they are of its `silu_mul`, and rounded as that is."""
    line = x + row * (2 * WIDTH if GATED else WIDTH) + dims
    values = tl.load(line, mask=dims < WIDTH, other=0.0).to(tl.float32)
    if GATED:
        up = tl.load(line + WIDTH, mask=dims < WIDTH, other=0.0).to(tl.float32)
        values = (values * tl.sigmoid(values) * up).to(x.dtype.element_ty).to(tl.float32)
    return values


@triton.jit
def _silu_mul(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    pdl.wait_and_launch_next()
    row, dims = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = load_activated(gate_up, row, dims, WIDTH, True)
    tl.store(out + row * WIDTH + dims, values.to(out.dtype.element_ty), mask=dims < WIDTH)


def silu_mul_triton(gate_up: Tensor) -> Tensor:
    rows, width, block = gate_up.shape[0], gate_up.shape[1] // 2, 1024
    out = gate_up.new_empty(rows, width)
    _silu_mul[(rows, triton.cdiv(width, block))](gate_up, out, width, block, launch_pdl=pdl.has_pdl(out.device))
    return out


silu_mul = by_device(silu_mul_triton, silu_mul_torch)


def gelu_mul_torch(gate_up: Tensor) -> Tensor:
    """As `silu_mul`, with GELU in its tanh form."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    inner = gate.square().mul_(_GELU_CUBIC.value).add_(_GELU_LINEAR.value).mul_(gate)
    return sigmoid_torch(inner).mul_(gate).mul_(up).to(gate_up.dtype)


@triton.jit
def gate_sigmoid(gate: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    """SiLU, or GELU in its tanh form, is `gate` times this."""
    if GELU:
        gate = (gate * gate * _GELU_CUBIC + _GELU_LINEAR) * gate
    return tl.sigmoid(gate)


@triton.jit
def _gelu_mul(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    pdl.wait_and_launch_next()
    row, dims = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    line, inside = gate_up + row * 2 * WIDTH + dims, dims < WIDTH
    gate = tl.load(line, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(line + WIDTH, mask=inside, other=0.0).to(tl.float32)
    values = gate_sigmoid(gate, True) * gate * up
    tl.store(out + row * WIDTH + dims, values.to(out.dtype.element_ty), mask=inside)


def gelu_mul_triton(gate_up: Tensor) -> Tensor:
    out, block = gate_up.new_empty(len(gate_up), width := gate_up.shape[1] // 2), 1024
    _gelu_mul[(len(out), triton.cdiv(width, block))](gate_up, out, width, block, launch_pdl=pdl.has_pdl(out.device))
    return out


gelu_mul = by_device(gelu_mul_triton, gelu_mul_torch)


def gelu_gate_torch(gate: Tensor, values: Tensor) -> Tensor:
    """`gelu_mul` of two tensors. The rows of `values` may lie apart."""
    return gelu_mul_torch(torch.cat([gate, values], dim=1))


@triton.jit
def _gelu_gate(gates: tl.tensor, values: tl.tensor, out: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr) -> None:
    pdl.wait_and_launch_next()
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(WIDTH))
    gate = tl.load(gates + row * WIDTH + dims, mask=dims < WIDTH, other=0.0).to(tl.float32)
    own = tl.load(values + row * STRIDE + dims, mask=dims < WIDTH, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + dims, (gate_sigmoid(gate, True) * gate * own).to(out.dtype.element_ty), dims < WIDTH)


def gelu_gate_triton(gate: Tensor, values: Tensor) -> Tensor:
    out, sizes = torch.empty_like(gate), (values.stride(0), gate.shape[1])
    _gelu_gate[(len(out),)](gate, values, out, *sizes, num_warps=1, launch_pdl=pdl.has_pdl(out.device))
    return out


gelu_gate = by_device(gelu_gate_triton, gelu_gate_torch)


def activate(x: Tensor, is_gated: bool, uses_gelu: bool = False) -> Tensor:
    """A gated SiLU or GELU, or else a squared ReLU. It may overwrite `x`."""
    return (gelu_mul if uses_gelu else silu_mul)(x) if is_gated else x.relu_().square_()


def apply_gate_torch(x: Tensor, gate: Tensor, addend: Tensor | None = None) -> Tensor:
    """Multiplies `x` in place by the sigmoid of `gate`, which may have one column, and then adds `addend`."""
    x.mul_(sigmoid_torch(gate.float()))
    return x if addend is None else x.add_(addend)


@triton.jit
def _apply_gate(
    x: tl.tensor, gate: tl.tensor, addend: tl.tensor, WIDTH: tl.constexpr, GATES: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    pdl.wait_and_launch_next()
    row, dims = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, inside = row * WIDTH + dims, dims < WIDTH
    logits = tl.load(gate + row) if GATES == 1 else tl.load(gate + places, mask=inside, other=0.0)
    # The same bits as torch's separate operations, on which stored seeds depend. The interpreter has no libdevice.
    negated = -logits.to(tl.float32)
    power = libdevice.exp(negated) if tl.target_info.is_cuda() else tl.exp(negated)
    share = tl.div_rn(1.0, 1 + power).to(logits.dtype)
    values = (tl.load(x + places, mask=inside).to(tl.float32) * share.to(tl.float32)).to(logits.dtype)
    if addend is not None:
        values = (values.to(tl.float32) + tl.load(addend + places, mask=inside).to(tl.float32)).to(logits.dtype)
    tl.store(x + places, values, mask=inside)


def apply_gate_triton(x: Tensor, gate: Tensor, addend: Tensor | None = None) -> Tensor:
    (rows, width), block = x.shape, 1024
    _apply_gate[(rows, triton.cdiv(width, block))](
        x, gate, addend, width, gate.shape[1], block, enable_fp_fusion=False, launch_pdl=pdl.has_pdl(x.device)
    )
    return x


apply_gate = by_device(apply_gate_triton, apply_gate_torch)


def soft_cap_torch(x: Tensor, cap: float) -> Tensor:
    """cap * tanh(x / cap), in place."""
    return x.copy_(x.float().div_(cap).tanh_().mul_(cap))


@triton.jit
def _soft_cap(x: tl.tensor, CAP: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    pdl.wait_and_launch_next()
    dims = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places = x + tl.program_id(0).to(tl.int64) * WIDTH + dims
    values = tl.load(places, mask=dims < WIDTH, other=0.0).to(tl.float32)
    tl.store(places, ((2 * tl.sigmoid(values * (2 / CAP)) - 1) * CAP).to(x.dtype.element_ty), mask=dims < WIDTH)


def soft_cap_triton(x: Tensor, cap: float) -> Tensor:
    (rows, width), block = x.shape, 2048
    _soft_cap[(rows, triton.cdiv(width, block))](x, cap, width, block, launch_pdl=pdl.has_pdl(x.device))
    return x


soft_cap = by_device(soft_cap_triton, soft_cap_torch)

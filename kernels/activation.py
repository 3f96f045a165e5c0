"""MLP activations, and sigmoid gates."""

import triton
import triton.language as tl
from torch import Tensor

from . import pdl
from .dispatch import by_device


def sigmoid_torch(x: Tensor) -> Tensor:
    """torch's own sigmoid and SiLU round the last few values of a tensor differently from the rest."""
    return x.neg().exp_().add_(1).reciprocal_()


def silu_mul_torch(gate_up: Tensor) -> Tensor:
    """[rows, 2 * width] to [rows, width]."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    return sigmoid_torch(gate).mul_(gate).mul_(up).to(gate_up.dtype)


@triton.jit
def _silu_mul(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    pdl.launch_next_and_wait()
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, (gate * tl.sigmoid(gate) * up).to(out.dtype.element_ty), mask=inside)


def silu_mul_triton(gate_up: Tensor) -> Tensor:
    rows, width, block = gate_up.shape[0], gate_up.shape[1] // 2, 1024
    out = gate_up.new_empty(rows, width)
    _silu_mul[(rows, triton.cdiv(width, block))](gate_up, out, width, block, launch_pdl=pdl.has_pdl(out.device))
    return out


silu_mul = by_device(silu_mul_triton, silu_mul_torch)


def activate(x: Tensor, is_gated: bool) -> Tensor:
    """A gated SiLU, or else a squared ReLU. It may overwrite `x`."""
    return silu_mul(x) if is_gated else x.relu_().square_()


def apply_gate(x: Tensor, gate: Tensor) -> Tensor:
    return x.mul_(sigmoid_torch(gate.float()) if gate.is_cpu else gate.sigmoid())

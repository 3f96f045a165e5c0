"""Quantizes activations with one scale for each token, which lets a GEMM sum in its tensor cores from end to end."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import pdl
from ..activation import load_activated, silu_mul_torch
from ..dispatch import by_device
from .fp8_matrix import FP8, LARGEST, MIN_AMAX, Fp8Matrix

_LARGEST, _MIN_AMAX = tl.constexpr(LARGEST), tl.constexpr(MIN_AMAX)


def quantize_tokens_torch(x: Tensor, is_gated: bool = False) -> Fp8Matrix:
    """With `is_gated`, `silu_mul` comes first."""
    wide = (silu_mul_torch(x) if is_gated else x).float()
    amax = wide.abs().amax(1, keepdim=True).clamp(min=MIN_AMAX)
    return Fp8Matrix((wide * amax.reciprocal() * LARGEST).to(FP8), (amax / LARGEST).T)


@triton.jit
def _quantize_tokens(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, GATED: tl.constexpr
) -> None:
    pdl.wait_and_launch_next()
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(WIDTH))
    wide = load_activated(x, row, dims, WIDTH, GATED)
    amax = tl.maximum(tl.max(tl.abs(wide), 0), _MIN_AMAX)
    tl.store(values + row * WIDTH + dims, (wide * tl.div_rn(1.0, amax) * _LARGEST).to(tl.float8e4nv), mask=dims < WIDTH)
    tl.store(scales + row, amax / _LARGEST)


def quantize_tokens_triton(x: Tensor, is_gated: bool = False) -> Fp8Matrix:
    rows, width = len(x), x.shape[1] // (2 if is_gated else 1)
    out = Fp8Matrix(x.new_empty(rows, width, dtype=FP8), x.new_empty(1, rows, dtype=torch.float32))
    warps = max(1, min(16, triton.next_power_of_2(width) // 1024))
    _quantize_tokens[(rows,)](
        x.contiguous(), out.values, out.scales, width, is_gated, num_warps=warps, launch_pdl=pdl.has_pdl(x.device)
    )
    return out


quantize_tokens = by_device(quantize_tokens_triton, quantize_tokens_torch)

"""Linear layers. This is the only user of torch's private oneDNN calls."""

import logging
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from ..activation import silu_mul
from ..dispatch import is_hopper
from . import few_rows
from .batch_invariant import invariant_matmul
from .cpu_bf16 import Bf16Gemm
from .gemv import gemv_triton

logger = logging.getLogger(__name__)

# The row count that oneDNN lays weights out for. At 1 it keeps the plain layout, which is slower for more rows.
_PACKED_FOR_ROWS = 8


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, _PACKED_FOR_ROWS)


def _packed_gemm(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    # oneDNN compiles a kernel for each shape, and keeps a thousand of them at over 0.5 MiB each.
    rows = len(x)
    if spare := -rows % (1 if rows <= 8 else 8 if rows <= 64 else 32):
        x = torch.nn.functional.pad(x, (0, 0, 0, spare))
    return torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")[:rows]


@cache
def can_pack(dtype: torch.dtype) -> bool:
    """Whether this torch and this CPU have a correct packed GEMM for `dtype`."""
    weight = (torch.arange(32 * 16).view(32, 16) % 7).to(dtype)
    try:
        works = torch.equal(_packed_gemm(weight[:3], _pack(weight), None), weight[:3] @ weight.T)
    except (AttributeError, RuntimeError):
        works = False
    if not works:
        logger.warning("No packed matrix product for %s on this CPU; speculation will gain less.", dtype)
    return works


def has_own_gemm(weight: Tensor, rows: int) -> bool:
    """Whether `own_gemm` beats cuBLAS. Measured on Hopper only."""
    return rows <= few_rows.MAX_ROWS and weight.itemsize == 2 and weight.shape[1] % 16 == 0 and is_hopper(weight.device)


def own_gemm(x: Tensor, weight: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
    return (gemv_triton if len(x) == 1 else few_rows.few_rows_gemm_triton)(x, weight, bias, dtype)


def _gemm(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if has_own_gemm(weight, len(x)):
        return own_gemm(x, weight, bias)
    # With one tile of rows and enough columns to fill the GPU, this one is as fast as cuBLAS's, and it has PDL.
    if len(x) <= 64 and len(weight) >= 4096 and has_own_gemm(weight, 1):
        return invariant_matmul(x[:, None], weight[None], bias)[:, 0]
    return torch.nn.functional.linear(x, weight, bias)


class LinearLayer(Protocol):
    def __call__(self, x: Tensor) -> Tensor: ...

    def last_outputs(self, x: Tensor, count: int) -> Tensor:
        return self(x)[:, -count:].contiguous()

    def after_silu_mul(self, gate_up: Tensor) -> Tensor:
        return self(silu_mul(gate_up))


class Linear(LinearLayer):
    """x @ weight.T + bias. On a CPU the weight is packed, so that a few rows cost about as much as one."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, is_invariant: bool = False) -> None:
        self._bias, self._is_invariant = bias, is_invariant
        # This GEMM sums in order, so it is batch-invariant too.
        self._bf16 = Bf16Gemm.if_exact(weight.float() if is_invariant else weight) if weight.is_cpu else None
        self.is_packed = weight.is_cpu and (self._bf16 is not None or (not is_invariant and can_pack(weight.dtype)))
        if self._bf16 is None:
            self._weight = _pack(weight) if self.is_packed else weight.contiguous()

    @property
    def plain_weight(self) -> Tensor | None:
        """The weight, if the layer is no more than a product with it."""
        return None if self.is_packed or self._bias is not None else self._weight

    def last_outputs(self, x: Tensor, count: int) -> Tensor:
        if self.is_packed:
            return super().last_outputs(x, count)
        return _gemm(x, self._weight[-count:], None if self._bias is None else self._bias[-count:])

    def __call__(self, x: Tensor) -> Tensor:
        if self._bf16 is not None:
            output = self._bf16(x.float())
            return (output if self._bias is None else output.add_(self._bias)).to(x.dtype)
        if self._is_invariant:
            return invariant_matmul(x[:, None], self._weight[None], self._bias)[:, 0]
        if self.is_packed:
            return _packed_gemm(x, self._weight, self._bias)
        return _gemm(x, self._weight, self._bias)

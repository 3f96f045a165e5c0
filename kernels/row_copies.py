"""Copies of a few rows. torch's take several times as long: its gather of up to 16 rows is a loop."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import pdl
from .dispatch import by_device

_MAX_ROWS, _BLOCK = 16, 1024


def gather_rows_torch(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices)


@triton.jit
def _gather_rows(
    table: tl.tensor, indices: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(table + tl.load(indices + row).to(tl.int64) * WIDTH + columns, columns < WIDTH)
    tl.store(out + row * WIDTH + columns, values, columns < WIDTH)


def gather_rows_triton(table: Tensor, indices: Tensor) -> Tensor:
    """An ordinary launch, which the kernels after an embedding rely on."""
    rows, width = len(indices), table.shape[1]
    if not 1 < rows <= _MAX_ROWS or not table.is_contiguous():
        return gather_rows_torch(table, indices)
    out = table.new_empty(rows, width)
    _gather_rows[(rows, triton.cdiv(width, _BLOCK))](table, indices.contiguous(), out, width, _BLOCK)
    return out


def store_sum_torch(residual: Tensor, update: Tensor | None, out: Tensor) -> None:
    """The rows of `out` need not be neighbours."""
    torch.add(residual, 0 if update is None else update, out=out)


@triton.jit
def _store_sum(
    residual: tl.tensor,
    update: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl.wait_and_launch_next()
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(residual + row * WIDTH + columns, columns < WIDTH).to(tl.float32)
    if update is not None:
        total += tl.load(update + row * WIDTH + columns, columns < WIDTH).to(tl.float32)
    tl.store(out + row * OUT_STRIDE + columns, total.to(out.dtype.element_ty), columns < WIDTH)


def store_sum_triton(residual: Tensor, update: Tensor | None, out: Tensor) -> None:
    rows, width = residual.shape
    sizes, has_pdl = (width, out.stride(0), _BLOCK), pdl.has_pdl(out.device)
    _store_sum[(rows, triton.cdiv(width, _BLOCK))](residual, update, out, *sizes, launch_pdl=has_pdl)


gather_rows = by_device(gather_rows_triton, gather_rows_torch)
store_sum = by_device(store_sum_triton, store_sum_torch)

"""The end of a sublayer with a norm of its output, fused with the norms that the next sublayer reads."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import pdl
from .dispatch import by_device
from .norm import rms_norm_torch


class PostNorm(NamedTuple):
    weight: Tensor  # [width]
    eps: float
    scalar: Tensor | None = None  # [1]; it multiplies the new residual
    next_weights: Tensor | None = None  # [norms, width]
    branch_weights: Tensor | None = None  # [2, width]; of two branches that are normalised and summed first


def add_post_norm_torch(residual: Tensor, update: Tensor, norm: PostNorm, second: Tensor | None = None) -> Tensor:
    """Adds the norm of `update` to `residual` in place. Returns the next norms of the sum, [norms, rows, width].

    With `branch_weights`, `update` and `second` are the two branches.
    """
    total = update.float()
    if norm.branch_weights is not None and second is not None:
        first_weight, second_weight = norm.branch_weights
        total = rms_norm_torch(total, first_weight, norm.eps) + rms_norm_torch(second.float(), second_weight, norm.eps)
    total = rms_norm_torch(total, norm.weight, norm.eps).add_(residual)
    residual.copy_(total if norm.scalar is None else total.mul_(norm.scalar))
    if norm.next_weights is None:
        return residual[None][:0]
    return torch.stack([rms_norm_torch(residual, weight, norm.eps) for weight in norm.next_weights])


@triton.jit
def _load_row(line: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    return tl.load(line + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def _normed(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 0) / WIDTH + eps)


@triton.jit
def _add_post_norm(
    residual: tl.tensor,
    update: tl.tensor,
    second: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    scalar: tl.tensor,
    next_weights: tl.tensor,
    branch_weights: tl.tensor,
    NEXT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    start, columns = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, triton.next_power_of_2(WIDTH))
    # The weights are not in L2, so they are loaded before the wait.
    post_weight, loaded = _load_row(weight, WIDTH), ()
    for index in tl.static_range(NEXT):
        loaded += (_load_row(next_weights + index * WIDTH, WIDTH),)  # type: ignore[assignment]
    if second is not None:
        first_weight, second_weight = _load_row(branch_weights, WIDTH), _load_row(branch_weights + WIDTH, WIDTH)
    if scalar is not None:
        factor = tl.load(scalar).to(tl.float32)
    pdl.wait_and_launch_next()
    x, before = _load_row(update + start, WIDTH), _load_row(residual + start, WIDTH)
    if second is not None:
        other = _load_row(second + start, WIDTH)
        x = _normed(x, eps, WIDTH) * first_weight + _normed(other, eps, WIDTH) * second_weight
    x = _normed(x, eps, WIDTH) * post_weight + before
    if scalar is not None:
        x *= factor
    stored = x.to(residual.dtype.element_ty)
    tl.store(residual + start + columns, stored, mask=columns < WIDTH)
    if NEXT > 0:
        normed = _normed(stored.to(tl.float32), eps, WIDTH)
        for index in tl.static_range(NEXT):
            line = out + index * tl.num_programs(0).to(tl.int64) * WIDTH + start
            tl.store(line + columns, (normed * loaded[index]).to(stored.dtype), mask=columns < WIDTH)


def add_post_norm_triton(residual: Tensor, update: Tensor, norm: PostNorm, second: Tensor | None = None) -> Tensor:
    (rows, width), count = residual.shape, 0 if norm.next_weights is None else len(norm.next_weights)
    out, warps = residual.new_empty(count, rows, width), max(1, min(16, triton.next_power_of_2(width) // 512))
    _add_post_norm[(rows,)](
        residual,
        update,
        second,
        out if count else None,
        *norm,
        count,
        width,
        num_warps=warps,
        launch_pdl=pdl.has_pdl(out.device),
    )
    return out


add_post_norm = by_device(add_post_norm_triton, add_post_norm_torch)

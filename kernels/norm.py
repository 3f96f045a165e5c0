"""RMSNorm: fused with the residual add or with a gate, and over all of a row's queries or keys."""

from functools import reduce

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


def _warps_for(block: int) -> int:
    return max(1, min(16, block // 512))


def add_rms_norm_triton(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    rows, width = residual.shape
    out = torch.empty_like(residual)
    block = triton.next_power_of_2(width)
    warps = _warps_for(block)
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


def _queries_and_keys(qkv: Tensor, kv_width: int) -> tuple[Tensor, Tensor]:
    return qkv[:, : -2 * kv_width], qkv[:, -2 * kv_width : -kv_width]


def qk_mean_squares_torch(qkv: Tensor, kv_width: int) -> Tensor:
    """float32 [rows, 2]: of the queries, and of the keys. `qkv` ends with `kv_width` keys and as many values."""
    parts = _queries_and_keys(qkv.float(), kv_width)
    return torch.stack([part.square().sum(1) / max(1, part.shape[1]) for part in parts], 1)


def full_qk_norm_torch(qkv: Tensor, query_weight: Tensor, key_weight: Tensor, eps: float, means: Tensor | None) -> None:
    """Normalises a row's queries as one, and its keys as one, in place. `qkv` may lack the queries.

    Under TP, `means` is [ranks, rows, 2], with each rank's `qk_mean_squares`.
    """
    by_rank = [qk_mean_squares_torch(qkv, len(key_weight))] if means is None else means.unbind()
    scales = (reduce(torch.add, by_rank) / len(by_rank) + eps).sqrt_().reciprocal_()
    parts = zip(_queries_and_keys(qkv, len(key_weight)), scales.split(1, 1), (query_weight, key_weight), strict=True)
    for part, scale, weight in parts:
        if part.shape[1]:
            part.copy_(part * scale * weight)


@triton.jit
def _locate_queries_or_keys(
    qkv: tl.tensor, QUERY_WIDTH: tl.constexpr, KV_WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses and the width of this program's part of its row."""
    row, is_key = tl.program_id(0).to(tl.int64), tl.program_id(1)
    start = qkv + row * (QUERY_WIDTH + 2 * KV_WIDTH) + is_key * QUERY_WIDTH
    return start + tl.arange(0, BLOCK), tl.where(is_key == 1, KV_WIDTH, QUERY_WIDTH)


@triton.jit
def _qk_mean_squares(
    qkv: tl.tensor, out: tl.tensor, QUERY_WIDTH: tl.constexpr, KV_WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    places, width = _locate_queries_or_keys(qkv, QUERY_WIDTH, KV_WIDTH, BLOCK)
    pdl.wait_and_launch_next()
    x = tl.load(places, mask=tl.arange(0, BLOCK) < width, other=0.0).to(tl.float32)
    tl.store(out + 2 * tl.program_id(0) + tl.program_id(1), tl.sum(x * x, 0) / tl.maximum(width, 1))


@triton.jit
def _full_qk_norm(
    qkv: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    eps: tl.tensor,
    means: tl.tensor,
    RANKS: tl.constexpr,
    QUERY_WIDTH: tl.constexpr,
    KV_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    places, width = _locate_queries_or_keys(qkv, QUERY_WIDTH, KV_WIDTH, BLOCK)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    weights = tl.where(tl.program_id(1) == 1, key_weight + columns, query_weight + columns)
    scale = tl.load(weights, mask=inside, other=0.0).to(tl.float32)
    pdl.wait_and_launch_next()
    x = tl.load(places, mask=inside, other=0.0).to(tl.float32)
    if means is None:
        mean = tl.sum(x * x, 0) / tl.maximum(width, 1)
    else:
        first = means + 2 * tl.program_id(0) + tl.program_id(1)
        mean = tl.load(first)
        for rank in tl.static_range(1, RANKS):
            mean += tl.load(first + rank * 2 * tl.num_programs(0))
        mean /= RANKS
    tl.store(places, (x * tl.rsqrt(mean + eps) * scale).to(qkv.dtype.element_ty), mask=inside)


def _qk_launch(qkv: Tensor, kv_width: int) -> dict[str, int]:
    query_width = qkv.shape[1] - 2 * kv_width
    block = triton.next_power_of_2(max(query_width, kv_width))
    sizes = {"QUERY_WIDTH": query_width, "KV_WIDTH": kv_width, "BLOCK": block}
    return sizes | {"num_warps": _warps_for(block), "launch_pdl": pdl.has_pdl(qkv.device)}


def qk_mean_squares_triton(qkv: Tensor, kv_width: int) -> Tensor:
    out = qkv.new_empty(len(qkv), 2, dtype=torch.float32)
    _qk_mean_squares[(len(qkv), 2)](qkv, out, **_qk_launch(qkv, kv_width))
    return out


def full_qk_norm_triton(
    qkv: Tensor, query_weight: Tensor, key_weight: Tensor, eps: float, means: Tensor | None
) -> None:
    ranks = 1 if means is None else len(means)
    _full_qk_norm[(len(qkv), 2)](qkv, query_weight, key_weight, eps, means, ranks, **_qk_launch(qkv, len(key_weight)))


add_rms_norm = by_device(add_rms_norm_triton, add_rms_norm_torch)
gated_norm = by_device(gated_norm_triton, gated_norm_torch)
qk_mean_squares = by_device(qk_mean_squares_triton, qk_mean_squares_torch)
full_qk_norm = by_device(full_qk_norm_triton, full_qk_norm_torch)

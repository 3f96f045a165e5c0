"""The indexer of DeepSeek sparse attention (DSA): small heads that score every cached position for each row."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..dispatch import by_device
from ..linear.fp8_matrix import FP8
from .kv_slots import from_cache, read_slots, to_cache, write_slots
from .metadata import AttentionMetadata

_NORM_EPS = tl.constexpr(1e-6)
_PROGRAMS_TO_FILL_GPU = 1024


class KeyNorm(NamedTuple):
    weight: Tensor
    bias: Tensor


def _scale_of(cache: Tensor) -> float | None:
    """The keys are normalised, so FP8 needs no other scale."""
    return 1.0 if cache.dtype == FP8 else None


def cache_index_torch(
    queries: Tensor, keys: Tensor, norm: KeyNorm, cos_sin: Tensor, cache: Tensor, batch: AttentionMetadata
) -> Tensor:
    """Caches `keys` [rows, width], and returns `queries` [rows, heads, width].

    RoPE applies to the first dims of each.
    """
    normed = torch.layer_norm(keys.float(), keys.shape[1:], norm.weight.float(), norm.bias.float(), _NORM_EPS.value)
    cos, sin = cos_sin.index_select(0, batch.positions).unsqueeze(1).chunk(2, dim=-1)
    low, high, rest = torch.cat([queries.float(), normed[:, None]], 1).tensor_split([cos.shape[2], cos_sin.shape[1]], 2)
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1).to(keys.dtype)
    rows, slot_mapping = batch.host_writes
    write_slots(cache, slot_mapping, rotated[rows, -1:], _scale_of(cache))
    return rotated[:, :-1]


@triton.jit
def _cache_index(
    queries: tl.tensor,
    keys: tl.tensor,
    norm: KeyNorm,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    cache: tl.tensor,
    inverse_scale: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, triton.next_power_of_2(WIDTH))
    inside, rotates = dims < WIDTH, dims < 2 * HALF
    partners = tl.where(rotates, (dims + HALF) % (2 * HALF), dims)
    angles = cos_sin + tl.load(positions + row).to(tl.int64) * 2 * HALF + dims % HALF
    cos = tl.load(angles, mask=rotates, other=1.0)
    sin = tl.load(angles + HALF, mask=rotates, other=0.0) * tl.where(dims < HALF, -1.0, 1.0)
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    starts, is_real = (row * HEADS + heads) * WIDTH, (heads < HEADS) & inside[None, :]
    rotated = tl.load(queries + starts + dims[None, :], mask=is_real).to(tl.float32) * cos[None, :]
    rotated += tl.load(queries + starts + partners[None, :], mask=is_real).to(tl.float32) * sin[None, :]
    tl.store(out + starts + dims[None, :], rotated.to(out.dtype.element_ty), mask=is_real)
    slot = tl.load(slot_mapping + row).to(tl.int64)
    if slot >= 0:
        key = tl.load(keys + row * WIDTH + dims, mask=inside, other=0.0).to(tl.float32)
        centred = tl.where(inside, key - tl.sum(key, 0) / WIDTH, 0.0)
        normed = centred * tl.rsqrt(tl.sum(centred * centred, 0) / WIDTH + _NORM_EPS)
        normed = normed * tl.load(norm.weight + dims, mask=inside) + tl.load(norm.bias + dims, mask=inside)
        stored = normed * cos + tl.gather(normed, partners, 0) * sin
        tl.store(cache + slot * WIDTH + dims, to_cache(stored.to(out.dtype.element_ty), inverse_scale), mask=inside)


def cache_index_triton(
    queries: Tensor, keys: Tensor, norm: KeyNorm, cos_sin: Tensor, cache: Tensor, batch: AttentionMetadata
) -> Tensor:
    (rows, heads, width), out = queries.shape, torch.empty_like(queries)
    half = cos_sin.shape[1] // 2
    _cache_index[(rows,)](
        queries,
        keys,
        norm,
        cos_sin,
        batch.positions,
        batch.slot_mapping,
        cache,
        _scale_of(cache),
        out,
        heads,
        width,
        half,
    )
    return out


def score_positions_torch(
    queries: Tensor, weights: Tensor, cache: Tensor, batch: AttentionMetadata, rows: slice, top_k: int
) -> Tensor:
    """Float32 [rows, positions]: the sum over heads of ReLU(q . k), weighted by `weights` [rows, heads].

    Only a row's visible positions are written, and only if there are more than `top_k`.
    """
    first, size = batch.first_position, batch.block_size
    scores = queries.new_empty(len(queries[rows]), batch.block_table.shape[1] * size, dtype=torch.float32)
    fields = (queries[rows], weights[rows], batch.request_indices[rows].tolist(), batch.positions[rows].tolist())
    for line, query, weight, request_index, position in zip(scores, *fields, strict=True):
        if position - first >= top_k:
            kv_positions = torch.arange(first, position + 1, device=cache.device)
            keys = read_slots(cache, batch.slots_of(request_index, kv_positions), _scale_of(cache), query.dtype)[
                :, 0
            ].float()
            line[kv_positions] = ((keys @ query.to(torch.float32, copy=True).T).relu_() * weight).sum(1)
    return scores


@triton.jit(do_not_specialize=["first_row"])
def _score_positions(
    queries: tl.tensor,
    weights: tl.tensor,
    cache: tl.tensor,
    request_indices: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    scores: tl.tensor,
    first_row: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    FIRST: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> None:
    row = first_row.to(tl.int64) + tl.program_id(0)
    position = tl.load(positions + row)
    if position - FIRST < TOP_K:
        return
    heads, dims = tl.arange(0, BLOCK_HEADS), tl.arange(0, BLOCK_WIDTH)[None, :]
    is_real = (heads < HEADS)[:, None] & (dims < WIDTH)
    query = tl.load(queries + (row * HEADS + heads)[:, None] * WIDTH + dims, mask=is_real, other=0.0)
    weight = tl.load(weights + row * HEADS + heads, mask=heads < HEADS, other=0.0).to(tl.float32)
    table = block_table + tl.load(request_indices + row).to(tl.int64) * TABLE_WIDTH
    line = scores + tl.program_id(0).to(tl.int64) * TABLE_WIDTH * BLOCK_SIZE
    for start in range(tl.program_id(1) * SEGMENT, position + 1, tl.num_programs(1) * SEGMENT):
        kv_positions = start + tl.arange(0, SEGMENT)
        written = (kv_positions >= FIRST) & (kv_positions <= position)
        slot_mapping = (
            tl.load(table + kv_positions // BLOCK_SIZE, mask=written, other=0).to(tl.int64) * BLOCK_SIZE
            + kv_positions % BLOCK_SIZE
        )
        keys = tl.load(cache + slot_mapping[:, None] * WIDTH + dims, mask=written[:, None] & (dims < WIDTH), other=0.0)
        products = tl.maximum(tl.dot(from_cache(keys, query), tl.trans(query), input_precision="ieee"), 0.0)
        tl.store(line + kv_positions, tl.sum(products * weight[None, :], 1), mask=written)


def score_positions_triton(
    queries: Tensor, weights: Tensor, cache: Tensor, batch: AttentionMetadata, rows: slice, top_k: int
) -> Tensor:
    (count, heads, width), table_width = queries[rows].shape, batch.block_table.shape[1]
    scores = queries.new_empty(count, table_width * batch.block_size, dtype=torch.float32)
    # float32 has no tensor cores here, and must fit in registers.
    segment, warps = (128, 4) if queries.element_size() == 2 else (16, 8)
    splits = min(triton.cdiv(scores.shape[1], segment), triton.cdiv(_PROGRAMS_TO_FILL_GPU, count))
    _score_positions[(count, splits)](
        queries,
        weights,
        cache,
        batch.request_indices,
        batch.positions,
        batch.block_table,
        scores,
        rows.start,
        HEADS=heads,
        WIDTH=width,
        TOP_K=top_k,
        FIRST=batch.first_position,
        TABLE_WIDTH=table_width,
        BLOCK_SIZE=batch.block_size,
        BLOCK_HEADS=max(16, triton.next_power_of_2(heads)),
        BLOCK_WIDTH=max(16, triton.next_power_of_2(width)),
        SEGMENT=segment,
        num_warps=warps,
    )
    return scores


cache_index = by_device(cache_index_triton, cache_index_torch)
score_positions = by_device(score_positions_triton, score_positions_torch)

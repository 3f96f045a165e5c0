"""Paged attention for GQA and MLA: one kernel for prefill, decode and verification.

The context is cut into segments at fixed absolute positions. For split-KV, span i of those belongs to split i mod
num_splits. So the order of a row's sums depends only on its position and the tiling, and a batch-invariant tiling fixes
it.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import pdl
from ..dispatch import by_device, is_hopper
from .metadata import AttentionMetadata, LayerCache, Tiling

_MAX_SPLITS = 48
# The merge holds every split of a head in registers, and an MLA latent is as wide as four heads.
_MAX_MLA_SPLITS = 32
_PROGRAMS_TO_FILL_GPU = 512
_MIN_DOT_SIZE = 16
# A finite floor keeps a wholly masked segment from making NaN.
_FLOOR = tl.constexpr(-1e30)
# Fixed, since another split would round differently and change the tokens of stored seeds.
_INVARIANT_SPLITS, _INVARIANT_SPAN = 16, 4


def choose_tiling(num_rows: int, query_len: int | None, group: int, kv_heads: int, dtype: torch.dtype) -> Tiling:
    """`query_len` is a decoding request's usual number of rows, or None for prefill. `group` is the GQA group size."""
    widest = 32 if dtype == torch.float32 else 128
    if query_len is None:
        return Tiling(max(1, widest // group), 1)
    offs_m = max(_MIN_DOT_SIZE, min(widest // 2, triton.next_power_of_2(query_len * group)))
    programs = triton.cdiv(num_rows, query_len) * kv_heads
    return Tiling(max(1, offs_m // group), max(1, min(_MAX_SPLITS, _PROGRAMS_TO_FILL_GPU // programs)))


def made_invariant(tiling: Tiling, tile_rows: int) -> Tiling:
    """The tile shape also decides the order of the sums, so `tile_rows` must be the same for every pass."""
    return Tiling(tile_rows, _INVARIANT_SPLITS if tiling.num_splits > 2 else 1, True)


def invariant_tile_rows(group: int, dtype: torch.dtype) -> int:
    return max(1, (_MIN_DOT_SIZE if dtype == torch.float32 else 64) // group)


def _mla_block_m(dtype: torch.dtype) -> int:
    """An MLA accumulator is as wide as the latent, so few query heads fit in registers."""
    return _MIN_DOT_SIZE if dtype == torch.float32 else 32


def _mla_group(heads: int, dtype: torch.dtype) -> int:
    return math.gcd(heads, _mla_block_m(dtype))


def choose_mla_tiling(num_rows: int, heads: int, dtype: torch.dtype) -> Tiling:
    group = _mla_group(heads, dtype)
    num_splits = choose_tiling(num_rows, 1, group, heads // group, dtype).num_splits
    return Tiling(_mla_block_m(dtype) // group, min(_MAX_MLA_SPLITS, num_splits))


def paged_attention_torch(
    queries: Tensor,
    cache: LayerCache,
    batch: AttentionMetadata,
    window: int | None,
    scale: float | None = None,
    latent_queries: Tensor | None = None,
) -> Tensor:
    """Causal attention of `queries` [rows, heads, head_dim], over the last `window` positions or all of them.

    For MLA, the score adds the dot product of `latent_queries` with the cached latents.
    """
    if latent_queries is not None:
        scale, queries = scale or queries.shape[2] ** -0.5, torch.cat([queries, latent_queries], dim=2)
    out = queries.new_zeros(*queries.shape[:2], cache.values.shape[2])
    kv_heads, head_dim = cache.keys.shape[1], queries.shape[2]
    group = queries.shape[1] // kv_heads
    for rows, slot_mapping, mask in batch.host_tiles(window, group):
        # A GQA group's heads become extra rows, so that each key is read once.
        grouped = queries[rows].unflatten(1, (kv_heads, group)).transpose(0, 1).reshape(1, kv_heads, -1, head_dim)
        keys, values = (part.index_select(0, slot_mapping).transpose(0, 1)[None] for part in (cache.keys, cache.values))
        if latent_queries is not None:
            keys = torch.cat([keys, values], dim=3)
        attended = torch.nn.functional.scaled_dot_product_attention(grouped, keys, values, attn_mask=mask, scale=scale)
        out[rows] = attended[0].unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)
    return out


@triton.jit
def _segments_in_split(
    num_segments: tl.tensor, split: tl.tensor, num_splits: tl.tensor, SPAN: tl.constexpr
) -> tl.tensor:
    """How many of the first `num_segments` segments belong to `split`."""
    rest = num_segments % (num_splits * SPAN) - split * SPAN
    return num_segments // (num_splits * SPAN) * SPAN + tl.minimum(tl.maximum(rest, 0), SPAN)


@triton.jit
def _merge_split(row_max: tl.tensor, exp_sum: tl.tensor, acc: tl.tensor, lse: tl.tensor, result: tl.tensor) -> tl.tuple:
    """Merges one split's result by its log-sum-exp. An empty split changes no bit."""
    new_max = tl.maximum(row_max, lse)
    decay, weight = tl.exp2(row_max - new_max), tl.exp2(lse - new_max)
    return new_max, tl.fma(exp_sum, decay, weight), tl.fma(acc, tl.broadcast_to(decay, acc.shape), result * weight)


@triton.jit
def _attention_kernel(
    queries: tl.tensor,
    latent_queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    lse_parts: tl.tensor,
    request_indices: tl.tensor,
    positions: tl.tensor,
    tile_starts: tl.tensor,
    tile_lengths: tl.tensor,
    block_table: tl.tensor,
    SCALE_LOG2: tl.constexpr,
    WINDOW: tl.constexpr,
    FIRST: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    SEGMENT: tl.constexpr,
    SPAN: tl.constexpr,
    SERIAL_SPLITS: tl.constexpr,
) -> None:
    pdl.launch_next_and_wait()
    # A prefill's later tiles have more to read, so they start first.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    length = tl.load(tile_lengths + tile)
    if length == 0:
        return
    start = tl.load(tile_starts + tile)
    kv_head = tl.program_id(1)
    num_splits = tl.num_programs(2) * SERIAL_SPLITS

    # The M axis is (row, head in the GQA group).
    offs_m = tl.arange(0, BLOCK_M)
    dims = tl.arange(0, BLOCK_DIM)
    is_real_m = offs_m // GROUP < length
    real_dim = dims[None, :] < HEAD_DIM
    row = start + tl.minimum(offs_m // GROUP, length - 1)
    head = (row.to(tl.int64) * KV_HEADS + kv_head) * GROUP + offs_m % GROUP
    q = tl.load(queries + head[:, None] * HEAD_DIM + dims[None, :], mask=real_dim, other=0.0)
    value_dims = tl.arange(0, BLOCK_VALUE)[None, :]
    real_value = value_dims < VALUE_DIM
    if latent_queries is not None:
        latent_q = tl.load(latent_queries + head[:, None] * VALUE_DIM + value_dims, mask=real_value, other=0.0)
    position = tl.load(positions + row)
    last = tl.load(positions + start + length - 1)
    table = block_table + tl.load(request_indices + start).to(tl.int64) * TABLE_WIDTH
    num_segments = last // SEGMENT + 1
    oldest = 0
    if WINDOW is not None:
        oldest = tl.maximum(tl.load(positions + start) - WINDOW + 1, 0) // SEGMENT

    merged_max = tl.full([BLOCK_M, 1], _FLOOR, tl.float32)
    merged_sum = tl.zeros([BLOCK_M, 1], tl.float32)
    merged = tl.zeros([BLOCK_M, BLOCK_VALUE], tl.float32)
    part = head[:, None] * num_splits + tl.program_id(2)
    for serial_split in range(tl.minimum(SERIAL_SPLITS, tl.cdiv(num_segments, SPAN)) if SERIAL_SPLITS > 1 else 1):
        split = tl.program_id(2) + serial_split
        row_max = tl.full([BLOCK_M], _FLOOR, tl.float32)
        exp_sum = tl.zeros([BLOCK_M], tl.float32)
        acc = tl.zeros([BLOCK_M, BLOCK_VALUE], tl.float32)
        for own in range(
            _segments_in_split(oldest, split, num_splits, SPAN),
            _segments_in_split(num_segments, split, num_splits, SPAN),
        ):
            kv_positions = ((own // SPAN * num_splits + split) * SPAN + own % SPAN) * SEGMENT + tl.arange(0, SEGMENT)
            # Slots past the last row may hold anything, even NaN, so they are never loaded.
            written = kv_positions <= last
            if FIRST > 0:
                written &= kv_positions >= FIRST
            block = tl.load(table + kv_positions // BLOCK_SIZE, mask=written, other=0).to(tl.int64)
            entry = block * BLOCK_SIZE + kv_positions % BLOCK_SIZE
            # An MLA cache has one head. There KV_HEADS only divides the query heads among programs.
            if latent_queries is None:
                entry = entry * KV_HEADS + kv_head
            k = tl.load(keys + entry[:, None] * HEAD_DIM + dims[None, :], written[:, None] & real_dim, 0.0)
            v = tl.load(values + entry[:, None] * VALUE_DIM + value_dims, written[:, None] & real_value, 0.0)
            visible = kv_positions[None, :] <= position[:, None]
            if FIRST > 0:
                visible &= written[None, :]
            if WINDOW is not None:
                visible &= kv_positions[None, :] > position[:, None] - WINDOW
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if latent_queries is not None:
                scores = tl.dot(latent_q, tl.trans(v), scores, input_precision="ieee")
            scores = tl.where(visible, scores * SCALE_LOG2, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            decay = tl.exp2(row_max - new_max)
            weights = tl.exp2(scores - new_max[:, None])
            exp_sum = tl.fma(exp_sum, decay, tl.sum(weights, 1))
            acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")
            row_max = new_max

        used = exp_sum[:, None] != 0
        divisor = tl.where(used, exp_sum[:, None], 1.0)
        result = acc / divisor
        lse = tl.where(used, row_max[:, None] + tl.log2(divisor), float("-inf"))
        if SERIAL_SPLITS > 1:
            merged_max, merged_sum, merged = _merge_split(merged_max, merged_sum, merged, lse, result)
        else:
            is_stored = is_real_m[:, None] & used & real_value
            tl.store(out + part * VALUE_DIM + value_dims, result.to(out.dtype.element_ty), mask=is_stored)
            if lse_parts is not None:
                tl.store(lse_parts + part, lse, mask=is_real_m[:, None])
    if SERIAL_SPLITS > 1:
        rounded = (merged / merged_sum).to(out.dtype.element_ty)
        tl.store(out + head[:, None] * VALUE_DIM + value_dims, rounded, mask=is_real_m[:, None] & real_value)


@triton.jit(do_not_specialize=["num_splits"])
def _merge_splits(
    parts: tl.tensor,
    lse_parts: tl.tensor,
    out: tl.tensor,
    num_splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    pdl.launch_next_and_wait()
    head = tl.program_id(0).to(tl.int64)
    splits = tl.arange(0, BLOCK_SPLITS)
    dims = tl.arange(0, BLOCK_DIM)
    part = head * num_splits + splits
    lse = tl.load(lse_parts + part, mask=splits < num_splits, other=float("-inf"))
    used = (lse != float("-inf"))[:, None] & (dims[None, :] < HEAD_DIM)
    results = tl.load(parts + part[:, None] * HEAD_DIM + dims[None, :], mask=used, other=0.0)
    weights = tl.exp2(lse - tl.max(lse, 0))
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + head * HEAD_DIM + dims, merged.to(out.dtype.element_ty), mask=dims < HEAD_DIM)


@triton.jit
def _merge_in_order(
    parts: tl.tensor,
    lse_parts: tl.tensor,
    out: tl.tensor,
    SPLITS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Rounds exactly as `_attention_kernel` does when one program loops over the splits."""
    head = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, BLOCK_DIM)
    row_max, exp_sum = tl.full([1], _FLOOR, tl.float32), tl.zeros([1], tl.float32)
    acc = tl.zeros([BLOCK_DIM], tl.float32)
    for split in tl.static_range(SPLITS):
        lse = tl.load(lse_parts + head * SPLITS + split + tl.arange(0, 1))
        # Loaded regardless, so that no load waits for another.
        result = tl.load(parts + (head * SPLITS + split) * HEAD_DIM + dims, mask=dims < HEAD_DIM)
        row_max, exp_sum, acc = _merge_split(row_max, exp_sum, acc, lse, tl.where(lse != float("-inf"), result, 0.0))
    tl.store(out + head * HEAD_DIM + dims, (acc / exp_sum).to(out.dtype.element_ty), mask=dims < HEAD_DIM)


class _Launch(NamedTuple):
    group: int  # query heads in one program
    segment: int
    warps: int
    stages: int


def _launch_for_gqa(queries: Tensor, cache: LayerCache, tiling: Tiling) -> _Launch:
    _, kv_heads, value_dim = cache.values.shape
    group, value_bytes = queries.shape[1] // kv_heads, value_dim * queries.element_size()
    # Wide heads and float32 need shorter segments to fit in shared memory.
    segment = 64 if value_dim <= 128 and queries.element_size() == 2 else 32 if value_bytes <= 512 else 16
    warps = 8 if tiling.tile_rows * group > 64 or value_bytes > 512 else 4
    return _Launch(group, segment, warps, stages=3)


def _launch_for_mla(queries: Tensor, cache: LayerCache, tiling: Tiling) -> _Launch:
    """Tuned on Hopper."""
    (_, heads, head_dim), rank = queries.shape, cache.values.shape[2]
    group = _mla_group(heads, queries.dtype)
    # Here the accumulators take at least twice the registers.
    if queries.element_size() == 4 or tiling.is_invariant or rank > 512:
        return _Launch(group, segment=64 // queries.element_size(), warps=8, stages=2)
    # Hopper's wgmma needs M = 64. That takes all of its shared memory, so it pays only in a large pass.
    if tiling.num_splits == 1 and heads % 64 == 0 and head_dim <= 64 and is_hopper(queries.device):
        return _Launch(group=64, segment=64, warps=8, stages=2)
    return _Launch(group, segment=32, warps=4, stages=2)


def paged_attention_triton(
    queries: Tensor,
    cache: LayerCache,
    batch: AttentionMetadata,
    window: int | None,
    scale: float | None = None,
    latent_queries: Tensor | None = None,
) -> Tensor:
    rows, heads, head_dim = queries.shape
    value_dim, is_latent = cache.values.shape[2], latent_queries is not None
    launch = (_launch_for_mla if is_latent else _launch_for_gqa)(queries, cache, batch.tiling)
    (tile_rows, num_splits, is_invariant), kv_heads = batch.tiling, heads // launch.group
    block_m = max(_MIN_DOT_SIZE, triton.next_power_of_2(tile_rows * launch.group))
    block_dim = max(_MIN_DOT_SIZE, triton.next_power_of_2(head_dim))
    block_value = max(_MIN_DOT_SIZE, triton.next_power_of_2(value_dim))
    out = parts = queries.new_empty(rows, heads, value_dim)
    lse_parts = None
    if num_splits > 1:
        parts = queries.new_empty((rows, heads, num_splits, value_dim), dtype=torch.float32)
        lse_parts = queries.new_empty((rows, heads, num_splits), dtype=torch.float32)
    _attention_kernel[(len(batch.tile_starts), kv_heads, num_splits)](
        queries,
        latent_queries,
        cache.keys,
        cache.values,
        parts,
        lse_parts,
        batch.request_indices,
        batch.positions,
        batch.tile_starts,
        batch.tile_lengths,
        batch.block_table,
        SCALE_LOG2=math.log2(math.e) * (scale or head_dim**-0.5),
        WINDOW=window,
        FIRST=batch.first_position,
        TABLE_WIDTH=batch.block_table.shape[1],
        BLOCK_SIZE=batch.block_size,
        GROUP=launch.group,
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        VALUE_DIM=value_dim,
        BLOCK_M=block_m,
        BLOCK_DIM=block_dim,
        BLOCK_VALUE=block_value,
        SEGMENT=launch.segment,
        SPAN=_INVARIANT_SPAN if is_invariant else 1,
        SERIAL_SPLITS=_INVARIANT_SPLITS if is_invariant and num_splits == 1 else 1,
        num_warps=launch.warps,
        num_stages=launch.stages,
        launch_pdl=pdl.has_pdl(out.device),
    )
    if num_splits > 1 and is_invariant:
        _merge_in_order[(rows * heads,)](parts, lse_parts, out, num_splits, value_dim, block_value, num_warps=1)
    elif num_splits > 1:
        _merge_splits[(rows * heads,)](
            parts,
            lse_parts,
            out,
            num_splits,
            HEAD_DIM=value_dim,
            BLOCK_SPLITS=triton.next_power_of_2(_MAX_MLA_SPLITS if is_latent else _MAX_SPLITS),
            BLOCK_DIM=block_value,
            launch_pdl=pdl.has_pdl(out.device),
        )
    return out


paged_attention = by_device(paged_attention_triton, paged_attention_torch)

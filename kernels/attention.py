"""Paged attention: one kernel for prefill, decode and the verification of several tokens.

The cache is cut into segments at fixed absolute positions, and span i of them belongs to split i mod num_splits.
So the order of a row's sums follows from its position and the tiling. An invariant tiling gives it one order.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dispatch import by_device, is_hopper
from .paged import LayerCache, PagedBatch, Tiling

_MAX_SPLITS = 48
# Merging holds every split of a head in registers, and a latent is four heads wide.
_MAX_LATENT_SPLITS = 32
_PROGRAMS_TO_FILL_GPU = 512
_MIN_DOT_SIZE = 16
# A finite floor keeps a wholly masked segment from making NaN.
_FLOOR = tl.constexpr(-1e30)
# Users store seeds, and another cut would round differently.
_INVARIANT_SPLITS, _INVARIANT_SPAN = 16, 4


def choose_tiling(num_rows: int, run_rows: int | None, group: int, kv_heads: int, dtype: torch.dtype) -> Tiling:
    """For decoding, `run_rows` is the usual number of rows a request has; None asks for prefill's wide tiles."""
    widest = 32 if dtype == torch.float32 else 128
    if run_rows is None:
        return Tiling(max(1, widest // group), 1)
    lines = max(_MIN_DOT_SIZE, min(widest // 2, triton.next_power_of_2(run_rows * group)))
    programs = triton.cdiv(num_rows, run_rows) * kv_heads
    return Tiling(max(1, lines // group), max(1, min(_MAX_SPLITS, _PROGRAMS_TO_FILL_GPU // programs)))


def made_invariant(tiling: Tiling, tile_rows: int) -> Tiling:
    """The shape of a tile decides the order of its sums too, so `tile_rows` must be the same for every pass."""
    return Tiling(tile_rows, _INVARIANT_SPLITS if tiling.num_splits > 2 else 1, True)


def invariant_tile_rows(group: int, dtype: torch.dtype) -> int:
    return max(1, (_MIN_DOT_SIZE if dtype == torch.float32 else 64) // group)


def _latent_lines(dtype: torch.dtype) -> int:
    """A line's sums are as wide as the latent, so few lines fit in registers."""
    return _MIN_DOT_SIZE if dtype == torch.float32 else 32


def _latent_group(heads: int, dtype: torch.dtype) -> int:
    return math.gcd(heads, _latent_lines(dtype))


def choose_latent_tiling(num_rows: int, heads: int, dtype: torch.dtype) -> Tiling:
    group = _latent_group(heads, dtype)
    num_splits = choose_tiling(num_rows, 1, group, heads // group, dtype).num_splits
    return Tiling(_latent_lines(dtype) // group, min(_MAX_LATENT_SPLITS, num_splits))


def paged_attention_torch(
    queries: Tensor,
    cache: LayerCache,
    batch: PagedBatch,
    window: int | None,
    scale: float | None = None,
    latent_queries: Tensor | None = None,
) -> Tensor:
    """Causal attention of `queries` [rows, heads, head_dim], over the last `window` positions or all of them.

    With `latent_queries`, a score also has their product with the values.
    """
    if latent_queries is not None:
        scale, queries = scale or queries.shape[2] ** -0.5, torch.cat([queries, latent_queries], dim=2)
    out = queries.new_zeros(*queries.shape[:2], cache.values.shape[2])
    kv_heads, head_dim = cache.keys.shape[1], queries.shape[2]
    group = queries.shape[1] // kv_heads
    for rows, cells, mask in batch.host_tiles(window, group):
        # A group's heads become extra rows, so that each key is read once.
        grouped = queries[rows].unflatten(1, (kv_heads, group)).transpose(0, 1).reshape(1, kv_heads, -1, head_dim)
        keys, values = (part.index_select(0, cells).transpose(0, 1)[None] for part in (cache.keys, cache.values))
        if latent_queries is not None:
            keys = torch.cat([keys, values], dim=3)
        attended = torch.nn.functional.scaled_dot_product_attention(grouped, keys, values, attn_mask=mask, scale=scale)
        out[rows] = attended[0].unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)
    return out


@triton.jit
def _owned(num_segments: tl.tensor, split: tl.tensor, num_splits: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    """How many of the first segments belong to `split`."""
    rest = num_segments % (num_splits * SPAN) - split * SPAN
    return num_segments // (num_splits * SPAN) * SPAN + tl.minimum(tl.maximum(rest, 0), SPAN)


@triton.jit
def _fold(peak: tl.tensor, mass: tl.tensor, total: tl.tensor, log_mass: tl.tensor, result: tl.tensor) -> tl.tuple:
    """Adds one split's result. An empty split changes no bit."""
    new_peak = tl.maximum(peak, log_mass)
    decay, weight = tl.exp2(peak - new_peak), tl.exp2(log_mass - new_peak)
    return new_peak, tl.fma(mass, decay, weight), tl.fma(total, tl.broadcast_to(decay, total.shape), result * weight)


@triton.jit
def _attend(
    queries: tl.tensor,
    latent_queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    log_masses: tl.tensor,
    slots: tl.tensor,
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
    BLOCK_LINES: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    SEGMENT: tl.constexpr,
    SPAN: tl.constexpr,
    TURNS: tl.constexpr,
) -> None:
    # A prompt's later tiles have more to read, so they start first.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    length = tl.load(tile_lengths + tile)
    if length == 0:
        return
    start = tl.load(tile_starts + tile)
    kv_head = tl.program_id(1)
    num_splits = tl.num_programs(2) * TURNS

    # A line is one head of one row.
    lines = tl.arange(0, BLOCK_LINES)
    dims = tl.arange(0, BLOCK_DIM)
    real_line = lines // GROUP < length
    real_dim = dims[None, :] < HEAD_DIM
    row = start + tl.minimum(lines // GROUP, length - 1)
    head = (row.to(tl.int64) * KV_HEADS + kv_head) * GROUP + lines % GROUP
    q = tl.load(queries + head[:, None] * HEAD_DIM + dims[None, :], mask=real_dim, other=0.0)
    value_dims = tl.arange(0, BLOCK_VALUE)[None, :]
    real_value = value_dims < VALUE_DIM
    if latent_queries is not None:
        latent_q = tl.load(latent_queries + head[:, None] * VALUE_DIM + value_dims, mask=real_value, other=0.0)
    position = tl.load(positions + row)
    last = tl.load(positions + start + length - 1)
    table = block_table + tl.load(slots + start).to(tl.int64) * TABLE_WIDTH
    num_segments = last // SEGMENT + 1
    oldest = 0
    if WINDOW is not None:
        oldest = tl.maximum(tl.load(positions + start) - WINDOW + 1, 0) // SEGMENT

    merged_peak = tl.full([BLOCK_LINES, 1], _FLOOR, tl.float32)
    merged_mass = tl.zeros([BLOCK_LINES, 1], tl.float32)
    merged = tl.zeros([BLOCK_LINES, BLOCK_VALUE], tl.float32)
    part = head[:, None] * num_splits + tl.program_id(2)
    for turn in range(tl.minimum(TURNS, tl.cdiv(num_segments, SPAN)) if TURNS > 1 else 1):
        split = tl.program_id(2) + turn
        peak = tl.full([BLOCK_LINES], _FLOOR, tl.float32)
        mass = tl.zeros([BLOCK_LINES], tl.float32)
        total = tl.zeros([BLOCK_LINES, BLOCK_VALUE], tl.float32)
        for own in range(_owned(oldest, split, num_splits, SPAN), _owned(num_segments, split, num_splits, SPAN)):
            seen = ((own // SPAN * num_splits + split) * SPAN + own % SPAN) * SEGMENT + tl.arange(0, SEGMENT)
            # Cells past the last row hold anything, NaN included, and are never loaded.
            written = seen <= last
            if FIRST > 0:
                written &= seen >= FIRST
            block = tl.load(table + seen // BLOCK_SIZE, mask=written, other=0).to(tl.int64)
            entry = block * BLOCK_SIZE + seen % BLOCK_SIZE
            # A latent cache has one head, and KV_HEADS only shares the queries' heads out among programs.
            if latent_queries is None:
                entry = entry * KV_HEADS + kv_head
            k = tl.load(keys + entry[:, None] * HEAD_DIM + dims[None, :], written[:, None] & real_dim, 0.0)
            v = tl.load(values + entry[:, None] * VALUE_DIM + value_dims, written[:, None] & real_value, 0.0)
            visible = seen[None, :] <= position[:, None]
            if FIRST > 0:
                visible &= written[None, :]
            if WINDOW is not None:
                visible &= seen[None, :] > position[:, None] - WINDOW
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if latent_queries is not None:
                scores = tl.dot(latent_q, tl.trans(v), scores, input_precision="ieee")
            scores = tl.where(visible, scores * SCALE_LOG2, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            decay = tl.exp2(peak - new_peak)
            weights = tl.exp2(scores - new_peak[:, None])
            mass = tl.fma(mass, decay, tl.sum(weights, 1))
            total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
            peak = new_peak

        used = mass[:, None] != 0
        divisor = tl.where(used, mass[:, None], 1.0)
        result = total / divisor
        log_mass = tl.where(used, peak[:, None] + tl.log2(divisor), float("-inf"))
        if TURNS > 1:
            merged_peak, merged_mass, merged = _fold(merged_peak, merged_mass, merged, log_mass, result)
        else:
            is_stored = real_line[:, None] & used & real_value
            tl.store(out + part * VALUE_DIM + value_dims, result.to(out.dtype.element_ty), mask=is_stored)
            if log_masses is not None:
                tl.store(log_masses + part, log_mass, mask=real_line[:, None])
    if TURNS > 1:
        rounded = (merged / merged_mass).to(out.dtype.element_ty)
        tl.store(out + head[:, None] * VALUE_DIM + value_dims, rounded, mask=real_line[:, None] & real_value)


@triton.jit(do_not_specialize=["num_splits"])
def _merge_splits(
    parts: tl.tensor,
    log_masses: tl.tensor,
    out: tl.tensor,
    num_splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)
    splits = tl.arange(0, BLOCK_SPLITS)
    dims = tl.arange(0, BLOCK_DIM)
    part = head * num_splits + splits
    log_mass = tl.load(log_masses + part, mask=splits < num_splits, other=float("-inf"))
    used = (log_mass != float("-inf"))[:, None] & (dims[None, :] < HEAD_DIM)
    results = tl.load(parts + part[:, None] * HEAD_DIM + dims[None, :], mask=used, other=0.0)
    weights = tl.exp2(log_mass - tl.max(log_mass, 0))
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + head * HEAD_DIM + dims, merged.to(out.dtype.element_ty), mask=dims < HEAD_DIM)


@triton.jit
def _merge_in_order(
    parts: tl.tensor,
    log_masses: tl.tensor,
    out: tl.tensor,
    SPLITS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Rounds exactly as a program of `_attend` does that takes the splits in turn."""
    head = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, BLOCK_DIM)
    peak, mass = tl.full([1], _FLOOR, tl.float32), tl.zeros([1], tl.float32)
    total = tl.zeros([BLOCK_DIM], tl.float32)
    for split in tl.static_range(SPLITS):
        log_mass = tl.load(log_masses + head * SPLITS + split + tl.arange(0, 1))
        # Loaded regardless, so that no load waits for another.
        result = tl.load(parts + (head * SPLITS + split) * HEAD_DIM + dims, mask=dims < HEAD_DIM)
        peak, mass, total = _fold(peak, mass, total, log_mass, tl.where(log_mass != float("-inf"), result, 0.0))
    tl.store(out + head * HEAD_DIM + dims, (total / mass).to(out.dtype.element_ty), mask=dims < HEAD_DIM)


class _Launch(NamedTuple):
    group: int  # of the queries' heads, in one program
    segment: int
    warps: int
    stages: int


def _launch_for_heads(queries: Tensor, cache: LayerCache, tiling: Tiling) -> _Launch:
    _, kv_heads, value_dim = cache.values.shape
    group, value_bytes = queries.shape[1] // kv_heads, value_dim * queries.element_size()
    # Wide heads and float32 need shorter segments to fit in shared memory.
    segment = 64 if value_dim <= 128 and queries.element_size() == 2 else 32 if value_bytes <= 512 else 16
    return _Launch(group, segment, 8 if tiling.tile_rows * group > 64 or value_bytes > 512 else 4, 3)


def _launch_for_latent(queries: Tensor, cache: LayerCache, tiling: Tiling) -> _Launch:
    """Tuned on Hopper."""
    (_, heads, head_dim), rank = queries.shape, cache.values.shape[2]
    group = _latent_group(heads, queries.dtype)
    # Here a line's sums take twice the registers, or more.
    if queries.element_size() == 4 or tiling.is_invariant or rank > 512:
        return _Launch(group, 64 // queries.element_size(), 8, 2)
    # Hopper's fastest product needs 64 lines. They take all of its shared memory, so they pay only in a large pass.
    if tiling.num_splits == 1 and heads % 64 == 0 and head_dim <= 64 and is_hopper(queries.device):
        return _Launch(64, 64, 8, 2)
    return _Launch(group, 32, 4, 2)


def paged_attention_triton(
    queries: Tensor,
    cache: LayerCache,
    batch: PagedBatch,
    window: int | None,
    scale: float | None = None,
    latent_queries: Tensor | None = None,
) -> Tensor:
    rows, heads, head_dim = queries.shape
    value_dim, is_latent = cache.values.shape[2], latent_queries is not None
    launch = (_launch_for_latent if is_latent else _launch_for_heads)(queries, cache, batch.tiling)
    (tile_rows, num_splits, is_invariant), kv_heads = batch.tiling, heads // launch.group
    block_lines = max(_MIN_DOT_SIZE, triton.next_power_of_2(tile_rows * launch.group))
    block_dim = max(_MIN_DOT_SIZE, triton.next_power_of_2(head_dim))
    block_value = max(_MIN_DOT_SIZE, triton.next_power_of_2(value_dim))
    out = parts = queries.new_empty(rows, heads, value_dim)
    log_masses = None
    if num_splits > 1:
        parts = queries.new_empty((rows, heads, num_splits, value_dim), dtype=torch.float32)
        log_masses = queries.new_empty((rows, heads, num_splits), dtype=torch.float32)
    _attend[(len(batch.tile_starts), kv_heads, num_splits)](
        queries,
        latent_queries,
        cache.keys,
        cache.values,
        parts,
        log_masses,
        batch.slots,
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
        BLOCK_LINES=block_lines,
        BLOCK_DIM=block_dim,
        BLOCK_VALUE=block_value,
        SEGMENT=launch.segment,
        SPAN=_INVARIANT_SPAN if is_invariant else 1,
        TURNS=_INVARIANT_SPLITS if is_invariant and num_splits == 1 else 1,
        num_warps=launch.warps,
        num_stages=launch.stages,
    )
    if num_splits > 1 and is_invariant:
        _merge_in_order[(rows * heads,)](parts, log_masses, out, num_splits, value_dim, block_value, num_warps=1)
    elif num_splits > 1:
        _merge_splits[(rows * heads,)](
            parts,
            log_masses,
            out,
            num_splits,
            HEAD_DIM=value_dim,
            BLOCK_SPLITS=triton.next_power_of_2(_MAX_LATENT_SPLITS if is_latent else _MAX_SPLITS),
            BLOCK_DIM=block_value,
        )
    return out


paged_attention = by_device(paged_attention_triton, paged_attention_torch)

"""Paged attention for GQA and MLA: one kernel for prefill, decode and verification.

The context is cut into segments at fixed absolute positions. For split-KV, span i of those belongs to split i mod
num_splits. So the order of a row's sums depends only on its position, the tiling and the number of splits, and a
batch-invariant tiling fixes it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import pdl
from .kv_slots import dot_with_pairs, from_cache, load_in_pairs
from .metadata import AttentionMetadata, LayerCache
from .split_kv import FLOOR, LOG2_E, WorkList, load_split, merge_parts, merge_split
from .tiling import INVARIANT_SPLITS, MIN_DOT_SIZE, Tiling

_INVARIANT_SPAN = 4
# A pass's prefill is bound by compute and its decode by memory, so their launches overlap. The first lets the second
# start once the queries are ready, and the second waits only at its end.
ALONE, BEFORE_OTHER, BESIDE_OTHER = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _segments_in_split(
    num_segments: tl.tensor, split: tl.tensor, num_splits: tl.tensor, SPAN: tl.constexpr
) -> tl.tensor:
    """How many of the first `num_segments` segments belong to `split`."""
    rest = num_segments % (num_splits * SPAN) - split * SPAN
    return num_segments // (num_splits * SPAN) * SPAN + tl.minimum(tl.maximum(rest, 0), SPAN)


@triton.jit
def _attention_kernel(
    queries: tl.tensor,
    latent_queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    lse_parts: tl.tensor,
    splits: tl.tensor,
    counts: tl.tensor,
    positions: tl.tensor,
    window_ends: tl.tensor,
    block_table: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    sinks: tl.tensor,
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
    SKIPS_MASKS: tl.constexpr,
    ORDER: tl.constexpr,
) -> None:
    if ORDER == BEFORE_OTHER:
        pdl.wait()
    pdl.launch_next()
    work, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    start, length, request_index, first, last, first_split, num_splits, first_part = load_split(splits, work)
    num_splits *= SERIAL_SPLITS
    if work >= tl.load(counts):
        # Only one program need wait, so that empty ones make room.
        if tl.program_id(0) == 0:
            pdl.wait()
        return

    # The M axis is (row, head in the GQA group).
    offs_m = tl.arange(0, BLOCK_M)
    dims = tl.arange(0, BLOCK_DIM)
    is_real_m = (offs_m // GROUP < length)[:, None]
    real_dim = dims[None, :] < HEAD_DIM
    offset = tl.minimum(offs_m // GROUP, length - 1)
    head = (((start + offset).to(tl.int64) * KV_HEADS + kv_head) * GROUP + offs_m % GROUP)[:, None]
    position = tl.load(positions + start + offset)
    window_end, first_window_end = position, first
    if window_ends is not None:
        window_end, first_window_end = tl.load(window_ends + start + offset), tl.load(window_ends + start)
    if ORDER == ALONE:
        pdl.wait()
    q = tl.load(queries + head * HEAD_DIM + dims[None, :], mask=real_dim, other=0.0)
    value_dims = tl.arange(0, BLOCK_VALUE)[None, :]
    real_value = value_dims < VALUE_DIM
    if latent_queries is not None:
        latent_q = tl.load(latent_queries + head * VALUE_DIM + value_dims, mask=real_value, other=0.0)
    scale_log2 = SCALE_LOG2
    if key_scale is not None:
        scale_log2 *= key_scale
        # FP8 becomes float16 in one instruction, and bfloat16 in three.
        if q.dtype == tl.bfloat16:
            q = q.to(tl.float16)
            if latent_queries is not None:
                latent_q = latent_q.to(tl.float16)
    # From 64 rows on, the values are widened before shared memory transposes them.
    IN_PAIRS: tl.constexpr = (
        value_scale is not None and latent_queries is None and BLOCK_M < 64 and q.dtype == tl.float16
    )
    if IN_PAIRS:
        value_dims = value_dims % (BLOCK_VALUE // 2) * 2 + value_dims // (BLOCK_VALUE // 2)
        real_value = value_dims < VALUE_DIM
    table = block_table + request_index.to(tl.int64) * TABLE_WIDTH
    num_segments = last // SEGMENT + 1
    # With SKIPS_MASKS, a first loop takes the segments that every row sees whole.
    first_masked = (first + 1) // SEGMENT if SKIPS_MASKS else 0
    if WINDOW is not None:
        first_masked = tl.maximum(first_window_end - WINDOW + 1, 0) // SEGMENT

    merged_max = tl.full([BLOCK_M, 1], FLOOR, tl.float32)
    merged_sum = tl.zeros([BLOCK_M, 1], tl.float32)
    merged = tl.zeros([BLOCK_M, BLOCK_VALUE], tl.float32)
    for serial_split in range(tl.minimum(SERIAL_SPLITS, tl.cdiv(num_segments, SPAN)) if SERIAL_SPLITS > 1 else 1):
        split = first_split + serial_split
        row_max = tl.full([BLOCK_M], FLOOR, tl.float32)
        exp_sum = tl.zeros([BLOCK_M], tl.float32)
        acc = tl.zeros([BLOCK_M, BLOCK_VALUE], tl.float32)
        if sinks is not None:
            # The first split counts the sink.
            row_max = tl.where(split == 0, tl.load(sinks + kv_head * GROUP + offs_m % GROUP) * LOG2_E, row_max)
            exp_sum = tl.where(split == 0, 1.0, exp_sum)
        for IS_MASKED in tl.static_range(0 if SKIPS_MASKS else 1, 2):
            for own in range(
                _segments_in_split(first_masked, split, num_splits, SPAN) if IS_MASKED else 0,
                _segments_in_split(num_segments if IS_MASKED else first_masked, split, num_splits, SPAN),
            ):
                segment = (own // SPAN * num_splits + split) * SPAN + own % SPAN
                kv_positions = segment * SEGMENT + tl.arange(0, SEGMENT)
                # Slots past the last row may hold anything, even NaN, so they are never loaded.
                written = kv_positions <= last if IS_MASKED else tl.full([SEGMENT], True, tl.int1)
                if FIRST > 0:
                    written &= kv_positions >= FIRST
                # Blocks before the window have been freed.
                if WINDOW is not None:
                    written &= kv_positions > first_window_end - WINDOW
                block = tl.load(table + kv_positions // BLOCK_SIZE, mask=written, other=0).to(tl.int64)
                entry = block * BLOCK_SIZE + kv_positions % BLOCK_SIZE
                # An MLA cache has one head. There KV_HEADS only divides the query heads among programs.
                if latent_queries is None:
                    entry = entry * KV_HEADS + kv_head
                k = tl.load(keys + entry[:, None] * HEAD_DIM + dims[None, :], written[:, None] & real_dim, 0.0)
                if IN_PAIRS:
                    v = load_in_pairs(values, entry, written, VALUE_DIM, BLOCK_VALUE)
                else:
                    v = tl.load(values + entry[:, None] * VALUE_DIM + value_dims, written[:, None] & real_value, 0.0)
                k, v = from_cache(k, q), from_cache(v, q)
                scores = tl.dot(q, tl.trans(k), input_precision="ieee")
                if latent_queries is not None:
                    scores = tl.dot(latent_q, tl.trans(v), scores, input_precision="ieee")
                if IS_MASKED:
                    visible = kv_positions[None, :] <= position[:, None]
                    if FIRST > 0:
                        visible &= written[None, :]
                    if WINDOW is not None:
                        visible &= kv_positions[None, :] > window_end[:, None] - WINDOW
                    scores = tl.where(visible, scores * scale_log2, float("-inf"))
                    new_max = tl.maximum(row_max, tl.max(scores, 1))
                    weights = tl.exp2(scores - new_max[:, None])
                else:
                    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale_log2)
                    weights = tl.exp2(scores * scale_log2 - new_max[:, None])
                decay = tl.exp2(row_max - new_max)
                exp_sum = tl.fma(exp_sum, decay, tl.sum(weights, 1))
                if IN_PAIRS:
                    acc = dot_with_pairs(weights.to(q.dtype), v, acc * decay[:, None])
                else:
                    acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")
                row_max = new_max

        used = exp_sum[:, None] != 0
        divisor = tl.where(used, exp_sum[:, None], 1.0)
        result = acc / divisor
        if value_scale is not None:
            result *= value_scale
        lse = tl.where(used, row_max[:, None] + tl.log2(divisor), float("-inf"))
        if SERIAL_SPLITS > 1:
            merged_max, merged_sum, merged = merge_split(merged_max, merged_sum, merged, lse, result)
        elif num_splits == 1:
            tl.store(out + head * VALUE_DIM + value_dims, result.to(out.dtype.element_ty), mask=is_real_m & real_value)
        else:
            part = (first_part + offset * num_splits + split).to(tl.int64)
            place = ((part * KV_HEADS + kv_head) * GROUP + offs_m % GROUP)[:, None]
            tl.store(parts + place * VALUE_DIM + value_dims, result, mask=is_real_m & real_value)
            tl.store(lse_parts + place, lse, mask=is_real_m)
    if SERIAL_SPLITS > 1:
        rounded = (merged / merged_sum).to(out.dtype.element_ty)
        tl.store(out + head * VALUE_DIM + value_dims, rounded, mask=is_real_m & real_value)
    if ORDER == BESIDE_OTHER and tl.program_id(0) == 0:
        pdl.wait()


def _launch(tiling: Tiling, programs: int, *tensors: Tensor | None, **sizes: Any) -> None:
    block_m = max(MIN_DOT_SIZE, triton.next_power_of_2(tiling.tile_rows * tiling.group))
    _attention_kernel[(programs,)](
        *tensors,
        **sizes,
        BLOCK_M=block_m,
        BLOCK_DIM=max(MIN_DOT_SIZE, triton.next_power_of_2(sizes["HEAD_DIM"])),
        BLOCK_VALUE=max(MIN_DOT_SIZE, triton.next_power_of_2(sizes["VALUE_DIM"])),
        SPAN=_INVARIANT_SPAN if tiling.is_invariant else 1,
        SERIAL_SPLITS=INVARIANT_SPLITS if tiling.is_invariant and tiling.max_splits == 1 else 1,
        SKIPS_MASKS=block_m > 64 and not (tiling.is_invariant or sizes["WINDOW"] or sizes["FIRST"]),
        num_stages=tiling.stages,
    )


def _choose_kernel(tiling: Tiling, cache: LayerCache, sinks: Tensor | None, order: tl.constexpr) -> Callable[..., None]:
    if not tiling.is_gluon:
        return partial(
            _launch, tiling, key_scale=cache.key_scale, value_scale=cache.value_scale, sinks=sinks, ORDER=order
        )
    assert cache.key_scale is None, "the Gluon kernel has no FP8"
    assert order is ALONE, "the Gluon kernel takes a pass's prefill and decode in one launch"
    from .hopper import launch_on_hopper

    return partial(launch_on_hopper, sinks=sinks)


def paged_attention(
    queries: Tensor,
    latent_queries: Tensor | None,
    cache: LayerCache,
    batch: AttentionMetadata,
    lists: Sequence[WorkList],
    window: int | None,
    scale: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Fills only the rows that one or two work lists cover. `TorchAttention` is its twin."""
    (rows, heads, head_dim), value_dim = queries.shape, cache.values.shape[2]
    out, to_merge = queries.new_empty(rows, heads, value_dim), []
    for work, order in zip(lists, (BEFORE_OTHER, BESIDE_OTHER) if len(lists) > 1 else (ALONE,), strict=False):
        tiling = work.tiling
        parts = out.new_empty((work.max_parts, heads, value_dim), dtype=torch.float32)
        lse_parts = parts.new_empty(work.max_parts, heads)
        _choose_kernel(tiling, cache, sinks, order)(
            len(work.splits) * heads // tiling.group,
            queries,
            latent_queries,
            cache.keys,
            cache.values,
            out,
            parts,
            lse_parts,
            work.splits,
            work.counts,
            batch.causal_ends,
            batch.window_ends if window else None,
            batch.block_table,
            SCALE_LOG2=LOG2_E.value * (scale or head_dim**-0.5),
            WINDOW=window,
            FIRST=batch.first_position,
            TABLE_WIDTH=batch.block_table.shape[1],
            BLOCK_SIZE=batch.block_size,
            GROUP=tiling.group,
            KV_HEADS=heads // tiling.group,
            HEAD_DIM=head_dim,
            VALUE_DIM=value_dim,
            SEGMENT=tiling.segment,
            num_warps=tiling.warps,
            launch_pdl=pdl.has_pdl(out.device),
        )
        to_merge += [(parts, lse_parts, work)] if len(work.merges) else []
    for each in to_merge:
        merge_parts(*each, out)
    return out

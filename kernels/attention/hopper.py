"""Paged attention for GQA and MLA on Hopper, in Gluon. It does the work of `paged_attention`'s portable kernel.

Triton's own pipeline asks for the next segment only after this one's products, and with MLA both of its warp groups
compute all the scores. Here the loads run beside the products, and the warp groups share out the positions.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from .. import pdl
from .split_kv import FLOOR, LOG2_E, load_split
from .tiling import WGMMA_ROWS

_BLOCK_M = gl.constexpr(WGMMA_ROWS)
_SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))


@gluon.jit
def _copy_rows(target: gl.shared_memory_descriptor, source: gl.tensor, rows: gl.tensor, wanted: gl.tensor) -> None:
    """Starts the copy. A row that is not wanted gets zeros."""
    WIDTH: gl.constexpr = target.shape[1]
    dims = gl.arange(0, WIDTH, gl.SliceLayout(0, rows.type.layout.parent))
    places = source + rows.to(gl.int64)[:, None] * WIDTH + dims[None, :]
    async_copy.async_copy_global_to_shared(target, places, wanted[:, None])


@gluon.jit
def _find_slots(
    table: gl.tensor, positions: gl.tensor, earliest: gl.tensor, last: gl.tensor, BLOCK_SIZE: gl.constexpr
) -> gl.tensor:
    """Negative for those that were never written or have been freed, which may hold anything, even NaN."""
    block = gl.load(table + positions // BLOCK_SIZE, mask=(positions >= earliest) & (positions <= last), other=-1)
    return block * BLOCK_SIZE + positions % BLOCK_SIZE


@gluon.jit
def _attention_on_hopper(
    queries: gl.tensor,
    latent_queries: gl.tensor,
    keys: gl.tensor,
    values: gl.tensor,
    out: gl.tensor,
    parts: gl.tensor,
    lse_parts: gl.tensor,
    splits: gl.tensor,
    counts: gl.tensor,
    positions: gl.tensor,
    window_ends: gl.tensor,
    block_table: gl.tensor,
    sinks: gl.tensor,
    SCALE_LOG2: gl.constexpr,
    WINDOW: gl.constexpr,
    FIRST: gl.constexpr,
    TABLE_WIDTH: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
    GROUP: gl.constexpr,
    KV_HEADS: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    VALUE_DIM: gl.constexpr,
    SEGMENT: gl.constexpr,
) -> None:
    WARPS: gl.constexpr = gl.num_warps()
    ACROSS: gl.constexpr = WARPS // 4  # warp groups
    COPIES: gl.constexpr = gl.SliceLayout(1, gl.BlockedLayout([1, 8], [4, 8], [WARPS, 1], [1, 0]))
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, ACROSS], [16, SEGMENT // ACROSS, 16])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, ACROSS], [16, VALUE_DIM // ACROSS, 16])
    # An MLA cache has one head. There KV_HEADS only divides the query heads among programs.
    CACHED_HEADS: gl.constexpr = KV_HEADS if latent_queries is None else 1
    DTYPE: gl.constexpr = out.dtype.element_ty

    pdl.launch_next()
    work, kv_head = gl.program_id(0) // KV_HEADS, gl.program_id(0) % KV_HEADS
    start, length, request_index, first, last, split, num_splits, first_part = load_split(splits, work)
    if work >= gl.load(counts):
        # Only one program need wait, so that empty ones make room.
        if gl.program_id(0) == 0:
            pdl.wait()
        return

    table, cached_head = block_table + request_index.to(gl.int64) * TABLE_WIDTH, kv_head % CACHED_HEADS
    stride, lowest, earliest = num_splits * SEGMENT, split * SEGMENT, FIRST
    if WINDOW is not None:
        first_window_end = first if window_ends is None else gl.load(window_ends + start)
        earliest = gl.maximum(first_window_end - WINDOW + 1, FIRST)
        lowest += gl.maximum(first_window_end - WINDOW + 1, 0) // SEGMENT * SEGMENT
    ahead = lowest + gl.arange(0, SEGMENT, COPIES)
    slots = _find_slots(table, ahead, earliest, last, BLOCK_SIZE)
    # The M axis is (row, head in the GQA group).
    offsets = gl.minimum(gl.arange(0, _BLOCK_M, gl.SliceLayout(1, SCORES)) // GROUP, length - 1)
    position = gl.load(positions + start + offsets)
    window_end = position if window_ends is None else gl.load(window_ends + start + offsets)
    pdl.wait()

    copied = gl.arange(0, _BLOCK_M, COPIES)
    heads = ((start + copied // GROUP) * KV_HEADS + kv_head) * GROUP + copied % GROUP
    q = gl.allocate_shared_memory(DTYPE, [_BLOCK_M, HEAD_DIM], _SHARED)
    _copy_rows(q, queries, heads, copied // GROUP < length)
    if latent_queries is not None:
        latent_q = gl.allocate_shared_memory(DTYPE, [_BLOCK_M, VALUE_DIM], _SHARED)
        _copy_rows(latent_q, latent_queries, heads, copied // GROUP < length)
    k = gl.allocate_shared_memory(DTYPE, [2, SEGMENT, HEAD_DIM], _SHARED)
    v = gl.allocate_shared_memory(DTYPE, [2, SEGMENT, VALUE_DIM], _SHARED)
    _copy_rows(k.index(0), keys, slots * CACHED_HEADS + cached_head, slots >= 0)
    _copy_rows(v.index(0), values, slots * CACHED_HEADS + cached_head, slots >= 0)
    async_copy.commit_group()
    ahead += stride
    slots = _find_slots(table, ahead, earliest, last, BLOCK_SIZE)

    reach = last + 1 if WINDOW is None else WINDOW
    row_max = gl.full([_BLOCK_M], FLOOR, gl.float32, gl.SliceLayout(1, SCORES))
    # Summed along the positions only at the end, since that takes shared memory.
    exp_sums = gl.zeros([_BLOCK_M, SEGMENT], gl.float32, SCORES)
    if sinks is not None:
        # The first split counts the sink.
        own_sinks = gl.load(sinks + kv_head * GROUP + gl.arange(0, _BLOCK_M, gl.SliceLayout(1, SCORES)) % GROUP)
        row_max = gl.where(split == 0, own_sinks * LOG2_E, row_max)
        exp_sums += gl.where(split == 0, 1 / SEGMENT, 0.0)
    acc = gl.zeros([_BLOCK_M, VALUE_DIM], gl.float32, SUMS)
    for own in range(gl.cdiv(last + 1 - lowest, stride)):
        async_copy.wait_group(0)
        hopper.fence_async_shared()
        own_k, own_v, spare = k.index(own % 2), v.index(own % 2), (own + 1) % 2
        scores = hopper.warpgroup_mma(q, own_k.permute((1, 0)), gl.zeros_like(exp_sums), use_acc=False, is_async=True)
        if latent_queries is not None:
            scores = hopper.warpgroup_mma(latent_q, own_v.permute((1, 0)), scores, is_async=True)
        _copy_rows(k.index(spare), keys, slots * CACHED_HEADS + cached_head, slots >= 0)
        _copy_rows(v.index(spare), values, slots * CACHED_HEADS + cached_head, slots >= 0)
        async_copy.commit_group()
        ahead += stride
        slots = _find_slots(table, ahead, earliest, last, BLOCK_SIZE)
        scores = hopper.warpgroup_mma_wait(deps=[scores])

        begin = lowest + own * stride
        if (begin + SEGMENT > first + 1) | (begin < gl.maximum(FIRST, last + 1 - reach)):
            seen = begin + gl.arange(0, SEGMENT, gl.SliceLayout(0, SCORES))[None, :]
            visible = (seen >= FIRST) & (seen <= position[:, None]) & (seen > window_end[:, None] - reach)
            scores = gl.where(visible, scores, float("-inf"))
        new_max = gl.maximum(row_max, gl.max(scores, 1) * SCALE_LOG2)
        weights, decay = gl.exp2(scores * SCALE_LOG2 - new_max[:, None]), gl.exp2(row_max - new_max)
        exp_sums, row_max = exp_sums * decay[:, None] + weights, new_max
        acc *= gl.convert_layout(decay, gl.SliceLayout(1, SUMS))[:, None]
        if ACROSS == 1:
            acc = hopper.warpgroup_mma(
                gl.convert_layout(weights.to(DTYPE), gl.DotOperandLayout(0, SUMS, 2)), own_v, acc
            )
        else:
            shared_weights = gl.allocate_shared_memory(DTYPE, [_BLOCK_M, SEGMENT], _SHARED, weights.to(DTYPE))
            hopper.fence_async_shared()
            acc = hopper.warpgroup_mma(shared_weights, own_v, acc)
    async_copy.wait_group(0)

    exp_sum = gl.convert_layout(gl.sum(exp_sums, 1), gl.SliceLayout(1, SUMS))
    divisor = gl.where(exp_sum != 0, exp_sum, 1.0)
    result, stored = acc * (1 / divisor)[:, None], gl.arange(0, _BLOCK_M, gl.SliceLayout(1, SUMS))
    dims, is_real = gl.arange(0, VALUE_DIM, gl.SliceLayout(0, SUMS))[None, :], stored // GROUP < length
    if num_splits == 1:
        place = ((start + stored // GROUP).to(gl.int64) * KV_HEADS + kv_head) * GROUP + stored % GROUP
        gl.store(out + place[:, None] * VALUE_DIM + dims, result.to(DTYPE), mask=is_real[:, None])
    else:
        part = (first_part + stored // GROUP * num_splits + split).to(gl.int64)
        place = (part * KV_HEADS + kv_head) * GROUP + stored % GROUP
        gl.store(parts + place[:, None] * VALUE_DIM + dims, result, mask=is_real[:, None])
        lse = gl.convert_layout(row_max, gl.SliceLayout(1, SUMS)) + gl.log2(divisor)
        gl.store(lse_parts + place, gl.where(exp_sum != 0, lse, float("-inf")), mask=is_real)


def launch_on_hopper(programs: int, *tensors: Tensor | None, **sizes: Any) -> None:
    _attention_on_hopper[(programs,)](*tensors, **sizes)

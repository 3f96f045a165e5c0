"""Gemma 4's form of `rope_and_cache`. Values have a norm too, and may come from the keys' projection.

A layer that shares another's KV has only queries.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import pdl
from ..dispatch import by_device
from ..norm import rms_norm_torch
from .kv_slots import inverse, to_cache, write_slots
from .metadata import AttentionMetadata, LayerCache

_BLOCK_HEADS = 4


class HeadNorms(NamedTuple):
    query_weight: Tensor  # [head_dim]
    key_weight: Tensor | None  # None in a layer with only queries
    eps: float
    keys_are_values: bool = False  # the projection ends with the keys, which give the values too


def _count_heads(projected: Tensor, norms: HeadNorms, cache: LayerCache) -> tuple[int, int]:
    """Of the queries, and of the keys."""
    _, kv_heads, head_dim = cache.keys.shape
    kv_heads = 0 if norms.key_weight is None else kv_heads
    return projected.shape[1] // head_dim - kv_heads * (1 if norms.keys_are_values else 2), kv_heads


def normed_rope_and_cache_torch(
    projected: Tensor, cos_sin: Tensor, norms: HeadNorms, cache: LayerCache, batch: AttentionMetadata
) -> Tensor:
    """Caches any keys and values in `projected` [rows, heads * head_dim]; returns queries [rows, heads, head_dim]."""
    num_heads, kv_heads = _count_heads(projected, norms, cache)
    heads = projected.unflatten(1, (-1, cache.keys.shape[2])).float()
    cos, sin = cos_sin.index_select(0, batch.positions).unsqueeze(1).chunk(2, dim=-1)

    def rotated(part: Tensor, weight: Tensor) -> Tensor:
        low, high = rms_norm_torch(part, weight, norms.eps).chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(projected.dtype)

    if norms.key_weight is not None:
        rows, slots = batch.host_writes
        keys = rotated(heads[:, num_heads : num_heads + kv_heads], norms.key_weight)
        values = torch.rms_norm(heads[:, -kv_heads:], heads.shape[2:], None, norms.eps).to(projected.dtype)
        write_slots(cache.keys, slots, keys.index_select(0, rows), cache.key_scale)
        write_slots(cache.values, slots, values.index_select(0, rows), cache.value_scale)
    return rotated(heads[:, :num_heads], norms.query_weight)


@triton.jit
def _normed_rope_and_cache(
    projected: tl.tensor,
    cos_sin: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    eps: tl.tensor,
    KEYS_ARE_VALUES: tl.constexpr,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    inverse_key_scale: tl.tensor,
    inverse_value_scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    # A row's heads are numbered through its queries, its keys and its values.
    HALF: tl.constexpr = HEAD_DIM // 2
    FIRST_VALUE: tl.constexpr = HEADS + KV_HEADS
    VALUES_AT: tl.constexpr = HEADS if KEYS_ARE_VALUES else FIRST_VALUE
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, triton.next_power_of_2(HEAD_DIM // 2))[None, :]
    is_query, is_value = head < HEADS, head >= FIRST_VALUE
    inside = (head < FIRST_VALUE + KV_HEADS) & (dims < HALF)
    own = tl.where(is_value, head - FIRST_VALUE + VALUES_AT, head)
    source = projected + (row * (VALUES_AT + KV_HEADS) + own) * HEAD_DIM + dims
    pdl.launch_next()
    angles = cos_sin + tl.load(positions + row).to(tl.int64) * HEAD_DIM + dims
    cos = tl.load(angles, mask=dims < HALF, other=0.0)
    sin = tl.load(angles + HALF, mask=dims < HALF, other=0.0)
    low_weight = tl.load(query_weight + dims, mask=dims < HALF, other=0.0).to(tl.float32)
    high_weight = tl.load(query_weight + HALF + dims, mask=dims < HALF, other=0.0).to(tl.float32)
    if key_weight is not None:
        slot = tl.load(slot_mapping + row).to(tl.int64)
        low_key_weight = tl.load(key_weight + dims, mask=dims < HALF, other=0.0).to(tl.float32)
        high_key_weight = tl.load(key_weight + HALF + dims, mask=dims < HALF, other=0.0).to(tl.float32)
    pdl.wait()
    low = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    high = tl.load(source + HALF, mask=inside, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / HEAD_DIM + eps)[:, None]
    low, high = low * scale, high * scale
    if key_weight is not None:
        low_weight = tl.where(is_query, low_weight, low_key_weight)
        high_weight = tl.where(is_query, high_weight, high_key_weight)
    weighted_low, weighted_high = low * low_weight, high * high_weight
    low = tl.where(is_value, low, weighted_low * cos - weighted_high * sin).to(queries.dtype.element_ty)
    high = tl.where(is_value, high, weighted_high * cos + weighted_low * sin).to(queries.dtype.element_ty)

    to_query = queries + (row * HEADS + head) * HEAD_DIM + dims
    tl.store(to_query, low, mask=inside & is_query)
    tl.store(to_query + HALF, high, mask=inside & is_query)
    if key_weight is not None:  # noqa: SIM102
        if slot >= 0:
            to_slot = (slot * KV_HEADS + tl.where(is_value, head - FIRST_VALUE, head - HEADS)) * HEAD_DIM + dims
            is_key = inside & ~is_query & ~is_value
            tl.store(keys + to_slot, to_cache(low, inverse_key_scale), mask=is_key)
            tl.store(keys + to_slot + HALF, to_cache(high, inverse_key_scale), mask=is_key)
            tl.store(values + to_slot, to_cache(low, inverse_value_scale), mask=inside & is_value)
            tl.store(values + to_slot + HALF, to_cache(high, inverse_value_scale), mask=inside & is_value)


def normed_rope_and_cache_triton(
    projected: Tensor, cos_sin: Tensor, norms: HeadNorms, cache: LayerCache, batch: AttentionMetadata
) -> Tensor:
    (num_heads, kv_heads), head_dim = _count_heads(projected, norms, cache), cache.keys.shape[2]
    queries = projected.new_empty(len(projected), num_heads, head_dim)
    _normed_rope_and_cache[(len(projected), triton.cdiv(num_heads + 2 * kv_heads, _BLOCK_HEADS))](
        projected,
        cos_sin,
        *norms,
        batch.positions,
        batch.slot_mapping,
        queries,
        cache.keys,
        cache.values,
        inverse(cache.key_scale),
        inverse(cache.value_scale),
        HEADS=num_heads,
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        BLOCK_HEADS=_BLOCK_HEADS,
        num_warps=2 if head_dim <= 256 else 4,
        launch_pdl=pdl.has_pdl(projected.device),
    )
    return queries


normed_rope_and_cache = by_device(normed_rope_and_cache_triton, normed_rope_and_cache_torch)

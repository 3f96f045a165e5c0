"""QK norm, RoPE and the KV cache write, fused into one pass over the QKV projection."""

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


class QKNorm(NamedTuple):
    query_weight: Tensor  # [head_dim]
    key_weight: Tensor
    eps: float


def rope_and_cache_torch(
    qkv: Tensor, cos_sin: Tensor, norm: QKNorm | None, cache: LayerCache, batch: AttentionMetadata
) -> Tensor:
    """Caches the keys and values in `qkv` [rows, all heads * head_dim]; returns queries [rows, heads, head_dim].

    `cos_sin` is float32 [positions, head_dim]: half a head of cosines, then as many sines.
    """
    _, kv_heads, head_dim = cache.keys.shape
    heads = qkv.view(len(qkv), -1, head_dim)
    rotating, values = heads[:, :-kv_heads].float(), heads[:, -kv_heads:]
    if norm is not None:
        queries = rms_norm_torch(rotating[:, :-kv_heads], norm.query_weight, norm.eps)
        rotating = torch.cat([queries, rms_norm_torch(rotating[:, -kv_heads:], norm.key_weight, norm.eps)], dim=1)
    cos, sin = cos_sin.index_select(0, batch.positions).unsqueeze(1).chunk(2, dim=-1)
    low, high = rotating.chunk(2, dim=-1)
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(qkv.dtype)
    rows, slot_mapping = batch.host_writes
    write_slots(cache.keys, slot_mapping, rotated[:, -kv_heads:].index_select(0, rows), cache.key_scale)
    write_slots(cache.values, slot_mapping, values.index_select(0, rows), cache.value_scale)
    return rotated[:, :-kv_heads]


@triton.jit
def _rope_and_cache(
    qkv: tl.tensor,
    cos_sin: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    eps: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    inverse_key_scale: tl.tensor,
    inverse_value_scale: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    # One program takes one KV head: its GQA group's queries, then its key, then its value.
    HALF: tl.constexpr = HEAD_DIM // 2
    row = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    member = tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_HALF)[None, :]
    is_query = member < GROUP
    head = tl.where(is_query, kv_head * GROUP + member, member * KV_HEADS + kv_head)
    inside = (member < GROUP + 2) & (dims < HALF)
    source = qkv + (row * (GROUP + 2) * KV_HEADS + head) * HEAD_DIM + dims
    pdl.launch_next()
    angles = cos_sin + tl.load(positions + row).to(tl.int64) * HEAD_DIM + dims
    cos = tl.load(angles, mask=dims < HALF, other=0.0)
    sin = tl.load(angles + HALF, mask=dims < HALF, other=0.0)
    slot = tl.load(slot_mapping + row).to(tl.int64)
    if query_weight is not None:
        weight = tl.where(is_query, query_weight + dims, key_weight + dims)
        low_weight = tl.load(weight, mask=inside, other=0.0).to(tl.float32)
        high_weight = tl.load(weight + HALF, mask=inside, other=0.0).to(tl.float32)
    pdl.wait()
    raw_low = tl.load(source, mask=inside, other=0.0)
    raw_high = tl.load(source + HALF, mask=inside, other=0.0)
    low = raw_low.to(tl.float32)
    high = raw_high.to(tl.float32)
    if query_weight is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / HEAD_DIM + eps)[:, None]
        low *= scale * low_weight
        high *= scale * high_weight
    rotated_low = (low * cos - high * sin).to(raw_low.dtype)
    rotated_high = (high * cos + low * sin).to(raw_low.dtype)

    to_query = queries + (row * GROUP * KV_HEADS + head) * HEAD_DIM + dims
    tl.store(to_query, rotated_low, mask=inside & is_query)
    tl.store(to_query + HALF, rotated_high, mask=inside & is_query)
    if slot >= 0:
        to_slot = tl.broadcast_to((slot * KV_HEADS + kv_head) * HEAD_DIM + dims, BLOCK_HEADS, BLOCK_HALF)
        tl.store(keys + to_slot, to_cache(rotated_low, inverse_key_scale), mask=inside & (member == GROUP))
        tl.store(keys + to_slot + HALF, to_cache(rotated_high, inverse_key_scale), mask=inside & (member == GROUP))
        tl.store(values + to_slot, to_cache(raw_low, inverse_value_scale), mask=inside & (member == GROUP + 1))
        tl.store(values + to_slot + HALF, to_cache(raw_high, inverse_value_scale), mask=inside & (member == GROUP + 1))


def rope_and_cache_triton(
    qkv: Tensor, cos_sin: Tensor, norm: QKNorm | None, cache: LayerCache, batch: AttentionMetadata
) -> Tensor:
    _, kv_heads, head_dim = cache.keys.shape
    rows, group = len(qkv), qkv.shape[1] // (kv_heads * head_dim) - 2
    queries = qkv.new_empty(rows, group * kv_heads, head_dim)
    _rope_and_cache[(rows, kv_heads)](
        qkv,
        cos_sin,
        *(norm or (None, None, 0.0)),
        batch.positions,
        batch.slot_mapping,
        queries,
        cache.keys,
        cache.values,
        inverse(cache.key_scale),
        inverse(cache.value_scale),
        GROUP=group,
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        BLOCK_HEADS=triton.next_power_of_2(group + 2),
        BLOCK_HALF=triton.next_power_of_2(head_dim // 2),
        num_warps=2,
        launch_pdl=pdl.has_pdl(qkv.device),
    )
    return queries


rope_and_cache = by_device(rope_and_cache_triton, rope_and_cache_torch)

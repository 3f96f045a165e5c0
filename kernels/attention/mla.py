"""MLA's norm, RoPE and cache write. All heads share one RoPE key and one latent."""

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


class LatentNorm(NamedTuple):
    weight: Tensor
    eps: float


def cache_latent_torch(
    queries: Tensor, compressed: Tensor, norm: LatentNorm, cos_sin: Tensor, cache: LayerCache, batch: AttentionMetadata
) -> Tensor:
    """Caches `compressed` [rows, latent then key], and returns `queries` [rows, heads, RoPE dims] with RoPE applied."""
    latent, key = compressed.split([cache.values.shape[2], cache.keys.shape[2]], dim=1)
    cos, sin = cos_sin.index_select(0, batch.positions).unsqueeze(1).chunk(2, dim=-1)
    low, high = torch.cat([queries, key[:, None]], dim=1).float().chunk(2, dim=-1)
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(queries.dtype)
    rows, slot_mapping = batch.host_writes
    write_slots(cache.keys, slot_mapping, rotated[rows, -1:], cache.key_scale)
    write_slots(cache.values, slot_mapping, rms_norm_torch(latent[rows, None], *norm), cache.key_scale)
    return rotated[:, :-1]


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    angles: tl.tensor,
    wanted: tl.tensor,
    inverse_scale: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    dims = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    inside = wanted & (dims < HALF)
    cos = tl.load(angles + dims, mask=dims < HALF)
    sin = tl.load(angles + HALF + dims, mask=dims < HALF)
    low = tl.load(source + dims, mask=inside).to(tl.float32)
    high = tl.load(source + HALF + dims, mask=inside).to(tl.float32)
    tl.store(target + dims, to_cache((low * cos - high * sin).to(source.dtype.element_ty), inverse_scale), mask=inside)
    tl.store(
        target + HALF + dims, to_cache((high * cos + low * sin).to(source.dtype.element_ty), inverse_scale), mask=inside
    )


@triton.jit
def _cache_latent(
    queries: tl.tensor,
    compressed: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    keys: tl.tensor,
    latents: tl.tensor,
    inverse_scale: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    ROTARY: tl.constexpr,
    RANK: tl.constexpr,
) -> None:
    pdl.wait_and_launch_next()
    row = tl.program_id(0).to(tl.int64)
    angles = cos_sin + tl.load(positions + row).to(tl.int64) * ROTARY
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    offsets = (row * HEADS + heads) * ROTARY
    _rotate(queries + offsets, out + offsets, angles, heads < HEADS, None, ROTARY // 2)
    slot = tl.load(slot_mapping + row).to(tl.int64)
    if slot >= 0:
        source = compressed + row * (RANK + ROTARY)
        _rotate(source + RANK, keys + slot * ROTARY, angles, slot >= 0, inverse_scale, ROTARY // 2)
        dims = tl.arange(0, triton.next_power_of_2(RANK))
        x = tl.load(source + dims, mask=dims < RANK, other=0.0).to(tl.float32)
        x *= tl.rsqrt(tl.sum(x * x, 0) / RANK + eps) * tl.load(norm_weight + dims, mask=dims < RANK).to(tl.float32)
        tl.store(latents + slot * RANK + dims, to_cache(x.to(out.dtype.element_ty), inverse_scale), mask=dims < RANK)


def cache_latent_triton(
    queries: Tensor, compressed: Tensor, norm: LatentNorm, cos_sin: Tensor, cache: LayerCache, batch: AttentionMetadata
) -> Tensor:
    (rows, heads, rotary), out = queries.shape, torch.empty_like(queries)
    _cache_latent[(rows,)](
        queries,
        compressed,
        *norm,
        cos_sin,
        batch.positions,
        batch.slot_mapping,
        cache.keys,
        cache.values,
        inverse(cache.key_scale),
        out,
        heads,
        rotary,
        len(norm.weight),
        launch_pdl=pdl.has_pdl(out.device),
    )
    return out


cache_latent = by_device(cache_latent_triton, cache_latent_torch)

"""Each kernel that writes or reads the KV cache, with the cache in FP8."""

import pytest
import torch

from outrider.kernels.attention import dsa_indexer, mla, rope
from outrider.kernels.attention.metadata import LayerCache
from outrider.kernels.attention.tiling import gqa_tiling, invariant_gqa_tiling, mla_tiling
from outrider.kernels.dispatch import is_hopper
from outrider.kernels.linear.fp8_matrix import FP8
from tests.support.tensors import DEVICE, DTYPES, assert_close, attend, filled_cache, paged_batch, randn, with_twin

each_dtype = pytest.mark.parametrize("dtype", [DTYPES[0], DTYPES[-1]], ids=str)
RUNS, ROWS = [(0, 9), (63, 1), (130, 3)], 13


def in_fp8(cache, key_scale, value_scale):
    """The cache in FP8, and what that stands for in float32. Unwritten slots stay NaN."""
    keys, values = (
        (part.float() / scale).to(FP8) for part, scale in zip(cache, (key_scale, value_scale), strict=False)
    )
    exact = LayerCache(keys.float() * key_scale, values.float() * value_scale)
    return LayerCache(keys, values, key_scale=key_scale, value_scale=value_scale), exact


def empty_cache(batch, heads, widths, scales):
    slots = batch.block_table.numel() * batch.block_size
    parts = (torch.zeros(slots, heads, width, device=DEVICE).to(FP8) for width in widths)
    return LayerCache(*parts, None, 0, *scales)


def assert_same_codes(ours, theirs):
    """But for a rare value that lies between two."""
    distance = (ours.view(torch.uint8).int() - theirs.view(torch.uint8).int()).abs()
    assert distance.max() <= 1 and distance.sum() <= 0.01 * theirs.float().count_nonzero() and theirs.float().any()


@each_dtype
@pytest.mark.parametrize("kind", ["decode", "prefill", "invariant", "mla"])
def test_attention_reads_what_the_codes_stand_for(dtype, kind):
    tiling = {
        "decode": gqa_tiling(1, 8, 2, 32, dtype, is_hopper(DEVICE), True)._replace(merge_cost=0),
        "prefill": gqa_tiling(None, 8, 2, 32, dtype, is_hopper(DEVICE), True),
        "invariant": invariant_gqa_tiling(2**20, 8, 2, 32, dtype),
        "mla": mla_tiling(8, 32, 64, dtype),
    }[kind]
    batch, queries = paged_batch(RUNS, tiling), randn(ROWS, 8, 32, dtype=dtype, seed=9)
    if kind == "mla":
        cache, exact = in_fp8(filled_cache(batch, RUNS, 32, dtype, 1, 64), 0.03, 0.03)
        latent = randn(ROWS, 8, 64, dtype=dtype, seed=8)
    else:
        (cache, exact), latent = in_fp8(filled_cache(batch, RUNS, 32, dtype), 0.03, 0.7), None
    expected = attend(with_twin(batch), queries.float(), exact, None, 0.1, latent if latent is None else latent.float())
    for each in (batch, with_twin(batch)):
        assert_close(attend(each, queries, cache, None, 0.1, latent), expected.to(dtype))


@each_dtype
def test_keys_and_values_are_scaled_and_saturate(dtype):
    batch, qkv = paged_batch(RUNS, gqa_tiling(1, 4, 2, 16, dtype)), randn(ROWS, 8 * 16, dtype=dtype)
    qkv[0, -1], caches = -9000, [empty_cache(batch, 2, (16, 16), (0.02, 0.5)) for _ in range(2)]
    for write, cache in zip((rope.rope_and_cache_triton, rope.rope_and_cache_torch), caches, strict=True):
        write(qkv, randn(133, 16), None, cache, batch)
    for ours, theirs in zip(caches[0][:2], caches[1][:2], strict=True):
        assert_same_codes(ours, theirs)
    values = caches[0].values.float()[batch.slot_mapping].flatten(1) * 0.5
    torch.testing.assert_close(values, qkv[:, -32:].float().clamp(min=-224), rtol=2**-4, atol=2**-10)


@each_dtype
def test_latents_and_index_keys(dtype):
    batch, cos_sin, queries = (
        paged_batch(RUNS, mla_tiling(4, 16, 32, dtype)),
        randn(133, 16),
        randn(ROWS, 4, 16, dtype=dtype),
    )
    norm, results = mla.LatentNorm(randn(32, dtype=dtype), 1e-6), []
    key_norm = dsa_indexer.KeyNorm(randn(16, dtype=dtype), randn(16, dtype=dtype, seed=1))
    for cache_latent, cache_index in (
        (mla.cache_latent_triton, dsa_indexer.cache_index_triton),
        (mla.cache_latent_torch, dsa_indexer.cache_index_torch),
    ):
        cache, index_keys = empty_cache(batch, 1, (16, 32), (0.1, 0.1)), empty_cache(batch, 1, (16, 16), ()).keys
        cache_latent(queries, randn(ROWS, 48, dtype=dtype), norm, cos_sin, cache, batch)
        cache_index(queries, randn(ROWS, 16, dtype=dtype), key_norm, cos_sin, index_keys, batch)
        results.append((cache.keys, cache.values, index_keys))
    for ours, theirs in zip(*results, strict=True):
        assert_same_codes(ours, theirs)
    arguments = (
        queries,
        randn(ROWS, 4, dtype=dtype),
        randn(*index_keys.shape).to(FP8),
        batch,
        slice(ROWS - 1, ROWS),
        8,
    )
    scores = [
        score(*arguments)[0, :133] for score in (dsa_indexer.score_positions_triton, dsa_indexer.score_positions_torch)
    ]
    torch.testing.assert_close(*scores, atol=1e-3, rtol=1e-3)

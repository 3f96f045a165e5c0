"""Gemma 4's fused kernels against their twins."""

import pytest
import torch

from outrider.kernels import activation
from outrider.kernels.attention.metadata import PAD_SLOT_ID, LayerCache
from outrider.kernels.attention.normed_rope import HeadNorms, normed_rope_and_cache_torch, normed_rope_and_cache_triton
from outrider.kernels.cluster_logits import cluster_logits_torch, cluster_logits_triton
from outrider.kernels.linear.fp8_matrix import FP8
from outrider.kernels.post_norm import PostNorm, add_post_norm_torch, add_post_norm_triton
from tests.support.tensors import DEVICE, DTYPES, assert_close, paged_batch, randn

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@each_dtype
@pytest.mark.parametrize(
    ("num_next", "has_scalar", "has_branches"), [(1, False, False), (3, False, False), (0, True, True)]
)
def test_a_post_norm_with_what_follows_it(dtype, num_next, has_scalar, has_branches):
    weights, (update, second) = 1 + randn(6, 2816) / 4, randn(2, 3, 2816, dtype=dtype, seed=1)
    norm = PostNorm(
        weights[0],
        0.1,
        weights[0, :1] / 2 if has_scalar else None,
        weights[1 : 1 + num_next] if num_next else None,
        weights[4:] if has_branches else None,
    )
    results = []
    for kernel in (add_post_norm_triton, add_post_norm_torch):
        residual = randn(3, 2816, dtype=dtype, seed=2)
        results.append((residual, kernel(residual, update, norm, second if has_branches else None)))
    for ours, twins in zip(*results, strict=True):
        assert_close(ours, twins)


@pytest.mark.parametrize(("dtype", "is_fp8"), [*((dtype, False) for dtype in DTYPES), (DTYPES[-1], True)], ids=str)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "kv_parts"), [(3, 3, 24, 2), (4, 1, 512, 1), (0, 2, 256, 1), (5, 1, 32, 0)]
)
def test_normed_heads_with_values_from_keys_or_with_queries_alone(dtype, is_fp8, heads, kv_heads, dim, kv_parts):
    batch, weights = paged_batch([(14, 4), (0, 1)]), randn(2, dim, dtype=dtype, seed=1)
    batch.slot_mapping[1] = PAD_SLOT_ID
    projected = randn(5, (heads + kv_parts * kv_heads) * dim, dtype=dtype)
    norms, results = HeadNorms(weights[0], weights[1] if kv_parts else None, 0.1, kv_parts == 1), []
    for kernel in (normed_rope_and_cache_triton, normed_rope_and_cache_torch):
        parts = torch.zeros(2, 64, kv_heads, dim, device=DEVICE).to(FP8 if is_fp8 else dtype)
        cache = LayerCache(*parts, None, 0, *((0.5, 2.0) if is_fp8 else ()))
        results.append((kernel(projected, randn(18, dim).sin(), norms, cache, batch), parts))
    (queries, parts), (expected_queries, expected_parts) = results
    assert_close(queries, expected_queries)
    assert parts.float().flatten(2).any(2).sum() == (8 if kv_parts else 0)
    if is_fp8:
        torch.testing.assert_close(parts.float(), expected_parts.float(), rtol=2**-3, atol=2**-6)
    else:
        assert_close(parts, expected_parts)


@each_dtype
def test_a_gelu_gate_of_rows_that_lie_apart(dtype):
    gate, values = randn(3, 40, dtype=dtype), randn(3, 4, 40, dtype=dtype, seed=1)[:, 2]
    for kernel in (activation.gelu_gate_triton, activation.gelu_gate_torch):
        assert_close(kernel(gate, values), torch.nn.functional.gelu(gate, approximate="tanh") * values)


@each_dtype
def test_the_soft_cap_keeps_nan(dtype):
    logits = randn(2, 2100, dtype=dtype) * 20
    logits[0, :4] = torch.tensor([torch.nan, torch.inf, -torch.inf, -60000])
    ours, twins = (kernel(logits.clone(), 30.0) for kernel in (activation.soft_cap_triton, activation.soft_cap_torch))
    assert ours[0, 0].isnan() and twins[0, 0].isnan() and ours[0, 1:4].tolist() == [30, -30, -30]
    assert_close(ours.nan_to_num(), twins.nan_to_num())


@each_dtype
def test_only_the_chosen_clusters_get_logits(dtype):
    hidden, token_rows = randn(2, 300, dtype=dtype), randn(42, 300, dtype=dtype, seed=1) / 17
    clusters, chosen = randn(42).argsort().view(6, 7), torch.tensor([[5, 0, 2], [1, 2, 3]], device=DEVICE)
    is_kept = torch.zeros(2, 42, dtype=torch.bool, device=DEVICE).scatter_(1, clusters[chosen].flatten(1), True)
    expected = (hidden.float() @ token_rows.float().T).to(dtype).where(is_kept, -torch.inf)
    for kernel in (cluster_logits_triton, cluster_logits_torch):
        assert_close(kernel(hidden, token_rows, clusters, chosen), expected)

"""Routing, the fused MoE and MLA, against their twins."""

import pytest
import torch

from outrider.kernels.attention import mla, paged_attention
from outrider.kernels.attention.metadata import LayerCache
from outrider.kernels.moe.fused_moe import ExpertWeights, PackedExperts, fused_experts_triton
from outrider.kernels.moe.routing import RoutingRule, list_pairs_torch, list_pairs_triton, route_torch, route_triton
from tests.support.tensors import DEVICE, DTYPES, ON_GPU, assert_close, ints, paged_batch, randn

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def listed(routes):
    return [sorted(pairs[:count]) for pairs, count in zip(routes.pairs.tolist(), routes.counts.tolist(), strict=True)]


@pytest.mark.parametrize(
    ("num_experts", "has_bias", "rule"),
    [
        (5, False, RoutingRule(2, False, 1, 1, False, 1.0)),
        (64, True, RoutingRule(6, False, 1, 1, True, 1.0)),
        (12, True, RoutingRule(3, True, 3, 2, True, 2.5)),
        (256, True, RoutingRule(8, True, 8, 4, True, 2.5)),
    ],
)
def test_routing_with_ties_and_a_row_of_nan(num_experts, has_bias, rule):
    logits, bias = randn(9, num_experts), randn(num_experts, seed=1) / 50 if has_bias else None
    logits[3], logits[5] = torch.nan, 0
    ours, twins = route_triton(logits, bias, rule), route_torch(logits, bias, rule)
    assert listed(ours) == listed(twins)
    assert ours.topk_ids.tolist() == twins.topk_ids.tolist()
    assert sorted(pair for pairs in listed(ours) for pair in pairs) == list(range(9 * rule.top_k))
    torch.testing.assert_close(ours.weights, twins.weights, equal_nan=True)
    assert ours.weights.isnan().any(1).tolist() == [row == 3 for row in range(9)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [1, 21, 70])
def test_experts_with_no_rows_and_with_several_tiles(dtype, rows):
    hidden_size, width = 136, 40
    weights = ExpertWeights(
        randn(5, 2 * width, hidden_size, dtype=dtype) / 12, randn(5, hidden_size, width, dtype=dtype) / 6
    )
    logits = randn(rows, 5) + torch.tensor([0, 9, -9, 0, 0], device=DEVICE)
    routes = route_torch(logits / 4, logits[0] / 9, RoutingRule(2, True, 1, 1, True, 1.0))
    hidden = randn(rows, hidden_size, dtype=dtype, seed=2)
    assert_close(fused_experts_triton(weights, hidden, routes), PackedExperts(weights)(hidden, routes))


def test_the_parts_of_ranks_that_share_the_experts_add_up():
    weights, hidden = ExpertWeights(randn(7, 48, 40) / 6, randn(7, 40, 24) / 5), randn(50, 40, seed=2)
    routes, total = route_torch(randn(50, 7), None, RoutingRule(3, False, 1, 1, True, 1.0)), 0
    for first, count in [(0, 2), (2, 5)]:
        ours, twins = (
            each(routes.topk_ids, routes.weights, first, count) for each in (list_pairs_triton, list_pairs_torch)
        )
        assert listed(ours) == listed(twins) == listed(routes)[first : first + count]
        own = ExpertWeights(*(each[first : first + count] for each in weights))
        total += fused_experts_triton(own, hidden, ours, is_partial=True)
    assert_close(total, PackedExperts(weights)(hidden, routes))


@pytest.mark.parametrize("list_pairs", [list_pairs_triton, list_pairs_torch])
def test_garbage_expert_ids_overflow_no_list(list_pairs):
    routes = list_pairs(ints([[1, 1, 1], [1, -5, 2**30]]), randn(2, 3), 0, 2)
    assert routes.counts.tolist() == [0, 2]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("heads", "rotary", "rank"), [(6, 12, 24), (128, 64, 512) if ON_GPU else (64, 16, 16)])
@pytest.mark.parametrize("num_splits", [1, 2])
def test_latent_attention(dtype, heads, rotary, rank, num_splits, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(paged_attention, "is_hopper", lambda _: True)
    runs = [(0, 70), (0, 1)] if ON_GPU or heads < 64 else [(0, 2)]
    rows = sum(new for _, new in runs)
    batch = paged_batch(runs, paged_attention.choose_mla_tiling(rows, heads, dtype)._replace(num_splits=num_splits))
    queries, absorbed = randn(rows, heads, rotary, dtype=dtype), randn(rows, heads, rank, dtype=dtype, seed=1)
    inputs = (
        queries,
        randn(rows, rank + rotary, dtype=dtype, seed=2),
        mla.LatentNorm(randn(rank, dtype=dtype), 0.5),
        randn(128, rotary).sin(),
    )
    results = []
    for cache_latent, attend in [
        (mla.cache_latent_triton, paged_attention.paged_attention_triton),
        (mla.cache_latent_torch, paged_attention.paged_attention_torch),
    ]:
        slot_mapping = batch.block_table.numel() * batch.block_size
        cache = LayerCache(
            *(torch.full((slot_mapping, 1, width), torch.nan, dtype=dtype, device=DEVICE) for width in (rotary, rank))
        )
        turned = cache_latent(*inputs, cache, batch)
        results.append(
            [
                turned,
                *(part[batch.slot_mapping] for part in cache[:2]),
                attend(turned, cache, batch, None, 0.04, absorbed),
            ]
        )
    for ours, twins in zip(*results, strict=True):
        assert_close(ours, twins)

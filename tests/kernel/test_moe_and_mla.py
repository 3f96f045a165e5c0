"""Routing, the fused MoE and MLA, against their twins."""

import pytest
import torch

from outrider.kernels.attention import mla
from outrider.kernels.attention.metadata import LayerCache
from outrider.kernels.attention.tiling import mla_tiling
from outrider.kernels.dispatch import is_hopper
from outrider.kernels.moe.fused_moe import ExpertWeights, PackedExperts, fused_experts_triton
from outrider.kernels.moe.pair_sums import sum_pairs_triton
from outrider.kernels.moe.routing import (
    NO_EXPERT,
    RoutingRule,
    list_pairs_torch,
    list_pairs_triton,
    route_torch,
    route_triton,
)
from tests.support.tensors import (
    DEVICE,
    DTYPES,
    ON_GPU,
    assert_close,
    attend,
    ints,
    paged_batch,
    randn,
    routed,
    summed,
    with_twin,
)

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
    ours, twins = (routed(logits, rule, bias, route=each) for each in (route_triton, route_torch))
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
    routes = routed(logits / 4, RoutingRule(2, True, 1, 1, True, 1.0), logits[0] / 9)
    hidden = randn(rows, hidden_size, dtype=dtype, seed=2)
    ours = summed(fused_experts_triton(weights, 5, hidden, routes), routes, sum_pairs=sum_pairs_triton)
    assert_close(ours, summed(PackedExperts(weights)(hidden, routes), routes).to(dtype))


@pytest.mark.parametrize("skew", [0, 9], ids=["even", "more tiles than programs"])
def test_the_parts_of_ranks_that_share_the_experts_add_up(skew):
    weights, hidden = ExpertWeights(randn(7, 48, 40) / 6, randn(7, 40, 24) / 5), randn(90, 40, seed=2)
    logits, rule = randn(90, 7) + skew * (torch.arange(7, device=DEVICE) < 2), RoutingRule(2, False, 1, 1, True, 1.0)
    routes, total = routed(logits, rule), 0
    for local in (range(2), range(2, 7)):
        ours, twins = (each(routes.topk_ids, routes.weights, local) for each in (list_pairs_triton, list_pairs_torch))
        by_router = routed(logits, rule, local=local, route=route_triton)
        assert listed(ours) == listed(twins) == listed(by_router) == listed(routes)[local.start : local.stop]
        own = ExpertWeights(*(each[local.start : local.stop] for each in weights[:2]))
        pairs = fused_experts_triton(own, 7, hidden, ours)
        # What another rank's pairs hold must never be read.
        pairs[(routes.topk_ids < local.start) | (routes.topk_ids >= local.stop)] = torch.nan
        total += summed(pairs, routes, local, sum_pairs_triton)
    assert_close(total, summed(PackedExperts(weights)(hidden, routes), routes))


@pytest.mark.parametrize("route", [route_triton, route_torch])
def test_padding_rows_go_to_no_expert(route):
    routes = route(randn(3, 4), None, RoutingRule(2, False, 1, 1, True, 1.0), ints([0, 1, 0]), range(4))
    assert routes.topk_ids[::2].tolist() == [[NO_EXPERT] * 2] * 2
    assert sorted(pair for pairs in listed(routes) for pair in pairs) == [2, 3]


@pytest.mark.parametrize("list_pairs", [list_pairs_triton, list_pairs_torch])
def test_garbage_expert_ids_overflow_no_list(list_pairs):
    routes = list_pairs(ints([[1, 1, 1], [1, -5, 2**30]]), randn(2, 3), range(2))
    assert routes.counts.tolist() == [0, 2]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("heads", "rotary", "rank"), [(6, 12, 24), (128, 64, 512) if ON_GPU else (64, 16, 16)])
@pytest.mark.parametrize("num_splits", [1, 2])
def test_latent_attention(dtype, heads, rotary, rank, num_splits):
    runs = [(0, 70), (0, 1)] if ON_GPU or heads < 64 else [(0, 2)]
    rows = sum(new for _, new in runs)
    tiling = mla_tiling(heads, rotary, rank, dtype, is_hopper(DEVICE))
    batch = paged_batch(runs, tiling._replace(max_splits=num_splits, wave=200))
    queries, absorbed = randn(rows, heads, rotary, dtype=dtype), randn(rows, heads, rank, dtype=dtype, seed=1)
    inputs = (
        queries,
        randn(rows, rank + rotary, dtype=dtype, seed=2),
        mla.LatentNorm(randn(rank, dtype=dtype), 0.5),
        randn(128, rotary).sin(),
    )
    results = []
    for cache_latent, own in [(mla.cache_latent_triton, batch), (mla.cache_latent_torch, with_twin(batch))]:
        slot_mapping = batch.block_table.numel() * batch.block_size
        cache = LayerCache(
            *(torch.full((slot_mapping, 1, width), torch.nan, dtype=dtype, device=DEVICE) for width in (rotary, rank))
        )
        turned = cache_latent(*inputs, cache, batch)
        results.append(
            [
                turned,
                *(part[batch.slot_mapping] for part in cache[:2]),
                attend(own, turned, cache, None, 0.04, absorbed),
            ]
        )
    for ours, twins in zip(*results, strict=True):
        assert_close(ours, twins)

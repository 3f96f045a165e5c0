"""Gemma 4's experts: tanh-GELU in every kind of expert kernel, and a router with a scale for each expert."""

import pytest
import torch
from torch.nn.functional import gelu

from outrider.kernels.dispatch import is_hopper
from outrider.kernels.linear.fp8_gemm import quantize_rows_torch, quantize_rows_triton
from outrider.kernels.linear.fp8_matrix import FP8, Fp8Matrix
from outrider.kernels.moe.expert_gemv import experts_gemv_triton
from outrider.kernels.moe.fused_moe import ExpertWeights, PackedExperts, fused_experts_triton
from outrider.kernels.moe.fused_moe_fp8 import Fp8Experts, fused_experts_fp8_triton
from outrider.kernels.moe.fused_moe_weight_only import weight_only_experts_torch, weight_only_experts_triton
from outrider.kernels.moe.routing import RoutingRule, route_torch, route_triton
from tests.support.tensors import DEVICE, DTYPES, ON_GPU, ints, randn, routed, summed
from tests.support.weight_only import random_experts

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
DTYPE, RULE = DTYPES[-1], RoutingRule(2, False, 1, 1, True, 1.0)


def error_share(actual, up, down, x, routing):
    """Of the result with torch's own GELU. With SiLU it is over 0.1."""
    gate, inner = (up.to(x.device).float()[routing.topk_ids] @ x.float()[:, None, :, None]).chunk(2, dim=2)
    pairs = down.to(x.device).float()[routing.topk_ids] @ (gelu(gate, approximate="tanh") * inner)
    expected = (pairs[..., 0] * routing.weights[..., None]).sum(1)
    return (actual.float() - expected).norm() / expected.norm()


def test_16_bit_experts():
    up, down, x = (
        randn(3, 80, 72, dtype=DTYPE) / 9,
        randn(3, 72, 40, dtype=DTYPE) / 6,
        randn(5, 72, dtype=DTYPE, seed=1),
    )
    weights, routing = ExpertWeights(up, down, uses_gelu=True), routed(randn(5, 3), RULE)
    for result in (
        summed(fused_experts_triton(weights, 3, x, routing), routing),
        summed(PackedExperts(weights)(x, routing), routing),
        experts_gemv_triton(weights, x, routing, range(3)),
    ):
        assert error_share(result, up, down, x, routing) < 0.01


def test_weight_only_experts():
    packed, wide = random_experts("nvfp4", 3, 160, 96, DTYPE)
    x = randn(5, 160, dtype=DTYPE) / (float(wide.up.std()) * 160**0.5)
    packed, routing = packed._replace(uses_gelu=True), routed(randn(5, 3), RULE)
    for pairs in (weight_only_experts_triton(packed, 3, x, routing), weight_only_experts_torch(packed, x, routing)):
        assert error_share(summed(pairs, routing), wide.up, wide.down, x, routing) < 0.02


@pytest.mark.skipif(ON_GPU and not is_hopper(DEVICE), reason="only Hopper runs FP8 GEMMs")
def test_fp8_experts():
    # The experts' width is no multiple of 128, as in Gemma 4.
    up, down = (
        Fp8Matrix(randn(3, *shape, seed=seed).to(FP8), torch.full((3, 1, shape[0]), 1 / 12, device=DEVICE))
        for seed, shape in enumerate([(384, 128), (128, 192)])
    )
    weights, x = ExpertWeights(up, down, uses_gelu=True), randn(5, 128, dtype=DTYPE, seed=2)
    routing, wide = routed(randn(5, 3), RULE), [each.dequantized(torch.float32) for each in (up, down)]
    for pairs in (
        fused_experts_fp8_triton(weights, 3, DTYPE, quantize_rows_triton(x), routing),
        Fp8Experts(weights, DTYPE)(quantize_rows_torch(x), routing),
    ):
        assert error_share(summed(pairs, routing), *wide, x, routing) < 0.07


@pytest.mark.parametrize("route", [route_triton, route_torch])
def test_expert_scales_multiply_the_weights_and_change_no_choice(route):
    logits, scales = randn(7, 6), randn(6, seed=1)
    routing, (best, experts) = route(logits, None, RULE, ints([1] * 7), range(6), scales), logits.topk(2)
    assert routing.topk_ids.tolist() == experts.tolist()
    torch.testing.assert_close(routing.weights, best.softmax(1) * scales[experts])

"""The products of steps with one row or a few."""

from functools import partial

import pytest
import torch

from outrider.kernels.activation import silu_mul_torch
from outrider.kernels.dispatch import is_hopper
from outrider.kernels.linear.batch_invariant import invariant_matmul_torch
from outrider.kernels.linear.fp8_gemm import fp8_matmul_torch, fp8_matmul_triton
from outrider.kernels.linear.fp8_matrix import FP8, Fp8Matrix
from outrider.kernels.linear.layer import own_gemm
from outrider.kernels.moe.expert_gemv import SharedExpert, experts_gemv_triton
from outrider.kernels.moe.fused_moe import ExpertWeights, PackedExperts
from outrider.kernels.moe.routing import Routing, RoutingRule, route_torch
from tests.support.tensors import DEVICE, DTYPES, ON_GPU, assert_close, ints, randn, summed

pytestmark = pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
SHAPES = [(1, 64), (37, 2352), *([(4100, 4096), (9000, 1040)] if ON_GPU else [])]


@pytest.mark.parametrize(("columns", "width"), SHAPES)
@pytest.mark.parametrize("rows", [1, 3, 8])
def test_the_product_equals_its_twin(dtype, rows, columns, width):
    x, weights = randn(rows, width, dtype=dtype), randn(columns, width, dtype=dtype, seed=1) / width**0.5
    bias = randn(columns, dtype=dtype, seed=2)
    assert_close(own_gemm(x, weights, bias), invariant_matmul_torch(x[:, None], weights[None], bias)[:, 0])
    assert_close(own_gemm(x, weights, None, torch.float32), (x.double() @ weights.double().T).float())


@pytest.mark.skipif(ON_GPU and not is_hopper(DEVICE), reason="only Hopper runs FP8 GEMMs")
@pytest.mark.parametrize("scales", [(1, 1), (1, 128), (18, 1), (18, 128)])
def test_one_row_is_quantized_as_it_is_beside_drafts(dtype, scales):
    x, matrix = randn(3, 2240, dtype=dtype), Fp8Matrix(randn(128, 2240, seed=1).to(FP8), randn(*scales, seed=2) / 50)
    alone, expected = (product(x[:1], matrix, is_invariant=False) for product in (fp8_matmul_triton, fp8_matmul_torch))
    for other in (expected, fp8_matmul_triton(x, matrix, is_invariant=False)[:1]):
        assert (alone - other).float().norm() < 0.005 * other.float().norm()


@pytest.mark.parametrize(("is_gated", "local"), [(True, range(8)), (False, range(3, 7))])
def test_the_experts_equal_their_twin(dtype, is_gated, local):
    up = randn(len(local), 21 * (1 + is_gated), 40, dtype=dtype) / 6
    weights, x = (
        ExpertWeights(up, randn(len(local), 40, 21, dtype=dtype, seed=1) / 5),
        randn(3, 40, dtype=dtype, seed=2),
    )
    routing = route_torch(randn(3, 8), None, RoutingRule(3, False, 1, 1, True, 1.0), ints([1, 0, 1]), local)
    twin = PackedExperts(ExpertWeights(*(each.cpu().float() for each in weights[:2])))
    pairs = twin(x.cpu().float(), Routing(*(each.cpu() for each in routing))).to(DEVICE)
    assert_close(experts_gemv_triton(weights, x, routing, local), summed(pairs, routing, local).to(dtype))


@pytest.mark.parametrize("has_gate", [False, True])
@pytest.mark.parametrize("is_live", [0, 1])
def test_a_shared_expert_is_added_to_the_routed_ones(dtype, has_gate, is_live):
    up, down = randn(9, 42, 2100, dtype=dtype) / 45, randn(9, 2100, 21, dtype=dtype, seed=1) / 5
    x, gate = randn(1, 2100, dtype=dtype, seed=2), randn(1, 2100, dtype=dtype, seed=3) / 45
    routing = route_torch(randn(1, 8), None, RoutingRule(3, False, 1, 1, True, 1.0), ints([is_live]), range(0))
    routed = partial(experts_gemv_triton, ExpertWeights(up[:8], down[:8]), x, routing, range(8))
    shared = silu_mul_torch(x.float() @ up[8].float().T) @ down[8].float().T
    expected = routed() + (shared * (x.float() @ gate.float().T).sigmoid() if has_gate else shared)
    assert_close(routed(SharedExpert(up[8], down[8], gate if has_gate else None)), expected.to(dtype))

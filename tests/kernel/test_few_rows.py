"""The products of steps with one row or a few."""

import pytest
import torch

from outrider.kernels.dispatch import is_hopper
from outrider.kernels.linear.batch_invariant import invariant_matmul_torch
from outrider.kernels.linear.few_rows import few_rows_gemm_triton
from outrider.kernels.linear.fp8_gemm import fp8_matmul_torch, fp8_matmul_triton
from outrider.kernels.linear.fp8_matrix import FP8, Fp8Matrix
from outrider.kernels.linear.gemv import gemv_triton
from outrider.kernels.moe.expert_gemv import experts_gemv_triton
from outrider.kernels.moe.fused_moe import ExpertWeights, PackedExperts
from outrider.kernels.moe.routing import Routing, RoutingRule, route_torch
from tests.support.tensors import DEVICE, DTYPES, ON_GPU, assert_close, ints, randn, summed

pytestmark = pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
SHAPES = [(1, 64), (37, 2352), *([(4100, 4096), (9000, 1040)] if ON_GPU else [])]


@pytest.mark.parametrize(("columns", "width"), SHAPES)
@pytest.mark.parametrize("rows", [1, 3, 8])
def test_the_product_equals_its_twin(dtype, rows, columns, width):
    x, weights = randn(rows, width, dtype=dtype), randn(columns, width, dtype=dtype, seed=1) / width**0.5
    product, bias = gemv_triton if rows == 1 else few_rows_gemm_triton, randn(columns, dtype=dtype, seed=2)
    assert_close(product(x, weights, bias), invariant_matmul_torch(x[:, None], weights[None], bias)[:, 0])
    assert_close(product(x, weights, None, torch.float32), (x.double() @ weights.double().T).float())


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
    twin = PackedExperts(ExpertWeights(*(each.cpu().float() for each in weights)), torch.float32)
    pairs = twin(x.cpu().float(), Routing(*(each.cpu() for each in routing))).to(DEVICE)
    assert_close(experts_gemv_triton(weights, x, routing, local), summed(pairs, routing, local).to(dtype))

"""FP8 GEMMs, against their twins and against the values that the matrices stand for."""

import pytest
import torch

from outrider.kernels.activation import silu_mul_torch, silu_mul_triton
from outrider.kernels.linear.fp8_gemm import (
    fp8_matmul_torch,
    fp8_matmul_triton,
    quantize_rows_torch,
    quantize_rows_triton,
)
from outrider.kernels.linear.fp8_layer import Fp8Linear, cublas_works
from outrider.kernels.linear.fp8_matrix import FP8, Fp8Matrix
from outrider.kernels.linear.fp8_per_token import quantize_tokens_torch, quantize_tokens_triton
from outrider.kernels.linear.matrix import concat_outputs, stack_experts
from outrider.kernels.moe.fused_moe import ExpertWeights, PackedExperts, fused_experts_triton
from outrider.kernels.moe.fused_moe_fp8 import Fp8Experts, fused_experts_fp8_triton
from outrider.kernels.moe.routing import RoutingRule
from tests.support.tensors import DTYPES, ON_GPU, assert_close, randn, routed, summed

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
DTYPE = DTYPES[-1]


def fp8_matrix(outputs, inputs, form, seed=0):
    groups = 1 if form == "channel" else -(-inputs // 128)
    scales = (1 + randn(groups, outputs, seed=seed + 1).abs()) / 100 / inputs**0.5
    if form == "block":
        scales = scales[:, torch.arange(outputs) // 128]
    return Fp8Matrix((randn(outputs, inputs, seed=seed) * 60).to(FP8), scales)


def error_share(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def test_rows_round_as_the_twin_does_whatever_their_size():
    x = randn(5, 1100) * torch.tensor([[0], [1e-6], [1], [1e4], [1]]).to(randn(1))
    x[4, 130] = 1e4
    ours, twins = quantize_rows_triton(x), quantize_rows_torch(x)
    torch.testing.assert_close(ours.scales, twins.scales, atol=0, rtol=1e-6)
    assert (ours.values.float() != twins.values.float()).float().mean() < 0.001
    assert error_share(ours.dequantized(torch.float32)[4, 256:], x[4, 256:]) < 0.04


@pytest.mark.parametrize("round_rows", [quantize_rows_triton, quantize_rows_torch])
def test_a_groups_scale_beats_that_of_its_largest_input(round_rows):
    x = randn(6, 8, 128) ** 3
    scales = x.abs().amax(2, keepdim=True) / 448
    usual = ((x / scales).to(FP8).float() * scales - x).square().sum(2)
    ours = (round_rows(x.flatten(1)).dequantized(torch.float32).view_as(x) - x).square().sum(2)
    assert (ours <= 1.001 * usual).all() and ours.sum() < 0.75 * usual.sum()


@pytest.mark.parametrize(("form", "outputs", "inputs"), [("block", 256, 384), ("block", 70, 208), ("channel", 70, 208)])
@pytest.mark.parametrize("rows", [3, 300 if ON_GPU else 40])
def test_a_product_is_its_twins_and_near_the_exact_one(form, outputs, inputs, rows):
    matrix, x, bias = fp8_matrix(outputs, inputs, form), randn(rows, inputs, dtype=DTYPE, seed=5), randn(outputs)
    assert matrix.compacted().outputs_per_scale == (128 if outputs == 256 else 1)
    product = fp8_matmul_triton(x, matrix.compacted(), bias)
    assert error_share(product, fp8_matmul_torch(x, matrix, bias)) < 0.005
    assert error_share(product, x.float() @ matrix.dequantized(torch.float32).T + bias) < 0.03


@pytest.mark.parametrize("form", ["block", "channel"])
@pytest.mark.parametrize("rows", [2, 40, 130, 4099] if ON_GPU else [2])
def test_split_products_and_the_librarys(form, rows):
    matrix, x, bias = fp8_matrix(256, 1024, form), randn(rows, 1024, dtype=DTYPE, seed=5), randn(256, dtype=DTYPE)
    product = Fp8Linear(matrix, bias, False)(x) if ON_GPU else fp8_matmul_triton(x, matrix, bias, is_invariant=False)
    assert error_share(product, fp8_matmul_torch(x, matrix, bias, is_invariant=False)) < 0.005
    assert not ON_GPU or cublas_works(matrix.compacted().outputs_per_scale, form == "block", DTYPE, x.device)


@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize(
    ("ours", "twin"), [(quantize_tokens_triton, quantize_tokens_torch), (quantize_rows_triton, quantize_rows_torch)]
)
def test_quantizing_with_and_without_the_activation(ours, twin, is_gated):
    x = randn(4, 600, dtype=DTYPE) * torch.tensor([[0], [1e-2], [1], [30]]).to(randn(1, dtype=DTYPE))
    rounded, exact = ours(x, is_gated).dequantized(torch.float32), silu_mul_torch(x) if is_gated else x
    assert error_share(rounded, twin(x, is_gated).dequantized(torch.float32)) < 0.005
    assert not rounded[0].any() and all(error_share(*pair) < 0.04 for pair in zip(rounded[1:], exact[1:], strict=True))


@pytest.mark.skipif(not ON_GPU, reason="the interpreter has one order of sums anyway")
@pytest.mark.parametrize("outputs", [4096, 8320])
def test_a_row_has_the_same_bits_in_every_batch(outputs):
    matrix, x = fp8_matrix(outputs, 1024, "block").compacted(), randn(1500, 1024, dtype=DTYPE)
    whole = fp8_matmul_triton(x, matrix)
    for rows in (1, 16, 30, 64, 100, 256, 500):
        assert torch.equal(fp8_matmul_triton(x[:rows], matrix), whole[:rows]), rows


@pytest.mark.parametrize("is_gated", [True, False])
def test_experts_in_fp8_and_in_16_bits(is_gated):
    shapes = ((128 * (1 + is_gated), 144), (144, 128))
    weights = ExpertWeights(*(stack_experts((fp8_matrix(*s, "block", e) for e in range(3)), 3, DTYPE) for s in shapes))
    hidden, logits, rule = randn(30, 144, dtype=DTYPE), randn(30, 3), RoutingRule(2, False, 1, 1, True, 1.0)
    routes, few = routed(logits, rule), routed(logits[:2], rule)
    wide = ExpertWeights(*(each.dequantized(DTYPE) for each in weights[:2]))

    def in_fp8(rows, routing):
        return summed(fused_experts_fp8_triton(weights, 3, DTYPE, quantize_rows_triton(rows), routing), routing)

    ours, exact = in_fp8(hidden, routes), summed(fused_experts_triton(wide, 3, hidden, routes), routes)
    assert error_share(ours, summed(Fp8Experts(weights, DTYPE)(quantize_rows_torch(hidden), routes), routes)) < 0.02
    assert_close(in_fp8(hidden[:2], few), ours[:2])
    assert error_share(exact, summed(PackedExperts(wide)(hidden, routes), routes)) < 0.01
    assert error_share(ours, exact) < 0.08


@pytest.mark.skipif(not ON_GPU, reason="the interpreter has one order of sums anyway")
def test_an_expert_gives_a_row_the_bits_of_a_dense_mlp_in_every_batch():
    up, down = fp8_matrix(512, 1024, "block").compacted(), fp8_matrix(1024, 256, "block", 2).compacted()
    weights, hidden = (
        ExpertWeights(*(stack_experts([each], 1, DTYPE) for each in (up, down))),
        randn(700, 1024, dtype=DTYPE),
    )
    dense = fp8_matmul_triton(silu_mul_triton(fp8_matmul_triton(hidden, up)), down)
    for rows in (1, 20, 40, 700):
        routing = routed(randn(rows, 1), RoutingRule(1, False, 1, 1, False, 1.0))
        pairs = fused_experts_fp8_triton(weights, 1, DTYPE, quantize_rows_triton(hidden[:rows]), routing)
        assert torch.equal(pairs[:, 0], dense[:rows]), rows


def test_matrices_of_several_forms_keep_their_values_together():
    parts = [fp8_matrix(128, 256, "block"), fp8_matrix(128, 256, "channel", 3), randn(128, 256)]
    values = [*(each.dequantized(torch.float32) for each in parts[:2]), parts[2]]
    assert torch.equal(
        concat_outputs(parts[:2], DTYPE)[[200, 3]].dequantized(torch.float32), torch.cat(values)[[200, 3]]
    )
    assert torch.equal(concat_outputs(parts, torch.float32), torch.cat(values))
    assert torch.equal(stack_experts(parts, 3, torch.float32), torch.stack(values))

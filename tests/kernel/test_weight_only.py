"""The kernels for packed weights. `tests/model/test_four_bits.py` holds `Codes` against the formats' libraries."""

from dataclasses import replace

import pytest
import torch

from outrider.kernels import dispatch
from outrider.kernels.linear.matrix import as_dtype, concat_outputs
from outrider.kernels.linear.weight_only import gemm, many_rows
from outrider.kernels.linear.weight_only.gemv import GemvTiling, int4_gemv_triton
from outrider.kernels.linear.weight_only.layer import WeightOnlyLinear
from outrider.kernels.moe.epilogue import BiasedSwiGLU
from outrider.kernels.moe.fused_moe import PackedExperts
from outrider.kernels.moe.fused_moe_weight_only import weight_only_experts_torch, weight_only_experts_triton
from outrider.kernels.moe.routing import Routing, RoutingRule
from tests.support.tensors import DEVICE, DTYPES, ON_GPU, assert_close, randn, routed, summed
from tests.support.weight_only import FORMS, random_codes, random_experts

each_form = pytest.mark.parametrize("name", FORMS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)


@pytest.fixture(autouse=True)
def on_triton(monkeypatch):
    monkeypatch.setattr(dispatch, "runs_triton", lambda _: True)


def product(x, codes, bias):
    return (x.float() @ codes.dequantized(torch.float32).T + bias).to(x.dtype)


@each_form
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_packing_loses_nothing_and_has_the_planned_size(name, dtype):
    codes = random_codes(name, 5, 160)
    matrix = codes.packed(dtype)
    assert torch.equal(matrix.dequantized(torch.float32), codes.dequantized(torch.float32))
    assert sum(each.nbytes for each in matrix.tensors) == matrix.format.size_bytes(5, 160)


@each_form
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_chunk_becomes_the_dequantized_weights(name, dtype):
    """The interpreter has no bfloat16 product, but it can run this conversion."""
    matrix = replace(random_codes(name, 64, 128).packed(dtype), output_scales=None)
    out = many_rows.dequantize_triton(matrix, range(64))
    # The interpreter rounds to bfloat16 towards zero.
    last_bit = 2**-7 if dtype == torch.bfloat16 and not ON_GPU else 0
    torch.testing.assert_close(out, matrix.dequantized(dtype), atol=0, rtol=last_bit)


@each_dtype
@pytest.mark.parametrize(
    ("name", "rows", "inputs"),
    [
        *((name, 1, 672) for name in FORMS if "int4" in name),
        *((name, *sizes) for name in ("int4-32", "nvfp4", "fp8") for sizes in ((7, 672), (20, 992))),
        *((name, rows, 4768) for name, rows in (("mxfp4", 1), ("fp8", 3))),
        ("int4-zero-points", 130, 160),
    ],
)
def test_each_kernel_equals_a_product_with_the_dequantized_weights(name, dtype, rows, inputs):
    codes, x, bias = random_codes(name, 70, inputs), randn(rows, inputs, dtype=dtype), randn(70, dtype=dtype, seed=1)
    matrix = codes.packed(dtype)
    assert_close(WeightOnlyLinear(matrix, bias)(x), expected := product(x, codes, bias))
    assert_close(gemm.weight_only_matmul_torch(x, matrix, bias), expected)
    assert inputs != 992 or gemm.count_splits(rows, matrix, gemm.choose_tiling(rows, 70)) > 1


@each_dtype
@pytest.mark.parametrize(("name", "has_bias"), [("int4-zero-points", False), ("nvfp4", True), ("fp8", True)])
def test_a_long_prefill_dequantizes_some_columns_at_a_time(name, has_bias, dtype, monkeypatch):
    monkeypatch.setattr(many_rows, "MAX_DEQUANTIZED_BYTES", 2 * 128 * 160)
    codes, x = random_codes(name, 200, 160), randn(many_rows.MIN_ROWS, 160, dtype=dtype)
    bias = randn(200, dtype=dtype, seed=1) if has_bias else None
    assert_close(WeightOnlyLinear(codes.packed(dtype), bias)(x), product(x, codes, bias if has_bias else 0))


@each_dtype
@pytest.mark.parametrize("size", [1e-3, 1, 1e3])
def test_a_gemv_loops_over_a_wide_row_of_any_size(dtype, size):
    codes, x = random_codes("int4-zero-points", 9, 2336), randn(1, 2336, dtype=dtype) * size
    ours = int4_gemv_triton(x, codes.packed(dtype), None, GemvTiling(2, 1))
    assert_close(ours / size, product(x, codes, 0) / size)


@each_dtype
@pytest.mark.parametrize("name", ["int4", "nvfp4"])
def test_a_row_has_the_same_bits_in_every_batch(name, dtype):
    layer = WeightOnlyLinear(random_codes(name, 64, 1024).packed(dtype), is_invariant=True)
    # The interpreter's BLAS orders its sums by the tile's shape, so there all batches take one tiling.
    *sizes, most = (1, 8, 20, 64, 200, 2500) if ON_GPU else (1, 8, 16)
    whole = layer(x := randn(most, 1024, dtype=dtype))
    for rows in sizes:
        assert torch.equal(layer(x[:rows]), whole[:rows]), rows


@each_dtype
@pytest.mark.parametrize(
    ("name", "is_gated", "rows"),
    [
        ("int4-32-zero-points", True, 3),
        ("nvfp4", True, 30),
        ("nvfp4", False, 3),
        ("mxfp4", True, 70),
        ("fp8", False, 3),
    ],
)
def test_experts_equal_those_with_dequantized_weights(name, is_gated, rows, dtype, monkeypatch):
    local, rule = range(1, 4), RoutingRule(2, False, 1, 1, True, 1.0)
    packed, wide = random_experts(name, len(local), 160, 96, dtype, is_gated)
    if name == "mxfp4":
        swiglu = BiasedSwiGLU(randn(len(local), 192), randn(len(local), 160), 1.5)
        on_cpu = BiasedSwiGLU(swiglu.up_biases.cpu(), swiglu.down_biases.cpu(), swiglu.limit)
        packed, wide = packed._replace(swiglu=swiglu), wide._replace(swiglu=on_cpu)
    # As after an exchange, the rows lie apart.
    x, routing = randn(rows, 192, dtype=dtype)[:, :160], routed(randn(rows, 5), rule, local=local)
    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "runs_triton", lambda _: False)
        pairs = PackedExperts(wide)(x.cpu().float(), Routing(*(each.cpu() for each in routing)))
    expected = summed(pairs.to(DEVICE), routing, local).to(dtype)
    assert_close(summed(weight_only_experts_triton(packed, 5, x, routing), routing, local), expected)
    assert_close(summed(weight_only_experts_torch(packed, x, routing), routing, local).to(dtype), expected)


@pytest.mark.skipif(not ON_GPU, reason="the interpreter's BLAS orders its sums by the tile's shape")
def test_a_pair_has_the_same_bits_in_every_batch():
    packed, rule = random_experts("mxfp4", 4, 1024, 512, torch.bfloat16)[0], RoutingRule(2, False, 1, 1, True, 1.0)
    x, logits = randn(1000, 1024, dtype=torch.bfloat16), randn(1000, 4)
    whole = weight_only_experts_triton(packed, 4, x, routed(logits, rule))
    for rows in (1, 16, 40, 150, 500):
        assert torch.equal(weight_only_experts_triton(packed, 4, x[:rows], routed(logits[:rows], rule)), whole[:rows])


@pytest.mark.parametrize(("names", "stays_packed"), [(("nvfp4", "nvfp4"), True), (("int4", "int4-32"), False)])
def test_merged_and_reordered_outputs_keep_their_values(names, stays_packed):
    parts = [random_codes(name, 6 + seed, 160, seed) for seed, name in enumerate(names)]
    merged = concat_outputs([each.packed(torch.float16) for each in parts], torch.float32)[[9, 2, 12]]
    assert isinstance(merged, torch.Tensor) != stays_packed
    expected = torch.cat([each.dequantized(torch.float32) for each in parts])[[9, 2, 12]]
    assert torch.equal(as_dtype(merged, torch.float32), expected)

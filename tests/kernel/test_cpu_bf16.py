import platform

import pytest
import torch

from outrider.kernels.linear import cpu_bf16, layer
from outrider.kernels.linear.cpu_bf16 import Bf16Gemm, build_library
from outrider.kernels.linear.layer import Linear
from tests.support.tensors import assert_close, randn

# Each has another vector width.
ARCHITECTURES = ["native", *(["x86-64-v3", "x86-64"] if platform.machine() == "x86_64" else [])]


def narrow_weight(columns, width):
    return (randn(columns, width).cpu() / width**0.5).bfloat16().float()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("columns", "width"), [(1, 1), (64, 48), (331, 2500)])
def test_it_is_a_float32_product_whose_rows_ignore_the_batch(architecture, columns, width):
    weight, x = narrow_weight(columns, width), randn(253, width, seed=1).cpu()
    product = Bf16Gemm(build_library(architecture), weight)
    whole = product(x)
    assert_close(whole, (x.double() @ weight.double().T).float())
    for rows in (*range(1, 14), 120, 121):
        assert torch.equal(product(x[:rows]), whole[:rows])


def test_no_weight_is_rounded_and_no_wrong_shape_is_read():
    weight = narrow_weight(8, 8)
    assert Bf16Gemm.if_exact(weight + 1e-6) is None
    with pytest.raises(ValueError, match="width 8"):
        Bf16Gemm.if_exact(weight)(torch.zeros(1, 7))


@pytest.mark.parametrize("compiler", ["cc", "/no/such/compiler"])
def test_linear_is_right_with_and_without_a_compiler(compiler, monkeypatch, caplog):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(cpu_bf16, "build_library", build_library.__wrapped__)
    weight, bias, x = narrow_weight(70, 48), randn(70).cpu(), randn(5, 48).cpu()
    assert_close(Linear(weight, bias)(x), x @ weight.T + bias)
    assert ("lack of a C compiler" in caplog.text) == (compiler != "cc")


def test_the_packed_product_is_compiled_for_few_row_counts(monkeypatch):
    seen = set()
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", lambda x, *_: seen.add(len(x)) or x)
    assert all(len(layer._packed_gemm(torch.ones(rows, 2), None, None)) == rows for rows in range(1025))
    assert len(seen) == 46

"""One object for each way in which a weight is multiplied. It makes the dense layers and the experts' kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from ...kernels.linear import fp8_gemm
from ...kernels.linear.fp8_layer import Fp8Linear
from ...kernels.linear.fp8_matrix import FP8, Fp8Matrix, Rows
from ...kernels.linear.layer import Linear, LinearLayer
from ...kernels.linear.matrix import Matrix
from ...kernels.linear.weight_only.layer import WeightOnlyLinear
from ...kernels.linear.weight_only.matrix import WeightOnlyMatrix
from ...kernels.moe.fused_moe import ExpertWeights, PackedExperts, fused_experts_triton
from ...kernels.moe.fused_moe_fp8 import Fp8Experts, fused_experts_fp8_triton
from ...kernels.moe.fused_moe_weight_only import weight_only_experts_torch, weight_only_experts_triton
from ...kernels.moe.routing import Routing

# From the rows that `expert_rows` gives, to each pair's weighted output.
ExpertKernels = Callable[[Any, Routing], Tensor]


class QuantMethod(Protocol):
    def linear(self, matrix: Any, bias: Tensor | None, is_invariant: bool) -> LinearLayer: ...

    def experts_triton(self, stacks: ExpertWeights, num_experts: int, dtype: torch.dtype) -> ExpertKernels:
        """`num_experts` counts those of all ranks."""

    def experts_torch(self, stacks: ExpertWeights, dtype: torch.dtype, is_invariant: bool) -> ExpertKernels: ...

    def expert_rows(self, hidden: Tensor) -> Rows:
        """The rows as the experts read them, and as they cross between ranks."""
        return hidden

    def expert_rows_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype


class UnquantizedMethod(QuantMethod):
    def linear(self, matrix: Tensor, bias: Tensor | None, is_invariant: bool) -> LinearLayer:
        return Linear(matrix, bias, is_invariant)

    def experts_triton(self, stacks: ExpertWeights, num_experts: int, dtype: torch.dtype) -> ExpertKernels:
        return partial(fused_experts_triton, stacks, num_experts)

    def experts_torch(self, stacks: ExpertWeights, dtype: torch.dtype, is_invariant: bool) -> ExpertKernels:
        return PackedExperts(stacks, is_invariant)


class Fp8Method(QuantMethod):
    """FP8 GEMMs, for which the activations are quantized too."""

    def linear(self, matrix: Fp8Matrix, bias: Tensor | None, is_invariant: bool) -> LinearLayer:
        return Fp8Linear(matrix, bias, is_invariant)

    def experts_triton(self, stacks: ExpertWeights, num_experts: int, dtype: torch.dtype) -> ExpertKernels:
        return partial(fused_experts_fp8_triton, stacks, num_experts, dtype)

    def experts_torch(self, stacks: ExpertWeights, dtype: torch.dtype, is_invariant: bool) -> ExpertKernels:
        return Fp8Experts(stacks, dtype, is_invariant)

    def expert_rows(self, hidden: Tensor) -> Rows:
        return fp8_gemm.quantize_rows(hidden)

    def expert_rows_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return FP8


class WeightOnlyMethod(QuantMethod):
    """16-bit GEMMs, with weights that stay packed in 4 or 8 bits."""

    def linear(self, matrix: WeightOnlyMatrix, bias: Tensor | None, is_invariant: bool) -> LinearLayer:
        return WeightOnlyLinear(matrix, bias, is_invariant)

    def experts_triton(self, stacks: ExpertWeights, num_experts: int, dtype: torch.dtype) -> ExpertKernels:
        return partial(weight_only_experts_triton, stacks, num_experts)

    def experts_torch(self, stacks: ExpertWeights, dtype: torch.dtype, is_invariant: bool) -> ExpertKernels:
        return partial(weight_only_experts_torch, stacks)


_METHODS: dict[type, QuantMethod] = {
    Tensor: UnquantizedMethod(),
    Fp8Matrix: Fp8Method(),
    WeightOnlyMatrix: WeightOnlyMethod(),
}


def method_of(matrix: Matrix) -> QuantMethod:
    return next(method for kind, method in _METHODS.items() if isinstance(matrix, kind))

"""Muon (Jordan et al., 2024), with updates of AdamW's size (Liu et al., arXiv 2502.16982).

torch's own always orthogonalises in bfloat16. On a CPU without those instructions, that is nearly all of a step.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# Lower than usual, since a head must gain within hundreds of steps.
MOMENTUM = 0.85
_UPDATE_RMS = 0.2
# Of the odd polynomial that each Newton-Schulz iteration applies to the singular values.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_NUM_ITERATIONS = 5


def _orthogonalize(matrix: Tensor) -> Tensor:
    if len(matrix) > matrix.shape[1]:
        return _orthogonalize(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(_NUM_ITERATIONS):
        square = matrix @ matrix.T
        matrix = matrix.addmm(square.addmm(square, square, beta=_CUBIC, alpha=_QUINTIC), matrix, beta=_LINEAR)
    return matrix


class Muon:
    def __init__(self, matrices: Sequence[Tensor], weight_decay: float, gemm_dtype: torch.dtype) -> None:
        self._momenta = [(each, torch.zeros_like(each)) for each in matrices]
        self._weight_decay, self._gemm_dtype = weight_decay, gemm_dtype

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Clears the gradients too."""
        for matrix, momentum in self._momenta:
            gradient, matrix.grad = matrix.grad, None
            if gradient is not None:
                nesterov = gradient.lerp(momentum.lerp_(gradient, 1 - MOMENTUM), MOMENTUM)
                update = _orthogonalize(nesterov.to(self._gemm_dtype))
                size = _UPDATE_RMS * math.sqrt(max(matrix.shape))
                matrix.mul_(1 - lr * self._weight_decay).sub_(update, alpha=lr * size)

"""RMSNorm layers."""

import torch
from torch import Tensor

from ...kernels.norm import add_rms_norm
from ..spec import ModelSpec
from ..weights.checkpoint import Weights


def take_norm(weights: Weights, prefix: str, width: int, offset: float = 0, scale: float = 1) -> Tensor:
    """A weight with an offset or scale stays in float32, so that it is not rounded twice."""
    weight = weights.take(f"{prefix}.weight", width, dtype=None if (offset, scale) == (0, 1) else torch.float32)
    return weight if weight.is_meta else weight.add_(offset).mul_(scale)


class ResidualNorm:
    def __init__(self, weights: Weights, prefix: str, spec: ModelSpec) -> None:
        self._weight = take_norm(weights, prefix, spec.hidden_size, spec.norm_offset)
        self._eps = spec.norm_eps

    def __call__(self, residual: Tensor, update: Tensor | None = None) -> Tensor:
        return add_rms_norm(residual, update, self._weight, self._eps)

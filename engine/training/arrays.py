"""A head's tensors as the arrays of a `PromotedHead`, and back."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...models.parallel.state import ParallelState
from ...models.weights.checkpoint import Weights
from ...models.weights.stored import Part


def to_arrays(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    on_host = {name: each.cpu() for name, each in tensors.items()}
    return {
        name: (each.view(torch.int16) if each.dtype == torch.bfloat16 else each).numpy()
        for name, each in on_host.items()
    }


def to_tensor(array: np.ndarray, device: torch.device | None = None) -> Tensor:
    """A copy, since Ray's arrays are read-only."""
    tensor = torch.tensor(array, device=device)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.int16 else tensor


@dataclass
class ArrayWeights(Weights):
    arrays: Mapping[str, np.ndarray]
    dtype: torch.dtype
    device: torch.device
    parallel: ParallelState

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None, part: Part = ()) -> Tensor:
        return to_tensor(self.arrays[name][part], self.device).to(dtype or self.dtype).contiguous()

"""RMSNorm layers."""

import torch
from torch import Tensor

from ...kernels.norm import add_rms_norm, full_qk_norm, qk_mean_squares
from ..spec import ModelSpec
from ..weights.checkpoint import Weights
from ..weights.stored import Part


def take_norm(
    weights: Weights, prefix: str, width: int, offset: float = 0, scale: float = 1, part: Part = ()
) -> Tensor:
    """A weight with an offset or scale stays in float32, so that it is not rounded twice."""
    dtype = None if (offset, scale) == (0, 1) else torch.float32
    weight = weights.take(f"{prefix}.weight", width, dtype=dtype, part=part)
    return weight if weight.is_meta else weight.add_(offset).mul_(scale)


class ResidualNorm:
    def __init__(self, weights: Weights, prefix: str, spec: ModelSpec) -> None:
        self._weight = take_norm(weights, prefix, spec.hidden_size, spec.norm_offset)
        self._eps = spec.norm_eps

    def __call__(self, residual: Tensor, update: Tensor | None = None) -> Tensor:
        return add_rms_norm(residual, update, self._weight, self._eps)


class FullQKNorm:
    """One norm of all of a row's queries, and one of all its keys. TP ranks exchange their heads' mean squares."""

    def __init__(self, weights: Weights, prefix: str, spec: ModelSpec, order: list[int]) -> None:
        """`order` is that in which each head's dimensions are loaded."""
        self._parallel, self._eps, dim = weights.parallel, spec.norm_eps, spec.head_dim
        self._query_weight, self._key_weight = (
            take_norm(weights, name, heads * dim, spec.norm_offset, part=(self._parallel.shard.heads(heads, dim),))
            .view(-1, dim)[:, order]
            .flatten()
            for name, heads in ((f"{prefix}.q_norm", spec.num_heads), (f"{prefix}.k_norm", spec.num_kv_heads))
        )

    def __call__(self, qkv: Tensor) -> None:
        """In place. `qkv` may lack the queries."""
        means = None
        if self._parallel.shard.tp_size > 1:
            # Every head is on equally many ranks, so the mean of the ranks' means is the whole row's.
            means = self._parallel.gather(qk_mean_squares(qkv, len(self._key_weight)))
        full_qk_norm(qkv, self._query_weight, self._key_weight, self._eps, means)

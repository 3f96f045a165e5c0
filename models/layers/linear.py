"""Builds column-parallel and row-parallel linear layers from a checkpoint's weights."""

from collections.abc import Mapping, Sequence

import torch

from ...kernels.linear.layer import LinearLayer
from ...kernels.linear.matrix import concat_outputs
from ..weights.checkpoint import Weights
from ..weights.stored import ALL
from .quant_methods import method_of

# A weight's name, its number of outputs, and this rank's slice of them.
Piece = tuple[str, int, slice]


class MergedProjections:
    """Column-parallel weights that read the same input, merged along their outputs."""

    def __init__(
        self,
        weights: Weights,
        pieces: Sequence[Piece],
        width: int,
        has_bias: bool = False,
        stays_quantized: bool = True,
    ) -> None:
        self._is_invariant = weights.parallel.is_invariant
        take = weights.take_matrix if stays_quantized else weights.take
        parts = [take(f"{name}.weight", size, width, part=(own,)) for name, size, own in pieces]
        self._matrix = concat_outputs(parts, weights.dtype)
        biases = [weights.take(f"{name}.bias", size, part=(own,)) for name, size, own in pieces if has_bias]
        self._has_values = weights.device.type != "meta"
        self._bias = torch.cat(biases) if has_bias and self._has_values else None
        self._num_outputs = sum(len(range(size)[own]) for _, size, own in pieces)

    def linear(self, outputs: list[int] | None = None) -> LinearLayer:
        """A linear layer for all outputs, or for these ones in this order."""
        make_linear = method_of(self._matrix).linear
        if outputs is None or not self._has_values or outputs == [*range(self._num_outputs)]:
            return make_linear(self._matrix, self._bias, self._is_invariant)
        return make_linear(
            self._matrix[outputs], None if self._bias is None else self._bias[outputs], self._is_invariant
        )


def load_column_parallel(
    weights: Weights, prefix: str, outputs: Mapping[str, int], width: int, has_bias: bool = False, own: slice = ALL
) -> LinearLayer:
    """One merged column-parallel layer for the named projections, with this rank's `own` outputs of each."""
    pieces = [(f"{prefix}.{name}" if prefix else name, size, own) for name, size in outputs.items()]
    return MergedProjections(weights, pieces, width, has_bias).linear()


def load_row_parallel(
    weights: Weights, name: str, shape: tuple[int, int], inputs: slice, has_bias: bool
) -> LinearLayer:
    """A row-parallel layer over this rank's `inputs`. The results are all-reduced, so only one rank adds the bias."""
    bias = weights.take(f"{name}.bias", shape[0]) if has_bias and weights.parallel.is_leader else None
    matrix = weights.take_matrix(f"{name}.weight", *shape, part=(ALL, inputs))
    return method_of(matrix).linear(matrix, bias, weights.parallel.is_invariant)


def in_each_head(dims: Sequence[int], num_heads: int, head_width: int, start: int = 0) -> list[int]:
    return [start + head * head_width + dim for head in range(num_heads) for dim in dims]

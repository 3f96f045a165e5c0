"""The embedding and the LM head, each sharded along the vocabulary."""

import copy

import torch
from torch import Tensor

from ...kernels.linear.layer import Linear, LinearLayer
from ...kernels.row_copies import gather_rows
from ..parallel.state import ParallelState
from ..weights.checkpoint import Weights
from ..weights.quantization import Scheme
from ..weights.sources import quantized_copy
from .quant_methods import method_of


def load_vocab_shard(weights: Weights, name: str, vocab_size: int, width: int) -> Tensor:
    return weights.take(name, vocab_size, width, part=(weights.parallel.shard.tokens(vocab_size),))


def rounded(scale: float, dtype: torch.dtype) -> float:
    """Gemma rounds an embedding's scale to the model's dtype before it multiplies."""
    return torch.tensor(scale, dtype=dtype, device="cpu").item()


class Embedding:
    def __init__(self, parallel: ParallelState, rows: Tensor, vocab_size: int) -> None:
        self._parallel, self._rows, self._first = parallel, rows, parallel.shard.tokens(vocab_size).start

    def __call__(self, tokens: Tensor) -> Tensor:
        if self._parallel.shard.tp_size == 1:
            return gather_rows(self._rows, tokens)
        wanted = tokens - self._first
        held = wanted.clamp(0, len(self._rows) - 1)
        return self._parallel.sum(gather_rows(self._rows, held).masked_fill_((held != wanted)[:, None], 0))


class LMHead:
    def __init__(self, parallel: ParallelState, rows: Tensor, vocab_size: int) -> None:
        self._parallel, self._vocab_size = parallel, vocab_size
        self._linear: LinearLayer = Linear(rows, None, parallel.is_invariant)
        self._padding = parallel.shard.vocab_per_rank(vocab_size) - len(rows)

    def quantized(self, scheme: Scheme, weights: Weights) -> "LMHead":
        """A copy, for a draft head on a GPU."""
        assert isinstance(self._linear, Linear) and self._linear.plain_weight is not None
        other, matrix = copy.copy(self), quantized_copy(self._linear.plain_weight, scheme, weights)
        other._linear = method_of(matrix).linear(matrix, None, False)
        return other

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = self._linear(hidden)
        if self._parallel.shard.tp_size == 1:
            return logits
        if self._padding:
            logits = torch.nn.functional.pad(logits, (0, self._padding))
        return self._parallel.gather(logits).transpose(0, 1).flatten(1)[:, : self._vocab_size].contiguous()

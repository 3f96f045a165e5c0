"""The embedding and the logits, each cut along the vocabulary."""

import torch
from torch import Tensor

from ..kernels.linear import Linear
from .peers import Peers
from .weights import Weights


def take_token_rows(weights: Weights, name: str, vocab_size: int, width: int) -> Tensor:
    return weights.take(name, vocab_size, width, part=(weights.peers.shard.tokens(vocab_size),))


class Embedding:
    def __init__(self, peers: Peers, rows: Tensor, vocab_size: int) -> None:
        self._peers, self._rows, self._first = peers, rows, peers.shard.tokens(vocab_size).start

    def __call__(self, tokens: Tensor) -> Tensor:
        if self._peers.shard.tensor_size == 1:
            return self._rows.index_select(0, tokens)
        wanted = tokens - self._first
        held = wanted.clamp(0, len(self._rows) - 1)
        return self._peers.sum(self._rows.index_select(0, held).masked_fill_((held != wanted)[:, None], 0))


class Logits:
    def __init__(self, peers: Peers, rows: Tensor, vocab_size: int) -> None:
        self._peers, self._product, self._vocab_size = peers, Linear(rows, None, peers.is_invariant), vocab_size
        self._padding = peers.shard.tokens_each(vocab_size) - len(rows)

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = self._product(hidden)
        if self._peers.shard.tensor_size == 1:
            return logits
        if self._padding:
            logits = torch.nn.functional.pad(logits, (0, self._padding))
        return self._peers.gather(logits).transpose(0, 1).flatten(1)[:, : self._vocab_size].contiguous()

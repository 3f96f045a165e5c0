"""What ties a block's drafts together: DSpark's Markov and confidence heads, and DFlash 2's selector.

They are small, and only TP rank 0 runs them, so they are not sharded.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ....kernels import dispatch
from ....kernels.linear.layer import Linear
from ....kernels.linear.token_bias import add_token_bias
from ...layers.linear import load_column_parallel
from ...weights.checkpoint import Weights
from ..spec import BlockHeadSpec


class Chain:
    """DFlash's drafts do not depend on each other."""

    def rescore(self, chunks: Iterable[Tensor], states: Tensor, previous: Tensor) -> Iterator[Tensor]:
        """Each draft's [requests, vocabulary] logits in turn, from `chunks` of those that the LM head gave.

        Before it asks for the next, the caller writes the tokens that it drew into `previous`.
        """
        for chunk in chunks:
            yield from chunk


class _Vectors(NamedTuple):
    """One for each request: the rows of `table`, or those of them that `picks` names."""

    table: Tensor
    picks: Tensor | None = None

    def gathered(self) -> Tensor:
        return self.table if self.picks is None else self.table.index_select(0, self.picks)


class _LowRankBias(Chain, ABC):
    """A token gains the product of its row with a vector that the previous token gives."""

    def __init__(self, token_rows: Tensor, top_k: int | None) -> None:
        self._top_k = top_k
        # A CPU multiplies faster with a packed copy.
        self._packed = Linear(token_rows) if not (top_k or dispatch.runs_triton(token_rows)) else None
        if not self._packed:
            self._token_rows = token_rows

    @abstractmethod
    def _vectors(self, states: Tensor, previous: Tensor) -> Iterator[_Vectors]: ...

    def _biased(self, logits: Tensor, vectors: _Vectors) -> Tensor:
        if self._packed:
            return logits.add_(self._packed(vectors.gathered()))
        return add_token_bias(logits, self._token_rows, *vectors)

    def rescore(self, chunks: Iterable[Tensor], states: Tensor, previous: Tensor) -> Iterator[Tensor]:
        vectors = self._vectors(states, previous)
        for chunk in chunks:
            if not self._top_k:
                yield from (self._biased(logits, next(vectors)) for logits in chunk)
                continue
            scores, candidates = chunk.topk(self._top_k, sorted=False)
            for logits, own, tokens in zip(chunk.fill_(-math.inf), scores, candidates, strict=True):
                biased = torch.baddbmm(own[..., None], self._token_rows[tokens], next(vectors).gathered()[..., None])
                yield logits.scatter_(1, tokens, biased[..., 0])


class MarkovHead(_LowRankBias):
    def __init__(self, weights: Weights, spec: BlockHeadSpec) -> None:
        assert spec.markov is not None
        (self._kind, rank, top_k), width = spec.markov, spec.blocks.hidden_size
        super().__init__(weights.take("markov_head.markov_w2.weight", spec.vocab_size, rank), top_k)
        self.embedding = weights.take("markov_head.markov_w1.weight", spec.blocks.vocab_size, rank)
        if self._kind == "gated":
            self._projection = load_column_parallel(weights, "markov_head", {"gate_proj": rank}, width + rank, True)
        elif self._kind == "rnn":
            outputs = {"joint_proj": 3 * rank}
            self._projection = load_column_parallel(weights, "markov_head", outputs, 2 * rank + width, True)

    def _vectors(self, states: Tensor, previous: Tensor) -> Iterator[_Vectors]:
        memory = None
        for state in states:
            if self._kind == "vanilla":
                yield _Vectors(self.embedding, previous)
                continue
            embedded = self.embedding.index_select(0, previous)
            if self._kind == "gated":
                yield _Vectors(embedded * self._projection(torch.cat([state, embedded], 1)).sigmoid())
            else:
                memory = torch.zeros_like(embedded) if memory is None else memory
                gate, candidate, output = self._projection(torch.cat([memory, embedded, state], 1)).chunk(3, 1)
                memory = torch.lerp(candidate.tanh(), memory, gate.sigmoid())
                yield _Vectors(output.tanh().contiguous())


class Selector(_LowRankBias):
    def __init__(self, weights: Weights, spec: BlockHeadSpec) -> None:
        assert spec.selector is not None
        (rank, top_k), prefix = spec.selector, "candidate_selector"
        super().__init__(weights.take(f"{prefix}.successor_codebook", spec.vocab_size, rank), top_k)
        self._predecessors = weights.take(f"{prefix}.predecessor_codebook", spec.blocks.vocab_size, rank)
        self._projection = load_column_parallel(weights, prefix, {"hidden_projection": rank}, spec.blocks.hidden_size)

    def _vectors(self, states: Tensor, previous: Tensor) -> Iterator[_Vectors]:
        for projected in self._projection(states.flatten(0, 1)).unflatten(0, states.shape[:2]):
            yield _Vectors(projected * self._predecessors.index_select(0, previous))


class ConfidenceHead:
    def __init__(self, weights: Weights, spec: BlockHeadSpec, markov: MarkovHead | None) -> None:
        self._markov = markov if spec.confidence_inputs == "states and markov" else None
        width = spec.blocks.hidden_size + (self._markov.embedding.shape[1] if self._markov else 0)
        self._weight = weights.take("confidence_head.proj.weight", 1, width)
        self._bias = weights.take("confidence_head.proj.bias", 1)

    def __call__(self, states: Tensor, previous: Tensor) -> Tensor:
        """[drafts, requests]: the log-odds that a draft is accepted, if those before it are."""
        features = torch.cat([states, self._markov.embedding[previous]], 2) if self._markov else states
        return torch.nn.functional.linear(features, self._weight, self._bias)[..., 0].float()

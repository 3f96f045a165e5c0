"""The parts of the target and of a head that training does not change: the embedding and the LM heads."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ....models.decoder import open_weights
from ....models.heads.spec import BlockHeadSpec, HeadSpec
from ....models.heads.trainable.head import Drafted, Tensors
from ....models.parallel.state import ParallelState
from ....models.weights.sources import holds
from ...config.engine_config import ModelSource

FROZEN = ("embed_tokens.weight", "lm_head.weight", "d2t", "t2d")
MARKOV_OUTPUTS = "markov_head.markov_w2.weight"


class _LMHead(NamedTuple):
    rows: Tensor
    scale: float
    cap: float | None

    def __call__(self, states: Tensor) -> Tensor:
        logits = functional.linear(states if self.scale == 1 else states * self.scale, self.rows)
        return (logits / self.cap).tanh() * self.cap if self.cap else logits


class Vocabulary(NamedTuple):
    """Both LM heads for the same tokens, which are `columns` of the head's logits, or all of them."""

    target: _LMHead
    head: _LMHead
    columns: Tensor | None = None

    def narrowed(self, columns: Tensor) -> "Vocabulary":
        target, head = (each._replace(rows=each.rows[columns]) for each in (self.target, self.head))
        return Vocabulary(target, head, columns)

    def draft_logits(self, weights: Tensors, drafted: Drafted) -> Tensor:
        logits = self.head(drafted.states)
        if drafted.markov_vectors is None:
            return logits
        rows = weights[MARKOV_OUTPUTS]
        rows = rows if self.columns is None else rows.index_select(0, self.columns)
        return logits + functional.linear(drafted.markov_vectors, rows)


class Teacher:
    """`frozen` are the head's own tensors among `FROZEN`."""

    def __init__(
        self, source: ModelSource, spec: HeadSpec, frozen: Tensors, dtype: torch.dtype, device: torch.device
    ) -> None:
        target, blocks = source.spec, spec.blocks
        weights = open_weights(target, source.folder, dtype, device, ParallelState())
        shape = (target.vocab_size, target.hidden_size)
        embedding = rows = weights.take(f"{target.embedding}.weight", *shape)
        if not target.tied_embeddings or holds(weights, "lm_head.weight"):
            rows = weights.take("lm_head.weight", *shape)
        own = {name: each.to(device, dtype if each.is_floating_point() else None) for name, each in frozen.items()}
        self.embedding = own.get("embed_tokens.weight", embedding)
        self.target = _LMHead(rows, target.logits_scale, target.logits_soft_cap)
        self.target_ids = torch.arange(spec.vocab_size, device=device)
        if spec.vocab_size < target.vocab_size:
            self.target_ids += own["d2t"]
            rows = rows[self.target_ids]
        head = _LMHead(own.get("lm_head.weight", rows), blocks.logits_scale, blocks.logits_soft_cap)
        if not isinstance(spec, BlockHeadSpec) and "lm_head.weight" not in own:
            head = head._replace(scale=head.scale * target.logits_scale, cap=target.logits_soft_cap)
        self.vocabulary = Vocabulary(self.target._replace(rows=rows), head)
        held = {each.data_ptr(): each.nbytes for each in (self.embedding, self.target.rows, rows, head.rows)}
        self.size_bytes = sum(held.values())

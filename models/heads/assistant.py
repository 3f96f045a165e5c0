"""Gemma 4's assistant: a few narrow layers that query the target's KV cache, and have none of their own."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...kernels.cluster_logits import cluster_logits
from ...kernels.linear.layer import Linear
from ..errors import StartupError
from ..layers.block import iter_caches
from ..layers.gemma4_block import Gemma4Block
from ..layers.linear import MergedProjections
from ..layers.norm import ResidualNorm
from ..layers.rotary import rope_tables
from ..layers.vocabulary import LMHead, load_vocab_shard, rounded
from ..spec import ModelSpec
from ..weights.checkpoint import TOKEN_ORDERING, Weights
from ..weights.stored import ALL
from .head import DraftHead, HeadContext, HeadOutput, HeadPass
from .spec import AssistantSpec


class _ClusteredHead:
    """Only the tokens of the best clusters get logits. That reads so little that every TP rank does all of it."""

    def __init__(self, weights: Weights, name: str, spec: ModelSpec, own: AssistantSpec) -> None:
        self._token_rows, self._num_kept = weights.take(name, spec.vocab_size, spec.hidden_size), own.kept_clusters
        self._centroids = Linear(weights.take("masked_embedding.centroids.weight", own.num_clusters, spec.hidden_size))
        ordering = weights.take(TOKEN_ORDERING, spec.vocab_size, dtype=torch.int64)
        if not ordering.is_meta and not torch.equal(ordering.sort().values.cpu(), torch.arange(spec.vocab_size)):
            raise StartupError(f"the assistant's weight {TOKEN_ORDERING} must hold each token once. Download it again.")
        self._clusters = ordering.view(own.num_clusters, -1)

    def __call__(self, states: Tensor) -> Tensor:
        chosen = self._centroids(states).topk(self._num_kept, sorted=False).indices
        return cluster_logits(states, self._token_rows, self._clusters, chosen)


class AssistantHead(DraftHead):
    """All drafts of a step are made at the position of the last accepted token, which has no KV yet.

    So its rows have the position before that one, which is the last that they attend to, and RoPE adds one.
    """

    def __init__(self, context: HeadContext) -> None:
        super().__init__(context)
        spec, weights, own, width = context.spec.blocks, context.weights, context.spec, context.hidden_size
        assert isinstance(own, AssistantSpec)
        self._embedding_scale = rounded(own.target_width**0.5, weights.dtype)
        self._pre_projection = MergedProjections(
            weights, [("pre_projection", width, ALL)], 2 * own.target_width
        ).linear()
        tables = rope_tables(spec, spec.max_positions, weights.device, context.ropes)
        ropes = {rope: table[1:] for rope, table in tables.items()}
        self._blocks = [Gemma4Block(weights, layer, spec, ropes) for layer in spec.layers]
        self._norm = ResidualNorm(weights, spec.final_norm, spec)
        self._post_projection = MergedProjections(weights, [("post_projection", own.target_width, ALL)], width).linear()
        name = f"{spec.embedding}.weight" if spec.tied_embeddings else "lm_head.weight"
        self._logits: Callable[[Tensor], Tensor]
        if own.num_clusters:
            self._logits = _ClusteredHead(weights, name, spec, own)
        else:
            self._logits = LMHead(
                weights.parallel, load_vocab_shard(weights, name, spec.vocab_size, width), spec.vocab_size
            )

    def forward(self, tokens: Tensor, states: Tensor, step: HeadPass) -> HeadOutput:
        """The state for logits has the assistant's width, and the one that is fed back has the target's."""
        residual = self._pre_projection(torch.cat([self.context.embed(tokens) * self._embedding_scale, states], dim=1))
        caches = iter_caches(step.cache)
        for block in self._blocks:
            block(residual, None, caches, step.batch)
        normed = self._norm(residual)
        return HeadOutput(for_logits=normed, fed_back=self._post_projection(normed))

    def logits(self, states: Tensor) -> Tensor:
        return self._logits(states)

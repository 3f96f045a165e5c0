"""Multi-token prediction (MTP): layers of the target's own kind, which come in its checkpoint."""

import torch
from torch import Tensor

from ..layers.block import Block, iter_caches
from ..layers.linear import load_column_parallel
from ..layers.norm import ResidualNorm
from ..layers.rotary import RopeTables, rope_tables
from ..layers.vocabulary import Embedding, load_vocab_shard
from ..spec import ModelSpec, MtpLayer
from ..weights.checkpoint import Weights
from .head import DraftHead, HeadContext, HeadOutput, HeadPass


class _Stage:
    def __init__(self, weights: Weights, layer: MtpLayer, spec: ModelSpec, ropes: RopeTables) -> None:
        prefix, _, name = layer.projection.rpartition(".")
        self._embedding_norm = ResidualNorm(weights, layer.embedding_norm, spec)
        self._state_norm = ResidualNorm(weights, layer.state_norm, spec)
        self._projection = load_column_parallel(weights, prefix, {name: spec.hidden_size}, 2 * spec.hidden_size)
        self._block = Block(weights, layer.block, spec, ropes)
        self._norm = ResidualNorm(weights, layer.final_norm, spec)

    def _joined(self, embedded: Tensor, states: Tensor) -> Tensor:
        return self._projection(torch.cat([self._embedding_norm(embedded), self._state_norm(states)], dim=1))

    def fill_cache(self, embedded: Tensor, states: Tensor, step: HeadPass) -> None:
        self._block.fill_cache(self._joined(embedded, states), step.cache[step.stage], step.batch)

    def __call__(self, embedded: Tensor, states: Tensor, step: HeadPass) -> Tensor:
        residual = self._joined(embedded, states)
        return self._norm(residual, self._block(residual, None, iter_caches([step.cache[step.stage]]), step.batch))


class MtpHead(DraftHead):
    def __init__(self, context: HeadContext) -> None:
        super().__init__(context)
        spec, weights = context.spec.blocks, context.weights
        ropes = rope_tables(spec, spec.max_positions, weights.device)
        self._stages = [_Stage(weights, layer, spec, ropes) for layer in spec.mtp_layers]
        self._embed = context.embed
        if name := spec.mtp_layers[0].embedding:
            rows = load_vocab_shard(weights, f"{name}.weight", spec.vocab_size, spec.hidden_size)
            self._embed = Embedding(weights.parallel, rows, spec.vocab_size)

    def forward(self, tokens: Tensor, states: Tensor, step: HeadPass) -> HeadOutput:
        normed = self._stages[step.stage](self._embed(tokens), states, step)
        return HeadOutput(for_logits=normed, fed_back=normed)

    def fill_cache(self, tokens: Tensor, states: Tensor, step: HeadPass) -> None:
        self._stages[step.stage].fill_cache(self._embed(tokens), states, step)

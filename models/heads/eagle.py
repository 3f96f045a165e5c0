"""EAGLE and EAGLE3: dense layers that are trained for a target and published separately."""

from abc import abstractmethod

import torch
from torch import Tensor

from ...kernels.linear.layer import Linear
from ...kernels.norm import add_rms_norm
from ..layers.block import Block, iter_caches, scaled
from ..layers.norm import ResidualNorm
from ..layers.rotary import rope_tables
from .head import DraftHead, HeadContext, HeadOutput, HeadPass
from .vocabulary import load_embedding, load_lm_head, load_target_ids


class _Eagle(DraftHead):
    def __init__(self, context: HeadContext, first_input_width: int) -> None:
        super().__init__(context)
        assert context.spec.eagle is not None
        spec, weights, own = context.spec.blocks, context.weights, context.spec.eagle
        self._own = own
        self._embed = load_embedding(context) if own.has_embedding else context.embed
        self._logits = load_lm_head(context) if own.has_lm_head else context.logits
        ropes = rope_tables(spec, spec.max_positions, weights.device)
        (attention, mlp), *later = spec.layers
        self._first = Block(weights, (attention._replace(norm=None), mlp), spec, ropes, first_input_width)
        self._later = [Block(weights, layer, spec, ropes) for layer in later]

    @abstractmethod
    def _inputs(self, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """The residual, and the input of the first attention."""

    def fill_cache(self, tokens: Tensor, states: Tensor, step: HeadPass) -> None:
        _, first_input = self._inputs(tokens, states)
        self._first.fill_cache(first_input, step.cache[0], step.batch)

    def _run_blocks(self, residual: Tensor, first_input: Tensor, step: HeadPass) -> Tensor:
        """Returns the last update, which is not yet in `residual`."""
        update, caches = first_input, iter_caches(step.cache)
        for block in (self._first, *self._later):
            update = block(residual, update, caches, step.batch)
        return update

    def logits(self, states: Tensor) -> Tensor:
        return self._logits(scaled(states, self.context.spec.blocks.logits_scale))


class EagleHead(_Eagle):
    def __init__(self, context: HeadContext) -> None:
        width = context.hidden_size
        super().__init__(context, width)
        bias = context.weight("fc.bias", width) if self._own.has_fc_bias else None
        self._fc = Linear(context.weight("fc.weight", width, 2 * width), bias)

    def _inputs(self, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        residual = self._fc(torch.cat([self._embed(tokens), states], dim=1))
        return residual, residual

    def forward(self, tokens: Tensor, states: Tensor, step: HeadPass) -> HeadOutput:
        residual, first_input = self._inputs(tokens, states)
        update = self._run_blocks(residual, first_input, step)
        total = residual.add_(update)
        return HeadOutput(for_logits=total, fed_back=total)


class Eagle3Head(_Eagle):
    def __init__(self, context: HeadContext) -> None:
        spec, weights, width = context.spec.blocks, context.weights, context.hidden_size
        super().__init__(context, 2 * width)
        own, num_aux = self._own, len(context.spec.aux_layers)
        self._fc = Linear(context.weight("fc.weight", width, num_aux * own.target_width))
        self._aux_norms = []
        if own.norm_before_fc:
            self._aux_norms = [context.weight("input_norm.weight", num_aux * own.target_width)]
        elif own.fc_norm:
            self._aux_norms = [context.weight(f"fc_norm.{index}.weight", own.target_width) for index in range(num_aux)]
        self._embedding_norm = ResidualNorm(weights, f"{own.first_block}.input_layernorm", spec)
        self._state_norm = ResidualNorm(weights, f"{own.first_block}.hidden_norm", spec)
        self._norm = ResidualNorm(weights, "norm", spec)
        self.target_ids = load_target_ids(context)

    def read_target(self, states: Tensor) -> Tensor:
        if self._aux_norms:
            parts = zip(states.chunk(len(self._aux_norms), dim=1), self._aux_norms, strict=True)
            eps = self.context.spec.blocks.norm_eps
            states = torch.cat([add_rms_norm(part.contiguous(), None, weight, eps) for part, weight in parts], dim=1)
        return self._fc(states)

    def logits(self, states: Tensor) -> Tensor:
        logits = super().logits(states)
        # The target's matrix has rows for the tokens that a reduced vocabulary leaves out.
        return logits if self._own.has_lm_head or self.target_ids is None else logits.index_select(1, self.target_ids)

    def _inputs(self, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._state_norm(states)
        joined = torch.cat([self._embedding_norm(self._embed(tokens)), normed], dim=1)
        return normed if self._own.norm_before_residual else states, joined

    def forward(self, tokens: Tensor, states: Tensor, step: HeadPass) -> HeadOutput:
        residual, joined = self._inputs(tokens, states)
        output = self._norm(residual, self._run_blocks(residual, joined, step))
        return HeadOutput(for_logits=output, fed_back=output if self._own.norm_output else residual)

from collections.abc import Sequence
from typing import Any

import torch

from outrider.engine import DraftHead, HeadOutput, TokenDrafter


class Repeat(TokenDrafter):
    """Bets that the newest token comes again."""

    def propose(self, token_ids: Sequence[int], max_drafts: int) -> list[int]:
        return [token_ids[-1]] * max_drafts


class Mixer(DraftHead):
    """One matrix from the token's embedding and the state before it to the next state."""

    def __init__(self, context: Any) -> None:
        super().__init__(context)
        self.mix = context.weight("mix.weight", context.hidden_size, 2 * context.hidden_size)

    def forward(self, tokens: torch.Tensor, states: torch.Tensor, step: Any) -> HeadOutput:
        mixed = torch.cat([self.context.embed(tokens), states], dim=1) @ self.mix.T
        return HeadOutput(for_logits=torch.rms_norm(mixed, mixed.shape[1:]), fed_back=mixed)

"""How many drafts a scheduler grants: what the draft role wishes for, under the operator's limits."""

from ..config.resolved import EngineConfig
from ..messages import Depths, Wishes
from .sequence import Sequence


class DepthRules:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self.ceiling = self.most = config.depth
        self.reset()

    def reset(self) -> None:
        """For each epoch. The ceiling stays."""
        config = self._config
        self.has_draft_role = config.depth > 0
        depth = 0 if config.adapts_depth else config.depth
        self._from_head, self._from_role = Depths(depth), Depths(depth if config.draft or config.lookup_method else 0)

    def grant(self, wishes: Wishes) -> None:
        if self.has_draft_role:
            self._from_head, self._from_role = wishes.from_head, wishes.from_role

    def lose_draft_role(self) -> None:
        self.has_draft_role, self._from_role = False, Depths()

    def begin_step(self, num_requests: int) -> None:
        if self._config.depth:
            self.most = min(self.ceiling, self._config.speculation.depth_for(num_requests))

    def from_role(self, sequence: Sequence) -> int:
        request = sequence.request
        is_fixed = request.prediction and self.has_draft_role and not self._config.adapts_depth
        return min(self.most if is_fixed else self._from_role.of(request.request_id), request.max_drafts, self.most)

    def from_head(self, sequence: Sequence) -> int:
        """How many a head should make after the next step that samples. That step and the next add a token."""
        head, request = self._config.head, sequence.request
        if head is None or not (wished := self._from_head.of(request.request_id)):
            return 0
        positions_left = head.spec.blocks.max_positions - (request.max_len - sequence.room)
        return max(0, min(wished, request.max_drafts, self.most, sequence.room - 2, positions_left))

"""The one place that decides how many drafts each request gets in a step.

The inputs are the configured depth or the adaptive policy's recommendation, the operator's limits, and what fits.
The result goes into the plan. A drafter may deliver fewer drafts than the plan has rows for, and never more.
"""

from msgspec import Struct

from ..config.engine_config import EngineConfig
from ..messages import DepthByRequest, DraftLengths
from .sequence import Sequence


class StepDepth(Struct, frozen=True):
    """Each request gets one in each step, and a named tuple takes much longer to make."""

    max_drafts: int = 0  # rows to verify
    neural_drafts: int = 0  # how many of them the draft model or head fills, unless a lookup is better
    awaits_drafts: bool = False  # some come from the draft role, so the forward pass waits for it


class DepthController:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self.depth_limit = config.num_speculative_tokens  # the operator's, which survives rebuilds
        self.max_depth = config.num_speculative_tokens  # for this step's batch size
        self._always_looks_up = config.drafts_given_tokens and not config.adapts_depth
        self.reset()

    def reset(self, head_version: int = 0) -> None:
        config, self.head_version = self._config, head_version
        self.has_draft_role = config.num_speculative_tokens > 0
        # An adaptive engine has no drafts until the policy recommends some.
        depth = 0 if config.adapts_depth else config.num_speculative_tokens
        self._neural = DepthByRequest(depth if config.head or config.draft else 0)
        self._lookup = DepthByRequest(depth if config.lookup_method else 0)
        self._cuts, self.wants_confidences = False, config.cuts_drafts

    def take_recommendation(self, lengths: DraftLengths) -> None:
        if self.has_draft_role:
            self._neural, self._lookup, self._cuts = lengths.neural, lengths.lookup, lengths.cuts
            self.wants_confidences = lengths.wants_confidences

    def lose_draft_role(self) -> None:
        """A head runs on the target's ranks, so it goes on at its last depth."""
        self.has_draft_role = self._cuts = self.wants_confidences = False
        self._lookup = DepthByRequest()
        if not self._config.head:
            self._neural = DepthByRequest()

    def begin_step(self, num_requests: int) -> None:
        if self._config.num_speculative_tokens:
            self.max_depth = min(self.depth_limit, self._config.speculation.depth_for(num_requests))

    def max_draft_rows(self, num_requests: int) -> int:
        """For a whole step. The policy keeps to it too, but its recommendation can be for fewer requests."""
        return self._config.max_draft_rows(num_requests) if self._config.adapts_depth else self._config.max_batch_rows

    def to_verify(self, sequence: Sequence, spare_rows: int) -> StepDepth:
        """For a decoding request in this step."""
        request, has_head = sequence.request, self._config.head is not None
        limit = min(request.max_drafts, self.max_depth, spare_rows, sequence.tokens_left - 1)
        # A head made this step's drafts at the end of the last one.
        neural = min(limit, sequence.next_drafts if has_head else self._neural.of(request.request_id))
        lookup = min(limit, self._lookup.of(request.request_id))
        if (request.prediction or request.grammar) and self.has_draft_role and self._always_looks_up:
            lookup = limit
        awaits_drafts = lookup > 0 or (neural > 0 and (self._cuts or not has_head))
        return StepDepth(max(neural, lookup), neural, awaits_drafts)

    def for_head(self, sequence: Sequence, is_prefill: bool = False) -> int:
        """The drafts that a head makes at the end of this step, for the next."""
        head, request = self._config.head, sequence.request
        if head is None or not (depth := self._neural.of(request.request_id)):
            return 0
        if self._config.training and not self.head_version:
            return 0
        # This step and the next each add one token of the target's own.
        tokens_left = sequence.tokens_left - 2
        positions_left = head.spec.blocks.max_positions - (request.max_len - sequence.tokens_left)
        depth = min(depth, request.max_drafts, self.max_depth, tokens_left, positions_left)
        if is_prefill:
            # The depth may have risen since the prompt got its blocks.
            num_slots = sequence.allocation.groups[0].end * self._config.options.block_size
            while depth > 0 and sequence.slots_after_step(head.spec.lookahead(depth)) > num_slots:
                depth -= 1
        return max(0, depth)

    def lookahead(self, sequence: Sequence) -> int:
        """The KV slots that a head needs beyond the target's."""
        return self._config.head.spec.lookahead(self.for_head(sequence)) if self._config.head else 0

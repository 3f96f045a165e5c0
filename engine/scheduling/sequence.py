"""What the scheduler knows of one request."""

import hashlib

from ..messages import Request
from .blocks import block_hash


class Sequence:
    def __init__(self, request: Request, block_size: int, has_draft_kv: bool, reply_to: str, salt: str) -> None:
        self.request, self.reply_to, self.salt = request, reply_to, salt
        self.token_ids = request.prompt_ids + request.resume_output_ids  # committed
        self.num_outputs = 0  # in this epoch
        self.first_step_s: float | None = None
        self.first_token_s = 0.0
        self.was_preempted = False
        self.ended = False
        self.is_answered = False  # it ended by a stop or its length
        self.is_captured = False
        self._block_size = block_size
        # Blocks without the draft model's keys and values must not be offered to a request that needs them.
        self._root_hash = hashlib.sha256(bytes([has_draft_kv]) + salt.encode()).digest()
        self._hashes: list[bytes] = []
        self.take_slot(-1, [])

    def take_slot(self, slot: int, cached_blocks: list[int]) -> None:
        self.slot = slot
        self.blocks = cached_blocks
        self.num_announced_blocks = 0  # named in a plan
        self.num_published_blocks = len(cached_blocks)
        self.prefill_end = len(self.token_ids)
        self.num_cached = self.next_prefill = len(cached_blocks) * self._block_size
        self.is_received = False
        self.next_drafts = 0  # the most that the next step can verify
        self.steps_in_flight = 0
        # Bounds on what the unacknowledged steps add.
        self.fewest_in_flight = 0
        self.most_in_flight = 0

    def hashes(self, num_blocks: int) -> list[bytes]:
        size = self._block_size
        for index in range(len(self._hashes), num_blocks):
            parent = self._hashes[-1] if index else self._root_hash
            self._hashes.append(block_hash(parent, self.token_ids[index * size : (index + 1) * size]))
        return self._hashes[:num_blocks]

    @property
    def scores_prompt(self) -> bool:
        """The cache holds no logits, so such a prompt is computed whole."""
        return self.request.scoring.num_prompt_top >= 0 and len(self.token_ids) == len(self.request.prompt_ids)

    @property
    def prefill_left(self) -> int:
        return self.prefill_end - self.next_prefill

    @property
    def room(self) -> int:
        """The most tokens that could still be wanted after the steps in flight."""
        return self.request.max_len - len(self.token_ids) - self.fewest_in_flight

    def cells_after_step(self, num_ahead: int) -> int:
        """The most positions written by a step that goes so far beyond its newest token. The last is never fed."""
        return min(len(self.token_ids) + self.most_in_flight + num_ahead, self.request.max_len - 1)

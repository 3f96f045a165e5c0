"""What the scheduler knows of one request."""

import hashlib

from ..messages import Request
from .kv_cache.block_pool import block_hash

# Computing fewer again costs less than waiting for a step or two.
_MIN_SHARED_TOKENS = 64


class Sequence:
    def __init__(self, request: Request, block_size: int, has_draft_kv: bool, reply_to: str, salt: str) -> None:
        self.request, self.reply_to, self.salt = request, reply_to, salt
        self.token_ids = request.prompt_ids + request.resume_output_ids  # committed
        self.num_output_steps = 0  # in this epoch
        self.first_step_s: float | None = None
        self.first_token_s = 0.0
        self.was_preempted = False
        self.ended = False
        self.finished_normally = False  # it ended by a stop or its length, and not by an abort or error
        self.is_captured = False
        self._block_size = block_size
        # A request that needs the draft model's KV must not hit blocks that lack it.
        self._root_hash = hashlib.sha256(bytes([has_draft_kv]) + salt.encode()).digest()
        self._hashes: list[bytes] = []
        self.take_index(-1, [])

    def take_index(self, request_index: int, cached_blocks: list[int]) -> None:
        self.request_index = request_index
        self.blocks = cached_blocks
        self.num_announced_blocks = 0  # already sent in a plan
        self.num_cached_blocks = len(cached_blocks)
        self.prefill_end = len(self.token_ids)
        self.num_cached = self.next_prefill = len(cached_blocks) * self._block_size
        self.is_received = False
        self.next_drafts = 0  # drafts that the head has made for the next step
        self.steps_in_flight = 0
        # Bounds on the tokens that the steps in flight will add.
        self.min_in_flight = 0
        self.max_in_flight = 0

    def hashes(self, num_blocks: int) -> list[bytes]:
        size = self._block_size
        for index in range(len(self._hashes), num_blocks):
            parent = self._hashes[-1] if index else self._root_hash
            self._hashes.append(block_hash(parent, self.token_ids[index * size : (index + 1) * size]))
        return self._hashes[:num_blocks]

    @property
    def wants_prompt_logprobs(self) -> bool:
        """Prompt logprobs need every position's logits, so such a request skips the prefix cache."""
        return self.request.logprobs.num_prompt_top >= 0 and len(self.token_ids) == len(self.request.prompt_ids)

    @property
    def may_hit_cache(self) -> bool:
        return not (self.wants_prompt_logprobs or self.is_captured)

    @property
    def family(self) -> str:
        """Equal for the `n` choices of one prompt."""
        return self.request.follows or self.request.request_id

    @property
    def is_in_long_prefill(self) -> bool:
        """Whether it is computing enough of its prompt to be worth another choice's wait."""
        num_computed = self.prefill_end - self.num_cached
        return not self.num_output_steps and num_computed > max(_MIN_SHARED_TOKENS, 2 * self._block_size)

    @property
    def prefill_left(self) -> int:
        return self.prefill_end - self.next_prefill

    @property
    def tokens_left(self) -> int:
        """An upper bound on the tokens that it may still generate after the steps in flight."""
        return self.request.max_len - len(self.token_ids) - self.min_in_flight

    def slots_after_step(self, num_ahead: int) -> int:
        """An upper bound on the KV slots in use after a step that goes `num_ahead` beyond the last token.

        A request's final token is never an input, so it needs no slot.
        """
        return min(len(self.token_ids) + self.max_in_flight + num_ahead, self.request.max_len - 1)

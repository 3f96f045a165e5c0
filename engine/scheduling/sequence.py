"""What the scheduler knows of one request."""

from array import array
from collections.abc import Iterator
from hashlib import sha256

from ..requests.types import Request
from .kv_cache.allocation import Allocation

# Computing fewer again costs less than waiting for a step or two.
_MIN_SHARED_TOKENS = 64
# Enough to spread the cost of a call, and few enough that little is hashed beyond a prefix cache miss.
_BLOCKS_HASHED_AT_ONCE = 64


class Sequence:
    def __init__(self, request: Request, block_size: int, has_draft_kv: bool, reply_to: str, salt: str) -> None:
        self.request, self.reply_to, self.salt = request, reply_to, salt
        self.token_ids = request.prompt_ids + request.resume_output_ids  # committed
        self.num_output_steps = 0  # in this epoch
        self.first_step_s: float | None = None
        self.first_token_s = 0.0
        self.last_batch = 0  # the number of the last that it was in
        self.was_preempted = False
        self.ended = False
        self.finished_normally = False  # it ended by a stop or its length, and not by an abort or error
        self.is_captured = False
        self._block_size = block_size
        # A request that needs the draft model's KV must not hit blocks that lack it.
        self._root_hash = sha256(bytes([has_draft_kv]) + salt.encode()).digest()
        self._hashes: list[bytes] = []
        self.request_index = -1
        self.take_blocks(Allocation(), num_cached=0, first_row=0, is_received=False)

    def take_blocks(self, allocation: Allocation, num_cached: int, first_row: int, is_received: bool) -> None:
        self.allocation, self.num_cached = allocation, num_cached
        self.next_prefill, self.prefill_end = first_row, len(self.token_ids)
        self.is_received = is_received  # a KV transfer brings the rest of its prompt
        self.next_drafts = 0  # drafts that the head has made for the next step
        self.steps_in_flight = 0
        # Bounds on the tokens that the steps in flight will add.
        self.min_in_flight = 0
        self.max_in_flight = 0

    def hashes(self, num_blocks: int) -> Iterator[bytes]:
        """Lazily, so that a prompt's first step waits only for the hashes of its cached blocks."""
        for start in range(0, num_blocks, _BLOCKS_HASHED_AT_ONCE):
            end = min(start + _BLOCKS_HASHED_AT_ONCE, num_blocks)
            yield from self.hash_blocks(end)[start:end]

    def hash_blocks(self, num_blocks: int) -> list[bytes]:
        """The hashes so far, which cover at least `num_blocks`."""
        hashes, size = self._hashes, self._block_size
        # Python fills an unsigned array four times faster than a signed one.
        tokens = array("I", self.token_ids[len(hashes) * size : num_blocks * size])
        packed, size_bytes = tokens.tobytes(), size * tokens.itemsize
        digest = hashes[-1] if hashes else self._root_hash
        for start in range(0, len(packed), size_bytes):
            hashes.append(digest := sha256(digest + packed[start : start + size_bytes]).digest())
        return hashes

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

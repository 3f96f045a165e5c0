"""What the target's cache groups need of the KV pool."""

from bisect import bisect_right
from typing import NamedTuple

from ...models.cache_layout import CacheLayout

# A chat's next turn may lack this many of a prompt's last tokens, such as those that open the thinking.
MIN_TAIL_TOKENS = 8


class CacheConfig(NamedTuple):
    layout: CacheLayout
    block_size: int
    step_slots: int  # the most that one step adds to a request
    state_slots: int  # of one saved recurrent state
    # Hidden states are not cached, so each of a head's stages needs one cached position recomputed.
    num_recomputed: int
    has_transfers: bool

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    @property
    def state_blocks(self) -> int:
        return self.blocks_for(self.state_slots)

    @property
    def tail_tokens(self) -> int:
        """Windows and states are kept for this far before a prompt's end."""
        return max(MIN_TAIL_TOKENS, self.num_recomputed)

    def handover_position(self, num_prompt_tokens: int) -> int:
        """A KV transfer brings all that is needed to go on from here, whatever the decode engine's drafter."""
        return max(0, num_prompt_tokens - 1 - self.tail_tokens)

    def request_blocks(self, num_tokens: int) -> int:
        """The most blocks that a request of that length needs at once."""
        total, whole = self.state_blocks if self.has_transfers else 0, self.blocks_for(num_tokens)
        for window, num_tables in self.layout.groups:
            # A request that will be leased keeps its blocks from the end of its prompt on.
            kept = window + self.tail_tokens + self.step_slots if window and not self.has_transfers else num_tokens
            # One more block, since a window can start anywhere in one.
            total += num_tables * min(whole, self.blocks_for(kept) + 1)
        return total

    def longest_request(self, num_blocks: int, limit: int) -> int:
        """The most tokens, up to `limit`, of a request that fits in that many blocks."""
        return bisect_right(range(1, limit + 1), num_blocks, key=self.request_blocks)

    def capacity_tokens(self, num_blocks: int, max_len: int) -> int:
        """How many tokens that many blocks hold, in requests of `max_len`."""
        return num_blocks * self.block_size * self.blocks_for(max_len) // self.request_blocks(max_len)

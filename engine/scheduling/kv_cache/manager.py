"""The KV cache manager: gives requests their blocks in every cache group, from one pool."""

from itertools import chain

from ...config.engine_config import EngineConfig
from ...transfer.protocol import Extents
from ..sequence import Sequence
from .allocation import Allocation, HeldBlocks
from .block_pool import BlockPool
from .events import KVEvents
from .paged_group import PagedGroup
from .saved_states import SavedStates


class KVCacheManager:
    """For one epoch."""

    def __init__(self, config: EngineConfig, num_blocks: int, events: KVEvents | None) -> None:
        self._config, self._caches_prefixes, self._events = config.cache, config.caches_prefixes, events
        self._block_size = config.cache.block_size
        self.pool = pool = BlockPool(num_blocks, events.note_evicted if events else None)
        self._groups = [PagedGroup(config.cache, pool, *each) for each in enumerate(config.cache.layout.groups)]
        self._states = SavedStates(config.cache, pool) if config.cache.state_slots else None
        self._has_window = any(group.window for group in self._groups)

    def _held(self, sequence: Sequence) -> "zip[tuple[PagedGroup, HeldBlocks]]":
        return zip(self._groups, sequence.allocation.groups, strict=True)

    def _handover(self, sequence: Sequence) -> int:
        return self._config.handover_position(len(sequence.request.prompt_ids))

    def admit(self, sequence: Sequence, num_slots: int, num_spare: int, may_receive: bool) -> bool:
        """Gives a request its cache hit and its first blocks, if `num_spare` are then left.

        It gets slots for its whole prompt, so that no prefill is left half done. A window gets only its first chunk's.
        """
        config, request = self._config, sequence.request
        shared = self._shared_prefix(sequence)
        num_hit = self._longest_hit(sequence, shared, num_slots)
        # The last token is always computed, for its logits.
        end = len(request.prompt_ids) - 1
        receives = may_receive and not sequence.wants_prompt_logprobs and num_hit * self._block_size < end
        if receives:
            num_hit = min(len(shared), end // self._block_size)
        allocation = self._hit(sequence, shared[:num_hit], num_hit, receives)
        start = self._first_row(sequence, end if receives else num_hit * self._block_size, receives)
        first_chunk_end = min(num_slots, max(start + config.step_slots, end if receives else 0))
        pairs = list(zip(self._groups, allocation.groups, strict=True))
        wanted = [(group, held, first_chunk_end if group.window else num_slots) for group, held in pairs]
        hits = [*chain.from_iterable(held.blocks for held in allocation.groups), *allocation.states]
        states = self._states if self._handover(sequence) and (receives or request.wants_lease) else None
        missing = sum(group.count_missing(held, count) for group, held, count in wanted)
        missing += states.size if states else 0
        if missing + self.pool.count_unreferenced(hits) + num_spare > self.pool.num_available:
            return False

        self.pool.add_refs(hits)
        for group, held, count in wanted:
            group.extend(held, count)
        if states:
            allocation.handover = states.allocate()
            allocation.restored = allocation.handover if receives else allocation.restored
        sequence.take_blocks(allocation, num_hit * self._block_size, start, receives)
        self._choose_resume_points(sequence, len(shared) * self._block_size)
        return True

    def _max_hit_blocks(self, sequence: Sequence) -> int:
        if not (self._caches_prefixes and sequence.may_hit_cache):
            return 0
        length = len(sequence.token_ids)
        if sequence.request.wants_lease and (self._states or self._has_window):
            # A later hit would skip the state, or part of the window, that the lease must hold.
            length = max(1, self._handover(sequence))
        return (length - 1) // self._block_size

    def _shared_prefix(self, sequence: Sequence) -> list[int]:
        """The first group's cached blocks, if it keeps all."""
        return [] if self._groups[0].window else self.pool.find_prefix(sequence.hashes(self._max_hit_blocks(sequence)))

    def _longest_hit(self, sequence: Sequence, shared: list[int], num_slots: int) -> int:
        """In blocks. Every group must be able to go on from there."""
        count = self._max_hit_blocks(sequence) if self._groups[0].window else len(shared)
        others: list[PagedGroup | SavedStates] = [group for group in self._groups if group.window]
        if states := self._states:
            # It would wait for ever if the pool cannot hold the saved state too.
            if self._config.request_blocks(num_slots) + states.size > self.pool.num_blocks:
                return 0
            others.append(states)
        hashes = sequence.hash_blocks(count)
        while others and (shorter := min(each.longest_hit(hashes, count) for each in others)) < count:
            count = shorter
        return count

    def _hit(self, sequence: Sequence, shared: list[int], num_blocks: int, receives: bool) -> Allocation:
        """A transfer brings whole windows and states, so then only the groups that keep all their blocks hit."""
        allocation, hashes = Allocation(), sequence.hash_blocks(num_blocks)
        for group in self._groups:
            if not group.window:
                allocation.groups.append(HeldBlocks(0, shared, num_blocks))
            elif receives:
                allocation.groups.append(group.to_receive(self._handover(sequence)))
            else:
                allocation.groups.append(group.hit(hashes, num_blocks))
        if self._states and not receives:
            allocation.restored = self._states.find(hashes, num_blocks)
        return allocation

    def _first_row(self, sequence: Sequence, num_cached: int, receives: bool) -> int:
        if receives and self._states:
            return self._handover(sequence)
        return max(0, num_cached - self._config.num_recomputed)

    def _choose_resume_points(self, sequence: Sequence, num_shared: int) -> None:
        """Its own hit, the point where it branches off an earlier request, and a point just before its end."""
        if not (self._caches_prefixes and (self._states or self._has_window)):
            return
        last = max(0, sequence.prefill_end - self._config.tail_tokens) // self._block_size * self._block_size
        sequence.allocation.resume_points = sorted({sequence.num_cached, min(num_shared, last), last})
        if self._states:
            hashes = sequence.hash_blocks(sequence.allocation.resume_points[-1] // self._block_size)
            self._states.plan_saves(sequence.allocation, hashes, sequence.next_prefill)

    def max_chunk(self, sequence: Sequence) -> int:
        """A prefill chunk ends where a state is to be saved."""
        allocation, start = sequence.allocation, sequence.next_prefill
        stops = [sequence.prefill_end, *allocation.to_save]
        if allocation.handover is not None:
            stops.append(self._handover(sequence))
        return min(stop for stop in stops if stop > start) - start

    def can_extend(self, wanted: dict[Sequence, int]) -> bool:
        """Whether the pool can give each of these requests that many slots."""
        missing = 0
        for sequence, num_slots in wanted.items():
            for group, held in self._held(sequence):
                missing += group.count_missing(held, num_slots)
        return missing <= self.pool.num_available

    def extend(self, sequence: Sequence, num_slots: int) -> list[list[int]]:
        """Allocates that many slots. Returns the blocks that no plan has named yet, by table."""
        tables, ends = [], []
        for group, held in self._held(sequence):
            group.extend(held, num_slots)
            tables += group.announce(held)
            ends.append(held.end)
        sequence.allocation.num_slots = self._block_size * min(ends)
        return tables

    def state_to_restore(self, sequence: Sequence) -> list[int]:
        block = sequence.allocation.restored
        return [] if block is None else self.pool.with_linked(block)

    def state_to_save(self, sequence: Sequence, position: int, num_spare: int) -> list[int]:
        """For a prefill chunk that ends at `position`."""
        if not self._states:
            return []
        return self._states.save(sequence.allocation, position, position == self._handover(sequence), num_spare)

    def cache(self, sequence: Sequence, num_computed: int) -> None:
        """Caches the full blocks among the request's first `num_computed` tokens."""
        if not self._caches_prefixes:
            return
        if self._states:
            # No hit can end in later blocks, and the next turn would take their end for a branch.
            num_computed = min(num_computed, sequence.allocation.resume_points[-1])
        if (num_full := num_computed // self._block_size) <= sequence.allocation.num_full:
            return
        sequence.allocation.num_full = num_full
        for group, held in self._held(sequence):
            if num_full > held.num_cached:
                new = group.cache(held, hashes := sequence.hash_blocks(num_full), num_full)
                if self._events and group is self._groups[0]:
                    self._events.note_cached(sequence, new, hashes)

    def commit(self, sequence: Sequence, end: int) -> None:
        """Its KV before `end` is final, and no later row comes before that position."""
        self.cache(sequence, end)
        if self._states:
            self._states.commit(sequence.allocation, end)
        if self._has_window:
            position = min(end, self._handover(sequence)) if sequence.request.wants_lease else end
            for group, held in self._held(sequence):
                group.slide(held, position, sequence.allocation.resume_points)

    def _extents(self, sequence: Sequence, start: int) -> tuple[Extents, list[int]]:
        """What a transfer moves, and the blocks that stand for it. `start` is for groups that keep all."""
        end, tables, blocks = len(sequence.request.prompt_ids) - 1, [], []
        for group, held in self._held(sequence):
            first = group.first_position(self._handover(sequence)) if group.window else start
            tables += group.extents(held, first, end)
            blocks += group.blocks_between(held, first, end)
        if (state := sequence.allocation.handover) is None:
            return Extents(tables, end), blocks
        return Extents(tables, end, self.pool.with_linked(state)), [*blocks, state]

    def lend(self, sequence: Sequence) -> tuple[Extents, list[int]]:
        """Holds the prompt for a decode engine, until the returned blocks are released."""
        extents, blocks = self._extents(sequence, 0)
        self.pool.add_refs(blocks)
        return extents, blocks

    def to_fill(self, sequence: Sequence) -> Extents:
        return self._extents(sequence, sequence.num_cached)[0]

    def quarantine(self, sequence: Sequence) -> list[int]:
        """Holds the blocks that an abandoned transfer may still write, until they are released."""
        _, blocks = self._extents(sequence, sequence.num_cached)
        self.pool.add_refs(blocks)
        return blocks

    def free(self, sequence: Sequence) -> None:
        allocation, sequence.allocation = sequence.allocation, Allocation()
        self.pool.release(allocation.states)
        if self._states and allocation.resume_points:
            num_blocks = allocation.resume_points[-1] // self._block_size
            self._states.refresh(sequence.hash_blocks(num_blocks), num_blocks)
        # The first group last, since a later request that finds its blocks can save the others again.
        for held in reversed(allocation.groups):
            self.pool.release(held.blocks)

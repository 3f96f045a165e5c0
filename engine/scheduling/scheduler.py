"""The scheduler role: decides each step from upper bounds, without waiting to learn what the last one accepted."""

import time
from collections import deque
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from ..capture.orders import CaptureNews
from ..config.resolved import EngineConfig
from ..layout import VERIFIER
from ..messages import (
    DECODING,
    Abort,
    Ceiling,
    Commit,
    Compiled,
    DraftsOff,
    Entry,
    Go,
    Heartbeat,
    Join,
    Message,
    Reject,
    Request,
    Submit,
    Wishes,
)
from ..metrics import SchedulerMetrics
from ..role import Epoch, Post, Role
from ..supervision.crashes import OUTPUTS_TO_CLEAR
from ..transfer.orders import Fetched, LeaseEnded, Settled
from .backlog import Backlog, queued_tokens
from .blocks import BlockPool
from .cache_resets import CacheResets
from .captures import CaptureBooks
from .depths import DepthRules
from .issuer import Issuer
from .request_stats import RequestStats
from .sequence import Sequence
from .transfers import TransferBooks

_priority = attrgetter("request.priority")


class _Work(NamedTuple):
    sequence: Sequence
    num_tokens: int
    max_drafts: int
    missing_blocks: int
    awaits_drafts: bool = False


class Scheduler(Role):
    def __init__(self, config: EngineConfig, post: Post) -> None:
        super().__init__(config, post)
        self._metrics = SchedulerMetrics(config, post.seat.group, self.registry)
        self._stats = RequestStats(self._metrics, self.clock)
        self._captures = CaptureBooks(self)
        self._resets = CacheResets()
        self._has_started = False
        self._metrics.queued_tokens.set_function(lambda: self.backlog().queued_tokens)
        self._depths = DepthRules(config)
        self._metrics.ceiling.set_function(lambda: self._depths.ceiling)

    def start(self, epoch: Epoch) -> None:
        super().start(epoch)
        self._pool = BlockPool(epoch.num_blocks)
        self._depths.reset()
        self._issuer = Issuer(self, self._depths)
        self._transfers = TransferBooks(self, self._pool)
        self._is_board_stale = False
        self._compiling: dict[str, Sequence] = {}  # kept apart, so that a slow grammar holds up no other request
        self._following: dict[str, Sequence] = {}  # they wait for another request's transfer
        self._waiting: dict[str, Sequence] = {}  # in order of arrival
        self._preempted: deque[Sequence] = deque()
        self._seated: dict[str, Sequence] = {}  # they have their slot and blocks, and join the next step
        self._running: dict[str, Sequence] = {}  # oldest first
        self._free_slots = list(reversed(range(self.config.max_requests)))
        self._in_flight: deque[list[tuple[Sequence, Entry]]] = deque()  # batches, from their offer to their commit
        self._has_started = True

    def receive(self, message: Message) -> None:
        if isinstance(message, Commit):
            self._metrics.steps.inc()
            if self._issuer.end_step():
                self._commit(message)
        elif isinstance(message, Go):
            self._issuer.issue(message.header, message.has_batch)
        elif isinstance(message, Compiled):
            if sequence := self._compiling.pop(message.request_id, None):
                self._enqueue(sequence)
        elif isinstance(message, DraftsOff):
            self._depths.lose_draft_role()
        elif isinstance(message, Wishes):
            self._depths.grant(message)
        elif isinstance(message, Ceiling):
            self._depths.ceiling = message.depth
        elif isinstance(message, Submit):
            self._submit(message.request, message.reply_to)
            # Sent on from here, it reaches the verifier in order with the plans.
            self.send(self.colleague(VERIFIER), message)
        elif isinstance(message, Abort):
            self._abort(message.request_id)
            self.send(self.colleague(VERIFIER), message)
        elif isinstance(message, Heartbeat):
            self.send(self.colleague(VERIFIER), message)
        elif isinstance(message, Fetched) and message.request_id in self._transfers.wanted:
            self._end_transfer(message.request_id, message.failure)
        elif isinstance(message, Settled):
            self._transfers.settle(message.request_id)
        elif isinstance(message, LeaseEnded):
            self._transfers.end_lease(message.request_id)
        elif isinstance(message, CaptureNews):
            self._captures.note(message)

    def backlog(self) -> Backlog:
        """Called from another thread, so that no step pays for it. Each queue is copied in one go."""
        if not self._has_started:
            return Backlog()
        queues = (self._compiling.values(), self._following.values(), self._waiting.values(), self._preempted)
        waiting = [each for queue in queues for each in list(queue)]
        seated = [*self._running.values(), *self._seated.values()]
        shares_free = (
            len(self._free_slots) / self.config.max_requests,
            self._pool.num_available / self._pool.num_blocks,
        )
        is_idle = not (waiting or seated or self._transfers.filling or self._transfers.leased)
        return Backlog(queued_tokens(waiting, seated), 1 - min(shares_free), is_idle)

    def reset_prefix_cache(self, tenant_id: str = "") -> None:
        """Of that tenant, or of all. It may be called from another thread, and holds for each later `Submit`."""
        self._resets.reset(tenant_id)

    def _submit(self, request: Request, reply_to: str) -> None:
        has_draft_kv = self.config.draft is not None and request.max_drafts > 0
        salt = self._resets.salt_for(request.cache_salt)
        sequence = Sequence(request, self.config.options.block_size, has_draft_kv, reply_to, salt)
        sequence.is_captured = request.capture is not None and self._captures.is_on
        self._transfers.want(sequence)
        if request.grammar:
            self._compiling[request.request_id] = sequence
        else:
            self._enqueue(sequence)

    def _enqueue(self, sequence: Sequence) -> None:
        queue = self._following if sequence.request.follows in self._transfers.wanted else self._waiting
        queue[sequence.request.request_id] = sequence

    def tick(self) -> bool:
        for request_id in list(self._following):
            self._enqueue(self._following.pop(request_id))
        while len(self._in_flight) < self.config.steps_in_flight and self._issuer.takes_batch and self._plan_step():
            pass
        self._issuer.report_progress()
        if self._is_board_stale:
            self._show_requests()
        leased, quarantined = self._transfers.leased.values(), self._transfers.quarantined.values()
        if not (self._running or self._in_flight or self._seated or self._transfers.filling):
            self._pool.audit_idle(leased, quarantined)
        self._metrics.running.set(len(self._running))
        queues = (self._compiling, self._following, self._waiting, self._preempted, self._transfers.filling)
        self._metrics.waiting.set(sum(map(len, queues)) + len(self._seated))
        self._metrics.leased.set(sum(map(len, leased)))
        self._metrics.quarantined.set(sum(map(len, quarantined)))
        self._metrics.cache_usage.set(1 - self._pool.num_available / self._pool.num_blocks)
        return False

    def _show_requests(self) -> None:
        advancing = (name for name, each in self._running.items() if each.num_outputs >= OUTPUTS_TO_CLEAR)
        self.board.show_requests(self._running, advancing)
        self._is_board_stale = False

    def _plan_step(self) -> bool:
        self._depths.begin_step(len(self._running))
        work = self._running_work()
        while sum(each.missing_blocks for each in work) > self._pool.num_available:
            # Steps in flight may free blocks, and a victim's blocks could not be reused before they end.
            if self._in_flight:
                return False
            self._preempt_last()
            work = self._running_work()
        entries = [self._enter(each) for each in work]

        joins = []
        rows_left = self.config.max_batch_rows - sum(each.num_tokens + each.max_drafts for each in work)
        while rows_left > 0 and (join := self._admit_next()):
            sequence = self._running[join.request_id]
            chunk = min(rows_left, sequence.prefill_left)
            joins.append(join)
            entries.append(self._enter(_Work(sequence, chunk, 0, 0)))
            rows_left -= chunk
        if not entries:
            return False
        if joins:
            self._show_requests()
        self._in_flight.append(entries)
        self._issuer.offer(joins, [entry for _, entry in entries], any(each.awaits_drafts for each in work))
        return True

    def _running_work(self) -> list[_Work]:
        """Every running request gets one row; the rest of the budget goes to drafts and prompts, oldest first."""
        active = [sequence for sequence in self._running.values() if sequence.room > 0]
        spare_rows = self.config.max_batch_rows - len(active)
        work = []
        for sequence in active:
            if sequence.prefill_left:
                extra = min(spare_rows, sequence.prefill_left - 1)
                work.append(_Work(sequence, 1 + extra, 0, 0))
            else:
                from_role = self._depths.from_role(sequence)
                extra = min(spare_rows, max(from_role, sequence.next_drafts), self._depths.most, sequence.room - 1)
                cells = sequence.cells_after_step(extra + self._lookahead(sequence))
                missing = self.config.blocks_for(cells) - len(sequence.blocks)
                work.append(_Work(sequence, 1, extra, max(0, missing), from_role > 0 and extra > 0))
            spare_rows -= extra
        return work

    def _lookahead(self, sequence: Sequence) -> int:
        """A head writes one position beyond the target even when it does not draft."""
        return max(1, self._depths.from_head(sequence)) if self.config.head else 0

    def _enter(self, work: _Work) -> tuple[Sequence, Entry]:
        sequence = work.sequence
        start = DECODING
        if sequence.prefill_left:
            start = sequence.next_prefill
            sequence.next_prefill += work.num_tokens
            self._metrics.prefill_tokens.inc(work.num_tokens)
        samples = not sequence.prefill_left
        sequence.blocks += self._pool.allocate(work.missing_blocks)
        new_blocks = sequence.blocks[sequence.num_announced_blocks :]
        sequence.num_announced_blocks = len(sequence.blocks)
        sequence.next_drafts = self._depths.from_head(sequence) if samples else 0
        if start != DECODING:
            # The depth may have risen since the prompt got its blocks.
            last_cell = len(sequence.blocks) * self.config.options.block_size
            sequence.next_drafts = min(sequence.next_drafts, last_cell - sequence.prefill_end)
        sequence.steps_in_flight += 1
        sequence.fewest_in_flight += samples
        sequence.most_in_flight += samples + work.max_drafts
        constrained = samples and sequence.request.grammar is not None
        sizes = (work.num_tokens, work.max_drafts)
        return sequence, Entry(sequence.slot, start, *sizes, samples, new_blocks, constrained, sequence.next_drafts)

    def _admit_next(self) -> Join | None:
        while not self._seated:
            if (seated := self._seat_next()) is None:
                return None
            if not self._transfers.pull(seated, self._issuer.num_committed):
                self._seated[seated.request.request_id] = seated
        sequence = self._seated.pop(next(iter(self._seated)))
        request, head = sequence.request, self.config.head
        # The cache holds no states, and each of a head's stages needs one from a position further back.
        sequence.next_prefill = max(0, sequence.num_cached - (head.spec.num_stages if head else 0))
        self._running[request.request_id] = sequence
        self._stats.note_join(sequence)
        return Join(
            slot=sequence.slot,
            request_id=request.request_id,
            token_ids=sequence.token_ids.copy(),
            num_cached=sequence.num_cached,
            max_len=request.max_len,
            sampling=request.sampling,
            max_drafts=request.max_drafts,
            num_prompt_tokens=len(request.prompt_ids),
            processing=request.processing,
            scoring=request.scoring,
            scores_prompt=sequence.scores_prompt,
            is_captured=sequence.is_captured,
            cache_salt=sequence.salt,
            wants_lease=request.wants_lease,
            is_received=sequence.is_received,
            prediction=request.prediction,
        )

    def _seat_next(self) -> Sequence | None:
        """Gives the head of the queue a slot and blocks for its whole prompt, so that no prefill is left half done."""
        if not self._free_slots or (sequence := self._most_urgent()) is None:
            return None
        request, length, block_size = sequence.request, len(sequence.token_ids), self.config.options.block_size
        caching = self.config.caches_prefixes and not (sequence.scores_prompt or sequence.is_captured)
        # The last token is always computed, for its logits.
        hits = self._pool.find_prefix(sequence.hashes((length - 1) // block_size)) if caching else []
        missing = self.config.blocks_for(sequence.cells_after_step(self._lookahead(sequence))) - len(hits)
        # One spare block for each running request keeps a newcomer from being preempted at once.
        num_spare = len(self._running) + len(self._transfers.filling)
        if missing + self._pool.count_unheld(hits) + num_spare > self._pool.num_available:
            return None

        if sequence.was_preempted:
            self._preempted.remove(sequence)
        else:
            del self._waiting[request.request_id]
        # One that was preempted or resumed has been counted.
        if not (sequence.was_preempted or request.resume_output_ids):
            self._metrics.queue_time.observe(max(0.0, time.time() - request.arrival_time_s))
            self._metrics.cache_queries.inc(length if caching else 0)
            self._metrics.cache_hits.inc(len(hits) * block_size)
        self._pool.hold(hits)
        sequence.take_slot(self._free_slots.pop(), hits)
        sequence.blocks += self._pool.allocate(missing)
        return sequence

    def _most_urgent(self) -> Sequence | None:
        queued = chain(self._preempted, self._waiting.values())
        return min(queued, key=_priority, default=None) if self.config.has_priorities else next(queued, None)

    def _end_transfer(self, request_id: str, failure: str) -> None:
        if not failure:
            sequence = self._seated[request_id] = self._transfers.complete(request_id)
            self._publish_blocks(sequence, sequence.num_cached)
        elif not self.config.transfer.recomputes:
            self._abort(request_id)
            self.send(self.colleague(VERIFIER), Reject(self.epoch, request_id, f"the KV transfer failed: {failure}."))
        elif unfilled := self._transfers.give_up(request_id):
            self._requeue(unfilled)

    def _preempt_last(self) -> None:
        """The youngest of the least urgent."""
        victim = max(reversed(self._running.values()), key=_priority)
        self._requeue(self._running.pop(victim.request.request_id))
        self._metrics.preemptions.inc()

    def _requeue(self, sequence: Sequence) -> None:
        self._vacate(sequence)
        sequence.was_preempted = True
        self._preempted.appendleft(sequence)

    def _abort(self, request_id: str) -> None:
        unfilled = self._transfers.give_up(request_id)
        if sequence := unfilled or self._seated.pop(request_id, None) or self._running.pop(request_id, None):
            sequence.ended = True
            if not sequence.steps_in_flight:
                self._retire(sequence)
        elif sequence := self._unqueue(request_id):
            self._captures.end(sequence)

    def _unqueue(self, request_id: str) -> Sequence | None:
        for queue in (self._waiting, self._compiling, self._following):
            if request_id in queue:
                return queue.pop(request_id)
        if sequence := next((each for each in self._preempted if each.request.request_id == request_id), None):
            self._preempted.remove(sequence)
        return sequence

    def _commit(self, commit: Commit) -> None:
        finished_slots = set(commit.finished_slots)
        for (sequence, entry), run in zip(self._in_flight.popleft(), commit.runs, strict=True):
            sequence.steps_in_flight -= 1
            sequence.fewest_in_flight -= entry.samples
            sequence.most_in_flight -= entry.samples + entry.max_drafts
            if not sequence.ended:
                if run:
                    sequence.token_ids += run
                    sequence.num_outputs += 1
                    self._stats.note_output(sequence)
                    self._is_board_stale |= sequence.num_outputs == OUTPUTS_TO_CLEAR
                if run or not entry.samples:
                    # The target has not seen the newest token, and a draft model may not have seen the one before.
                    is_decoding = entry.start == DECODING
                    end = len(sequence.token_ids) - 2 if is_decoding else entry.start + entry.num_tokens
                    self._publish_blocks(sequence, end)
                if entry.slot in finished_slots:
                    sequence.ended, sequence.is_answered = True, bool(run)
                    del self._running[sequence.request.request_id]
                    if run:
                        self._stats.note_answer(sequence)
                    if run and sequence.request.wants_lease:
                        self._transfers.lease(sequence, commit.step + 1)
            if sequence.ended and not sequence.steps_in_flight:
                self._retire(sequence)

    def _publish_blocks(self, sequence: Sequence, num_computed: int) -> None:
        num_full = num_computed // self.config.options.block_size
        if self.config.caches_prefixes and num_full > sequence.num_published_blocks:
            hashes = sequence.hashes(num_full)
            for index in range(sequence.num_published_blocks, num_full):
                self._pool.publish(sequence.blocks[index], hashes[index])
            sequence.num_published_blocks = num_full

    def _retire(self, sequence: Sequence) -> None:
        self._vacate(sequence)
        self._captures.end(sequence)

    def _vacate(self, sequence: Sequence) -> None:
        self._pool.release(sequence.blocks)
        self._free_slots.append(sequence.slot)
        self._is_board_stale = True

"""The scheduler: plans each step from upper bounds, without waiting to learn what the last step accepted."""

import time
from collections import deque
from itertools import chain, filterfalse
from operator import attrgetter

from msgspec import Struct

from ..capture.messages import CaptureStatus
from ..config.engine_config import EngineConfig
from ..config.parallel import VERIFIER
from ..messages import (
    DECODING,
    Abort,
    Commit,
    DepthLimit,
    DrafterLost,
    DraftLengths,
    GrammarReady,
    Heartbeat,
    Message,
    NewRequest,
    PlanEntry,
    Reject,
    StepStart,
    Submit,
    UseExperts,
    UseHead,
)
from ..metrics import SchedulerMetrics
from ..requests.types import Request
from ..role import Epoch, Role, RoleContext
from ..supervision.crashes import OUTPUTS_TO_CLEAR
from ..transfer.messages import BlocksSettled, FetchEnded, LeaseEnded
from .backlog import Backlog, queued_tokens
from .captures import CaptureTracker
from .depths import DepthController, StepDepth
from .kv_cache.prefix_cache import PrefixCache
from .micro_batches import MicroBatches
from .plan_sender import PlanSender
from .prefill_budget import PrefillBudget
from .request_stats import RequestStats
from .sequence import Sequence
from .transfers import TransferTracker

_priority = attrgetter("request.priority")


class _Work(Struct, frozen=True):
    sequence: Sequence
    num_tokens: int
    num_slots: int  # that it needs after the step
    depth: StepDepth = StepDepth()


def _short_of_slots(work: list[_Work]) -> dict[Sequence, int]:
    """In most steps, a request's last block still has room."""
    return {each.sequence: each.num_slots for each in work if each.num_slots > each.sequence.allocation.num_slots}


class Scheduler(Role):
    def __init__(self, config: EngineConfig, context: RoleContext) -> None:
        super().__init__(config, context)
        self._metrics = SchedulerMetrics(config, context.actor_id.dp_rank, self.registry)
        self._stats = RequestStats(self._metrics, self.clock)
        self._captures = CaptureTracker(self)
        self._prefix_cache = PrefixCache(config, context.actor_id.dp_rank)
        self._has_started = False
        self._metrics.queued_tokens.set_function(lambda: self.backlog().queued_tokens)
        self._depths = DepthController(config)
        self._metrics.depth_limit.set_function(lambda: self._depths.depth_limit)

    def start(self, epoch: Epoch) -> None:
        super().start(epoch)
        self._cache = self._prefix_cache.new_manager(epoch.num_blocks)
        self._pool = self._cache.pool
        self._depths.reset(epoch.head_version)
        self._sender = PlanSender(self, self._depths, self._metrics.graph_steps, epoch.expert_map.version)
        self._prefill = PrefillBudget(self.config)
        self._micro_batches = MicroBatches(self.config)
        self._transfers = TransferTracker(self, self._cache)
        self._is_board_stale = False
        self._compiling: dict[str, Sequence] = {}  # kept apart, so that a slow grammar holds up no other request
        self._awaiting_transfer: dict[str, Sequence] = {}  # waiting for another request's KV transfer
        self._waiting: dict[str, Sequence] = {}  # in order of arrival
        self._preempted: deque[Sequence] = deque()
        self._admitted: dict[str, Sequence] = {}  # have an index and blocks, and enter the next step
        self._running: dict[str, Sequence] = {}  # oldest first
        self._free_indices = list(reversed(range(self.config.max_requests)))
        self._in_flight: deque[list[tuple[Sequence, PlanEntry]]] = deque()  # batches that are not yet committed
        self._has_started = True

    def receive(self, message: Message) -> None:
        if isinstance(message, Commit):
            self._metrics.steps.inc()
            if self._sender.end_step():
                self._commit(message)
        elif isinstance(message, StepStart):
            self._prefill.max_cost = message.max_prefill_cost
            self._sender.send_plan(message.header, message.has_batch)
        elif isinstance(message, GrammarReady):
            if sequence := self._compiling.pop(message.request_id, None):
                self._enqueue(sequence)
        elif isinstance(message, DrafterLost):
            self._depths.lose_draft_role()
        elif isinstance(message, DraftLengths):
            self._depths.take_recommendation(message)
        elif isinstance(message, DepthLimit):
            self._depths.depth_limit = message.depth
        elif isinstance(message, UseHead):
            self._depths.head_version = message.version
        elif isinstance(message, UseExperts):
            self._sender.expert_version = message.version
        elif isinstance(message, Submit):
            self._submit(message.request, message.reply_to)
            # Forwarded from here, so that it reaches the verifier in order with the plans.
            self.send(self.group_peer(VERIFIER), message)
        elif isinstance(message, Abort):
            self._abort(message.request_id)
            self.send(self.group_peer(VERIFIER), message)
        elif isinstance(message, Heartbeat):
            self.send(self.group_peer(VERIFIER), message)
        elif isinstance(message, FetchEnded) and message.request_id in self._transfers.wanted:
            self._end_transfer(message.request_id, message.failure)
        elif isinstance(message, BlocksSettled):
            self._transfers.settle(message.request_id)
        elif isinstance(message, LeaseEnded):
            self._transfers.end_lease(message.request_id)
        elif isinstance(message, CaptureStatus):
            self._captures.note(message)

    def backlog(self) -> Backlog:
        """Called from another thread, so that no step pays for it. Each queue is copied atomically."""
        if not self._has_started:
            return Backlog()
        queues = (self._compiling.values(), self._awaiting_transfer.values(), self._waiting.values(), self._preempted)
        waiting = [each for queue in queues for each in list(queue)]
        admitted = [*self._running.values(), *self._admitted.values()]
        shares_free = (
            len(self._free_indices) / self.config.max_requests,
            self._pool.num_available / self._pool.num_blocks,
        )
        is_idle = not (waiting or admitted or self._transfers.receiving or self._transfers.leased)
        return Backlog(queued_tokens(waiting, admitted), 1 - min(shares_free), is_idle)

    def reset_prefix_cache(self, tenant_id: str = "") -> None:
        """For that tenant, or for all. It is thread-safe, and applies to every later `Submit`."""
        self._prefix_cache.resets.reset(tenant_id)

    def _submit(self, request: Request, reply_to: str) -> None:
        has_draft_kv = self.config.draft is not None and request.max_drafts > 0
        salt = self._prefix_cache.resets.salt_for(request.cache_salt)
        sequence = Sequence(request, self.config.options.block_size, has_draft_kv, reply_to, salt)
        sequence.is_captured = request.capture is not None and self._captures.is_on
        self._transfers.want(sequence)
        if request.grammar:
            self._compiling[request.request_id] = sequence
        else:
            self._enqueue(sequence)

    def _enqueue(self, sequence: Sequence) -> None:
        queue = self._awaiting_transfer if sequence.request.follows in self._transfers.wanted else self._waiting
        queue[sequence.request.request_id] = sequence

    def tick(self) -> bool:
        for request_id in list(self._awaiting_transfer):
            self._enqueue(self._awaiting_transfer.pop(request_id))
        while len(self._in_flight) < self.config.steps_in_flight and self._sender.takes_batch and self._plan_step():
            pass
        self._sender.report_progress()
        self._prefix_cache.publish_events()
        if self._is_board_stale:
            self._show_requests()
        leased, quarantined = self._transfers.leased.values(), self._transfers.quarantined.values()
        if not (self._running or self._in_flight or self._admitted or self._transfers.receiving):
            self._pool.audit_idle(leased, quarantined)
        self._metrics.running.set(len(self._running))
        queues = (self._compiling, self._awaiting_transfer, self._waiting, self._preempted, self._transfers.receiving)
        self._metrics.waiting.set(sum(map(len, queues)) + len(self._admitted))
        self._metrics.leased.set(sum(map(self._pool.count, leased)))
        self._metrics.quarantined.set(sum(map(self._pool.count, quarantined)))
        self._metrics.cache_usage.set(1 - self._pool.num_available / self._pool.num_blocks)
        return False

    def _show_requests(self) -> None:
        advancing = (name for name, each in self._running.items() if each.num_output_steps >= OUTPUTS_TO_CLEAR)
        self.board.show_requests(self._running, advancing)
        self._is_board_stale = False

    def _plan_step(self) -> bool:
        self._depths.begin_step(len(self._running))
        work = self._running_work()
        while not self._cache.can_extend(wanted := _short_of_slots(work)):
            # Steps in flight may free blocks. A preempted request's blocks are not free before those steps end either.
            if self._in_flight:
                return False
            self._preempt_last()
            work = self._running_work()
        # All of these first, since an entry may take spare blocks to save a recurrent state.
        new_blocks = {sequence: self._cache.extend(sequence, num_slots) for sequence, num_slots in wanted.items()}
        entries = [self._make_entry(each, new_blocks.get(each.sequence, [])) for each in work]

        new_requests = []
        while self._prefill.has_room and (new_request := self._admit_next()):
            new_requests.append(new_request)
            chunk = self._prefill_work(self._running[new_request.request_id])
            entries.append(self._make_entry(chunk, self._cache.extend(chunk.sequence, chunk.num_slots)))
        if not entries:
            return False
        if new_requests:
            self._show_requests()
        self._in_flight.append(entries)
        self._micro_batches.note_batch(sequence for sequence, _ in entries)
        awaits_drafts = any(each.depth.awaits_drafts for each in work)
        self._sender.submit_batch(new_requests, [entry for _, entry in entries], awaits_drafts, self._prefill.spent)
        return True

    def _running_work(self) -> list[_Work]:
        """Every chosen request gets one row. The rest of the token budget goes to drafts, and then to prefills."""
        active = self._micro_batches.choose(self._running.values(), self._sender.num_overlapped)
        prefilling = [sequence for sequence in active if sequence.prefill_left]
        draft_rows = min(self._depths.max_draft_rows(len(active)), self.config.max_batch_rows - len(active))
        work = []
        for sequence in (each for each in active if not each.prefill_left):
            depth = self._depths.to_verify(sequence, draft_rows)
            draft_rows -= depth.max_drafts
            num_slots = sequence.slots_after_step(depth.max_drafts + self._depths.lookahead(sequence))
            work.append(_Work(sequence, 1, num_slots, depth))
        num_prompts = len(prefilling) + len(self._admitted) + len(self._preempted) + len(self._waiting)
        self._prefill.begin_step(sum(1 + each.depth.max_drafts for each in work), len(work), num_prompts)
        return work + [self._prefill_work(each, len(prefilling) - n) for n, each in enumerate(prefilling, 1)]

    def _prefill_work(self, sequence: Sequence, num_later: int = 0) -> _Work:
        num_tokens = self._prefill.take(sequence.next_prefill, self._cache.max_chunk(sequence), reserved=num_later)
        return _Work(sequence, num_tokens, sequence.next_prefill + num_tokens)

    def _make_entry(self, work: _Work, new_blocks: list[list[int]]) -> tuple[Sequence, PlanEntry]:
        sequence, start, saved_state = work.sequence, DECODING, []
        if sequence.prefill_left:
            start = sequence.next_prefill
            sequence.next_prefill += work.num_tokens
            self._metrics.prefill_tokens.inc(work.num_tokens)
            saved_state = self._cache.state_to_save(sequence, sequence.next_prefill, self._num_spare)
        samples = not sequence.prefill_left
        sequence.next_drafts = self._depths.for_head(sequence, is_prefill=start != DECODING) if samples else 0
        sequence.steps_in_flight += 1
        if samples:
            sequence.min_in_flight += 1
            sequence.max_in_flight += 1 + work.depth.max_drafts
        return sequence, PlanEntry(
            request_index=sequence.request_index,
            start=start,
            num_tokens=work.num_tokens,
            max_drafts=work.depth.max_drafts,
            samples=samples,
            new_blocks=new_blocks,
            is_constrained=samples and sequence.request.grammar is not None,
            next_drafts=sequence.next_drafts,
            neural_drafts=work.depth.neural_drafts,
            saved_state=saved_state,
        )

    def _admit_next(self) -> NewRequest | None:
        while not self._admitted:
            if (admitted := self._allocate_next()) is None:
                return None
            if not self._transfers.pull(admitted, self._sender.num_committed):
                self._admitted[admitted.request.request_id] = admitted
        sequence = self._admitted.pop(next(iter(self._admitted)))
        request = sequence.request
        self._running[request.request_id] = sequence
        self._stats.note_first_step(sequence)
        return NewRequest(
            request_index=sequence.request_index,
            request_id=request.request_id,
            token_ids=sequence.token_ids.copy(),
            num_cached=sequence.num_cached,
            max_len=request.max_len,
            sampling=request.sampling,
            max_drafts=request.max_drafts,
            num_prompt_tokens=len(request.prompt_ids),
            processing=request.processing,
            logprobs=request.logprobs,
            wants_prompt_logprobs=sequence.wants_prompt_logprobs,
            is_captured=sequence.is_captured,
            cache_salt=sequence.salt,
            wants_lease=request.wants_lease,
            is_received=sequence.is_received,
            prediction=request.prediction,
            restored_state=self._cache.state_to_restore(sequence),
            trains_head=request.trains_head,
        )

    @property
    def _num_spare(self) -> int:
        """One more block for each running request, so that what is allocated now causes no preemption at once."""
        return (len(self._running) + len(self._transfers.receiving)) * self.config.cache.layout.num_tables

    def _allocate_next(self) -> Sequence | None:
        """Allocates a request index and blocks."""
        if not self._free_indices or (sequence := self._next_waiting()) is None:
            return None
        request, num_slots = sequence.request, sequence.slots_after_step(self._depths.lookahead(sequence))
        if not self._cache.admit(sequence, num_slots, self._num_spare, request.request_id in self._transfers.wanted):
            return None

        if sequence.was_preempted:
            self._preempted.remove(sequence)
        else:
            del self._waiting[request.request_id]
        # A preempted or resumed request was counted the first time.
        if not (sequence.was_preempted or request.resume_output_ids):
            self._metrics.queue_time.observe(max(0.0, time.time() - request.arrival_time_s))
            may_hit = self.config.caches_prefixes and sequence.may_hit_cache
            self._metrics.cache_queries.inc(len(sequence.token_ids) if may_hit else 0)
            self._metrics.cache_hits.inc(sequence.num_cached)
        sequence.request_index = self._free_indices.pop()
        return sequence

    def _next_waiting(self) -> Sequence | None:
        queued = filterfalse(self._awaits_sibling, chain(self._preempted, self._waiting.values()))
        return min(queued, key=_priority, default=None) if self.config.has_priorities else next(queued, None)

    def _awaits_sibling(self, sequence: Sequence) -> bool:
        """A prompt's other choices wait for its prefill, and then find it in the prefix cache."""
        if not (sequence.request.follows and self.config.caches_prefixes and sequence.may_hit_cache):
            return False
        return any(
            each.family == sequence.family and each.is_in_long_prefill for each in reversed(self._running.values())
        )

    def _end_transfer(self, request_id: str, failure: str) -> None:
        if not failure:
            sequence = self._admitted[request_id] = self._transfers.complete(request_id)
            self._cache.cache(sequence, sequence.num_cached)
        elif not self.config.transfer.recomputes:
            self._abort(request_id)
            self.send(self.group_peer(VERIFIER), Reject(self.epoch, request_id, f"the KV transfer failed: {failure}."))
        elif unfilled := self._transfers.give_up(request_id):
            self._requeue(unfilled)

    def _preempt_last(self) -> None:
        """Preempts the newest request of the lowest priority."""
        victim = max(reversed(self._running.values()), key=_priority)
        self._requeue(self._running.pop(victim.request.request_id))
        self._metrics.preemptions.inc()

    def _requeue(self, sequence: Sequence) -> None:
        self._free(sequence)
        sequence.was_preempted = True
        self._preempted.appendleft(sequence)

    def _abort(self, request_id: str) -> None:
        unfilled = self._transfers.give_up(request_id)
        if sequence := unfilled or self._admitted.pop(request_id, None) or self._running.pop(request_id, None):
            sequence.ended = True
            if not sequence.steps_in_flight:
                self._finish(sequence)
        elif sequence := self._remove_from_queues(request_id):
            self._captures.end(sequence)

    def _remove_from_queues(self, request_id: str) -> Sequence | None:
        for queue in (self._waiting, self._compiling, self._awaiting_transfer):
            if request_id in queue:
                return queue.pop(request_id)
        if sequence := next((each for each in self._preempted if each.request.request_id == request_id), None):
            self._preempted.remove(sequence)
        return sequence

    def _commit(self, commit: Commit) -> None:
        finished_indices = set(commit.finished_indices)
        for (sequence, entry), sampled in zip(self._in_flight.popleft(), commit.sampled_ids, strict=True):
            sequence.steps_in_flight -= 1
            if entry.samples:
                sequence.min_in_flight -= 1
                sequence.max_in_flight -= 1 + entry.max_drafts
            if not sequence.ended:
                if sampled:
                    sequence.token_ids += sampled
                    sequence.num_output_steps += 1
                    self._stats.note_output(sequence)
                    self._is_board_stale |= sequence.num_output_steps == OUTPUTS_TO_CLEAR
                if sampled or not entry.samples:
                    # The last token has no KV yet, and a draft model may lack that of the token before it too.
                    is_decoding = entry.start == DECODING
                    end = len(sequence.token_ids) - 2 if is_decoding else entry.start + entry.num_tokens
                    self._cache.commit(sequence, end)
                if entry.request_index in finished_indices:
                    sequence.ended, sequence.finished_normally = True, bool(sampled)
                    del self._running[sequence.request.request_id]
                    if sampled:
                        self._stats.note_finish(sequence)
                    if sampled and sequence.request.wants_lease:
                        self._transfers.lease(sequence, commit.step + 1)
            if sequence.ended and not sequence.steps_in_flight:
                self._finish(sequence)

    def _finish(self, sequence: Sequence) -> None:
        self._free(sequence)
        self._captures.end(sequence)

    def _free(self, sequence: Sequence) -> None:
        self._cache.free(sequence)
        self._free_indices.append(sequence.request_index)
        self._is_board_stale = True

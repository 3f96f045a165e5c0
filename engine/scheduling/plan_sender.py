"""Sends a scheduler's batches as plans: at once, or under DP+EP when the coordinator starts a step."""

from collections import deque
from itertools import islice

from msgspec.structs import replace
from prometheus_client import Counter

from ..config.parallel import COORDINATOR, DRAFT, VERIFIER, ActorId
from ..messages import DECODING, BatchReady, BatchSizes, NewRequest, PlanEntry, StepHeader, StepPlan
from ..role import Role
from ..supervision.board import COMMITTED, HAS_BATCH
from .coordinator import merge_sizes
from .depths import DepthController


class PlanSender:
    def __init__(self, scheduler: Role, depths: DepthController, graph_steps: Counter, expert_version: int) -> None:
        self._config, self._epoch, self._dp_rank = scheduler.config, scheduler.epoch, scheduler.actor_id.dp_rank
        self._send, self._board = scheduler.send, scheduler.board
        self._depths, self._graph_steps = depths, graph_steps
        self.expert_version = expert_version
        self._pending_batch: tuple[list[NewRequest], list[PlanEntry], bool] | None = None
        self._has_batch: deque[bool] = deque()  # for each step that is not committed
        self.num_committed = self._num_reported = self._total_passes = 0

    @property
    def takes_batch(self) -> bool:
        return self._pending_batch is None

    @property
    def _overlap(self) -> int:
        """Of the next step: the other stages can each hold one step."""
        return min(len(self._has_batch), self._config.layout.pp_size - 1)

    @property
    def num_overlapped(self) -> int:
        """The batches that may still be on later stages when the next step begins."""
        return sum(islice(reversed(self._has_batch), self._overlap))

    def submit_batch(
        self, new_requests: list[NewRequest], entries: list[PlanEntry], awaits_drafts: bool, prefill_cost: float
    ) -> None:
        query_len = [entry.num_tokens + entry.max_drafts for entry in entries]
        next_drafts = [entry.next_drafts for entry in entries]
        sizes = BatchSizes(
            rows=sum(query_len),
            max_query_len=max(query_len),
            head_passes=self._config.num_draft_passes(max(next_drafts)),
            drafting_rows=sum(count > 0 for count in next_drafts),
            num_requests=len(entries),
            decode_rows=sum(1 + entry.max_drafts for entry in entries if entry.start == DECODING),
            prefill_cost=prefill_cost,
        )
        self._pending_batch = new_requests, entries, awaits_drafts
        if self._config.layout.is_dp_ep:
            self._board.words[HAS_BATCH] = 1
            self._tell_coordinator(sizes)
        else:
            step = self.num_committed + len(self._has_batch)
            header = merge_sizes(self._config, step, [sizes], self._depths.head_version, self.expert_version)
            prefills = (entry for entry in entries if entry.start != DECODING)
            if any(self._config.is_faster_eager(entry.start, entry.num_tokens) for entry in prefills):
                header = replace(header, use_graph=False)
            self.send_plan(header, True)

    def report_progress(self) -> None:
        if self._config.layout.is_dp_ep and self._num_reported < self.num_committed:
            self._tell_coordinator(None)

    def _tell_coordinator(self, sizes: BatchSizes | None) -> None:
        self._num_reported = self.num_committed
        self._send(ActorId(COORDINATOR), BatchReady(self._epoch, self._dp_rank, self.num_committed, sizes))

    def send_plan(self, header: StepHeader, has_batch: bool) -> None:
        new_requests: list[NewRequest] = []
        entries: list[PlanEntry] = []
        awaits_drafts = False
        if has_batch:
            assert self._pending_batch is not None
            (new_requests, entries, awaits_drafts), self._pending_batch = self._pending_batch, None
            self._board.words[HAS_BATCH] = 0
        self._depths.head_version = header.head_version
        self._graph_steps.inc(header.use_graph)
        self._total_passes += header.head_passes
        self._board.show_plan(header.step, self._total_passes)
        plan = StepPlan(
            epoch=self._epoch,
            header=header,
            new_requests=new_requests,
            entries=entries,
            max_drafts=max((entry.max_drafts for entry in entries), default=0),
            has_masks=any(entry.is_constrained for entry in entries),
            awaits_drafts=awaits_drafts,
            max_depth=self._depths.max_depth,
            wants_confidences=self._depths.wants_confidences,
            overlap=self._overlap,
        )
        self._has_batch.append(has_batch)
        others = (DRAFT, VERIFIER) if self._depths.has_draft_role else (VERIFIER,)
        for actor_id in (
            *self._config.layout.ranks_of(self._dp_rank),
            *(ActorId(role, self._dp_rank) for role in others),
        ):
            self._send(actor_id, plan)

    def end_step(self) -> bool:
        """Whether the step that was just committed held one of this group's batches."""
        self.num_committed += 1
        self._board.words[COMMITTED] = self.num_committed
        return self._has_batch.popleft()

"""Turns a scheduler's batches into plans: at once, or when the coordinator calls a step."""

from collections import deque

from ..layout import COORDINATOR, DRAFT, VERIFIER, Seat
from ..messages import Entry, Header, Join, Offer, Plan, Sizes
from ..role import Role
from ..supervision.board import COMMITTED, HAS_OFFER
from .coordinator import merge_sizes


class Issuer:
    def __init__(self, scheduler: Role) -> None:
        self._config, self._epoch, self._group = scheduler.config, scheduler.epoch, scheduler.seat.group
        self._send, self._board = scheduler.send, scheduler.board
        self.asks_draft_role = self._config.depth > 0 and self._config.head is None
        self._offered: tuple[list[Join], list[Entry]] | None = None
        self._has_batch: deque[bool] = deque()  # for each step that is not committed
        self.num_committed = self._num_reported = self._total_passes = 0

    @property
    def takes_batch(self) -> bool:
        return self._offered is None

    def offer(self, joins: list[Join], entries: list[Entry]) -> None:
        run_rows = [entry.num_tokens + entry.max_drafts for entry in entries]
        next_drafts = [entry.next_drafts for entry in entries]
        sizes = Sizes(sum(run_rows), self._config.fits_graph(run_rows), max(next_drafts), sum(map(bool, next_drafts)))
        self._offered = joins, entries
        if self._config.layout.is_coordinated:
            self._board.words[HAS_OFFER] = 1
            self._tell_coordinator(sizes)
        else:
            self.issue(merge_sizes(self._config, self.num_committed + len(self._has_batch), [sizes]), True)

    def report_progress(self) -> None:
        if self._config.layout.is_coordinated and self._num_reported < self.num_committed:
            self._tell_coordinator(None)

    def _tell_coordinator(self, sizes: Sizes | None) -> None:
        self._num_reported = self.num_committed
        self._send(Seat(COORDINATOR), Offer(self._epoch, self._group, self.num_committed, sizes))

    def issue(self, header: Header, has_batch: bool) -> None:
        joins: list[Join] = []
        entries: list[Entry] = []
        if has_batch:
            assert self._offered is not None
            (joins, entries), self._offered = self._offered, None
            self._board.words[HAS_OFFER] = 0
        self._has_batch.append(has_batch)
        self._total_passes += header.head_passes
        self._board.show_plan(header.step, self._total_passes)
        depth = max((entry.max_drafts for entry in entries), default=0)
        plan = Plan(self._epoch, header, joins, entries, depth, any(entry.is_constrained for entry in entries))
        others = (DRAFT, VERIFIER) if self.asks_draft_role else (VERIFIER,)
        for seat in (*self._config.layout.ranks_of(self._group), *(Seat(role, self._group) for role in others)):
            self._send(seat, plan)

    def end_step(self) -> bool:
        """Whether the step that was just committed held one of this group's batches."""
        self.num_committed += 1
        self._board.words[COMMITTED] = self.num_committed
        return self._has_batch.popleft()

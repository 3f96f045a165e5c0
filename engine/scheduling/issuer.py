"""Turns a scheduler's batches into plans: at once, or when the coordinator calls a step."""

from collections import deque

from ..layout import COORDINATOR, DRAFT, VERIFIER, Seat
from ..messages import Entry, Header, Join, Offer, Plan, Sizes
from ..role import Role
from ..supervision.board import COMMITTED, HAS_OFFER
from .coordinator import merge_sizes
from .depths import DepthRules


class Issuer:
    def __init__(self, scheduler: Role, depths: DepthRules) -> None:
        self._config, self._epoch, self._group = scheduler.config, scheduler.epoch, scheduler.seat.group
        self._send, self._board = scheduler.send, scheduler.board
        self._depths = depths
        self._offered: tuple[list[Join], list[Entry], bool] | None = None
        self._has_batch: deque[bool] = deque()  # for each step that is not committed
        self.num_committed = self._num_reported = self._total_passes = 0

    @property
    def takes_batch(self) -> bool:
        return self._offered is None

    def offer(self, joins: list[Join], entries: list[Entry], awaits_drafts: bool) -> None:
        run_rows = [entry.num_tokens + entry.max_drafts for entry in entries]
        next_drafts = [entry.next_drafts for entry in entries]
        drafting = (max(next_drafts), sum(map(bool, next_drafts)))
        sizes = Sizes(sum(run_rows), self._config.fits_graph(run_rows), *drafting, len(entries))
        self._offered = joins, entries, awaits_drafts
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
        awaits_drafts = False
        if has_batch:
            assert self._offered is not None
            (joins, entries, awaits_drafts), self._offered = self._offered, None
            self._board.words[HAS_OFFER] = 0
        self._has_batch.append(has_batch)
        self._total_passes += header.head_passes
        self._board.show_plan(header.step, self._total_passes)
        depth = max((entry.max_drafts for entry in entries), default=0)
        has_masks = any(entry.is_constrained for entry in entries)
        plan = Plan(self._epoch, header, joins, entries, depth, has_masks, awaits_drafts, self._depths.most)
        others = (DRAFT, VERIFIER) if self._depths.has_draft_role else (VERIFIER,)
        for seat in (*self._config.layout.ranks_of(self._group), *(Seat(role, self._group) for role in others)):
            self._send(seat, plan)

    def end_step(self) -> bool:
        """Whether the step that was just committed held one of this group's batches."""
        self.num_committed += 1
        self._board.words[COMMITTED] = self.num_committed
        return self._has_batch.popleft()

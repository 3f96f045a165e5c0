"""A target rank: runs each plan as it comes. Its group's leader also reports what the device accepted.

Which collectives a rank enters follows from the plan alone. All that depends on timing is settled by the leader,
and changes only the data.
"""

import random
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch

from ...kernels.device_trace import DeviceTrace
from ...kernels.limits import ON_DEVICE, WITHHELD
from ...kernels.progress import BY_MATCH
from ...kernels.trace import Phase
from ...models.peers import Peers
from ..capture.orders import RecordEnd
from ..capture.recorder import Recorder, Snapshot
from ..config.resolved import EngineConfig
from ..layout import DRAFT, SCHEDULER, VERIFIER
from ..mask_memory import MaskMemory
from ..messages import DECODING, Drafts, DraftsOff, Entry, Join, Masks, Message, Plan, Result, Timings
from ..role import Epoch, Footprint, Post, Role
from ..supervision.board import AWAITED, Awaited
from ..supervision.faults import FaultInjector
from ..transfer.holder import Holder
from .links import Links, host_meetings
from .patience import Patience, SilenceTimer
from .pending import HostCopy, PendingPass
from .runner import ForwardPass, ModelRunner
from .staging import Feed


class _BegunStep(NamedTuple):
    plan: Plan
    forward: ForwardPass
    snapshot: Snapshot | None


class _LaunchedStep(NamedTuple):
    step: int
    pending: PendingPass
    snapshot: Snapshot | None


class TargetRank(Role):
    def __init__(self, config: EngineConfig, post: Post) -> None:
        super().__init__(config, post)
        self.faults = FaultInjector(self.board)
        self._peers = Peers(config.layout.shard(self.seat), self.board.count_layer, config.options.batch_invariant)
        self._trace = self._peers.trace = DeviceTrace(self.board.trace, torch.device(config.device))
        self._links: Links | None = None
        self._holder: Holder | None = None
        self.recorder: Recorder | None = None
        speculation = config.options.speculative_config
        self._synthetic_rates = speculation.synthetic_rates if speculation else None
        if config.layout.is_coordinated:
            self.idle_tick_s = 0.02

    def load(self) -> Footprint:
        config = self.config
        # Before the weights, so that a wrong directory is told at once.
        if config.capture and self._peers.is_leader:
            self.recorder = Recorder(config)
        self._runner = ModelRunner(config, config.target, self._peers, run_rows=config.depth + 1, is_target=True)
        self._trace.enter(0, Phase.ENDED)  # compiles it
        return self._runner.footprint

    def host_meetings(self, host: str) -> int:
        self._meetings, port = host_meetings(host)
        return port

    def start(self, epoch: Epoch) -> None:
        super().start(epoch)
        self._plans: deque[Plan] = deque()
        self._proposed: dict[int, Drafts] = {}
        self._predicted_slots: dict[int, list[int]] = {}
        self._drafts: dict[int, list[list[int]]] = {}  # that stand
        self._head_drafts: deque[tuple[Plan, list[list[int]], HostCopy]] = deque()
        self._masks: dict[int, Masks] = {}
        self._mask_memory: MaskMemory | None = None
        self._begun: _BegunStep | None = None
        self._launched: deque[_LaunchedStep] = deque()
        self._num_begun = self._num_finished = 0
        self._joins: dict[int, Join] = {}
        self._has_draft_role = self.config.depth > 0
        self._patience: dict[Awaited, Patience | SilenceTimer] = {
            Awaited.DRAFTS: Patience(self.clock, True)
            if self.config.layout.is_coordinated
            else SilenceTimer(self.clock),
            Awaited.MASKS: Patience(self.clock, False),
        }
        # The ranks of a group draw the same numbers, in the same order.
        self._synthetic_chance = random.Random(self.config.options.seed or 0)
        if self.config.layout.has_collectives:
            self._links = Links(self.config.layout, self.seat, epoch, self.config.device)
            self._peers.connect(self._links.tensor, self._links.experts)
        self._trace.reset(epoch.number)
        self._runner.allocate(epoch.num_blocks)
        self._trace.reset(epoch.number)
        if self.config.options.kv_transfer_config:
            self._holder = Holder(self, self._runner.pools())

    def interrupt(self) -> None:
        if links := self._links:
            links.abort()

    def stop(self) -> None:
        if links := self._links:
            links.abort()
            self._runner.drop_graphs()
            self._peers.disconnect()
            links.close()
            self._links = None
        if self._holder:
            self._holder.close()
            self._holder = None
        if self.recorder:
            self.recorder.end_epoch()

    def receive(self, message: Message) -> None:
        if isinstance(message, Plan):
            self._plans.append(message)
        elif isinstance(message, Drafts):
            self._patience[Awaited.DRAFTS].note_answer(message.step)
            if message.step >= self._num_begun:
                self._proposed[message.step] = message
        elif isinstance(message, Masks):
            self._patience[Awaited.MASKS].note_answer(message.step)
            if message.step >= self._num_finished:
                self._masks[message.step] = message
        elif isinstance(message, DraftsOff):
            self._has_draft_role = False
        elif isinstance(message, RecordEnd) and self.recorder:
            self.recorder.end(message)
        elif self._holder:
            self._holder.receive(message)

    def tick(self) -> bool:
        if self._can_begin():
            self._begin(self._plans.popleft())
        if self._begun and self._can_finish(self._begun.plan):
            self._finish(*self._begun)
            self._begun = None
        self._report()
        if self._holder:
            self._holder.tick(self._num_finished)
        if self.recorder and (news := self.recorder.news(self.epoch)):
            self.send(self.colleague(SCHEDULER), news)
        return bool(self._launched or self._head_drafts) or self._can_begin()

    def _can_begin(self) -> bool:
        if self._begun or not self._plans:
            return False
        plan = self._plans[0]
        if not plan.awaits_drafts or plan.header.step in self._proposed:
            return True
        return self._peers.is_leader and (not self._has_draft_role or self._gives_up(Awaited.DRAFTS, plan))

    def _can_finish(self, plan: Plan) -> bool:
        needs_masks = plan.has_masks and self._peers.is_leader and plan.header.step not in self._masks
        return not needs_masks or self._gives_up(Awaited.MASKS, plan)

    def _gives_up(self, awaited: Awaited, plan: Plan) -> bool:
        # Until the device has delivered, the other role has nothing to work from.
        if self._launched or self._head_drafts:
            return False
        self.board.words[AWAITED] = awaited
        # No step is committed without the verifier, so going on without its masks helps only other groups.
        can_gain = awaited == Awaited.DRAFTS or self.config.layout.is_coordinated
        return can_gain and self._patience[awaited].has_run_out(plan.header.step)

    def _report(self) -> None:
        while self._head_drafts and self._head_drafts[0][-1].is_ready():
            plan, drafts, copy = self._head_drafts.popleft()
            pairs = zip(drafts, copy.read()[[entry.slot for entry in plan.entries]].tolist(), strict=True)
            made = [line[: min(count, len(fed))] if ON_DEVICE in fed else fed for fed, (count, *line) in pairs]
            self._settle_drafts(plan, made)
        while self._launched and self._launched[0].step in self._drafts and self._launched[0].pending.is_ready():
            step, pending, snapshot = self._launched.popleft()
            runs, num_drafts = pending.runs(), list(map(len, self._drafts.pop(step)))
            # The draft first, and without the scores: the next step waits for it.
            if self._has_draft_role:
                self.send(self.colleague(DRAFT), Result(self.epoch, step, runs, num_drafts, time_s=self.clock()))
            scores = (pending.scores(runs), pending.prompt_scores())
            is_flagged, predicted = self._trace.saw_mismatch, self._predicted_slots.pop(step, [])
            result = Result(self.epoch, step, runs, num_drafts, *scores, is_flagged, predicted_slots=predicted)
            self.send(self.colleague(VERIFIER), result)
            if self.recorder and snapshot:
                self.recorder.keep(snapshot, runs)

    def _settle_drafts(self, plan: Plan, drafts: list[list[int]]) -> None:
        self._drafts[plan.header.step] = drafts
        if plan.depth and plan.has_masks:
            self.send(self.colleague(VERIFIER), Drafts(self.epoch, plan.header.step, drafts))

    def _take_drafts(self, plan: Plan) -> list[list[int]]:
        """The leader tells the other ranks which came in time."""
        step, stand_in = plan.header.step, [ON_DEVICE] if self.config.head else []
        proposed = self._proposed.pop(step, None)
        drafts = proposed.token_ids if proposed else [stand_in * entry.max_drafts for entry in plan.entries]
        if not self._peers.is_leader:
            return drafts
        if proposed:
            self._predicted_slots[step] = proposed.predicted_slots
        for seat in self.config.layout.ranks_of(self.seat.group)[1:] if plan.awaits_drafts else ():
            self.send(seat, Drafts(self.epoch, step, drafts))
        if plan.depth and self.config.head:
            # The pass takes a head's on the device. The host needs them only for masks and counts.
            self._head_drafts.append((plan, drafts, HostCopy(self._runner.slots.progress.drafts)))
            self._report()
        else:
            self._settle_drafts(plan, drafts)
        return drafts

    def _begin(self, plan: Plan) -> None:
        if not self._num_begun and self._runner.times and self._has_draft_role:
            self.send(self.colleague(DRAFT), Timings(self.epoch, *self._runner.times))
        self._num_begun = plan.header.step + 1
        drafts = self._take_drafts(plan)
        for join in plan.joins:
            self._joins[join.slot] = join
        self._enter(plan, Phase.FORWARD)
        self._runner.apply(plan.joins, plan.entries)
        feeds = [self._feed(entry, tokens) for entry, tokens in zip(plan.entries, drafts, strict=True)]
        header = plan.header
        mean_rows = header.busiest.rows / header.busiest.num_requests if header.busiest else 0
        forward, snapshot = self._runner.begin(feeds, header.use_graph, header.rows, mean_rows), None
        if self.recorder:
            joins = [self._joins[entry.slot] for entry in plan.entries]
            snapshot = self.recorder.take(joins, feeds, *self._runner.captured())
        self._begun = _BegunStep(plan, forward, snapshot)

    def _finish(self, plan: Plan, forward: ForwardPass, snapshot: Snapshot | None) -> None:
        header = plan.header
        self._num_finished = header.step + 1
        self._enter(plan, Phase.VERIFY)
        pending = self._runner.finish(forward, self._mask_lines(plan, forward))
        if self._peers.is_leader:
            self._launched.append(_LaunchedStep(header.step, pending, snapshot))
            # On a CPU the tokens are ready, and should not wait for the head.
            self._report()
        if self.config.head:
            self._enter(plan, Phase.FOLLOW)
            self._runner.follow(forward, header.head_passes > 0)
            passes = self._runner.draft_passes(forward.feeds, header.head_passes, header.drafting_rows)
            for number, run_pass in enumerate(passes, 1):
                if not self.faults.skips(header.step, number, partial(self._prompts, plan)):
                    self._enter(plan, Phase.DRAFT, number)
                    run_pass()
        self._enter(plan, Phase.ENDED)

    def _enter(self, plan: Plan, phase: Phase, draft_pass: int = 0) -> None:
        self.board.words[AWAITED] = Awaited.NOTHING
        self._trace.enter(plan.header.step, phase)
        self.faults.strike(plan.header.step, phase, draft_pass, partial(self._prompts, plan))

    def _prompts(self, plan: Plan) -> Iterator[list[int]]:
        joins = (self._joins[entry.slot] for entry in plan.entries)
        return (join.token_ids[: join.num_prompt_tokens] for join in joins)

    def _mask_lines(self, plan: Plan, forward: ForwardPass) -> dict[int, list[int]]:
        masks = self._masks.pop(plan.header.step, None)
        if masks is None:
            pairs = zip(plan.entries, forward.feeds, strict=True)
            return {entry.slot: [WITHHELD] * feed.num_draws for entry, feed in pairs if entry.is_constrained}
        if masks.num_lines:
            self._mask_memory = self._mask_memory or MaskMemory(self.config, masks.path)
            self._runner.set_masks(self._mask_memory.lines[: masks.num_lines])
        return masks.lines

    def _feed(self, entry: Entry, drafts: list[int]) -> Feed:
        if entry.start != DECODING:
            join, end = self._joins[entry.slot], entry.start + entry.num_tokens
            scored_ids = join.token_ids[entry.start + 1 : end + 1] if join.scores_prompt else []
            chunk = join.token_ids[entry.start : end]
            feed = Feed(entry.slot, entry.start, chunk, int(entry.samples), scored_ids=scored_ids)
            return feed._replace(
                next_token=ON_DEVICE if entry.samples else join.token_ids[end], next_drafts=entry.next_drafts
            )
        forced_accepts = BY_MATCH
        # A grammar could not go on from a draft that it forbids.
        if self._synthetic_rates is not None and not entry.is_constrained:
            chance = self._synthetic_chance.random()
            forced_accepts = sum(chance < rate for rate in self._synthetic_rates)
        tokens = [ON_DEVICE, *drafts]
        return Feed(entry.slot, ON_DEVICE, tokens, len(tokens), forced_accepts, next_drafts=entry.next_drafts)

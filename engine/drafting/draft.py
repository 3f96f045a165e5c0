"""The draft role: follows the target's results directly, so that no other role stands between two steps.

It drafts by lookup, from predictions and with a draft model, and tells the scheduler what pays. A head drafts on the
target's ranks.
"""

from array import array
from collections import deque
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING

from ...kernels.limits import ON_DEVICE
from ..config.resolved import EngineConfig
from ..layout import SCHEDULER, TARGET
from ..messages import DECODING, Depths, Drafts, Message, Plan, Result, Timings, Wishes
from ..metrics import DraftMetrics
from ..role import Epoch, Footprint, Post, Role
from .drafter import Followed, Lookup, Proposal
from .health import DraftHealth
from .planner import Planner, as_depths
from .prediction import Prediction

if TYPE_CHECKING:
    from ..transfer.holder import Holder
    from .draft_model import ModelDrafter

LOOKUPS = {
    "ngram": (".ngram", "NgramDrafter"),
    "suffix": (".suffix", "SuffixDrafter"),
}
# A draft model reads this many tokens in its first pass, without a catch-up of their own.
_NEAR_TOKENS = 8
# While lookups do not pay, about this many in a step are still made and judged.
_TRIAL_LOOKUPS = 16
# A prediction that agrees with this many of the newest tokens goes before any other lookup.
_TRUSTED_MATCH = 3


@dataclass
class _Step:
    """One that has been drafted for, and waits for its result."""

    plan: Plan
    requests: dict[int, Followed]
    proposals: dict[int, Proposal] = field(default_factory=dict)
    looked_up: dict[int, list[int]] = field(default_factory=dict)  # what was taken of them
    model_depths: dict[int, int] = field(default_factory=dict)
    to_read: list[int] = field(default_factory=list)  # slots
    looks_up: bool = False


class Draft(Role):
    def __init__(self, config: EngineConfig, post: Post) -> None:
        super().__init__(config, post)
        self._health = DraftHealth(DraftMetrics(config, post.seat.group, self.registry), config.draft_method)
        self._lookup: Lookup | None = None
        self._model: ModelDrafter | None = None
        self._holder: Holder | None = None

    def load(self) -> Footprint | None:
        if self.config.lookup_method:
            module, class_name = LOOKUPS.get(self.config.lookup_method, (".plugin", "PluginDrafter"))
            self._lookup = getattr(import_module(module, __package__), class_name)(self.config)
        if self.config.draft:
            # Only now, so that the other drafters do not import torch.
            from .draft_model import ModelDrafter

            self._model = ModelDrafter(self.config, self.board.count_layer)
        return self._model.footprint if self._model else None

    def start(self, epoch: Epoch) -> None:
        super().start(epoch)
        self._plans: deque[Plan] = deque()
        self._results: deque[Result] = deque()
        self._current: _Step | None = None
        self._followed: dict[int, Followed] = {}
        self._planner = Planner(self.config)
        self._neural_depths: dict[int, int] = {}
        self._wishes: Wishes | None = None
        self._num_ended = 0
        if self._model:
            self._model.allocate(epoch.num_blocks)
            if self.config.options.kv_transfer_config:
                from ..transfer.holder import Holder

                self._holder = Holder(self, self._model.pools())

    def stop(self) -> None:
        if self._holder:
            self._holder.close()
            self._holder = None

    def receive(self, message: Message) -> None:
        if isinstance(message, Plan):
            self._plans.append(message)
        elif isinstance(message, Result):
            self._health.note(message)
            self._results.append(message)
        elif isinstance(message, Timings):
            self._planner.take_times(message.target, self._model.times if self._model else message.head)
        elif self._holder:
            self._holder.receive(message)

    def tick(self) -> bool:
        while True:
            self.board.count_turn()
            if self._holder:
                self._holder.tick(self._num_ended)
            if self._current is None and self._plans:
                self._current = self._begin(self._plans.popleft())
            elif self._current is not None and self._results:
                self._end(self._current, self._results.popleft())
                self._current = None
            else:
                return False

    def _begin(self, plan: Plan) -> _Step:
        for join in plan.joins:
            self._followed.pop(join.slot, None)
            if join.max_drafts:
                prediction = Prediction(join.prediction, join.num_prompt_tokens) if join.prediction else None
                self._followed[join.slot] = Followed(join, array("i", join.token_ids), prediction)
        slots = (entry.slot for entry in plan.entries)
        step = _Step(plan, {slot: self._followed[slot] for slot in slots if slot in self._followed})
        step.looks_up = self._lookup is not None or any(each.prediction for each in step.requests.values())
        self._planner.begin_step(plan)
        if self._model:
            self._model.begin_step(plan, step.requests)
        # With the result already here, the target did not wait for these drafts, and this role must catch up.
        if plan.awaits_drafts and not self._results:
            drafts = self._draft(step)
            predicted = [slot for slot in step.looked_up if step.proposals[slot].is_predicted]
            self.send(self.colleague(TARGET), Drafts(self.epoch, plan.header.step, drafts, predicted))
        elif step.looks_up and self._planner.adapts and not self.config.speculation.synthetic_rates:
            self._try_lookups(step)
        # A group that runs alone waits for a role that is only slow, and so needs a sign of life.
        if plan.awaits_drafts and self._results and not self.config.layout.is_coordinated:
            self.send(self.colleague(TARGET), Drafts(self.epoch, plan.header.step, []))
        # The target is busy now, so this costs no step any time.
        if step.requests and (self._model or self._planner.adapts):
            self._wish(step)
        for entry in plan.entries:
            if request := step.requests.get(entry.slot):
                request.head_drafts = entry.next_drafts
        return step

    def _neural_counts(self, step: _Step, most: dict[int, int]) -> dict[int, int]:
        if self._model is None:
            return {slot: min(count, step.requests[slot].head_drafts) for slot, count in most.items()}
        wished = self._neural_depths if self._planner.adapts else most
        return {slot: min(count, wished.get(slot, 0)) for slot, count in most.items() if not self._unread(slot)}

    def _unread(self, slot: int) -> int:
        behind = len(self._followed[slot].token_ids) - self._model.num_read(slot) if self._model else 0
        return behind if behind > _NEAR_TOKENS else 0

    def _draft(self, step: _Step) -> list[list[int]]:
        # The plan had only bounds.
        entries = [each for each in step.plan.entries if each.start == DECODING and each.slot in step.requests]
        most = {entry.slot: min(entry.max_drafts, step.requests[entry.slot].room) for entry in entries}
        neural = self._neural_counts(step, most)
        if step.looks_up:
            step.proposals = {slot: self._propose(step.requests[slot], self._most(step, slot)) for slot in most}
            chosen = self._planner.choose_lookups(step.proposals, neural)
            step.looked_up = {slot: tokens[: most[slot]] for slot, tokens in chosen.items() if most[slot]}
        neural = {slot: count for slot, count in neural.items() if count and slot not in step.looked_up}
        if self._model:
            step.model_depths, drafts = neural, self._model.propose(neural)
        else:
            drafts = {slot: [ON_DEVICE] * count for slot, count in neural.items()}
        drafts |= step.looked_up
        return [drafts.get(entry.slot, []) for entry in step.plan.entries]

    def _propose(self, request: Followed, count: int) -> Proposal:
        predicted = Proposal([])
        if prediction := request.prediction:
            prediction.follow(request.token_ids)
            predicted = Proposal(prediction.next_tokens(count), prediction.match_len, is_predicted=True)
        if self._lookup is None or (predicted.token_ids and predicted.match_len >= _TRUSTED_MATCH):
            return predicted
        found = self._lookup.propose(request, count)
        return predicted if predicted.token_ids and predicted.match_len >= found.match_len else found

    @staticmethod
    def _most(step: _Step, slot: int) -> int:
        request = step.requests[slot]
        return min(step.plan.ceiling, request.join.max_drafts, request.room)

    def _try_lookups(self, step: _Step) -> None:
        slots = [each.slot for each in step.plan.entries if each.start == DECODING and each.slot in step.requests]
        if step.plan.header.step % (1 + len(slots) // _TRIAL_LOOKUPS) == 0:
            most = {slot: self._most(step, slot) for slot in slots}
            step.proposals = {slot: self._propose(step.requests[slot], count) for slot, count in most.items()}
            self._planner.choose_lookups(step.proposals, self._neural_counts(step, most))

    def _wish(self, step: _Step) -> None:
        requests, lookup_depth = step.requests, self._planner.lookup_depth() if step.looks_up else 0
        from_head, from_role = Depths(), Depths(lookup_depth)
        if lookup_depth and not self._lookup:
            from_role = Depths(0, {each.join.request_id: lookup_depth for each in requests.values() if each.prediction})
        if self._model or self.config.head:
            limit = self._model.max_positions if self._model else self.config.max_model_len
            caps = (each.join.max_drafts * (len(each.token_ids) <= limit) for each in requests.values())
            most = [min(cap, step.plan.ceiling) for cap in caps]
            depths, step.to_read = self._planner.neural_depths(requests, most, list(map(self._unread, requests)))
            self._neural_depths = depths
            if self._model:
                looked_up = (from_role.of(requests[slot].join.request_id) for slot in depths)
                from_role = as_depths(requests, dict(zip(depths, map(max, depths.values(), looked_up), strict=True)))
            else:
                from_head = as_depths(requests, depths)
        if self._planner.adapts and (wishes := Wishes(self.epoch, from_head, from_role)) != self._wishes:
            self._wishes = wishes
            self.send(self.colleague(SCHEDULER), wishes)

    def _end(self, step: _Step, result: Result) -> None:
        gains = {}
        for entry, run in zip(step.plan.entries, result.runs, strict=True):
            if run and entry.slot in step.requests:
                if run[-1] < 0:
                    del self._followed[entry.slot], step.requests[entry.slot]
                else:
                    step.requests[entry.slot].token_ids.extend(run)
                    gains[entry.slot] = len(run)
        read_ends = self._read_ends(step) if self._model else {}
        if self._model:
            self._model.end_step(list(step.requests), read_ends)
        if self._lookup:
            for slot, count in gains.items():
                self._lookup.learn(step.requests[slot], count)
        self._planner.note_acceptance(step.plan, result, step.proposals, step.looked_up)
        self._planner.note_time(step.plan, result, list(step.model_depths.values()), bool(read_ends))
        self._num_ended += 1

    def _read_ends(self, step: _Step) -> dict[int, int]:
        """How far the draft model reads now: a bounded amount, on the requests that are nearest first."""
        assert self._model is not None
        ends, gaps, room, wanted = {}, [], 0, set(step.to_read)
        for entry in (entry for entry in step.plan.entries if entry.slot in step.requests):
            request, is_prompt = step.requests[entry.slot], entry.start != DECODING
            end = entry.start + entry.num_tokens if is_prompt else len(request.token_ids) - 1
            if request.join.wants_lease and is_prompt:
                # Whether drafts pay is for the engine that decodes to say.
                ends[entry.slot] = end
            elif entry.slot in wanted and (is_prompt or self._unread(entry.slot)):
                gaps.append((end - self._model.num_read(entry.slot), entry.slot))
                room += entry.num_tokens * is_prompt
        room += self._planner.most_to_read() if gaps else 0
        for gap, slot in sorted(gaps):
            if (count := min(gap, room)) > 0:
                ends[slot], room = self._model.num_read(slot) + count, room - count
        return ends

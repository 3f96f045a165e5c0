"""Keeps the estimates up to date from plans and results, and turns the policy's choices into wishes."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from ..config.resolved import EngineConfig
from ..messages import DECODING, Depths, PassTimes, Plan, Result
from .acceptance import Acceptance
from .answers import AnswerLengths
from .costs import Shape, StepCosts
from .drafter import Followed, Proposal
from .policy import Backlog, Load, Policy

_LOOKUP_LEVELS = 12
_FIRST_REQUESTS = 4


class Planner:
    """Without costs, which only adaptive verification measures, every request gets the most drafts that it may."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._neural = Acceptance(config.max_requests, config.depth)
        self._lookup = Acceptance(config.max_requests, _LOOKUP_LEVELS)
        self._costs: StepCosts | None = None
        self._policy: Policy | None = None
        self._lengths = [0] * config.max_requests
        self._outputs = [0] * config.max_requests
        self._answers = AnswerLengths()
        self._last_plan: Plan | None = None
        self._last_end_s: float | None = None  # of the last step, if it did nothing but decode
        self.load = Load(1, 0)

    def take_times(self, target: PassTimes, drafter: PassTimes | None) -> None:
        self._costs = StepCosts(self._config, target, drafter)
        self._policy = Policy(self._config, self._costs)

    @property
    def adapts(self) -> bool:
        return self._policy is not None

    def begin_step(self, plan: Plan) -> None:
        for join in plan.joins:
            if ended := self._outputs[join.slot]:
                self._answers.note(ended)
            self._lengths[join.slot], self._outputs[join.slot] = len(join.token_ids), 0
            self._neural.forget(join.slot)
            self._lookup.forget(join.slot)
            if self._policy:
                self._policy.forget(join.slot)
        if count := len(plan.entries):
            busiest = plan.header.busiest
            # Under another group's prompt there is no telling what its decoding takes.
            busier = busiest if busiest and busiest.num_requests > count and plan.header.rows else None
            self.load = Load(count, sum(self._lengths[entry.slot] for entry in plan.entries), busier)

    def _neural_chances(self, slots: np.ndarray, counts: list[int]) -> np.ndarray:
        return self._neural.chances(slots, 0 * slots, np.array(counts))

    def choose_lookups(self, proposals: Mapping[int, Proposal], neural: Mapping[int, int]) -> dict[int, list[int]]:
        """The proposals, or their beginnings, that are worth their rows and likelier than the neural drafts."""
        if not proposals:
            return {}
        slots, found = np.array(list(proposals)), proposals.values()
        counts = np.array([len(each.token_ids) for each in found])
        chances = self._lookup.chances(slots, np.array([each.match_len for each in found]), counts)
        rivals = self._neural_chances(slots, [neural.get(slot, 0) for slot in proposals])
        if self._policy:
            counts = self._policy.lookup_counts(self.load, chances, rivals)
        else:
            counts *= chances.sum(1) >= rivals.sum(1)
        pairs = zip(proposals.items(), counts.tolist(), strict=True)
        return {slot: each.token_ids[:count] for (slot, each), count in pairs if count}

    def neural_depths(
        self, requests: Mapping[int, Followed], most: list[int], unread: list[int]
    ) -> tuple[dict[int, int], list[int]]:
        """Each request's depth, and the slots that a draft model should catch up on."""
        if self._policy is None:
            return dict(zip(requests, most, strict=True)), [slot for slot, n in zip(requests, most, strict=True) if n]
        if self._policy.is_idle:
            return dict.fromkeys(requests, 0), []
        to_come = self._answers.to_come(np.array([self._outputs[slot] for slot in requests]))
        slots, rooms = np.array(list(requests)), [each.room for each in requests.values()]
        backlog = Backlog(np.array(unread), np.minimum(to_come, rooms))
        depths, reads = self._policy.neural_depths(self.load, slots, self._neural_chances(slots, most), backlog)
        if self._neural.is_untried:
            # Until there is evidence, little is staked on the first guess.
            staked = (depths > 0).cumsum() <= _FIRST_REQUESTS
            depths, reads = depths * staked, reads & staked
        return dict(zip(requests, depths.tolist(), strict=True)), slots[reads].tolist()

    def lookup_depth(self) -> int:
        return self._policy.lookup_depth(self.load) if self._policy else self._config.depth

    def most_to_read(self) -> int:
        """Beside new prompts, catching up may take as long as a plain step."""
        most, load = self._config.max_batch_rows, self.load
        if self._costs is None:
            return most
        step_s = self._costs.step_s(Shape(load.num_requests, 0, 0, load.num_requests, load.context, False))
        return max(
            min(most, 2 * load.num_requests + 8), int((self._costs.reading_s(np.arange(most) + 1) <= step_s).sum())
        )

    def note_acceptance(
        self, plan: Plan, result: Result, proposals: Mapping[int, Proposal], looked_up: Mapping[int, list[int]]
    ) -> None:
        """The tokens do not depend on the drafts, so a proposal can be judged without having been verified."""
        neural, lookups = [], []
        for entry, run, num_drafts in zip(plan.entries, result.runs, result.num_drafts, strict=True):
            self._lengths[entry.slot] += len(run)
            self._outputs[entry.slot] += len(run)
            if run and num_drafts and entry.slot not in looked_up:
                neural.append((entry.slot, 0, min(num_drafts, len(run)), len(run) - 1))
            if run and (proposal := proposals.get(entry.slot)) and proposal.token_ids:
                agrees = [ours == theirs for ours, theirs in zip(proposal.token_ids, run, strict=False)]
                num_right = [*agrees, False].index(False)
                lookups.append((entry.slot, proposal.match_len, min(len(agrees), num_right + 1), num_right))
        if self._config.head or self._config.draft:
            self._neural.note_step(neural)
        if self._config.lookup_method or lookups:
            self._lookup.note_step(lookups)

    def note_time(self, plan: Plan, result: Result, model_depths: list[int], has_read: bool) -> None:
        """From one result to the next lie the drafting for a step and the step itself."""
        header, last_plan, began_s = plan.header, self._last_plan, self._last_end_s
        is_decoding = bool(plan.entries) and all(entry.start == DECODING for entry in plan.entries)
        if self._config.layout.spreads_experts and not header.rows:
            is_decoding = False
        self._last_plan, self._last_end_s = plan, result.time_s if is_decoding and not has_read else None
        if not (self._costs and self._policy and is_decoding):
            return
        self._policy.note_step()
        if last_plan and began_s is not None:
            drafting = [*model_depths, *(entry.next_drafts for entry in last_plan.entries)]
            passes = (
                max([last_plan.header.head_passes, *model_depths]),
                max(last_plan.header.drafting_rows, np.count_nonzero(drafting)),
            )
            rows = max(header.rows, len(plan.entries) + sum(result.num_drafts))
            shape = Shape(rows, *passes, len(plan.entries), self.load.context, plan.awaits_drafts)
            self._costs.correct(shape, result.time_s - began_s)


def as_depths(requests: Mapping[int, Followed], depths: Mapping[int, int]) -> Depths:
    """A request that has not been seen yet gets the commonest depth."""
    [(usual, _)] = Counter(depths.values()).most_common(1)
    return Depths(usual, {requests[slot].join.request_id: depth for slot, depth in depths.items() if depth != usual})

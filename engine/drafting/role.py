"""The draft role: drafts by lookup, from predictions and grammars, and with a draft model. It does not run heads.

Heads run on the target's ranks. For every drafter, this role also runs the adaptive policy, and recommends depths to
the scheduler. It gets results straight from the target, so that no other role stands between two steps.
"""

from array import array
from collections import deque
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import TYPE_CHECKING

from ...kernels.sampling.limits import ON_DEVICE
from ..config.engine_config import EngineConfig
from ..config.parallel import SCHEDULER
from ..messages import (
    DECODING,
    Confidences,
    DepthByRequest,
    DraftLengths,
    Drafts,
    ForcedTokens,
    Message,
    PlanEntry,
    StepPlan,
    StepResult,
    Timings,
)
from ..metrics import DraftMetrics
from ..role import Epoch, MemoryFootprint, Role, RoleContext
from .adaptive.planner import Planner, as_depths
from .health import DraftHealth
from .lookup import DraftRequest, Lookup, Proposal
from .prediction import Prediction

if TYPE_CHECKING:
    from ..transfer.worker import TransferWorker
    from .draft_model import ModelDrafter

LOOKUPS = {"ngram": (".ngram", "NgramDrafter"), "suffix": (".suffix", "SuffixDrafter")}
# A draft model that is at most this far behind catches up within its first draft pass.
_NEAR_TOKENS = 8
# While lookups are off, about this many in a step are still made, to keep their acceptance rate known.
_TRIAL_LOOKUPS = 16
# A prediction that matches this many of the last tokens is preferred to any other lookup.
_TRUSTED_MATCH = 3
# Further behind, a lookup stops learning, which can take longer than a small model's steps.
_MAX_STEPS_BEHIND = 16


@dataclass
class _Step:
    """A step that has its drafts, and waits for its result."""

    plan: StepPlan
    requests: dict[int, DraftRequest]
    proposals: dict[int, Proposal] = field(default_factory=dict)
    looked_up: dict[int, list[int]] = field(default_factory=dict)  # the part of each proposal that was sent
    model_depths: dict[int, int] = field(default_factory=dict)
    to_catch_up: list[int] = field(default_factory=list)  # requests that the draft model should catch up on
    looks_up: bool = False
    lookups_s: float = 0.0

    @property
    def decoding(self) -> list[PlanEntry]:
        return [each for each in self.plan.entries if each.start == DECODING and each.request_index in self.requests]


class DraftRole(Role):
    def __init__(self, config: EngineConfig, context: RoleContext) -> None:
        super().__init__(config, context)
        self._health = DraftHealth(DraftMetrics(config, context.actor_id.dp_rank, self.registry), config.draft_method)
        self._takes_forced = config.drafts_given_tokens
        self._lookup: Lookup | None = None
        self._model: ModelDrafter | None = None
        self._transfer: TransferWorker | None = None

    def load(self) -> MemoryFootprint | None:
        if self.config.lookup_method:
            module, class_name = LOOKUPS.get(self.config.lookup_method, (".plugin", "PluginDrafter"))
            self._lookup = getattr(import_module(module, __package__), class_name)(self.config)
        if self.config.draft:
            # Imported late, so that the other drafters do not import torch.
            from .draft_model import ModelDrafter

            self._model = ModelDrafter(self.config, self.board.count_layer)
        return self._model.footprint if self._model else None

    def start(self, epoch: Epoch) -> None:
        super().start(epoch)
        self._plans: deque[StepPlan] = deque()
        self._results: deque[StepResult | Confidences] = deque()
        self._unscored: _Step | None = None  # the last step, until the confidences of its new blocks have come
        self._forced: dict[int, ForcedTokens] = {}  # by step
        self._last_masked: dict[int, int] = {}  # by request index: its last step, while its forced tokens are missing
        self._open: deque[_Step] = deque()  # only a pipeline has several
        self._first_rank = self.config.layout.ranks_of(self.actor_id.dp_rank)[0]
        self._requests: dict[int, DraftRequest] = {}
        self._planner = Planner(self.config)
        self._last_lengths: DraftLengths | None = None
        self._num_ended = 0
        if self._model:
            self._model.allocate(epoch.num_blocks)
            if self.config.options.kv_transfer_config:
                from ..transfer.worker import TransferWorker

                self._transfer = TransferWorker(self, self._model.pools())

    def stop(self) -> None:
        if self._transfer:
            self._transfer.close()
            self._transfer = None

    def receive(self, message: Message) -> None:
        if isinstance(message, StepPlan):
            self._plans.append(message)
        elif isinstance(message, StepResult):
            self._health.note(message)
            self._results.append(message)
        elif isinstance(message, Confidences):
            self._results.append(message)
        elif isinstance(message, ForcedTokens):
            self._forced[message.step] = message
        elif isinstance(message, Timings):
            self._planner.take_times(message.target, self._model.times if self._model else message.head)
        elif self._transfer:
            self._transfer.receive(message)

    def tick(self) -> bool:
        while True:
            self.board.count_tick()
            if self._transfer:
                self._transfer.tick(self._num_ended)
            result = self._results[0] if self._results else None
            if isinstance(result, Confidences):
                self._take_confidences(result)
                self._results.popleft()
            elif self._open and result:
                self._end(self._open.popleft(), result)
                self._results.popleft()
            elif self._plans and (result or not self._lacks_inputs(self._plans[0])):
                self._open.append(self._begin(self._plans.popleft()))
            else:
                return False

    def _lacks_inputs(self, plan: StepPlan) -> bool:
        masked = {self._last_masked.get(entry.request_index) for entry in plan.entries} if plan.has_masks else set()
        lacks_forced = not masked <= {None, *self._forced}
        lacks_scores = plan.awaits_drafts and self._unscored is not None and self._planner.cuts
        return len(self._open) > plan.overlap or lacks_forced or lacks_scores

    def _take_forced(self) -> None:
        """Before a step begins. Tokens that came too late for their request's next step are outdated."""
        for number in [number for number in self._forced if number < self._num_ended]:
            for index, token_ids in self._forced.pop(number).token_ids.items():
                if number == self._last_masked.get(index) and index in self._requests:
                    self._requests[index].forced = token_ids
            self._last_masked = {index: each for index, each in self._last_masked.items() if each != number}

    def _take_confidences(self, message: Confidences) -> None:
        assert self._unscored is not None
        # The next plan may have given a request's index to another.
        requests = {index: each for index, each in self._unscored.requests.items() if self._requests.get(index) is each}
        self._planner.take_confidences(message, requests)
        self._unscored = None

    def _begin(self, plan: StepPlan) -> _Step:
        self._take_forced()
        for new_request in plan.new_requests:
            self._requests.pop(new_request.request_index, None)
            self._last_masked.pop(new_request.request_index, None)
            if new_request.max_drafts:
                prediction = (
                    Prediction(new_request.prediction, new_request.num_prompt_tokens)
                    if new_request.prediction
                    else None
                )
                self._requests[new_request.request_index] = DraftRequest(
                    new_request, array("i", new_request.token_ids), prediction
                )
        request_indices = (entry.request_index for entry in plan.entries)
        step = _Step(plan, {index: self._requests[index] for index in request_indices if index in self._requests})
        step.looks_up = self._lookup is not None or bool(self._with_given_tokens(step))
        is_due = self._planner.begin_step(plan)
        if self._model:
            self._model.begin_step(plan, step.requests)
        # If the result is already here, the target ran without these drafts, and this role only catches up.
        if plan.awaits_drafts and not self._results:
            drafts = self._draft(step)
            predicted = [index for index in step.looked_up if step.proposals[index].is_predicted]
            self.send(self._first_rank, Drafts(self.epoch, plan.header.step, drafts, predicted))
        elif is_due and step.looks_up and self._planner.adapts and not self.config.speculation.synthetic_rates:
            self._try_lookups(step)
        # Without DP+EP the target waits for a slow draft role, but not for a silent one. So show that it is alive.
        if plan.awaits_drafts and self._results and not self.config.layout.is_dp_ep:
            self.send(self._first_rank, Drafts(self.epoch, plan.header.step, []))
        # The target is running now, so this delays no step.
        if is_due and step.requests and (self._model or self._planner.adapts):
            self._recommend_depths(step)
        return step

    def _with_given_tokens(self, step: _Step) -> list[DraftRequest]:
        """The requests that have a prediction or a grammar."""
        entries = (each for each in step.plan.entries if each.request_index in step.requests)
        pairs = ((step.requests[each.request_index], each.is_constrained) for each in entries)
        return [each for each, is_constrained in pairs if each.prediction or (is_constrained and self._takes_forced)]

    def _neural_counts(self, step: _Step) -> dict[int, int]:
        """The plan's, as far as they can be made. A draft model that is behind makes none."""
        return {
            entry.request_index: min(entry.neural_drafts, step.requests[entry.request_index].room)
            for entry in step.plan.entries
            if entry.neural_drafts and entry.request_index in step.requests and not self._lag(entry.request_index)
        }

    def _lag(self, index: int) -> int:
        """The tokens that a draft model must catch up on before it can draft for this request."""
        if self._model is None:
            return 0
        behind = len(self._requests[index].token_ids) - self._model.num_computed(index)
        return behind if behind > _NEAR_TOKENS else 0

    def _draft(self, step: _Step) -> list[list[int]]:
        """For each request, a lookup's drafts if they are likelier, and otherwise the neural drafter's."""
        counts = self._planner.cut(self._neural_counts(step))
        if step.looks_up:
            step.looked_up = self._lookup_drafts(step, counts)
        for index, count in counts.items():
            # A neural drafter can go on after forced tokens, which is better than those alone.
            if index in step.looked_up and len(step.looked_up[index]) <= step.proposals[index].num_forced < count:
                del step.looked_up[index]
        counts = {index: count for index, count in counts.items() if count and index not in step.looked_up}
        drafts = self._neural_drafts(step, counts) | step.looked_up
        return [drafts.get(entry.request_index, []) for entry in step.plan.entries]

    def _neural_drafts(self, step: _Step, counts: dict[int, int]) -> dict[int, list[int]]:
        if self._model:
            step.model_depths, made = counts, self._model.propose(counts)
        else:
            made = {index: [ON_DEVICE] * count for index, count in counts.items()}
        return {index: (step.requests[index].forced + made.get(index, []))[:count] for index, count in counts.items()}

    def _lookup_drafts(self, step: _Step, neural_counts: dict[int, int]) -> dict[int, list[int]]:
        chosen, drafts = self._look_up(step, neural_counts), {}
        for entry in step.decoding:
            # The scheduler ran ahead, so a request may have less room than the plan assumed.
            limit = min(entry.max_drafts, step.requests[entry.request_index].room)
            if limit and entry.request_index in chosen:
                drafts[entry.request_index] = chosen[entry.request_index][:limit]
        return drafts

    def _look_up(self, step: _Step, neural_counts: dict[int, int]) -> dict[int, list[int]]:
        """Proposals may be longer than the plan's rows, so that the policy learns whether more would pay."""
        began_s = self.clock()
        for entry in step.decoding:
            request = step.requests[entry.request_index]
            limit = min(step.plan.max_depth, request.new_request.max_drafts, request.room)
            step.proposals[entry.request_index] = self._propose(request, limit)
        step.lookups_s = self.clock() - began_s
        return self._planner.choose_lookups(step.proposals, neural_counts)

    def _propose(self, request: DraftRequest, count: int) -> Proposal:
        found, forced = self._guess(request, count), request.forced[:count]
        if found.token_ids[: len(forced)] == forced:
            return found._replace(match_len=found.match_len + len(forced), num_forced=len(forced))
        longer = replace(request, token_ids=request.token_ids + array("i", forced))
        rest = self._lookup.propose(longer, count - len(forced)) if self._lookup else Proposal([])
        return Proposal(forced + rest.token_ids, rest.match_len, num_forced=len(forced))

    def _guess(self, request: DraftRequest, count: int) -> Proposal:
        predicted = Proposal([])
        if prediction := request.prediction:
            prediction.follow(request.token_ids)
            predicted = Proposal(prediction.next_tokens(count), prediction.match_len, is_predicted=True)
        if self._lookup is None or (predicted.token_ids and predicted.match_len >= _TRUSTED_MATCH):
            return predicted
        found = self._lookup.propose(request, count)
        return predicted if predicted.token_ids and predicted.match_len >= found.match_len else found

    def _try_lookups(self, step: _Step) -> None:
        """Makes proposals that are only scored, in a step that does not wait for any."""
        if step.plan.header.step % (1 + len(step.decoding) // _TRIAL_LOOKUPS) == 0:
            self._look_up(step, self._neural_counts(step))

    def _recommend_depths(self, step: _Step) -> None:
        """Runs the policy. It also picks the requests that a draft model catches up on."""
        requests = step.requests
        lookup_depth = self._planner.lookup_depth() if step.looks_up else 0
        neural, lookup = DepthByRequest(), DepthByRequest(lookup_depth)
        self._planner.weigh_cuts(waits=lookup_depth > 0)
        if lookup_depth and not self._lookup:
            request_ids = (each.new_request.request_id for each in self._with_given_tokens(step))
            lookup = DepthByRequest(0, dict.fromkeys(request_ids, lookup_depth))
        if self._model or self.config.head:
            max_len = self._model.max_positions if self._model else self.config.max_model_len
            limits = [
                min(each.new_request.max_drafts, step.plan.max_depth) if len(each.token_ids) <= max_len else 0
                for each in requests.values()
            ]
            depths, step.to_catch_up = self._planner.neural_depths(requests, limits, list(map(self._lag, requests)))
            neural = as_depths(requests, depths)
        lengths = DraftLengths(self.epoch, neural, lookup, self._planner.cuts, self._planner.wants_confidences)
        if self._planner.adapts and lengths != self._last_lengths:
            self._last_lengths = lengths
            self.send(self.group_peer(SCHEDULER), lengths)

    def _end(self, step: _Step, result: StepResult) -> None:
        gains = {}
        for entry, sampled in zip(step.plan.entries, result.sampled_ids, strict=True):
            if sampled and entry.request_index in step.requests:
                if sampled[-1] < 0:
                    del self._requests[entry.request_index], step.requests[entry.request_index]
                else:
                    step.requests[entry.request_index].token_ids.extend(sampled)
                    step.requests[entry.request_index].forced = []
                    gains[entry.request_index] = len(sampled)
        catch_up_ends = self._catch_up_ends(step) if self._model else {}
        if self._model:
            self._model.end_step(list(step.requests), catch_up_ends)
        began_s = self.clock()
        if self._lookup and len(self._results) <= _MAX_STEPS_BEHIND:
            for index, count in gains.items():
                self._lookup.learn(step.requests[index], count)
        if step.proposals:
            self._planner.note_lookups(step.lookups_s + self.clock() - began_s, len(step.proposals))
        self._planner.note_acceptance(step.plan, result, step.proposals, step.looked_up)
        self._planner.note_time(step.plan, result, step.model_depths, bool(catch_up_ends), len(step.proposals))
        self._num_ended += 1
        if step.plan.has_masks and self._takes_forced:
            self._last_masked |= {each.request_index: result.step for each in step.plan.entries if each.is_constrained}
        if step.plan.reports_confidences:
            self._unscored = step

    def _catch_up_ends(self, step: _Step) -> dict[int, int]:
        """How far the draft model catches up now, by request. The work is bounded, and the smallest gaps go first."""
        assert self._model is not None
        ends, gaps, room, wanted = {}, [], 0, set(step.to_catch_up)
        for entry in (entry for entry in step.plan.entries if entry.request_index in step.requests):
            request, is_prompt = step.requests[entry.request_index], entry.start != DECODING
            end = entry.start + entry.num_tokens if is_prompt else len(request.token_ids) - 1
            if request.new_request.wants_lease and is_prompt:
                # The decode engine decides whether to draft, so prefill always fills the draft model's cache.
                ends[entry.request_index] = end
            elif entry.request_index in wanted and (is_prompt or self._lag(entry.request_index)):
                gaps.append((end - self._model.num_computed(entry.request_index), entry.request_index))
                room += entry.num_tokens if is_prompt else 0
        room += self._planner.max_catch_up() if gaps else 0
        for gap, index in sorted(gaps):
            if (count := min(gap, room)) > 0:
                ends[index], room = self._model.num_computed(index) + count, room - count
        return ends

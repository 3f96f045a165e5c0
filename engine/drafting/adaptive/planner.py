"""Updates the cost and acceptance estimates from plans and results, and asks the policy with them."""

from collections import Counter, deque
from collections.abc import Mapping
from statistics import fmean

import numpy as np

from ....models.heads.spec import BlockHeadSpec
from ...config.engine_config import EngineConfig
from ...messages import DECODING, Confidences, DepthByRequest, PassTimes, StepPlan, StepResult
from ..lookup import DraftRequest, Proposal
from .acceptance import AcceptanceRates, Trial
from .blocks import BlockTracker
from .cost_model import CostModel, StepShape
from .output_lengths import OutputLengths
from .policy import DecodeLoad, DraftModelLag, Policy

_LOOKUP_LEVELS = 12
_FIRST_REQUESTS = 4
# Where steps are brief, a decision holds for this many, unless the number of requests changes by this factor.
_HELD_STEPS, _HELD_LOAD = 16, 1.5


class Planner:
    """With a fixed depth there is no cost model, and every request gets the most drafts that it may."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._neural = AcceptanceRates(config.max_requests, config.num_speculative_tokens)
        self._lookup = AcceptanceRates(config.max_requests, _LOOKUP_LEVELS)
        self._costs: CostModel | None = None
        self._policy: Policy | None = None
        self._lengths = np.zeros(config.max_requests, int)
        self._outputs = [0] * config.max_requests
        self._output_lengths = OutputLengths()
        # The last steps, and when each ended if it was pure decode.
        self._ended: deque[tuple[StepPlan, float | None]] = deque(maxlen=config.layout.pp_size)
        self.load = DecodeLoad(1, 0)
        self._blocks: BlockTracker | None = None
        if config.cuts_drafts and config.head and isinstance(head := config.head.spec, BlockHeadSpec):
            self._blocks = BlockTracker(config.max_requests, head.num_drafts, head.confidence_inputs is not None)
        self._uncut_depths = np.zeros(config.max_requests, int)  # the last choice that was made without confidences
        self._unweighed = self._uncut_depths[:0]  # the requests of blocks that `weigh_cuts` has yet to see
        self._is_cut = False  # of the current step
        self._is_brief, self._head_version = False, 0
        self._held_steps = self._held_requests = 0  # since the last decision, and at it
        self._alike: list[tuple[StepShape, float]] = []  # steps of one shape, whose times the costs have yet to get

    def take_times(self, target: PassTimes, drafter: PassTimes | None) -> None:
        # They are the last stage's, and a step goes through all layers.
        partition = self._config.pp_partition
        size = sum(partition) / partition[-1] if partition else 1
        target = PassTimes(target.rows, [size * each for each in target.times_s], size * target.context_s)
        self._costs = CostModel(self._config, target, drafter)
        self._policy = Policy(self._config, self._costs)

    @property
    def adapts(self) -> bool:
        return self._policy is not None

    @property
    def cuts(self) -> bool:
        """Whether steps should wait for a block's confidences, to cut it."""
        return self.wants_confidences and self._policy is not None and self._policy.cut_gain > 1

    @property
    def wants_confidences(self) -> bool:
        """A brief step would lose more to the wait for a cut than it has rows to save."""
        return self._blocks is not None and not self._is_brief

    def begin_step(self, plan: StepPlan) -> bool:
        """Returns whether the depths are due to be decided again."""
        self._is_cut = False
        if plan.header.head_version != self._head_version:
            # What was known of the last head would keep a better one from drafting for long.
            self._head_version, self._held_steps = plan.header.head_version, _HELD_STEPS
            self._neural = AcceptanceRates(self._config.max_requests, self._config.num_speculative_tokens)
        for new_request in plan.new_requests:
            if ended := self._outputs[new_request.request_index]:
                self._output_lengths.note(ended)
            self._lengths[new_request.request_index], self._outputs[new_request.request_index] = (
                len(new_request.token_ids),
                0,
            )
            self._neural.forget(new_request.request_index)
            self._lookup.forget(new_request.request_index)
            if self._blocks:
                self._blocks.forget(new_request.request_index)
            if self._policy:
                self._policy.forget(new_request.request_index)
        if count := len(plan.entries):
            busiest = plan.header.busiest
            busier = busiest if busiest and busiest.num_requests > count else None
            context = self._lengths[[entry.request_index for entry in plan.entries]].sum()
            self.load = DecodeLoad(count, int(context), busier)
            self._is_brief = self._costs is not None and self._costs.is_brief(count, self.load.context)
        if self._holds():
            self._held_steps += 1
            return False
        self._held_steps, self._held_requests = 0, self.load.num_requests
        self._neural.update()
        return True

    def _holds(self) -> bool:
        # A draft model's catch-up is decided with the depths, and its passes take the host longer anyway.
        if not (self._is_brief and self._policy) or self._config.draft or self._policy.is_outdated:
            return False
        fewer, more = sorted((self._held_requests, self.load.num_requests))
        return self._held_steps < _HELD_STEPS and more < _HELD_LOAD * fewer

    def _neural_accept_probs(self, request_indices: np.ndarray, counts: list[int]) -> np.ndarray:
        return self._neural.accept_probs(request_indices, np.zeros_like(request_indices), np.array(counts))

    def _drafted_accept_probs(self, request_indices: np.ndarray, counts: list[int]) -> np.ndarray:
        """For drafts that the head has made. Their confidences count, if they have come."""
        accept_probs = self._neural_accept_probs(request_indices, counts)
        if not self._blocks:
            return accept_probs
        by_confidence = self._blocks.accept_probs[request_indices, : accept_probs.shape[1]] * (accept_probs > 0)
        return np.where(self._blocks.is_fresh[request_indices, None], by_confidence, accept_probs)

    def take_confidences(self, message: Confidences, requests: Mapping[int, DraftRequest]) -> None:
        assert self._blocks is not None
        self._unweighed = self._blocks.add(message, requests)

    def weigh_cuts(self, waits: bool) -> None:
        """Learns from the newest blocks whether cuts pay. `waits` says whether steps wait for lookups anyway."""
        if self._blocks and self._policy and len(indices := self._unweighed):
            accept_probs, self._unweighed = self._blocks.accept_probs[indices], indices[:0]
            self._policy.note_blocks(
                self.load, accept_probs, self._lengths[indices], self._uncut_depths[indices], waits
            )

    def cut(self, counts: dict[int, int]) -> dict[int, int]:
        """Of each request's drafts from the head, how many are worth their rows."""
        if not (counts and self._policy and self.cuts):
            return counts
        indices, self._is_cut = np.array(list(counts)), True
        accept_probs = self._drafted_accept_probs(indices, list(counts.values()))
        depths = self._policy.best_cut(self.load, accept_probs, self._lengths[indices]).depths
        return dict(zip(counts, depths.tolist(), strict=True))

    def choose_lookups(self, proposals: Mapping[int, Proposal], neural: Mapping[int, int]) -> dict[int, list[int]]:
        """Cuts each proposal to the part that is worth its rows. Drops those that a neural drafter would beat."""
        if not proposals:
            return {}
        self._lookup.update()
        request_indices, found = np.array(list(proposals)), proposals.values()
        counts, match_lens, num_forced = np.array([(len(x.token_ids), x.match_len, x.num_forced) for x in found]).T
        accept_probs = self._lookup.accept_probs(request_indices, match_lens, counts, num_forced)
        neural_probs = self._drafted_accept_probs(request_indices, [neural.get(index, 0) for index in proposals])
        if self._policy:
            counts = self._policy.lookup_counts(self.load, accept_probs, neural_probs, self._lengths[request_indices])
        else:
            counts *= accept_probs.sum(1) >= neural_probs.sum(1)
        pairs = zip(proposals.items(), counts.tolist(), strict=True)
        return {index: each.token_ids[:count] for (index, each), count in pairs if count}

    def neural_depths(
        self, requests: Mapping[int, DraftRequest], limit: list[int], lag: list[int]
    ) -> tuple[dict[int, int], list[int]]:
        """Each request's depth, and the requests that a draft model should catch up on."""
        if self._policy is None:
            return dict(zip(requests, limit, strict=True)), [
                index for index, n in zip(requests, limit, strict=True) if n
            ]
        if self._policy.is_idle or (self._config.training and not self._head_version):
            return dict.fromkeys(requests, 0), []
        remaining = self._output_lengths.remaining(np.array([self._outputs[index] for index in requests]))
        request_indices, rooms = np.array(list(requests)), [each.room for each in requests.values()]
        lag_info = DraftModelLag(np.array(lag), np.minimum(remaining, rooms))
        accept_probs, contexts = self._neural_accept_probs(request_indices, limit), self._lengths[request_indices]
        depths, catches_up = self._policy.neural_depths(self.load, request_indices, accept_probs, contexts, lag_info)
        if self._neural.is_untried:
            # Until acceptance has been measured, only a few requests draft.
            may_draft = (depths > 0).cumsum() <= _FIRST_REQUESTS
            depths, catches_up = depths * may_draft, catches_up & may_draft
        self._uncut_depths[request_indices[depths > 0]] = depths[depths > 0]
        if self.cuts and depths.any():
            # The cut comes later, so the plan gets rows for whole blocks, as far as they fit.
            share = self._config.max_draft_rows(self.load.num_requests) // np.count_nonzero(depths)
            depths = np.minimum(limit, share) * (depths > 0)
        return dict(zip(requests, depths.tolist(), strict=True)), request_indices[catches_up].tolist()

    def note_lookups(self, took_s: float, num_requests: int) -> None:
        if self._costs:
            self._costs.note_lookups(took_s, num_requests)

    def lookup_depth(self) -> int:
        return self._policy.lookup_depth(self.load) if self._policy else self._config.num_speculative_tokens

    def max_catch_up(self) -> int:
        """The most tokens to catch up on in one step, beside new prefills. That may take as long as a plain step."""
        limit, load = self._config.max_batch_rows, self.load
        if self._costs is None:
            return limit
        step_s = self._costs.step_s(StepShape.plain(load.num_requests, load.context))
        affordable = int((self._costs.catch_up_s(np.arange(limit) + 1) <= step_s).sum())
        # At least more than the requests gain in a step, or the draft model would never catch up.
        return max(affordable, min(limit, 2 * load.num_requests + 8))

    def note_acceptance(
        self, plan: StepPlan, result: StepResult, proposals: Mapping[int, Proposal], looked_up: Mapping[int, list[int]]
    ) -> None:
        """The output does not depend on the drafts, so a proposal can be scored even if it was never verified."""
        neural, lookups, indices = [], [], [entry.request_index for entry in plan.entries]
        self._lengths[indices] += np.fromiter(map(len, result.sampled_ids), int)
        for entry, sampled, num_drafts in zip(plan.entries, result.sampled_ids, result.num_drafts, strict=True):
            self._outputs[entry.request_index] += len(sampled)
            if sampled and num_drafts and entry.request_index not in looked_up:
                neural.append(Trial(entry.request_index, 0, min(num_drafts, len(sampled)), len(sampled) - 1))
            if proposal := proposals.get(entry.request_index):
                pairs = zip(proposal.token_ids[proposal.num_forced :], sampled[proposal.num_forced :], strict=False)
                if agrees := [ours == theirs for ours, theirs in pairs]:
                    right = [*agrees, False].index(False)
                    lookups.append(Trial(entry.request_index, proposal.match_len, min(len(agrees), right + 1), right))
        if self._blocks and self._ended and self._ended[-1][0].wants_confidences:
            neural = self._blocks.score(indices)
        if self._config.head or self._config.draft:
            self._neural.note_step(neural)
        if self._config.lookup_method or lookups:
            self._lookup.note_step(lookups)

    def note_time(
        self, plan: StepPlan, result: StepResult, model_depths: Mapping[int, int], has_caught_up: bool, num_lookups: int
    ) -> None:
        """The time between two results of the same requests covers a step and the drafting for it."""
        header = plan.header
        last_plan, began_s = self._ended[-1 - plan.overlap] if plan.overlap < len(self._ended) else (None, None)
        is_decoding = bool(plan.entries) and all(entry.start == DECODING for entry in plan.entries)
        # Ignore steps in which another DP group ran a prefill.
        is_decoding &= not header.has_prefill
        self._ended.append((plan, result.time_s if is_decoding and not has_caught_up else None))
        if not (self._costs and self._policy and is_decoding):
            return
        self._policy.note_step()
        if last_plan and began_s is not None and result.time_s is not None:
            drafting = [index for index, depth in model_depths.items() if depth]
            drafting += [entry.request_index for entry in last_plan.entries if entry.next_drafts]
            shape = StepShape(
                rows=max(header.rows, len(plan.entries) + sum(result.num_drafts)),
                passes=max([last_plan.header.head_passes, *model_depths.values()]),
                num_drafting=max(last_plan.header.drafting_rows, len(drafting)),
                drafting_context=int(self._lengths[drafting].sum()),
                context=self.load.context,
                waits=plan.awaits_drafts,
                cuts=self._is_cut,
                num_lookups=num_lookups * plan.awaits_drafts,
            )
            self._correct_costs(self._costs, shape, result.time_s - began_s)

    def _correct_costs(self, costs: CostModel, shape: StepShape, took_s: float) -> None:
        """Brief steps of one shape count as one, by their mean."""
        if self._alike and (
            len(self._alike) == _HELD_STEPS or not (self._is_brief and shape.is_like(self._alike[0][0]))
        ):
            costs.correct(self._alike[0][0], fmean(each_s for _, each_s in self._alike))
            self._alike = []
        if self._is_brief:
            self._alike.append((shape, took_s))
        else:
            costs.correct(shape, took_s)


def as_depths(requests: Mapping[int, DraftRequest], depths: Mapping[int, int]) -> DepthByRequest:
    """The default, for requests that are not seen yet, is the most common depth."""
    [(usual, _)] = Counter(depths.values()).most_common(1)
    return DepthByRequest(
        usual, {requests[index].new_request.request_id: depth for index, depth in depths.items() if depth != usual}
    )

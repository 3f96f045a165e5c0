"""The verifier role: commits the target's tokens, like vLLM's output processor. It does not accept drafts.

The target does that on the device, in `kernels/sampling/accept.py`. This role applies the stop rules, detokenizes, and
makes grammar bitmasks. It may cut a step's accepted tokens, and never adds to them.
"""

import math
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from ...kernels.sampling.limits import FAILED
from ...models.errors import PeerLost
from ..config.engine_config import EngineConfig
from ..config.parallel import DRAFT, SCHEDULER, TARGET
from ..messages import (
    Abort,
    Commit,
    DrafterLost,
    Drafts,
    ForcedTokens,
    GrammarMasks,
    GrammarReady,
    Heartbeat,
    Message,
    Outputs,
    Reject,
    StepPlan,
    StepResult,
    Submit,
)
from ..metrics import VerifierMetrics
from ..requests.types import DraftCounts, Output, PositionLogprobs, Request
from ..role import Epoch, Role, RoleContext
from ..text.reasoning import marker_texts, spellings
from ..text.vocabulary import Vocabulary
from .clients import ClientWatch
from .compiler import GrammarCompiler
from .constraint import Constraint
from .masker import Masker
from .output import CommittedOutput


@dataclass
class _OpenRequest:
    request: Request
    output: CommittedOutput
    constraint: Constraint | None = None
    prompt_logprobs: list[PositionLogprobs] = field(default_factory=list)
    num_cached_tokens: int | None = None
    num_new_tokens: int = 0
    first_output_s: float = 0.0
    last_output_s: float = 0.0

    @property
    def num_output_tokens(self) -> int:
        return len(self.request.resume_output_ids) + self.num_new_tokens


class Verifier(Role):
    def __init__(self, config: EngineConfig, context: RoleContext) -> None:
        super().__init__(config, context)
        self._metrics = VerifierMetrics(config, context.actor_id.dp_rank, self.registry)
        vocabulary = Vocabulary(config)
        self._tokenizer = vocabulary.tokenizer
        self._masker = Masker(config)
        end_texts = spellings(texts[1]) if (texts := marker_texts(config.options)) else ()
        self._compiler = GrammarCompiler(vocabulary.for_grammars, config.thinking_markers, end_texts)

    def start(self, epoch: Epoch) -> None:
        super().start(epoch)
        self._compiler.forget_all()
        self._open: dict[str, _OpenRequest] = {}
        self._reply_addresses: dict[str, str] = {}  # of the open requests
        self._clients = ClientWatch(self, self._reply_addresses)
        self._request_ids: dict[int, str] = {}
        self._plans: deque[StepPlan] = deque()
        self._current: StepPlan | None = None  # begun, and waiting for its result
        self._drafts: dict[int, list[list[int]]] = {}
        self._results: deque[StepResult] = deque()
        self._sends_forced = self.config.drafts_given_tokens

    def receive(self, message: Message) -> None:
        if isinstance(message, StepPlan):
            self._plans.append(message)
        elif isinstance(message, StepResult):
            self._results.append(message)
        elif isinstance(message, Drafts):
            self._drafts[message.step] = message.token_ids
        elif isinstance(message, DrafterLost):
            self._sends_forced = False
        elif isinstance(message, Submit):
            request = message.request
            output = CommittedOutput(request, self._tokenizer, self.config.eos_token_ids)
            self._open[request.request_id] = _OpenRequest(request, output)
            self._reply_addresses[request.request_id] = message.reply_to
            if message.has_heartbeat:
                self._clients.note_alive(message.reply_to)
            if request.grammar:
                self._compiler.add(request)
        elif isinstance(message, Heartbeat):
            self._clients.answer(message)
        elif isinstance(message, Abort | Reject) and (state := self._open.get(message.request_id)):
            if isinstance(message, Reject):
                failure = Output(message.request_id, [], "", "error", message.reason, offset=state.num_output_tokens)
                self.send(self._reply_addresses[message.request_id], Outputs(self.epoch, [failure]))
            self._close(message.request_id)
            self._metrics.finished["error" if isinstance(message, Reject) else "abort"].inc()

    def _close(self, request_id: str) -> None:
        del self._open[request_id], self._reply_addresses[request_id]
        self._compiler.forget(request_id)

    def tick(self) -> bool:
        self._clients.tick()
        for request_id, constraint in self._compiler.take_ready().items():
            self._open[request_id].constraint = constraint
            self.send(self.group_peer(SCHEDULER), GrammarReady(self.epoch, request_id))
        while True:
            if self._current is None and self._plans and not self._lacks_drafts(self._plans[0]):
                self._current = self._plans.popleft()
                self._begin(self._current)
            elif self._current is not None and self._results:
                self._commit(self._current, self._results.popleft())
                self._current = None
            else:
                return self._compiler.is_busy

    def _lacks_drafts(self, plan: StepPlan) -> bool:
        return plan.has_masks and plan.max_drafts > 0 and plan.header.step not in self._drafts

    def _begin(self, plan: StepPlan) -> None:
        for new_request in plan.new_requests:
            self._request_ids[new_request.request_index] = new_request.request_id
            if joined := self._open.get(new_request.request_id):
                joined.prompt_logprobs = []
                if joined.num_cached_tokens is None:
                    joined.num_cached_tokens = min(new_request.num_cached, len(joined.request.prompt_ids))
        if plan.has_masks:
            drafts = self._drafts.pop(plan.header.step) if plan.max_drafts else [[] for _ in plan.entries]
            constrained = []
            for entry, tokens in zip(plan.entries, drafts, strict=True):
                state = self._open.get(self._request_ids[entry.request_index])
                if entry.is_constrained and state and state.constraint:
                    constrained.append((entry.request_index, state.constraint, tokens))
            mask_indices, num_masks = self._masker.fill(constrained)
            masks = GrammarMasks(self.epoch, plan.header.step, self._masker.memory.path, num_masks, mask_indices)
            self.send(self.group_peer(TARGET), masks)

    def _commit(self, plan: StepPlan, result: StepResult) -> None:
        if result.step != plan.header.step:
            raise RuntimeError(f"the result of step {result.step} came for the plan of step {plan.header.step}")
        if result.is_out_of_step:
            raise PeerLost(
                f"step {result.step} was not committed: an exchange paired with that of another step or pass"
            )
        now_s = time.time()
        outputs: dict[str, list[Output]] = defaultdict(list)
        sampled_ids: list[list[int]] = []
        draft_counts: list[DraftCounts] = []
        finished_indices, predicted_indices = [], set(result.predicted_indices)
        for entry, sampled, num_drafts in zip(plan.entries, result.sampled_ids, result.num_drafts, strict=True):
            request_id = self._request_ids[entry.request_index]
            if state := self._open.get(request_id):
                state.prompt_logprobs += result.prompt_logprobs.get(entry.request_index, ())
            if state and state.constraint and entry.is_constrained and not sampled:
                self._masker.keep_first_mask(entry.request_index, state.constraint)
            if state is None or not sampled:
                sampled_ids.append([])
                continue
            output = self._extend(state, sampled, result.logprobs.get(entry.request_index, []))
            kept = output.token_ids
            # A head writes no KV in the step in which its request fails, so those blocks must not be cached.
            sampled_ids.append([] if output.finish_reason == "error" else kept)
            # Drafts after a stop did not affect the output, so the acceptance counts leave them out.
            if (num_judged := num_drafts if len(kept) == len(sampled) else len(kept) - 1) > 0:
                counts = (num_judged, len(kept) - 1)
                predicted = counts if entry.request_index in predicted_indices else (0, 0)
                output = replace(output, draft_counts=DraftCounts(1, *counts, *predicted))
                draft_counts.append(output.draft_counts)
            outputs[self._reply_addresses[request_id]].append(output)
            self._count_tokens(state, len(kept), now_s)
            if output.finish_reason:
                self._count_finish(state, output.finish_reason, now_s)
                finished_indices.append(entry.request_index)
                self._close(request_id)

        if plan.has_masks and self._sends_forced:
            self._send_forced(plan)
        self._count_step(draft_counts, sum(len(output.token_ids) for batch in outputs.values() for output in batch))
        self.send(self.group_peer(SCHEDULER), Commit(self.epoch, result.step, sampled_ids, finished_indices))
        for address, batch in outputs.items():
            self.send(address, Outputs(self.epoch, batch))

    def _send_forced(self, plan: StepPlan) -> None:
        forced = {}
        for index in (entry.request_index for entry in plan.entries if entry.is_constrained):
            state = self._open.get(self._request_ids[index])
            if state and state.constraint and state.request.max_drafts and (tokens := state.constraint.forced_tokens()):
                forced[index] = tokens[: state.request.max_drafts]
        self.send(self.group_peer(DRAFT), ForcedTokens(self.epoch, plan.header.step, forced))

    @staticmethod
    def _extend(state: _OpenRequest, sampled: list[int], logprobs: list[PositionLogprobs]) -> Output:
        prompt_logprobs, state.prompt_logprobs = state.prompt_logprobs, []
        # Sampling ignores a NaN in a masked token's logit, but a raw logprob shows it.
        if prompt_logprobs and any(math.isnan(each.value) for each in prompt_logprobs):
            sampled = [FAILED]
        for index, each in enumerate(logprobs):
            if math.isnan(each.value):
                sampled = [*sampled[:index], FAILED]
                break
        kept, text = state.output.commit(sampled)
        finish_reason, stop_reason = state.output.finish_reason, state.output.stop_reason
        if state.constraint:
            if finish_reason == "error" and state.constraint.matcher.is_error():
                cause = state.constraint.matcher.get_error().partition("\n")[0][:200]
                stop_reason = f"the grammar has no way on from here, or is too complex to follow ({cause})."
            state.constraint.commit(kept)
        return Output(
            state.request.request_id,
            kept,
            text,
            finish_reason,
            stop_reason,
            num_cached_tokens=state.num_cached_tokens or 0,
            logprobs=logprobs[: len(kept)],
            prompt_logprobs=prompt_logprobs,
            offset=state.num_output_tokens,
        )

    def _count_step(self, draft_counts: list[DraftCounts], num_tokens: int) -> None:
        """Once for a whole step, since each update of a counter takes a lock."""
        accepted = [each.accepted for each in draft_counts]
        self._metrics.generation_tokens.inc(num_tokens)
        self._metrics.drafts.inc(len(draft_counts))
        self._metrics.draft_tokens.inc(sum(each.tokens for each in draft_counts))
        self._metrics.accepted_tokens.inc(sum(accepted))
        for position in range(max(accepted, default=0)):
            self._metrics.accepted_at[str(position)].inc(sum(count > position for count in accepted))

    def _count_tokens(self, state: _OpenRequest, count: int, now_s: float) -> None:
        if state.num_new_tokens:
            self._metrics.inter_token.observe(now_s - state.last_output_s)
        else:
            state.first_output_s = now_s
        # A resumed request had its first token in another epoch.
        if not state.num_output_tokens:
            self._metrics.prompt_tokens.inc(len(state.request.prompt_ids))
            self._metrics.first_token.observe(max(0.0, now_s - state.request.arrival_time_s))
        state.last_output_s = now_s
        state.num_new_tokens += count

    def _count_finish(self, state: _OpenRequest, reason: str, now_s: float) -> None:
        self._metrics.finished[reason].inc()
        self._metrics.corrupted.inc(reason == "error")
        self._metrics.end_to_end.observe(max(0.0, now_s - state.request.arrival_time_s))
        if state.num_new_tokens > 1:
            self._metrics.per_token.observe((now_s - state.first_output_s) / (state.num_new_tokens - 1))

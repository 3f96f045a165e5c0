"""The verifier role: owns the committed tokens. It may cut a run that the device accepted, never extend it."""

import math
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from ...kernels.limits import FAILED
from ...models.errors import PeerLost
from ..config.resolved import EngineConfig
from ..layout import SCHEDULER, TARGET
from ..messages import (
    Abort,
    Commit,
    Compiled,
    DraftCounts,
    Drafts,
    Heartbeat,
    Masks,
    Message,
    Output,
    Outputs,
    Plan,
    Reject,
    Request,
    Result,
    Scores,
    Submit,
)
from ..metrics import VerifierMetrics
from ..role import Epoch, Post, Role
from ..text.reasoning import marker_texts, spellings
from ..text.vocabulary import Vocabulary
from .clients import ClientWatch
from .compiler import GrammarCompiler
from .constraint import Constraint
from .masker import Masker
from .transcript import Transcript


@dataclass
class _OpenRequest:
    request: Request
    transcript: Transcript
    constraint: Constraint | None = None
    prompt_scores: list[Scores] = field(default_factory=list)
    num_cached_tokens: int | None = None
    num_new_tokens: int = 0
    first_output_s: float = 0.0
    last_output_s: float = 0.0

    @property
    def num_output_tokens(self) -> int:
        return len(self.request.resume_output_ids) + self.num_new_tokens


class Verifier(Role):
    def __init__(self, config: EngineConfig, post: Post) -> None:
        super().__init__(config, post)
        self._metrics = VerifierMetrics(config, post.seat.group, self.registry)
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
        self._slot_owners: dict[int, str] = {}
        self._plans: deque[Plan] = deque()
        self._current: Plan | None = None  # begun, and waiting for its result
        self._drafts: dict[int, list[list[int]]] = {}
        self._results: deque[Result] = deque()

    def receive(self, message: Message) -> None:
        if isinstance(message, Plan):
            self._plans.append(message)
        elif isinstance(message, Result):
            self._results.append(message)
        elif isinstance(message, Drafts):
            self._drafts[message.step] = message.token_ids
        elif isinstance(message, Submit):
            request = message.request
            transcript = Transcript(request, self._tokenizer, self.config.eos_token_ids)
            self._open[request.request_id] = _OpenRequest(request, transcript)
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
            self.send(self.colleague(SCHEDULER), Compiled(self.epoch, request_id))
        while True:
            if self._current is None and self._plans and not self._lacks_drafts(self._plans[0]):
                self._current = self._plans.popleft()
                self._begin(self._current)
            elif self._current is not None and self._results:
                self._commit(self._current, self._results.popleft())
                self._current = None
            else:
                return self._compiler.is_busy

    def _lacks_drafts(self, plan: Plan) -> bool:
        return plan.has_masks and plan.depth > 0 and plan.header.step not in self._drafts

    def _begin(self, plan: Plan) -> None:
        for join in plan.joins:
            self._slot_owners[join.slot] = join.request_id
            if joined := self._open.get(join.request_id):
                joined.prompt_scores = []
                if joined.num_cached_tokens is None:
                    joined.num_cached_tokens = min(join.num_cached, len(joined.request.prompt_ids))
        if plan.has_masks:
            drafts = self._drafts.pop(plan.header.step) if plan.depth else [[] for _ in plan.entries]
            runs = []
            for entry, tokens in zip(plan.entries, drafts, strict=True):
                state = self._open.get(self._slot_owners[entry.slot])
                if entry.is_constrained and state and state.constraint:
                    runs.append((entry.slot, state.constraint, tokens))
            lines, num_lines = self._masker.fill(runs)
            masks = Masks(self.epoch, plan.header.step, self._masker.memory.path, num_lines, lines)
            self.send(self.colleague(TARGET), masks)

    def _commit(self, plan: Plan, result: Result) -> None:
        if result.step != plan.header.step:
            raise RuntimeError(f"the result of step {result.step} came for the plan of step {plan.header.step}")
        if result.is_flagged:
            raise PeerLost(
                f"step {result.step} was not committed: an exchange paired with that of another step or pass"
            )
        now_s = time.time()
        outputs: dict[str, list[Output]] = defaultdict(list)
        runs: list[list[int]] = []
        finished_slots, predicted_slots = [], set(result.predicted_slots)
        for entry, run, num_drafts in zip(plan.entries, result.runs, result.num_drafts, strict=True):
            request_id = self._slot_owners[entry.slot]
            if state := self._open.get(request_id):
                state.prompt_scores += result.prompt_scores.get(entry.slot, ())
            if state and state.constraint and entry.is_constrained and not run:
                self._masker.keep_first_mask(entry.slot, state.constraint)
            if state is None or not run:
                runs.append([])
                continue
            output = self._extend(state, run, result.scores.get(entry.slot, []))
            kept = output.token_ids
            # A head writes no KV in the step in which its request fails, so that step's blocks must not be cached.
            runs.append([] if output.finish_reason == "error" else kept)
            # Drafts behind a stop had no say in the output, so they count neither for nor against the drafter.
            if (num_judged := num_drafts if len(kept) == len(run) else len(kept) - 1) > 0:
                counts = (num_judged, len(kept) - 1)
                predicted = counts if entry.slot in predicted_slots else (0, 0)
                output = replace(output, drafts=DraftCounts(1, *counts, *predicted))
                self._count_drafts(output.drafts)
            outputs[self._reply_addresses[request_id]].append(output)
            self._count_tokens(state, len(kept), now_s)
            if output.finish_reason:
                self._count_finish(state, output.finish_reason, now_s)
                finished_slots.append(entry.slot)
                self._close(request_id)

        self.send(self.colleague(SCHEDULER), Commit(self.epoch, result.step, runs, finished_slots))
        for address, batch in outputs.items():
            self.send(address, Outputs(self.epoch, batch))

    @staticmethod
    def _extend(state: _OpenRequest, run: list[int], scores: list[Scores]) -> Output:
        prompt_scores, state.prompt_scores = state.prompt_scores, []
        # A draw does not look at masked tokens, but a raw logprob does.
        if any(math.isnan(each.value) for each in prompt_scores):
            run = [FAILED]
        run = next(([*run[:index], FAILED] for index, each in enumerate(scores) if math.isnan(each.value)), run)
        kept, text = state.transcript.commit(run)
        finish_reason, stop_reason = state.transcript.finish_reason, state.transcript.stop_reason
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
            scores=scores[: len(kept)],
            prompt_scores=prompt_scores,
            offset=state.num_output_tokens,
        )

    def _count_drafts(self, drafts: DraftCounts) -> None:
        self._metrics.drafts.inc()
        self._metrics.draft_tokens.inc(drafts.tokens)
        self._metrics.accepted_tokens.inc(drafts.accepted)
        for position in range(drafts.accepted):
            self._metrics.accepted_at[str(position)].inc()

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
        self._metrics.generation_tokens.inc(count)

    def _count_finish(self, state: _OpenRequest, reason: str, now_s: float) -> None:
        self._metrics.finished[reason].inc()
        self._metrics.corrupted.inc(reason == "error")
        self._metrics.end_to_end.observe(max(0.0, now_s - state.request.arrival_time_s))
        if state.num_new_tokens > 1:
            self._metrics.per_token.observe((now_s - state.first_output_s) / (state.num_new_tokens - 1))

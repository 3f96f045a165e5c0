"""The verifier role: owns the committed tokens. It may cut a run that the device accepted, never extend it."""

import time
from collections import defaultdict, deque
from dataclasses import dataclass

from tokenizers import Tokenizer

from ..config.resolved import EngineConfig
from ..messages import Abort, Commit, Message, Output, Outputs, Plan, Request, Result, Submit
from ..metrics import VerifierMetrics
from ..role import SCHEDULER, Role, Send
from .transcript import Transcript


@dataclass
class _OpenRequest:
    request: Request
    reply_to: str
    transcript: Transcript
    num_cached_tokens: int | None = None
    num_new_tokens: int = 0
    first_output_s: float = 0.0
    last_output_s: float = 0.0


class Verifier(Role):
    def __init__(self, config: EngineConfig, epoch: int, send: Send) -> None:
        super().__init__(config, epoch, send)
        self._metrics = VerifierMetrics(config, self.registry)
        self._tokenizer = Tokenizer.from_str(config.tokenizer_json)
        self._open: dict[str, _OpenRequest] = {}
        self._slot_owners: dict[int, str] = {}
        self._plans: deque[Plan] = deque()
        self._results: deque[Result] = deque()

    def receive(self, message: Message) -> None:
        if isinstance(message, Plan):
            self._plans.append(message)
        elif isinstance(message, Result):
            self._results.append(message)
        elif isinstance(message, Submit):
            transcript = Transcript(message.request, self._tokenizer, self.config.eos_token_ids)
            self._open[message.request.request_id] = _OpenRequest(message.request, message.reply_to, transcript)
        elif isinstance(message, Abort) and message.request_id in self._open:
            del self._open[message.request_id]
            self._metrics.finished["abort"].inc()

    def tick(self) -> bool:
        while self._plans and self._results:
            self._commit(self._plans.popleft(), self._results.popleft())
        return False

    def _commit(self, plan: Plan, result: Result) -> None:
        if result.step != plan.header.step:
            raise RuntimeError(f"the result of step {result.step} came for the plan of step {plan.header.step}")
        for join in plan.joins:
            self._slot_owners[join.slot] = join.request_id
            if (joined := self._open.get(join.request_id)) and joined.num_cached_tokens is None:
                joined.num_cached_tokens = min(join.num_cached, len(joined.request.prompt_ids))

        now_s = time.time()
        outputs: dict[str, list[Output]] = defaultdict(list)
        runs: list[list[int]] = []
        finished_slots = []
        for entry, run, num_drafts in zip(plan.entries, result.runs, result.num_drafts, strict=True):
            request_id = self._slot_owners[entry.slot]
            state = self._open.get(request_id)
            if state is None or not run:
                runs.append([])
                continue
            transcript = state.transcript
            kept, text = transcript.commit(run)
            runs.append(kept)
            reasons = (transcript.finish_reason, transcript.stop_reason)
            outputs[state.reply_to].append(Output(request_id, kept, text, *reasons, state.num_cached_tokens or 0))
            # Drafts behind a stop had no say in the output, so they count neither for nor against the drafter.
            self._count_drafts(num_drafts if len(kept) == len(run) else len(kept) - 1, len(kept) - 1)
            self._count_tokens(state, len(kept), now_s)
            if transcript.finish_reason:
                self._count_finish(state, transcript.finish_reason, now_s)
                finished_slots.append(entry.slot)
                del self._open[request_id]

        self.send(SCHEDULER, Commit(self.epoch, result.step, runs, finished_slots))
        for address, batch in outputs.items():
            self.send(address, Outputs(self.epoch, batch))

    def _count_drafts(self, num_drafts: int, num_accepted: int) -> None:
        if num_drafts > 0:
            self._metrics.drafts.inc()
            self._metrics.draft_tokens.inc(num_drafts)
            self._metrics.accepted_tokens.inc(num_accepted)
            for position in range(num_accepted):
                self._metrics.accepted_at[str(position)].inc()

    def _count_tokens(self, state: _OpenRequest, count: int, now_s: float) -> None:
        if state.num_new_tokens:
            self._metrics.inter_token.observe(now_s - state.last_output_s)
        else:
            state.first_output_s = now_s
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

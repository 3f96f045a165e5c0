"""Turns a plan's entries into a pass's inputs. A request's tokens come only once, so they are kept here."""

import random
from collections.abc import Iterator

from ....kernels.inputs.progress import BY_MATCH
from ....kernels.sampling.limits import ON_DEVICE
from ...config.engine_config import EngineConfig
from ...messages import DECODING, NewRequest, PlanEntry, StepPlan
from .inputs import RequestInput


class PlanInputs:
    def __init__(self, config: EngineConfig) -> None:
        self._requests: dict[int, NewRequest] = {}  # by request index
        self._placeholder = [ON_DEVICE] if config.head else []
        self._synthetic_rates = config.speculation.synthetic_rates if config.num_speculative_tokens else None
        # Seeded, so that all TP ranks draw the same numbers.
        self._synthetic_chance = random.Random(config.options.seed or 0)

    def add_requests(self, plan: StepPlan) -> None:
        for new_request in plan.new_requests:
            self._requests[new_request.request_index] = new_request

    def requests(self, plan: StepPlan) -> list[NewRequest]:
        return [self._requests[entry.request_index] for entry in plan.entries]

    def prompts(self, plan: StepPlan) -> Iterator[list[int]]:
        return (each.token_ids[: each.num_prompt_tokens] for each in self.requests(plan))

    def own_drafts(self, plan: StepPlan) -> list[list[int]]:
        """Those of a step that gets none from the draft role: a head's, which are on the device, or none."""
        return [self._placeholder * entry.max_drafts for entry in plan.entries]

    def make(self, plan: StepPlan, drafts: list[list[int]]) -> list[RequestInput]:
        return [
            self._decode(entry, tokens) if entry.start == DECODING else self._prefill(entry)
            for entry, tokens in zip(plan.entries, drafts, strict=True)
        ]

    def _prefill(self, entry: PlanEntry) -> RequestInput:
        request, end = self._requests[entry.request_index], entry.start + entry.num_tokens
        return RequestInput(
            entry.request_index,
            entry.start,
            request.token_ids[entry.start : end],
            int(entry.samples),
            logprob_token_ids=request.token_ids[entry.start + 1 : end + 1] if request.wants_prompt_logprobs else [],
            next_token=ON_DEVICE if entry.samples else request.token_ids[end],
            next_drafts=entry.next_drafts,
        )

    def _decode(self, entry: PlanEntry, drafts: list[int]) -> RequestInput:
        forced_accepts = BY_MATCH
        # Synthetic acceptance could accept a draft that the grammar forbids.
        if self._synthetic_rates is not None and not entry.is_constrained:
            chance = self._synthetic_chance.random()
            forced_accepts = sum(chance < rate for rate in self._synthetic_rates)
        tokens = [ON_DEVICE, *drafts]
        return RequestInput(
            entry.request_index, ON_DEVICE, tokens, len(tokens), forced_accepts, next_drafts=entry.next_drafts
        )

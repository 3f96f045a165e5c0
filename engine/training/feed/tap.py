"""TP rank 0's part of training: copies a few requests' states into the ring, and marks the rows that were accepted."""

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from ....kernels.host_memory import pin_in_place
from ....models.heads.trainable.settings import WINDOW
from ...config.engine_config import EngineConfig
from ...execution.batch.inputs import RequestInput
from ...messages import DECODING, NewRequest, StepPlan
from .ring import IN_PROMPT, IS_IN_PASS, NO_RUN, ROWS_BEGUN, ROWS_ENDED, STEPS_BEGUN, STEPS_ENDED, Ring


class _Run(NamedTuple):
    number: int
    request: NewRequest


class _Span(NamedTuple):
    run: _Run
    entry: int  # its place in the plan
    num_rows: int
    prompt_ids: list[int]  # the next tokens of its first rows


class TappedStep(NamedTuple):
    spans: list[_Span]
    ring_end: int


class Tap:
    def __init__(self, config: EngineConfig) -> None:
        assert config.training is not None
        self.ring, self._max_runs = Ring(config), config.training.options.max_recorded_requests
        if config.device == "cuda":
            pin_in_place(self.ring.memory, self)
        self._numbers = count()
        self._runs: dict[int, _Run] = {}  # by request index

    def begin_epoch(self) -> None:
        self._runs = {}
        self.ring.header[STEPS_ENDED] = self.ring.header[STEPS_BEGUN]
        self.note_pass(False)

    def note_pass(self, is_in_pass: bool) -> None:
        self.ring.header[IS_IN_PASS] = is_in_pass

    def take(
        self, plan: StepPlan, inputs: Sequence[RequestInput], aux_states: Tensor, final_states: Tensor
    ) -> TappedStep:
        """Call it after each forward pass. A dummy batch counts too, since it keeps the device as busy."""
        ring = self.ring
        ring.header[STEPS_BEGUN] += 1
        for each in plan.new_requests:
            self._runs.pop(each.request_index, None)
            if each.trains_head and len(self._runs) < self._max_runs:
                self._runs[each.request_index] = _Run(next(self._numbers), each)
        spans, ranges = self._find_spans(plan, inputs)
        start, num_rows = int(ring.header[ROWS_BEGUN]), sum(span.num_rows for span in spans)
        if not spans:
            return TappedStep(spans, start)
        skipped = -start % ring.size if start % ring.size + num_rows > ring.size else 0
        ring.header[ROWS_BEGUN] = end = start + skipped + num_rows
        first = (start + skipped) % ring.size
        ring.rows["run"][ring.size - skipped :] = ring.rows["run"][first : first + num_rows] = NO_RUN
        for source, target in ((aux_states, ring.aux_states), (final_states, ring.final_states)):
            parts = [source[begin:stop] for begin, stop in ranges]
            target[first : first + num_rows].copy_(torch.cat(parts) if parts[1:] else parts[0], non_blocking=True)
        return TappedStep(spans, end)

    def _find_spans(self, plan: StepPlan, inputs: Sequence[RequestInput]) -> tuple[list[_Span], list[list[int]]]:
        """Also gives their ranges of rows, in which neighbours are merged."""
        spans, ranges, end, running = [], list[list[int]](), 0, {}
        for place, (entry, request_input) in enumerate(zip(plan.entries, inputs, strict=True)):
            end += (num_rows := len(request_input.token_ids))
            if (run := self._runs.get(entry.request_index)) is None:
                continue
            running[entry.request_index], prompt_ids = run, []
            if entry.start != DECODING:
                # The head sees no further back from its first anchor.
                token_ids, stop = run.request.token_ids, entry.start + entry.num_tokens
                first = max(entry.start, len(token_ids) - WINDOW)
                num_rows, prompt_ids = stop - first, token_ids[first + 1 : stop + 1]
            if num_rows > 0:
                spans.append(_Span(run, place, num_rows, prompt_ids))
                if not ranges or ranges[-1][1] != end - num_rows:
                    ranges.append([end - num_rows, end])
                ranges[-1][1] = end
        # A running request is in every batch.
        if plan.entries:
            self._runs = running
        return spans, ranges

    def keep(self, step: TappedStep, sampled_ids: list[list[int]]) -> None:
        """Call it once the device has ended the step. The rows after a request's new tokens were rejected drafts."""
        ring = self.ring
        number = int(ring.header[STEPS_ENDED]) + 1
        place = (step.ring_end - sum(span.num_rows for span in step.spans)) % ring.size
        for run, entry, num_rows, prompt_ids in step.spans:
            temperature = run.request.sampling.temperature
            rows = [(run.number, number, token, IN_PROMPT) for token in prompt_ids]
            rows += [(run.number, number, token, temperature) for token in sampled_ids[entry] if token >= 0]
            if rows:
                ring.rows[place : place + len(rows)] = rows
            place += num_rows
        ring.header[ROWS_ENDED] = step.ring_end
        ring.header[STEPS_ENDED] = number

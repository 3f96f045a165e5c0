"""TP rank 0's part of training: copies some requests' states into the ring, and marks the rows that were accepted."""

from collections import deque
from collections.abc import Sequence
from itertools import count
from operator import attrgetter
from typing import NamedTuple

import torch
from msgspec import Struct
from torch import Tensor

from ....kernels.host_memory import pin_in_place
from ....models.heads.trainable.settings import WINDOW
from ...config.engine_config import EngineConfig
from ...execution.batch.inputs import RequestInput
from ...messages import DECODING, NewRequest, PlanEntry, StepPlan
from .ring import IN_PROMPT, IS_IN_PASS, NO_RUN, ROWS_BEGUN, ROWS_ENDED, STEPS_BEGUN, STEPS_ENDED, TRAINER_TURNS, Ring


class _Run(NamedTuple):
    number: int
    request: NewRequest


class _Span(Struct, gc=False):
    """Each recorded request gets one in each step, and a named tuple takes much longer to make."""

    run: _Run
    entry: int  # its place in the plan
    num_rows: int
    prompt_ids: Sequence[int]  # the next tokens of its first rows


class TappedStep(NamedTuple):
    spans: list[_Span]
    ring_end: int
    first_place: int = 0  # in the ring


class Tap:
    def __init__(self, config: EngineConfig) -> None:
        assert config.training is not None
        self.ring, self._max_runs = Ring(config), config.training.options.max_recorded_requests
        if config.device == "cuda":
            pin_in_place(self.ring.memory, self)
        self._numbers = count()
        self._runs: dict[int, _Run] = {}  # by request index
        self._is_full = False
        self._trainer_turns = 0
        self._batches: deque[list[PlanEntry]] = deque(maxlen=config.layout.pp_size)

    def begin_epoch(self) -> None:
        self._runs = {}
        self.ring.header[STEPS_ENDED] = self.ring.header[STEPS_BEGUN]
        self.note_pass(False)

    def note_pass(self, is_in_pass: bool) -> None:
        self.ring.header[IS_IN_PASS] = is_in_pass

    def was_disturbed(self) -> bool:
        """Whether the trainer has worked since the last call."""
        before, self._trainer_turns = self._trainer_turns, int(self.ring.header[TRAINER_TURNS])
        return before != self._trainer_turns or before % 2 == 1

    def take(
        self, plan: StepPlan, inputs: Sequence[RequestInput], aux_states: Tensor, final_states: Tensor
    ) -> TappedStep:
        """Call it after each forward pass. A dummy batch counts too, since it keeps the device as busy."""
        ring = self.ring
        ring.header[STEPS_BEGUN] += 1
        if plan.entries:
            self._batches.append(plan.entries)
        if plan.new_requests:
            self._admit(plan)
        spans, ranges = self._find_spans(plan, inputs) if self._runs else ([], [])
        start, num_rows = int(ring.header[ROWS_BEGUN]), sum(stop - begin for begin, stop in ranges)
        if not spans:
            return TappedStep(spans, start)
        skipped = -start % ring.size if start % ring.size + num_rows > ring.size else 0
        ring.header[ROWS_BEGUN] = end = start + skipped + num_rows
        first = (start + skipped) % ring.size
        ring.rows["run"][ring.size - skipped :] = ring.rows["run"][first : first + num_rows] = NO_RUN
        for source, target in ((aux_states, ring.aux_states), (final_states, ring.final_states)):
            parts = [source[begin:stop] for begin, stop in ranges]
            target[first : first + num_rows].copy_(torch.cat(parts) if parts[1:] else parts[0], non_blocking=True)
        return TappedStep(spans, end, first)

    def _admit(self, plan: StepPlan) -> None:
        """Once full, it waits until half have ended. Recorded requests are then neighbours, whose rows copy at once."""
        # A running request is in every batch, or under PP in one for each stage.
        older = {entry.request_index for entries in self._batches for entry in entries}
        older -= {each.request_index for each in plan.new_requests}
        self._runs = runs = {index: run for index, run in self._runs.items() if index in older}
        for each in filter(attrgetter("trains_head"), plan.new_requests):
            self._is_full = len(runs) > self._max_runs // 2 if self._is_full else len(runs) == self._max_runs
            if not self._is_full:
                runs[each.request_index] = _Run(next(self._numbers), each)

    def _find_spans(self, plan: StepPlan, inputs: Sequence[RequestInput]) -> tuple[list[_Span], list[list[int]]]:
        """Also gives their ranges of rows, in which neighbours are merged."""
        spans, ranges, end, runs = [], list[list[int]](), 0, self._runs
        for place, (entry, request_input) in enumerate(zip(plan.entries, inputs, strict=True)):
            end += (num_rows := len(request_input.token_ids))
            if (run := runs.get(entry.request_index)) is None:
                continue
            prompt_ids: Sequence[int] = ()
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
        return spans, ranges

    def keep(self, step: TappedStep, sampled_ids: list[list[int]]) -> None:
        """Call it once the device has ended the step. The rows after a request's new tokens were rejected drafts."""
        ring = self.ring
        number = int(ring.header[STEPS_ENDED]) + 1
        start, places, rows = step.first_place, list[int](), list[tuple[int, int, int, float]]()
        for span in step.spans:
            run, temperature = span.run.number, span.run.request.sampling.temperature
            own = [(run, number, token, IN_PROMPT) for token in span.prompt_ids] if span.prompt_ids else []
            own += [(run, number, token, temperature) for token in sampled_ids[span.entry] if token >= 0]
            places += range(start, start + len(own))
            rows += own
            start += span.num_rows
        if rows:
            ring.rows[places] = rows
        ring.header[ROWS_ENDED] = step.ring_end
        ring.header[STEPS_ENDED] = number

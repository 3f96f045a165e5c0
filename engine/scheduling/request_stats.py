"""Histograms of finished requests' lengths and phases, as vLLM defines them."""

from collections.abc import Callable

from ..metrics import SchedulerMetrics
from .sequence import Sequence


class RequestStats:
    """A preemption counts towards the phase that it interrupts."""

    def __init__(self, metrics: SchedulerMetrics, clock: Callable[[], float]) -> None:
        self._metrics, self._clock = metrics, clock

    def note_first_step(self, sequence: Sequence) -> None:
        if sequence.first_step_s is None:
            sequence.first_step_s = self._clock()

    def note_output(self, sequence: Sequence) -> None:
        if sequence.num_output_steps == 1:
            sequence.first_token_s = self._clock()

    def note_finish(self, sequence: Sequence) -> None:
        request, metrics, now_s = sequence.request, self._metrics, self._clock()
        num_prompt_tokens = len(request.prompt_ids)
        metrics.prompt_length.observe(num_prompt_tokens)
        metrics.output_length.observe(len(sequence.token_ids) - num_prompt_tokens)
        metrics.max_tokens.observe(request.max_len - num_prompt_tokens)
        # A resumed request began in another epoch, whose times are lost.
        if sequence.first_step_s is not None and not request.resume_output_ids:
            metrics.prefill_time.observe(sequence.first_token_s - sequence.first_step_s)
            metrics.decode_time.observe(now_s - sequence.first_token_s)
            metrics.inference_time.observe(now_s - sequence.first_step_s)

"""TP rank 0's part of capture: copies each pass's states to the host, and passes the accepted rows to the writer."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.inputs.progress import ModelInputs
from ...kernels.sampling.limits import ON_DEVICE
from ..config.engine_config import EngineConfig
from ..execution.batch.inputs import RequestInput, to_host
from ..messages import NewRequest
from .messages import CaptureStatus, RecordEnd
from .writer import Rows, Writer

# Two steps can be in flight, one is lost where the ring wraps, and one lets the disk lag.
_RING_STEPS = 4
_LAST_ENDS_S = 1.0


class _Span(NamedTuple):
    request_id: str
    request_input: int
    first_row: int
    num_rows: int
    is_prompt: bool


class Snapshot(NamedTuple):
    """Complete once the device has finished the pass."""

    spans: list[_Span]
    ring_end: int
    tokens: Tensor
    positions: Tensor


class Recorder:
    def __init__(self, config: EngineConfig) -> None:
        assert config.capture is not None
        self._spec = spec = config.capture
        self.writer = Writer(spec)
        shape = (_RING_STEPS * config.max_batch_rows, len(spec.states), spec.hidden_size)
        self._ring = torch.empty(shape, dtype=getattr(torch, spec.dtype), pin_memory=config.device == "cuda")
        self._ring_bytes = self._ring.view(torch.uint8).numpy()
        # Counted in rows since the start. The writer's thread advances the second.
        self._num_taken = self._num_freed = 0
        self._last_job: Future[None] | None = None
        self._open: set[str] = set()
        self._told: tuple[int, bool] | None = None

    def take(
        self,
        new_requests: Sequence[NewRequest],
        inputs: Sequence[RequestInput],
        states: Tensor,
        model_inputs: ModelInputs,
    ) -> Snapshot | None:
        """Call it after a forward pass. If the ring is full, the records get a gap, and the step is not delayed."""
        spans, end = [], 0
        for index, (new_request, request_input) in enumerate(zip(new_requests, inputs, strict=True)):
            if new_request.is_captured:
                spans.append(
                    _Span(
                        new_request.request_id,
                        index,
                        end,
                        len(request_input.token_ids),
                        request_input.start != ON_DEVICE,
                    )
                )
            end += len(request_input.token_ids)
        num_rows = sum(span.num_rows for span in spans)
        if not spans or self.writer.failure or (place := self._reserve(num_rows)) is None:
            return None
        # Before the step's result is sent, so that a flush after a request's last token waits for its record.
        self._open.update(span.request_id for span in spans)
        for first, last in _merged(spans):
            self._ring[place : place + last - first].copy_(states[first:last], non_blocking=True)
            place += last - first
        return Snapshot(
            spans, self._num_taken, to_host(model_inputs.tokens[:end]), to_host(model_inputs.positions[:end])
        )

    def _reserve(self, num_rows: int) -> int | None:
        size, start = len(self._ring), self._num_taken
        if start % size + num_rows > size:
            start += -start % size
        if start + num_rows - self._num_freed > size and self._spec.waits_for_disk and self._last_job:
            self._last_job.result()
        if start + num_rows - self._num_freed > size:
            return None
        self._num_taken = start + num_rows
        return start % size

    def keep(self, snapshot: Snapshot, sampled_ids: list[list[int]]) -> None:
        """Keeps one row for each new token. The rows after those were rejected drafts."""
        tokens, positions = snapshot.tokens.tolist(), snapshot.positions.tolist()
        place = (snapshot.ring_end - sum(span.num_rows for span in snapshot.spans)) % len(self._ring)
        batch = []
        for request_id, request_input, first, num_rows, is_prompt in snapshot.spans:
            if count := num_rows if is_prompt else len(sampled_ids[request_input]):
                values = self._ring_bytes[place : place + count]
                batch.append(Rows(request_id, positions[first], tokens[first : first + count], values))
            place += num_rows
        self._last_job = self.writer.add(batch, lambda: self._free(snapshot.ring_end))

    def _free(self, ring_end: int) -> None:
        self._num_freed = ring_end

    def end(self, end: RecordEnd) -> None:
        if end.request_id in self._open:
            self.writer.end(end)
            self._open.remove(end.request_id)
        else:
            # Not queued, so that a disk that hangs cannot make the queue grow.
            self.writer.count_loss(end)

    def status(self, epoch: int) -> CaptureStatus | None:
        state = (self.writer.store.used_bytes, not self.writer.failure)
        if not self.writer.outcomes and state == self._told:
            return None
        self._told = state
        return CaptureStatus(epoch, [self.writer.outcomes.popleft() for _ in range(len(self.writer.outcomes))], *state)

    def end_epoch(self) -> None:
        """The open requests are resumed from their first token, and so are their records."""
        self.writer.discard_open()
        ring_end = self._num_taken
        self._last_job = self.writer.add([], lambda: self._free(ring_end))
        self._open, self._told = set(), None

    def flush(self, timeout_s: float | None) -> None:
        """Call it from any thread, once no request will continue."""
        # Offline, every request has ended or is aborted, so each record's end will come.
        deadline_s = time.monotonic() + ((timeout_s or 0) if self._spec.waits_for_disk else _LAST_ENDS_S)
        while timeout_s is not None and self._open and time.monotonic() < deadline_s:
            time.sleep(0.01)
        self.writer.discard_open()
        wait([self.writer.flush()], timeout_s)


def _merged(spans: list[_Span]) -> list[list[int]]:
    """Ranges of rows. Neighbours share a copy."""
    ranges: list[list[int]] = []
    for span in spans:
        if not ranges or ranges[-1][1] != span.first_row:
            ranges.append([span.first_row, span.first_row])
        ranges[-1][1] += span.num_rows
    return ranges

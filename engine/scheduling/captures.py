"""The scheduler's part of hidden-state capture: it sends each record's final tokens, and keeps the metrics."""

from msgspec.structs import replace

from ..capture.messages import CaptureStatus, RecordEnd
from ..config.parallel import TARGET
from ..metrics import CaptureMetrics
from ..role import Role
from .sequence import Sequence


class CaptureTracker:
    def __init__(self, scheduler: Role) -> None:
        self._scheduler, self.is_on = scheduler, scheduler.config.capture is not None
        if self.is_on:
            self._metrics = CaptureMetrics(scheduler.config, scheduler.actor_id.dp_rank, scheduler.registry)
            self._metrics.is_on.set(1)

    def note(self, status: CaptureStatus) -> None:
        self.is_on = status.is_on
        self._metrics.is_on.set(status.is_on)
        self._metrics.used.set(status.used_bytes)
        for outcome in status.outcomes:
            self._metrics.records[outcome].inc()

    def end(self, sequence: Sequence) -> None:
        """Call it once no step in flight includes the request."""
        request, scheduler = sequence.request, self._scheduler
        if sequence.is_captured and request.capture:
            # The last token is never an input, so it has no hidden state.
            token_ids = sequence.token_ids[:-1] if sequence.finished_normally else []
            spans = [*request.capture.loss_spans, (len(request.prompt_ids), len(token_ids))]
            end = RecordEnd(scheduler.epoch, request.request_id, token_ids, replace(request.capture, loss_spans=spans))
            scheduler.send(scheduler.group_peer(TARGET), end)

"""A scheduler's side of capture: it knows when a record's tokens are final, and shows how capture fares."""

from msgspec.structs import replace

from ..capture.orders import CaptureNews, RecordEnd
from ..layout import TARGET
from ..metrics import CaptureMetrics
from ..role import Role
from .sequence import Sequence


class CaptureBooks:
    def __init__(self, scheduler: Role) -> None:
        self._scheduler, self.is_on = scheduler, scheduler.config.capture is not None
        if self.is_on:
            self._metrics = CaptureMetrics(scheduler.config, scheduler.seat.group, scheduler.registry)
            self._metrics.is_on.set(1)

    def note(self, news: CaptureNews) -> None:
        self.is_on = news.is_on
        self._metrics.is_on.set(news.is_on)
        self._metrics.used.set(news.used_bytes)
        for outcome in news.outcomes:
            self._metrics.records[outcome].inc()

    def end(self, sequence: Sequence) -> None:
        """Once no step in flight names it."""
        request, scheduler = sequence.request, self._scheduler
        if sequence.is_captured and request.capture:
            # The last token was never fed, and so has no state.
            token_ids = sequence.token_ids[:-1] if sequence.is_answered else []
            spans = [*request.capture.loss_spans, (len(request.prompt_ids), len(token_ids))]
            end = RecordEnd(scheduler.epoch, request.request_id, token_ids, replace(request.capture, loss_spans=spans))
            scheduler.send(scheduler.colleague(TARGET), end)

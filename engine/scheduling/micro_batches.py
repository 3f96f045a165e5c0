"""Shares the decoding requests out among the batches that a pipeline has in flight."""

from collections.abc import Collection, Iterable
from operator import attrgetter

from ..config.engine_config import EngineConfig
from .sequence import Sequence


class MicroBatches:
    def __init__(self, config: EngineConfig) -> None:
        self._pp_size, self._num_batches = config.layout.pp_size, 0
        self._runs_ahead = config.steps_in_flight > self._pp_size

    def choose(self, running: Collection[Sequence], num_overlapped: int) -> list[Sequence]:
        """Those that the next batch may hold, in their order. It may run beside the last `num_overlapped` batches.

        A prompt's chunks can follow each other at once.
        """
        if self._pp_size == 1:
            return [each for each in running if each.tokens_left > 0]
        decoding = [each for each in running if not each.prefill_left]
        # The first stage needs a request's last token, so that must have left the last stage.
        last_awaited = self._num_batches - num_overlapped if self._runs_ahead else 0
        ready = [
            each
            for each in decoding
            if each.tokens_left > 0 and (not each.min_in_flight or each.last_batch <= last_awaited)
        ]
        chosen = set(sorted(ready, key=attrgetter("last_batch"))[: -(-len(decoding) // self._pp_size)])
        return [each for each in running if each.prefill_left or each in chosen]

    def note_batch(self, batch: Iterable[Sequence]) -> None:
        if self._pp_size > 1:
            self._num_batches += 1
            for each in batch:
                each.last_batch = self._num_batches

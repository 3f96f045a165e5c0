"""What a trainer reports, and the Prometheus series that are made from it."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from ..config.parallel import ActorId, ParallelLayout

_COUNTERS = {
    "steps": "Optimiser steps.",
    "tokens": "Output tokens that the trainer has taken in.",
    "seconds": "Time that the trainer has worked. Its rate is the trainer's share of time.",
    "promotions": "Candidates that beat the head in use.",
    "rollbacks": "Heads that turned out worse than the one before them.",
    "failed_saves": "Promoted heads that could not be saved.",
    "restarts": "Trainers that died, hung or failed, and were replaced.",
}
_GAUGES = {
    "loss": "The KL divergence from the target's distribution, in recent steps.",
    "held_out_length": "The newest head's acceptance length at full depth, on recent requests that it has not learnt.",
    "candidate_length": "The same for the last candidate.",
    "time_share": "The share of the last minute or so that the trainer has worked.",
    "steps_due": "Steps that the buffered tokens are still good for, with a last judgement.",
    "buffer_usage": "The share of the buffer that is filled.",
    "promoted_version": "The newest head. 0 is none.",
    "saved_version": "The newest head that is saved.",
}


class TrainerStatus(NamedTuple):
    counts: Mapping[str, float] = {}  # since this trainer's start
    gauges: Mapping[str, float] = {}


class TrainingRecord:
    """Its series go on across trainers."""

    def __init__(self) -> None:
        self.status = TrainerStatus()
        self._earlier: Counter[str] = Counter()

    def update(self, status: TrainerStatus) -> None:
        """A new trainer has no lengths until its first judgement, and the head's last ones still hold."""
        self.status = status._replace(gauges={**self.status.gauges, **status.gauges})

    def note_restart(self) -> None:
        self._earlier.update(self.status.counts, restarts=1)
        self.status = self.status._replace(counts={})

    def series(self, layout: ParallelLayout, versions: Mapping[ActorId, int]) -> list[Metric]:
        """`versions` are those that the ranks draft with."""
        in_use = GaugeMetricFamily(
            "outrider:head_version", "The trained head of a rank. 0 is none.", labels=("engine", "rank")
        )
        for actor_id, version in versions.items():
            in_use.add_metric((str(actor_id.dp_rank), str(layout.rank(actor_id))), version)
        counts, gauges = self.status
        return [
            in_use,
            *(
                CounterMetricFamily(f"outrider:trainer_{name}", meaning, self._earlier[name] + counts.get(name, 0))
                for name, meaning in _COUNTERS.items()
            ),
            *(GaugeMetricFamily(f"outrider:trainer_{name}", _GAUGES[name], value) for name, value in gauges.items()),
        ]

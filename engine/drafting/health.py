"""The draft role's metrics, and its warning when acceptance collapses."""

import logging

from ..messages import StepResult
from ..metrics import DraftMetrics

logger = logging.getLogger(__name__)

_HALF_LIFE_DRAFTS = 1000
# Thresholds on the first draft's acceptance rate. The gap keeps a borderline drafter from filling the log.
_COLLAPSED_SHARE, _RECOVERED_SHARE = 0.05, 0.15
_HALF_LIFE_RUNS, _MIN_RUNS = 100, 50


class _RecentShare:
    def __init__(self, half_life: int) -> None:
        self._half_life, self._part, self.whole = half_life, 0.0, 0.0

    def add(self, part: int, whole: int) -> float:
        decay = 0.5 ** (whole / self._half_life)
        self._part, self.whole = decay * self._part + part, decay * self.whole + whole
        return self._part / self.whole


class DraftHealth:
    def __init__(self, metrics: DraftMetrics, method: str) -> None:
        self._metrics, self._method = metrics, method
        self._drafts, self._runs = _RecentShare(_HALF_LIFE_DRAFTS), _RecentShare(_HALF_LIFE_RUNS)
        self._is_collapsed = False

    def note(self, result: StepResult) -> None:
        pairs = zip(result.num_drafts, result.sampled_ids, strict=True)
        counts = [(num_drafts, len(sampled) - 1) for num_drafts, sampled in pairs if sampled and num_drafts]
        self._metrics.depth.set(max(result.num_drafts, default=0))
        if not counts:
            return
        drafted, accepted = zip(*counts, strict=True)
        self._metrics.steps.inc()
        self._metrics.acceptance.set(self._drafts.add(sum(accepted), sum(drafted)))
        share = self._runs.add(sum(map(bool, accepted)), len(counts))
        limit = _RECOVERED_SHARE if self._is_collapsed else _COLLAPSED_SHARE
        is_collapsed = share < limit and self._runs.whole >= _MIN_RUNS
        if is_collapsed and not self._is_collapsed:
            logger.warning(
                "Acceptance has collapsed: drafter %r gets %.1f%% of its first drafts right. "
                "Check that it was made for this model and this traffic.",
                self._method,
                100 * share,
            )
        self._is_collapsed = is_collapsed
        self._metrics.collapsed.set(is_collapsed)

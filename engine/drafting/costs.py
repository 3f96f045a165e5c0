"""What a step costs: the passes' times at start-up, corrected by the steps that are served."""

from typing import Any, NamedTuple

import numpy as np

from ..config.resolved import EngineConfig
from ..messages import PassTimes

# The corrections, each as a share of the time that it corrects. One for each doubling of the rows follows them.
_ALL, _CONTEXT, _FIXED, _WAIT, _PASSES, _FIRST_KNOT = range(6)
_DOUBTS = (1.0, 0.7, 0.2, 0.1, 0.7)
_KNOT_DOUBT = 0.2
# A step moves each correction this far back to 0, so that what was true once is tried again.
_FORGETTING = 0.002
_JITTER = 0.1
_LEAST_SCALE = 0.1


class Shape(NamedTuple):
    """A step of decoding requests. The first three may be arrays, for many alternatives at once."""

    rows: Any
    passes: Any  # of the draft model or head
    num_drafting: Any  # requests in those passes
    num_requests: int
    context: int  # cached tokens, over all requests
    waits: bool  # for the draft role, so that it cannot be launched ahead


def _by_rows(config: EngineConfig, times: PassTimes, most_rows: int) -> np.ndarray:
    """For each number of rows. Past the last one measured, rows cost what the upper half did."""
    known, times_s = np.array(times.rows), np.maximum.accumulate(times.times_s)
    rows = np.array([config.padded_size(count) for count in range(most_rows + 1)])
    slope_s = (times_s[-1] - np.interp(known[-1] / 2, known, times_s)) / (known[-1] / 2)
    return np.interp(rows, known, times_s) + slope_s * np.maximum(0, rows - known[-1])


class StepCosts:
    """A Kalman filter keeps the corrections, so a step of one size also tells about its neighbours."""

    def __init__(self, config: EngineConfig, target: PassTimes, drafter: PassTimes | None) -> None:
        drafter = drafter or PassTimes([1], [0.0], 0.0)
        self._target_s = _by_rows(config, target, config.max_batch_rows)
        self._pass_s = _by_rows(config, drafter, config.max_batch_rows)
        self._context_s, self._pass_context_s = target.context_s, drafter.context_s
        doublings = np.log2([max(1, config.padded_size(rows)) for rows in range(len(self._target_s))])
        knots = np.arange(np.ceil(doublings[-1]) + 1)
        self._nearness = np.maximum(0, 1 - np.abs(doublings[:, None] - knots))
        self._prior = np.diag(np.square([*_DOUBTS, *0 * knots]))
        self._prior[_FIRST_KNOT:, _FIRST_KNOT:] = _KNOT_DOUBT**2 * np.exp(-np.abs(knots[:, None] - knots) / 2)
        self._doubt, self._corrections = self._prior.copy(), np.zeros(len(self._prior))

    def _scale(self, term: int) -> float:
        return max(_LEAST_SCALE, 1 + self._corrections[_ALL] + self._corrections[term])

    def _drafting_s(self, shape: Shape) -> Any:
        context_s = self._pass_context_s * shape.context / shape.num_requests
        return shape.passes * (self._pass_s[shape.num_drafting] + context_s * shape.num_drafting)

    def step_s(self, shape: Shape) -> Any:
        corrections, unit_s = self._corrections, self._target_s[1]
        most = min(int(np.max(shape.rows)), len(self._target_s) - 1)
        scales = 1 + corrections[_ALL] + self._nearness[: most + 1] @ corrections[_FIRST_KNOT:]
        target_s = self._target_s[: most + 1]
        by_rows_s = np.maximum(_LEAST_SCALE * target_s, scales * target_s + corrections[_FIXED] * unit_s)
        return (
            np.maximum.accumulate(by_rows_s)[np.minimum(shape.rows, most)]
            + self._scale(_CONTEXT) * self._context_s * shape.context
            + self._scale(_PASSES) * self._drafting_s(shape)
            + shape.waits * max(0.0, corrections[_WAIT]) * unit_s
        )

    def reading_s(self, num_tokens: Any) -> Any:
        """For a draft model to catch up on so many tokens."""
        most = len(self._pass_s) - 1
        return self._scale(_PASSES) * self._pass_s[np.minimum(num_tokens, most)] * np.maximum(1, num_tokens / most)

    def correct(self, shape: Shape, took_s: float) -> None:
        rows, unit_s = min(shape.rows, len(self._target_s) - 1), self._target_s[1]
        context_s, drafting_s = self._context_s * shape.context, self._drafting_s(shape)
        measured_s = self._target_s[rows] + context_s + drafting_s
        terms = [measured_s, context_s, unit_s, shape.waits * unit_s, drafting_s]
        slopes = np.concatenate([terms, self._target_s[rows] * self._nearness[rows]])
        expected_s = max(_LEAST_SCALE * measured_s, measured_s + slopes @ self._corrections)
        # A pause of the host is no news about the next step.
        surprise_s = np.clip(took_s - expected_s, -expected_s / 2, expected_s / 2)
        spread = self._doubt @ slopes
        gain = spread / (slopes @ spread + (_JITTER * expected_s) ** 2)
        kept = 1 - _FORGETTING
        self._corrections = kept * (self._corrections + gain * surprise_s)
        self._doubt = kept**2 * (self._doubt - np.outer(gain, spread)) + (1 - kept**2) * self._prior

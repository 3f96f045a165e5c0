"""The cost model: step times from start-up measurements, corrected by the steps that are served."""

import math
from typing import Any, NamedTuple

import numpy as np

from ...config.engine_config import EngineConfig
from ...messages import PassTimes

# The Kalman filter's state: relative corrections to these terms, and then one for each power of two of rows.
_ALL, _CONTEXT, _FIXED, _WAIT, _CUT, _PASSES, _FIRST_KNOT = range(7)
_PRIOR_STDS = (1.0, 0.7, 0.2, 0.1, 0.05, 0.7)
_KNOT_STD = 0.2
# A wait for the draft role, in plain steps. Start-up cannot time it, and only on a GPU is it a large share.
_USUAL_WAIT = {"cpu": 0.0, "cuda": 0.1}
# What a wait for confidences adds to that. They come after the head's pass, so no work on the device hides any of it.
_USUAL_CUT = {"cpu": 0.0, "cuda": 0.05}
# Each step moves the corrections this far towards 0, so that an old estimate is tested again.
_FORGETTING = 0.002
_JITTER = 0.1
_MIN_SCALE = 0.1
_LOOKUP_DECAY = 0.9
# A GPU step that is shorter than this cannot hide the host's work, of which the policy would be the larger part.
_BRIEF_STEP_S = {"cpu": 0.0, "cuda": 3e-3}
# A wait is the host's time, so it does not shrink with a smaller model's step.
_MIN_WAIT_UNIT_S = {"cpu": 0.0, "cuda": 4e-3}


class StepShape(NamedTuple):
    """The shape of a decode step. The first four fields may be arrays, to price many alternatives at once."""

    rows: Any
    passes: Any  # of the draft model or head
    num_drafting: Any  # requests in those passes
    drafting_context: Any  # their cached tokens
    context: int  # cached tokens, over all requests
    waits: bool  # the step waits for the draft role, so it cannot be launched ahead
    cuts: bool = False  # and that role waits for the head's confidences
    num_lookups: int = 0  # requests that the role looks up and learns from meanwhile

    @classmethod
    def plain(cls, num_requests: int, context: int) -> "StepShape":
        return cls(num_requests, passes=0, num_drafting=0, drafting_context=0, context=context, waits=False)

    def is_like(self, other: "StepShape") -> bool:
        """Equal but for the contexts, which grow with every step."""
        return self[:3] == other[:3] and self[5:] == other[5:]


def _by_rows(config: EngineConfig, times: PassTimes, most_rows: int) -> np.ndarray:
    """Pass times by number of rows. Beyond the largest measured size, it extrapolates the slope of the upper half."""
    # Another process on the device only ever adds time, so a larger size's time is an upper bound.
    known, times_s = np.array(times.rows), np.minimum.accumulate(times.times_s[::-1])[::-1]
    rows = np.array([config.padded_size(count) for count in range(most_rows + 1)])
    slope_s = (times_s[-1] - np.interp(known[-1] / 2, known, times_s)) / (known[-1] / 2)
    return np.interp(rows, known, times_s) + slope_s * np.maximum(0, rows - known[-1])


class CostModel:
    """A Kalman filter keeps the corrections, so a step of one size also corrects the sizes near it."""

    def __init__(self, config: EngineConfig, target: PassTimes, drafter: PassTimes | None) -> None:
        drafter = drafter or PassTimes([1], [0.0], 0.0)
        self._target_s = _by_rows(config, target, config.max_batch_rows)
        self._pass_s = _by_rows(config, drafter, config.max_batch_rows)
        self._context_s, self._pass_context_s = target.context_s, drafter.context_s
        self._usual_wait, self._usual_cut = _USUAL_WAIT[config.device], _USUAL_CUT[config.device]
        self._brief_s, self._wait_unit_s = (
            _BRIEF_STEP_S[config.device],
            max(self._target_s[1], _MIN_WAIT_UNIT_S[config.device]),
        )
        self._lookup_s = 0.0  # for one request
        doublings = np.log2([max(1, config.padded_size(rows)) for rows in range(len(self._target_s))])
        knots = np.arange(np.ceil(doublings[-1]) + 1)
        self._knot_weights = np.maximum(0, 1 - np.abs(doublings[:, None] - knots))
        self._prior = np.diag(np.square([*_PRIOR_STDS, *0 * knots]))
        self._prior[_FIRST_KNOT:, _FIRST_KNOT:] = _KNOT_STD**2 * np.exp(-np.abs(knots[:, None] - knots) / 2)
        self._covariance, self._corrections = self._prior.copy(), np.zeros(len(self._prior))

    def note_lookups(self, took_s: float, num_requests: int) -> None:
        """With many requests on a small model, lookups take longer than the step itself."""
        # Limited, since one pause of the host says nothing about the next step.
        each_s = min(took_s / num_requests, 2 * self._lookup_s or math.inf)
        self._lookup_s = _LOOKUP_DECAY * self._lookup_s + (1 - _LOOKUP_DECAY) * each_s if self._lookup_s else each_s

    def is_brief(self, num_requests: int, context: int) -> bool:
        """By the device's own time for a plain step, which start-up measured."""
        return bool(self._target_s[num_requests] + self._context_s * context < self._brief_s)

    def _scale(self, term: int, least: float = _MIN_SCALE) -> float:
        return max(least, 1 + self._corrections[_ALL] + self._corrections[term])

    def _drafting_s(self, shape: StepShape) -> Any:
        return shape.passes * (self._pass_s[shape.num_drafting] + self._pass_context_s * shape.drafting_context)

    def pass_context_s(self, context: Any) -> Any:
        """What reading that many cached tokens adds to a draft pass."""
        return self._scale(_PASSES) * self._pass_context_s * context

    def step_s(self, shape: StepShape) -> Any:
        corrections, unit_s = self._corrections, self._target_s[1]
        limit = min(int(np.max(shape.rows)), len(self._target_s) - 1)
        scales = 1 + corrections[_ALL] + self._knot_weights[: limit + 1] @ corrections[_FIRST_KNOT:]
        target_s = self._target_s[: limit + 1]
        by_rows_s = np.maximum(_MIN_SCALE * target_s, scales * target_s + corrections[_FIXED] * unit_s)
        return (
            np.maximum.accumulate(by_rows_s)[np.minimum(shape.rows, limit)]
            # Start-up gets this from a small difference, so it can be too high by any factor.
            + self._scale(_CONTEXT, least=0) * self._context_s * shape.context
            + self._scale(_PASSES) * self._drafting_s(shape)
            + shape.waits * max(0.0, self._usual_wait + corrections[_WAIT]) * self._wait_unit_s
            + shape.cuts * max(0.0, self._usual_cut + corrections[_CUT]) * self._wait_unit_s
            + shape.num_lookups * self._lookup_s
        )

    def catch_up_s(self, num_tokens: Any) -> Any:
        """The time for a draft model to catch up on this many tokens."""
        limit = len(self._pass_s) - 1
        return self._scale(_PASSES) * self._pass_s[np.minimum(num_tokens, limit)] * np.maximum(1, num_tokens / limit)

    def correct(self, shape: StepShape, took_s: float) -> None:
        rows, unit_s = min(shape.rows, len(self._target_s) - 1), self._target_s[1]
        context_s, drafting_s = self._context_s * shape.context, self._drafting_s(shape)
        measured_s = self._target_s[rows] + context_s + drafting_s
        wait_s, cut_s = shape.waits * self._wait_unit_s, shape.cuts * self._wait_unit_s
        terms = [measured_s, context_s, unit_s, wait_s, cut_s, drafting_s]
        jacobian = np.concatenate([terms, self._target_s[rows] * self._knot_weights[rows]])
        prior_s = measured_s + wait_s * self._usual_wait + cut_s * self._usual_cut
        expected_s = max(_MIN_SCALE * measured_s, prior_s + jacobian @ self._corrections)
        took_s -= shape.num_lookups * self._lookup_s
        # Clipped, since one pause of the host says nothing about the next step.
        residual_s = np.clip(took_s - expected_s, -expected_s / 2, expected_s / 2)
        cross_covariance = self._covariance @ jacobian
        gain = cross_covariance / (jacobian @ cross_covariance + (_JITTER * expected_s) ** 2)
        decay = 1 - _FORGETTING
        self._corrections = decay * (self._corrections + gain * residual_s)
        self._covariance = (
            decay**2 * (self._covariance - np.outer(gain, cross_covariance)) + (1 - decay**2) * self._prior
        )

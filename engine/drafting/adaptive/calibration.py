"""Turns a block drafter's confidences into probabilities of acceptance, and refits that while serving.

DSpark's own estimate is trained for the ratio rule, at one temperature and on other text. A gap is no probability.
"""

import numpy as np

# A logistic regression on the confidence, 1, those two again for a sampled request, and the draft's place in its block.
_PRIOR_FOR_ESTIMATES, _PRIOR_FOR_GAPS = (1.0, 0, 0, 0, 0), (0.8, 0.3, 0, 0, 0)
_PRIOR_STDS = (0.5, 1.5, 0.3, 1.0, 1.0)
_HALF_LIFE_TRIALS = 2000
_MAX_LOG_ODDS, _GAP_OFFSET = 8.0, 0.1
# Near 0 and 1 the loss is almost flat, and Newton's step would overshoot.
_MIN_CURVATURE = 0.05
# A request's own offset to the log-odds: the precision of its prior, and its decay with each of its blocks.
_OWN_PRECISION, _OWN_DECAY = 4.0, 0.95


class Calibration:
    def __init__(self, num_requests: int, is_estimate: bool) -> None:
        """Confidences are a head's own log-odds if `is_estimate`, and otherwise gaps between scores."""
        self._is_estimate = is_estimate
        self._weights = np.array(_PRIOR_FOR_ESTIMATES if is_estimate else _PRIOR_FOR_GAPS)
        self._precision = self._prior_precision = np.diag(np.power(_PRIOR_STDS, -2.0))
        self._own_errors, self._own_curvatures = np.zeros((2, num_requests))

    def forget(self, request_index: int) -> None:
        self._own_errors[request_index] = self._own_curvatures[request_index] = 0

    def features(self, confidences: np.ndarray, is_sampled: np.ndarray) -> np.ndarray:
        """[requests, drafts, features]."""
        values = np.nan_to_num(confidences)
        values = values.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS) if self._is_estimate else np.log(values + _GAP_OFFSET)
        sampled, places = is_sampled[:, None], np.arange(values.shape[1]) / values.shape[1]
        return np.stack(np.broadcast_arrays(values, 1.0, values * sampled, sampled, places), -1)

    def accept_probs(self, request_indices: np.ndarray, features: np.ndarray) -> np.ndarray:
        """[requests, drafts]: the probability that a draft and all before it are accepted."""
        offsets = self._own_errors[request_indices] / (self._own_curvatures[request_indices] + _OWN_PRECISION)
        return _sigmoid(features @ self._weights + offsets[:, None]).cumprod(1)

    def learn(
        self, request_indices: np.ndarray, features: np.ndarray, num_tried: np.ndarray, num_accepted: np.ndarray
    ) -> None:
        """One Newton step over some blocks. A draft was tried if all before it were right."""
        was_tried, was_accepted = (np.arange(features.shape[1]) < each[:, None] for each in (num_tried, num_accepted))
        probs = _sigmoid(features @ self._weights)
        errors = (was_accepted - probs) * was_tried
        curvatures = np.maximum(probs * (1 - probs), _MIN_CURVATURE) * was_tried
        for sums, new in ((self._own_errors, errors), (self._own_curvatures, curvatures)):
            sums[request_indices] *= _OWN_DECAY
            np.add.at(sums, request_indices, new.sum(1))
        rows, kept = features[was_tried], 0.5 ** (num_tried.sum() / _HALF_LIFE_TRIALS)
        evidence = rows.T @ (rows * curvatures[was_tried, None])
        self._precision = kept * self._precision + (1 - kept) * self._prior_precision + evidence
        self._weights = self._weights + np.linalg.solve(self._precision, rows.T @ errors[was_tried])


def _sigmoid(log_odds: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(log_odds / 2)

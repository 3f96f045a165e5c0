"""Follows a block drafter's blocks, from their confidences until the output shows how much of each was right.

The output does not depend on the drafts, so a whole block is scored however it was cut. Scoring only the verified
drafts would overrate the head, since those are the likeliest.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...messages import Confidences
from ..lookup import DraftRequest
from .acceptance import Trial
from .calibration import Calibration


class _Block(NamedTuple):
    request: DraftRequest
    start: int  # its first draft's position
    token_ids: list[int]
    features: np.ndarray


class BlockTracker:
    def __init__(self, num_requests: int, depth: int, is_estimate: bool) -> None:
        self._calibration = Calibration(num_requests, is_estimate)
        self._open: dict[int, list[_Block]] = {}
        # By request index, for a block that is yet to be verified.
        self.accept_probs, self.is_fresh = np.zeros((num_requests, depth)), np.zeros(num_requests, bool)

    def forget(self, request_index: int) -> None:
        self._calibration.forget(request_index)
        self._open.pop(request_index, None)
        self.is_fresh[request_index] = False

    def add(self, message: Confidences, requests: Mapping[int, DraftRequest]) -> np.ndarray:
        """Returns the indices of those of `requests` that got a block."""
        kept = [place for place, index in enumerate(message.request_indices) if index in requests]
        indices = np.array(message.request_indices)[kept]
        is_sampled = np.array([requests[index].new_request.sampling.temperature > 0 for index in indices.tolist()])
        features = self._calibration.features(np.array(message.values)[kept], is_sampled)
        counts = np.array([len(message.token_ids[place]) for place in kept])
        is_made = np.arange(features.shape[1]) < counts[:, None]
        self.accept_probs[indices] = self._calibration.accept_probs(indices, features) * is_made
        self.is_fresh[indices] = True
        for place, index, own in zip(kept, indices.tolist(), features, strict=True):
            if token_ids := message.token_ids[place]:
                block = _Block(requests[index], len(requests[index].token_ids), token_ids, own)
                self._open.setdefault(index, []).append(block)
        return indices

    def score(self, request_indices: list[int]) -> list[Trial]:
        """Call it after a step of these requests. It learns from each block that their output now settles."""
        trials, features = [], []
        self.is_fresh[request_indices] = False
        for index in request_indices:
            for block in self._open.pop(index, ()):
                output = block.request.token_ids[block.start : block.start + len(block.token_ids)]
                agrees = [ours == theirs for ours, theirs in zip(block.token_ids, output, strict=False)]
                if (num_right := [*agrees, False].index(False)) == len(output) < len(block.token_ids):
                    self._open.setdefault(index, []).append(block)
                else:
                    trials.append(Trial(index, 0, min(len(output), num_right + 1), num_right))
                    features.append(block.features)
        if trials:
            indices, _, num_tried, num_accepted = np.array(trials).T
            self._calibration.learn(indices, np.stack(features), num_tried, num_accepted)
        return trials

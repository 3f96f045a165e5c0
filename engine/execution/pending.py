"""Results of launched work, on their way to the host."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...kernels.progress import REJECTED
from ..messages import Scores
from .scorer import FetchedScores
from .staging import Feed, to_host


class HostCopy:
    def __init__(self, values: Tensor) -> None:
        self._values = to_host(values)
        self._copied = torch.cuda.current_stream().record_event() if values.is_cuda else None

    def is_ready(self) -> bool:
        return self._copied is None or self._copied.query()

    def read(self) -> Tensor:
        """Waits for the device."""
        if self._copied is not None:
            self._copied.synchronize()
        return self._values


class PendingPass:
    def __init__(
        self,
        feeds: Sequence[Feed],
        drawn: Tensor,
        scores: FetchedScores | None,
        prompt_scores: Mapping[int, list[FetchedScores]],
    ) -> None:
        self._feeds, self._scores, self._prompt_scores = feeds, scores, prompt_scores
        self._drawn = HostCopy(drawn)

    def is_ready(self) -> bool:
        return self._drawn.is_ready()

    def runs(self) -> list[list[int]]:
        """Each feed's new tokens. Waits for the device."""
        drawn, runs, end = self._drawn.read().tolist(), [], 0
        for feed in self._feeds:
            end += feed.num_draws
            runs.append([token for token in drawn[end - feed.num_draws : end] if token != REJECTED])
        return runs

    def scores(self, runs: list[list[int]]) -> dict[int, list[Scores]]:
        """By slot, for each token of `runs`."""
        scores, first = {}, 0
        for feed, run in zip(self._feeds, runs, strict=True):
            if self._scores and feed.slot in self._scores.slots:
                scores[feed.slot] = self._scores.read(first, sum(token >= 0 for token in run))
            first += feed.num_draws
        return scores

    def prompt_scores(self) -> dict[int, list[Scores]]:
        return {
            slot: [scores for part in parts for scores in part.read(0, len(part.ids))]
            for slot, parts in self._prompt_scores.items()
        }

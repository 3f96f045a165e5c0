"""Logprobs of drawn tokens and of prompts, from the device to the host."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.limits import MAX_LOGPROB_IDS
from ...kernels.logprobs import LogprobAsks, LogprobMode, LogprobTable, report
from ...kernels.sampling_state import SamplingState
from ..messages import Join, Scores, Scoring
from .staging import Feed, SlotColumns, to_device, to_host, upload

# A prompt's logits exist for only this many rows at a time.
PROMPT_SLICE_ROWS = 256


class FetchedScores(NamedTuple):
    """Lines of a `LogprobTable`, on their way to the host."""

    ids: Tensor
    values: Tensor
    slots: frozenset[int]  # those that asked; other slots' lines are stale

    def read(self, first: int, count: int) -> list[Scores]:
        lines = zip(self.ids[first : first + count].tolist(), self.values[first : first + count].tolist(), strict=True)
        scores = []
        for ids, values in lines:
            end = ids.index(-1) if -1 in ids else len(ids)
            scores.append(Scores(values[0], ids[0], ids[1:end], values[1:end]))
        return scores


class Scorer:
    def __init__(self, state: SamplingState, mode: str, max_top: int) -> None:
        slots, rows, device = len(state.recent), len(state.rows.slots), state.recent.device
        self._state = state
        self._mode = LogprobMode(mode.startswith("processed"), mode.endswith("logprobs"))
        self._counts = SlotColumns((-1, 0, -1, 0), slots, torch.int32, device)
        ids = torch.zeros((slots, MAX_LOGPROB_IDS), dtype=torch.int32, device=device)
        self.asks = LogprobAsks._make((*self._counts.columns[:2], ids))
        self._prompt_asks = LogprobAsks._make((*self._counts.columns[2:], ids))
        shape = (rows, 1 + max(max_top, MAX_LOGPROB_IDS))
        self.table = LogprobTable(
            *(torch.zeros(shape, dtype=each, device=device) for each in (torch.int32, torch.float32))
        )
        self._scorings = [Scoring()] * slots

    def join(self, joins: Sequence[Join]) -> None:
        slots = to_device([join.slot for join in joins], torch.int64, self.asks.ids.device)
        counts = []
        for join in joins:
            asked = self._scorings[join.slot] = join.scoring
            counts.append((asked.num_top, len(asked.token_ids), asked.num_prompt_top, 0))
            if asked.token_ids:
                upload(self.asks.ids[join.slot, : len(asked.token_ids)], np.array(asked.token_ids, dtype=np.int32))
        self._counts.set(slots, counts)

    def score(self, logits: Tensor, tokens: Tensor, state: SamplingState) -> None:
        report(logits, tokens, state, self.asks, self._mode, self.table)

    def fetch(self, slots: Sequence[int], num_rows: int) -> FetchedScores | None:
        """What `score` found, if any of these slots asked."""
        asking = {slot: self._scorings[slot] for slot in slots if self._scorings[slot].num_top >= 0}
        if not asking:
            return None
        width = 1 + max(len(asked.token_ids) or asked.num_top for asked in asking.values())
        return self._fetch(num_rows, width, frozenset(asking))

    def score_prompt(self, feed: Feed, logits: Iterable[Tensor]) -> list[FetchedScores]:
        """`logits` come in slices of PROMPT_SLICE_ROWS."""
        device = self.asks.ids.device
        slots = torch.full((PROMPT_SLICE_ROWS,), feed.slot, dtype=torch.int32, device=device)
        state = self._state._replace(rows=self._state.rows._replace(slots=slots))
        mode = self._mode._replace(is_processed=False)
        width = 1 + max(0, self._scorings[feed.slot].num_prompt_top)
        tokens = to_device(feed.scored_ids, torch.int32, device)
        slices = []
        for rows, scored in zip(logits, tokens.split(PROMPT_SLICE_ROWS), strict=True):
            report(rows, scored, state, self._prompt_asks, mode, self.table)
            slices.append(self._fetch(len(scored), width, frozenset([feed.slot])))
        return slices

    def _fetch(self, num_rows: int, width: int, slots: frozenset[int]) -> FetchedScores:
        return FetchedScores(
            to_host(self.table.ids[:num_rows, :width]), to_host(self.table.scores[:num_rows, :width]), slots
        )

"""Fills each step's grammar bitmasks while its forward pass runs."""

import os
from collections.abc import Iterable
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par, fill_next_token_bitmask_par_with_draft_tokens

from ...kernels.sampling.limits import NO_MASK, WITHHELD
from ..config.engine_config import EngineConfig
from .constraint import Constraint
from .mask_memory import MaskMemory

_MAX_MASK_THREADS = 8


class Masker:
    def __init__(self, config: EngineConfig) -> None:
        self.memory = MaskMemory(config)
        self._executor = LLExecutor(min(_MAX_MASK_THREADS, len(os.sched_getaffinity(0))))
        self._last_lines: dict[int, list[int]] = {}
        self._kept: WeakKeyDictionary[Constraint, np.ndarray] = WeakKeyDictionary()

    def keep_first_mask(self, request_index: int, constraint: Constraint) -> None:
        """The step ran without this request's masks. Keeping one for its next step lets a slow grammar advance."""
        if (bitmask := self._last_lines[request_index][0]) >= 0:
            self._kept[constraint] = self.memory.bitmasks[bitmask].copy()

    def fill(self, runs: Iterable[tuple[int, Constraint, list[int]]]) -> tuple[dict[int, list[int]], int]:
        """Takes each request's index, grammar and drafts. Returns its rows' bitmask indices, and the number used."""
        bitmasks, indices_by_request, end = self.memory.bitmasks, {}, 0
        drafted: list[tuple[LLMatcher, int, list[int]]] = []
        undrafted: list[tuple[LLMatcher, int]] = []
        firsts = []
        for request_index, constraint, drafts in runs:
            first, end = end, end + 1 + len(drafts)
            if constraint in self._kept:
                bitmasks[first], indices_by_request[request_index] = (
                    self._kept.pop(constraint),
                    [first] + [WITHHELD] * len(drafts),
                )
                continue
            is_masked = [True] * (end - first)
            if not constraint.is_plain(drafts):
                is_masked = constraint.fill(drafts, bitmasks[first:end])
            elif drafts:
                # Masks after a forbidden draft stay stale. Those rows are never accepted.
                drafted.append((constraint.matcher, first, drafts))
            else:
                undrafted.append((constraint.matcher, first))
            indices_by_request[request_index] = [
                first + row if masked else NO_MASK for row, masked in enumerate(is_masked)
            ]
            firsts.append((request_index, constraint.matcher, first))
        if drafted:
            fill_next_token_bitmask_par_with_draft_tokens(self._executor, drafted, bitmasks)
        if undrafted:
            fill_next_token_bitmask_par(self._executor, undrafted, bitmasks)
        for request_index, matcher, first in firsts:
            # A matcher that has hit a limit allows EOS, which would look like a complete answer. So forbid all.
            if matcher.is_error():
                bitmasks[first], indices_by_request[request_index][0] = 0, first
        self._last_lines = indices_by_request
        return indices_by_request, end

"""Makes each step's masks while its forward pass runs."""

import os
from collections.abc import Iterable

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par, fill_next_token_bitmask_par_with_draft_tokens

from ...kernels.limits import NO_MASK, WITHHELD
from ..config.resolved import EngineConfig
from ..mask_memory import MaskMemory
from .constraint import Constraint

_MOST_MASK_THREADS = 8


class Masker:
    def __init__(self, config: EngineConfig) -> None:
        self.memory = MaskMemory(config)
        self._executor = LLExecutor(min(_MOST_MASK_THREADS, len(os.sched_getaffinity(0))))
        self._last_lines: dict[int, list[int]] = {}
        self._kept: dict[Constraint, np.ndarray] = {}

    def keep_first_mask(self, slot: int, constraint: Constraint) -> None:
        """The step went on without this request's masks. The next needs no work, so a slow grammar still advances."""
        if (line := self._last_lines[slot][0]) >= 0:
            self._kept[constraint] = self.memory.lines[line].copy()

    def fill(self, runs: Iterable[tuple[int, Constraint, list[int]]]) -> tuple[dict[int, list[int]], int]:
        """Takes each request's slot, grammar and drafts. Returns its rows' lines by slot, and the lines used."""
        lines, lines_by_slot, end = self.memory.lines, {}, 0
        drafted: list[tuple[LLMatcher, int, list[int]]] = []
        undrafted: list[tuple[LLMatcher, int]] = []
        firsts, kept, self._kept = [], self._kept, {}
        for slot, constraint, drafts in runs:
            first, end = end, end + 1 + len(drafts)
            if constraint in kept:
                lines[first], lines_by_slot[slot] = kept[constraint], [first] + [WITHHELD] * len(drafts)
                continue
            is_masked = [True] * (end - first)
            if not constraint.is_plain(drafts):
                is_masked = constraint.fill(drafts, lines[first:end])
            elif drafts:
                # Lines after a forbidden draft stay stale, and no accepted run reaches their rows.
                drafted.append((constraint.matcher, first, drafts))
            else:
                undrafted.append((constraint.matcher, first))
            lines_by_slot[slot] = [first + row if masked else NO_MASK for row, masked in enumerate(is_masked)]
            firsts.append((slot, constraint.matcher, first))
        if drafted:
            fill_next_token_bitmask_par_with_draft_tokens(self._executor, drafted, lines)
        if undrafted:
            fill_next_token_bitmask_par(self._executor, undrafted, lines)
        for slot, matcher, first in firsts:
            # A matcher that has hit a limit allows the end token, which would pass for a whole answer.
            if matcher.is_error():
                lines[first], lines_by_slot[slot][0] = 0, first
        self._last_lines = lines_by_slot
        return lines_by_slot, end

"""The trainer's end of a ring: puts each request's accepted rows together again."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from ....models.heads.trainable.head import Windows
from .ring import IS_IN_PASS, NO_RUN, ROWS_BEGUN, ROWS_ENDED, STEPS_BEGUN, STEPS_ENDED, TRAINER_TURNS, Ring

_IDLE_S = 0.25
# Of this many requests, the second is held out.
_HELD_OUT_EVERY = 8


class Piece(NamedTuple):
    """Consecutive rows of one request, without the dimension of windows."""

    rows: Windows
    is_held_out: bool


@dataclass
class _OpenRun:
    last_step: int = 0
    parts: list[Windows] = field(default_factory=list)
    num_rows: int = 0


class RingReader:
    def __init__(self, ring: Ring, max_rows: int) -> None:
        """A long request is passed on in pieces of about `max_rows`."""
        self._ring, self._max_rows = ring, max_rows
        self._num_read = self._num_steps = 0
        self._stepped_s = 0.0
        self._open: dict[int, _OpenRun] = {}
        self.is_idle = True
        # The trainer before this one may have died at work.
        self.note_work(False)

    def note_work(self, is_working: bool) -> None:
        self._ring.header[TRAINER_TURNS] += self._ring.header[TRAINER_TURNS] % 2 != is_working

    def read(self, now_s: float) -> list[Piece]:
        header = self._ring.header
        # In this order, so that the rows of all those steps are there.
        num_steps, end = int(header[STEPS_ENDED]), int(header[ROWS_ENDED])
        if num_steps != self._num_steps or header[STEPS_BEGUN] != num_steps or header[IS_IN_PASS]:
            self._num_steps, self._stepped_s = num_steps, now_s
        self.is_idle = now_s - self._stepped_s >= _IDLE_S
        is_whole = end == self._num_read or self._copy(end)
        self._num_read = end

        def is_due(run: _OpenRun) -> bool:
            return (
                self.is_idle
                or not is_whole
                or num_steps - run.last_step > self._ring.silent_steps
                or run.num_rows >= self._max_rows
            )

        due = [(number, self._open.pop(number).parts) for number, run in list(self._open.items()) if is_due(run)]
        return [
            Piece(Windows._make(map(torch.cat, zip(*parts, strict=True))), number % _HELD_OUT_EVERY == 1)
            for number, parts in due
        ]

    def _copy(self, end: int) -> bool:
        """False if the rank has overwritten rows that were yet to be read."""
        ring = self._ring
        if end - self._num_read > ring.size:
            return False
        places = np.arange(self._num_read, end) % ring.size
        rows, parts = ring.rows[places], {}
        for number in np.unique(rows["run"][rows["run"] != NO_RUN]).tolist():
            own, own_places = rows[is_own := rows["run"] == number], torch.from_numpy(places[is_own])
            states = (each.index_select(0, own_places).bfloat16() for each in (ring.aux_states, ring.final_states))
            fields = (torch.from_numpy(own[name].copy()) for name in ("next_token", "temperature", "run"))
            parts[number] = int(own["step"][-1]), Windows._make((*states, *fields))
        if ring.header[ROWS_BEGUN] - self._num_read > ring.size:
            return False
        for number, (last_step, part) in parts.items():
            run = self._open.setdefault(number, _OpenRun())
            run.last_step, run.num_rows = last_step, run.num_rows + len(part.runs)
            run.parts.append(part)
        return True

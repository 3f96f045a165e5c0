"""Fault injection in a rank or the trainer, for tests and drills."""

import os
import signal
import time
from collections.abc import Callable, Iterable
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from ...kernels.trace import Phase
from ..config.validation.schema import FieldError, Schema
from .board import Activity, StatusBoard

_PHASES = {"forward": Phase.FORWARD, "verify": Phase.VERIFY, "draft": Phase.DRAFT}
_LONGEST_S = 3600.0


class Fault(Schema):
    kind: Literal["skip_draft_pass", "stall", "compile", "raise", "die"]
    rank: NonNegativeInt
    step: NonNegativeInt = 0  # it fires at the first chance from this step on
    phase: Literal["forward", "verify", "draft", "swap"] = "forward"
    draft_pass: PositiveInt = 1
    seconds: float = Field(_LONGEST_S, gt=0, le=_LONGEST_S)
    # If set, the fault fires in every step of a request whose prompt has this token, also after rebuilds.
    token_id: NonNegativeInt | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = self.model_fields_set
        if self.kind == "skip_draft_pass" or "draft_pass" in given:
            if "phase" in given and self.phase != "draft":
                raise FieldError("phase", "a draft pass is in the phase 'draft'. Remove it.")
            self.phase = "draft"
        if self.phase == "swap" and (unused := given & {"step", "token_id"}):
            raise FieldError(
                min(unused), "a fault in the phase 'swap' fires at the next new head or expert map. Remove it."
            )
        if "seconds" in given and self.kind not in ("stall", "compile"):
            raise FieldError("seconds", f"{self.kind!r} takes no time. Remove it.")
        return self


class TrainerFault(Schema):
    """`swap` promotes the head in use again, and `full_disk` also fails its save."""

    kind: Literal["die", "stall", "out_of_memory", "nan", "full_disk", "swap"]


class InjectedFault(RuntimeError):
    pass


class FaultInjector:
    def __init__(self, board: StatusBoard) -> None:
        self.armed: list[Fault] = []
        self._board = board

    def fire(self, step: int, phase: Phase, draft_pass: int, prompts: Callable[[], Iterable[list[int]]]) -> None:
        """Called once the rank has entered `phase`."""
        if fault := self._take(step, phase, draft_pass, prompts, is_skip=False):
            self._strike(fault)

    def fire_in_swap(self) -> None:
        """Called once a plan has named a new head or expert map, and before the rank has changed to it."""
        if fault := next((each for each in self.armed if each.phase == "swap"), None):
            self.armed.remove(fault)
            self._strike(fault)

    def _strike(self, fault: Fault) -> None:
        if fault.kind == "raise":
            raise InjectedFault("a drill")
        if fault.kind == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        self._board.show(Activity.COMPILING if fault.kind == "compile" else Activity.RUNNING)
        time.sleep(fault.seconds)
        self._board.show(Activity.RUNNING)

    def skips(self, step: int, draft_pass: int, prompts: Callable[[], Iterable[list[int]]]) -> bool:
        return self._take(step, Phase.DRAFT, draft_pass, prompts, is_skip=True) is not None

    def _take(
        self, step: int, phase: Phase, draft_pass: int, prompts: Callable[[], Iterable[list[int]]], is_skip: bool
    ) -> Fault | None:
        for fault in self.armed:
            is_here = _PHASES.get(fault.phase) == phase and (phase != Phase.DRAFT or fault.draft_pass == draft_pass)
            if is_here and step >= fault.step and (fault.kind == "skip_draft_pass") == is_skip:
                if fault.token_id is None:
                    self.armed.remove(fault)
                    return fault
                if any(fault.token_id in prompt for prompt in prompts()):
                    return fault
        return None

"""Hang reports. Saved ones must stay readable, so within a format version keys are only ever added."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from ...kernels import trace as layout
from ...kernels.trace import Operation, Phase
from ..layout import SCHEDULER, TARGET, Layout, Seat
from .board import COMMITTED, PLANNED, Reading
from .findings import Finding, Readings

FORMAT_VERSION = 1
COUNTERS = {
    "steps": (layout.STEPS_ENDED, "Steps that the rank's device has ended."),
    "draft_passes_begun": (layout.PASSES_BEGUN, "Passes of the draft head that the rank's device has begun."),
    "draft_passes_ended": (layout.PASSES_ENDED, "Passes of the draft head that the rank's device has ended."),
    "draft_tokens": (layout.DRAFTED, "Draft tokens that the rank's device has verified."),
    "accepted_tokens": (layout.ACCEPTED, "Draft tokens that the rank's device has accepted."),
    "collectives": (layout.COLLECTIVES, "Collectives that the rank's device has entered."),
}

Report = dict[str, Any]


def _place(step: int, phase: int, draft_pass: int) -> dict[str, Any]:
    return {
        "step": step,
        "phase": Phase(phase).name.lower(),
        "draft_pass": draft_pass if phase == Phase.DRAFT else None,
    }


def _describe(seat: Seat, reading: Reading) -> dict[str, Any]:
    state = "dead" if not reading.is_alive else "suspended" if reading.is_suspended else reading.activity.name.lower()
    described: dict[str, Any] = {"state": state, "error": reading.error.strip() or None}
    if seat.role == TARGET:
        described["position"] = _place(*reading.position[:3])
        described["counters"] = {name: int(reading.trace[word]) for name, (word, _) in COUNTERS.items()}
        described["saw_mismatch"] = bool(reading.trace[layout.MISMATCH])
        described["collectives"] = [
            {**_place(*place), "operation": Operation(operation).name.lower(), "size_bytes": size_bytes}
            for *place, operation, size_bytes in reading.collectives()
        ]
    elif seat.role == SCHEDULER:
        planned, committed = reading.words[[PLANNED, COMMITTED]].tolist()
        passes = reading.passes_through(planned - 1)
        described["plan"] = {"steps": planned, "steps_committed": committed, "draft_passes": passes}
    return described


def make_report(
    seating: Layout, finding: Finding, readings: Readings, details: Mapping[Seat, dict[str, Any]]
) -> Report:
    """`details` has what only the host knows of each process."""
    return {
        "summary": finding.summary,
        "format_version": FORMAT_VERSION,
        "time": datetime.now(UTC).isoformat(timespec="microseconds"),
        "kind": finding.kind,
        "culprits": [seating.name(seat) for seat in finding.culprits],
        "step": finding.step,
        "phase": finding.phase,
        "request_ids": [each for reading in readings.values() for each in reading.request_ids.split()],
        "recovery": None,
        "processes": [
            {
                "name": seating.name(seat),
                "role": seat.role,
                "group": seat.group,
                **details.get(seat, {}),
                **_describe(seat, reading),
            }
            for seat, reading in readings.items()
        ],
    }

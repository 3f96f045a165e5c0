"""Hang reports. Saved ones must stay readable, so within a format version keys are only ever added."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from ...kernels import trace as layout
from ...kernels.trace import Operation, Phase
from ..config.parallel import SCHEDULER, TARGET, ActorId, ParallelLayout
from .board import COMMITTED, PLANNED, BoardSnapshot
from .findings import Finding, Snapshots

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


def _describe(actor_id: ActorId, snapshot: BoardSnapshot) -> dict[str, Any]:
    state = (
        "dead" if not snapshot.is_alive else "suspended" if snapshot.is_suspended else snapshot.activity.name.lower()
    )
    described: dict[str, Any] = {"state": state, "error": snapshot.error.strip() or None}
    if actor_id.role == TARGET:
        described["position"] = _place(*snapshot.position[:3])
        described["counters"] = {name: int(snapshot.trace[word]) for name, (word, _) in COUNTERS.items()}
        described["saw_mismatch"] = bool(snapshot.trace[layout.MISMATCH])
        described["collectives"] = [
            {**_place(*place), "operation": Operation(operation).name.lower(), "size_bytes": size_bytes}
            for *place, operation, size_bytes in snapshot.collectives()
        ]
    elif actor_id.role == SCHEDULER:
        planned, committed = snapshot.words[[PLANNED, COMMITTED]].tolist()
        passes = snapshot.passes_through(planned - 1)
        described["plan"] = {"steps": planned, "steps_committed": committed, "draft_passes": passes}
    return described


def make_report(
    parallel: ParallelLayout, finding: Finding, snapshots: Snapshots, details: Mapping[ActorId, dict[str, Any]]
) -> Report:
    """`details` has each process's host, pid and stack."""
    return {
        "summary": finding.summary,
        "format_version": FORMAT_VERSION,
        "time": datetime.now(UTC).isoformat(timespec="microseconds"),
        "kind": finding.kind,
        "culprits": [parallel.name(actor_id) for actor_id in finding.culprits],
        "step": finding.step,
        "phase": finding.phase,
        "request_ids": [each for snapshot in snapshots.values() for each in snapshot.request_ids.split()],
        "recovery": None,
        "processes": [
            {
                "name": parallel.name(actor_id),
                "role": actor_id.role,
                "group": actor_id.dp_rank,
                **details.get(actor_id, {}),
                **_describe(actor_id, snapshot),
            }
            for actor_id, snapshot in snapshots.items()
        ],
    }

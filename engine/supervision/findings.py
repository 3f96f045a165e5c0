"""What the watchdog concludes, and the sentence that says it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...kernels.trace import Operation, Phase
from ..layout import TARGET, Layout, Seat
from .board import Position, Reading

Readings = Mapping[Seat, Reading]

_OPERATIONS = {
    Operation.ALL_REDUCE: "the all-reduce",
    Operation.ALL_GATHER: "the all-gather of logits",
    Operation.TOKENS: "the hand-over of tokens",
    **dict.fromkeys((Operation.COUNTS, Operation.DISPATCH, Operation.COMBINE), "the expert all-to-all"),
}
_PHASES = {Phase.FORWARD: "the forward pass", Phase.VERIFY: "verification", Phase.FOLLOW: "the head's first pass"}
_MOST_NAMED_RANKS = 16


class Finding(NamedTuple):
    kind: str  # "diverged", "raised", "died", "suspended", "stalled" or "disconnected"
    summary: str
    culprits: list[Seat]
    step: int | None = None
    phase: str | None = None


def name_ranks(layout: Layout, seats: Sequence[Seat]) -> str:
    numbers = [str(layout.rank(seat)) for seat in seats]
    more = f" and {len(numbers) - _MOST_NAMED_RANKS} more" if len(numbers) > _MOST_NAMED_RANKS else ""
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(numbers[:_MOST_NAMED_RANKS])}{more}"


def _phase_of(position: Position, draft_pass: str) -> str:
    return _PHASES.get(Phase(position.phase), f"{draft_pass} {position.draft_pass}")


def where(seat: Seat, reading: Reading) -> str:
    position = reading.position
    if not reading.has_started:
        return f" while {reading.stage.name.lower()}"
    if seat.role != TARGET:
        return ""
    if position.phase == Phase.ENDED:
        return f" before step {position.step + 1}"
    return f" in {_phase_of(position, 'draft pass')} of step {position.step}"


def _waiting_ranks(layout: Layout, readings: Readings, culprits: Sequence[Seat], step: int | None) -> list[str]:
    groups = [
        group for groups in layout.lockstep_groups() for group in groups if any(c.group in groups for c in culprits)
    ]
    places = defaultdict(list)
    for seat in (seat for group in groups for seat in layout.ranks_of(group) if seat not in culprits):
        reading = readings.get(seat)
        if reading and (position := reading.position).collectives:
            place = f"{_OPERATIONS[Operation(reading.collectives()[-1][3])]} of {_phase_of(position, 'pass')}"
            places[place + f" of step {position.step}" * (position.step != step)].append(seat)
    return [f"{name_ranks(layout, seats)} wait{'s' * (len(seats) == 1)} in {place}" for place, seats in places.items()]


def conclude(
    layout: Layout, readings: Readings, kind: str, clauses: Mapping[Seat, str], step: int | None = None
) -> Finding:
    """`clauses` says what each culprit did. `step` is given if the fault lies in the draft passes of that one."""
    culprits = list(clauses)
    first, phase = readings.get(culprits[0]), "draft" if step is not None else None
    if first and step is None:
        if not first.has_started:
            phase = first.stage.name.lower()
        elif culprits[0].role == TARGET:
            step, phase = first.position.step, Phase(first.position.phase).name.lower()
            step, phase = (step + 1, "idle") if first.position.phase == Phase.ENDED else (step, phase)
    doers = defaultdict(list)
    for seat, clause in clauses.items():
        doers[clause, None if seat.role == TARGET else seat].append(seat)
    said = [
        f"{layout.name(other) if other else name_ranks(layout, seats)} {clause}"
        for (clause, other), seats in doers.items()
    ]
    # A step goes on without a control role for a while, so the ranks' places would be chance.
    waiting = _waiting_ranks(layout, readings, culprits, step) if culprits[0].role == TARGET else []
    return Finding(kind, "; ".join(said + waiting), culprits, step, phase)

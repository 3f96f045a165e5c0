"""The watchdog's findings, and their one-sentence summaries."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...kernels.trace import Operation, Phase
from ..config.parallel import TARGET, ActorId, ParallelLayout
from .board import BoardSnapshot, Position

Snapshots = Mapping[ActorId, BoardSnapshot]

_OPERATIONS = {
    Operation.ALL_REDUCE: "the all-reduce",
    Operation.ALL_GATHER: "the all-gather of logits",
    Operation.TOKENS: "the hand-over of tokens",
    **dict.fromkeys((Operation.DISPATCH, Operation.COMBINE), "the expert all-to-all"),
    Operation.SEND: "the send to the next stage",
    Operation.RECEIVE: "the receive from the stage before",
}
_PHASES = {Phase.FORWARD: "the forward pass", Phase.VERIFY: "verification", Phase.FOLLOW: "the head's first pass"}
_MAX_NAMED_RANKS = 16


class Finding(NamedTuple):
    kind: str  # "diverged", "raised", "died", "suspended", "stalled" or "disconnected"
    summary: str
    culprits: list[ActorId]
    step: int | None = None
    phase: str | None = None


def name_ranks(layout: ParallelLayout, actor_ids: Sequence[ActorId]) -> str:
    numbers = [str(layout.rank(actor_id)) for actor_id in actor_ids]
    more = f" and {len(numbers) - _MAX_NAMED_RANKS} more" if len(numbers) > _MAX_NAMED_RANKS else ""
    stages = {layout.pp_rank(actor_id) for actor_id in actor_ids}
    more += f" (stage {stages.pop()})" if layout.pp_size > 1 and len(stages) == 1 else ""
    return f"{'ranks' if len(numbers) > 1 else 'rank'} {', '.join(numbers[:_MAX_NAMED_RANKS])}{more}"


def _phase_of(position: Position, draft_pass: str) -> str:
    return _PHASES.get(Phase(position.phase), f"{draft_pass} {position.draft_pass}")


def where(actor_id: ActorId, snapshot: BoardSnapshot) -> str:
    position = snapshot.position
    if not snapshot.has_started:
        return f" while {snapshot.stage.name.lower()}"
    if actor_id.role != TARGET:
        return ""
    if position.phase == Phase.ENDED:
        return f" before step {position.step + 1}"
    return f" in {_phase_of(position, 'draft pass')} of step {position.step}"


def _waiting_ranks(
    layout: ParallelLayout, snapshots: Snapshots, culprits: Sequence[ActorId], step: int | None
) -> list[str]:
    dp_ranks = [
        dp_rank
        for dp_ranks in layout.lockstep_groups()
        for dp_rank in dp_ranks
        if any(c.dp_rank in dp_ranks for c in culprits)
    ]
    places = defaultdict(list)
    for actor_id in (
        actor_id for dp_rank in dp_ranks for actor_id in layout.ranks_of(dp_rank) if actor_id not in culprits
    ):
        snapshot = snapshots.get(actor_id)
        if snapshot and (position := snapshot.position).collectives:
            place = f"{_OPERATIONS[Operation(snapshot.collectives()[-1][3])]} of {_phase_of(position, 'pass')}"
            if position.step != step:
                place += f" of step {position.step}"
            places[place].append(actor_id)
    return [
        f"{name_ranks(layout, actor_ids)} {'waits' if len(actor_ids) == 1 else 'wait'} in {place}"
        for place, actor_ids in places.items()
    ]


def make_finding(
    layout: ParallelLayout, snapshots: Snapshots, kind: str, clauses: Mapping[ActorId, str], step: int | None = None
) -> Finding:
    """`clauses` says what each culprit did. `step` is given if the fault is in that step's draft passes."""
    culprits = list(clauses)
    first, phase = snapshots.get(culprits[0]), "draft" if step is not None else None
    if first and step is None:
        if not first.has_started:
            phase = first.stage.name.lower()
        elif culprits[0].role == TARGET:
            step, phase = first.position.step, Phase(first.position.phase).name.lower()
            step, phase = (step + 1, "idle") if first.position.phase == Phase.ENDED else (step, phase)
    doers = defaultdict(list)
    for actor_id, clause in clauses.items():
        doers[clause, None if actor_id.role == TARGET else actor_id].append(actor_id)
    said = [
        f"{layout.name(other) if other else name_ranks(layout, actor_ids)} {clause}"
        for (clause, other), actor_ids in doers.items()
    ]
    # Ranks run on for a while without a control role, so their positions would say nothing about its fault.
    waiting = _waiting_ranks(layout, snapshots, culprits, step) if culprits[0].role == TARGET else []
    return Finding(kind, "; ".join(said + waiting), culprits, step, phase)

"""Compares each role's status board with the plan, and tells a slow role from a stuck one."""

from collections.abc import Hashable

from ...kernels import trace as layout
from ...kernels.trace import Operation, Phase
from ..config.parallel import COORDINATOR, DRAFT, SCHEDULER, TARGET, VERIFIER, ActorId, ParallelLayout
from .board import AWAITED, COMMITTED, HAS_BATCH, LAYERS, PLANNED, TICKS, Activity, Awaited, BoardSnapshot
from .findings import Finding, Snapshots, make_finding, name_ranks, where

POLL_S = 0.2
# If the watchdog itself was paused, the whole machine may have been. That time counts against no role.
_LONGEST_COUNTED_GAP_S = 2.0
_MAX_STEPS_AHEAD = 2
_SUPPLIERS = {Awaited.DRAFTS: DRAFT, Awaited.MASKS: VERIFIER, Awaited.PROGRESS: TARGET}


class Watchdog:
    """For one epoch. `slow_timeout_s` applies to a role that is loading, connecting or compiling."""

    def __init__(
        self, layout: ParallelLayout, timeout_s: float, slow_timeout_s: float, dp_ranks: range | None = None
    ) -> None:
        """It watches whole lockstep groups: those of `dp_ranks`, or all."""
        self._dp_ranks = dp_ranks or range(layout.dp_size)
        self._groups = [group for group in layout.lockstep_groups() if group[0] in self._dp_ranks]
        self._layout, self._timeout_s, self._slow_timeout_s = layout, timeout_s, max(timeout_s, slow_timeout_s)
        self._seen: dict[Hashable, tuple[Hashable, float]] = {}  # each watched value, and when it last changed
        self._last_poll_s: float | None = None
        self._now_s = 0.0
        self._has_suspicion = False

    def check(self, snapshots: Snapshots, now_s: float) -> Finding | None:
        """A fault must show in two polls in a row. By then the other ranks have stopped, and no read is torn."""
        if self._last_poll_s is not None:
            self._now_s += min(now_s - self._last_poll_s, _LONGEST_COUNTED_GAP_S)
        self._last_poll_s = now_s
        # Causes come before their effects. Every rule runs on every poll, to keep its timers.
        findings = [
            self._find_divergence(snapshots),
            self._find_failure(snapshots),
            self._find_silence(snapshots),
            *(self._find_stall(snapshots, dp_ranks) for dp_ranks in self._groups),
            *(self._find_lost_commits(snapshots, dp_rank) for dp_rank in self._dp_ranks),
            self._find_lost_peers(snapshots),
        ]
        finding = next(filter(None, findings), None)
        was_suspected, self._has_suspicion = self._has_suspicion, finding is not None
        return self._blame_host(finding, snapshots) if finding and was_suspected else None

    def _blame_host(self, finding: Finding, snapshots: Snapshots) -> Finding:
        """The roles on a host that is cut off look stalled, and their peers look broken. So name the host."""
        lost = [actor_id for actor_id, snapshot in snapshots.items() if snapshot.is_out_of_reach]
        if not lost or (finding.kind != "disconnected" and set(lost).isdisjoint(finding.culprits)):
            return finding
        ranks = name_ranks(self._layout, [actor_id for actor_id in lost if actor_id.role == TARGET])
        return Finding("disconnected", f"the host of {ranks} does not answer", lost)

    def _unchanged_s(self, key: Hashable, value: Hashable) -> float:
        if key not in self._seen or self._seen[key][0] != value:
            self._seen[key] = (value, self._now_s)
        return self._now_s - self._seen[key][1]

    def _limit_s(self, snapshot: BoardSnapshot) -> float:
        return self._slow_timeout_s if snapshot.activity < Activity.RUNNING else self._timeout_s

    def _is_silent(self, actor_id: ActorId, snapshot: BoardSnapshot) -> bool:
        signs = (snapshot.activity, *snapshot.words[[TICKS, LAYERS]].tolist())
        return self._unchanged_s(("signs", actor_id), signs) >= self._limit_s(snapshot)

    def _find_divergence(self, snapshots: Snapshots) -> Finding | None:
        for actor_id, rank in snapshots.items():
            plan = snapshots.get(ActorId(SCHEDULER, actor_id.dp_rank))
            if actor_id.role != TARGET or actor_id.later_stages or plan is None:
                continue
            planned = int(plan.words[PLANNED])
            step, oldest = min(planned, rank.steps_ended) - 1, planned - layout.HISTORY_STEPS // 2
            if step <= oldest or rank.passes_through(step) == plan.passes_through(step):
                continue
            while step > oldest and rank.passes_through(step - 1) != plan.passes_through(step - 1):
                step -= 1
            ran, wanted = (each.passes_through(step) - each.passes_through(step - 1) for each in (rank, plan))
            clause = f"ran {ran} of {wanted} draft passes in step {step}"
            return make_finding(self._layout, snapshots, "diverged", {actor_id: clause}, step)
        return None

    def _find_failure(self, snapshots: Snapshots) -> Finding | None:
        raised, died, suspended = {}, {}, {}
        for actor_id, snapshot in snapshots.items():
            if snapshot.activity == Activity.FAILED:
                raised[actor_id] = f"raised{where(actor_id, snapshot)} ({snapshot.error.splitlines()[0]})"
            elif not snapshot.is_alive:
                died[actor_id] = f"died{where(actor_id, snapshot)}"
            if (
                self._unchanged_s(("suspended", actor_id), snapshot.is_suspended) >= self._timeout_s
                and snapshot.is_suspended
            ):
                suspended[actor_id] = f"is suspended{where(actor_id, snapshot)}"
        for kind, clauses in (("raised", raised), ("died", died), ("suspended", suspended)):
            if clauses:
                return make_finding(self._layout, snapshots, kind, clauses)
        return None

    def _find_silence(self, snapshots: Snapshots) -> Finding | None:
        """A running rank can be silent because another is stuck, so `_find_stall` handles ranks."""
        silent = {
            actor_id: snapshot.activity
            for actor_id, snapshot in snapshots.items()
            if self._is_silent(actor_id, snapshot)
        }
        # Roles that are further into their start only wait for the slowest, which may take long while it progresses.
        earliest = min(snapshot.activity for snapshot in snapshots.values())
        is_overdue = self._unchanged_s("earliest", earliest) >= self._slow_timeout_s
        # A download can take hours, and has the hub client's own deadlines.
        if any(snapshot.activity == Activity.DOWNLOADING for snapshot in snapshots.values()):
            return None
        if earliest < Activity.RUNNING and is_overdue and earliest in silent.values():
            # Each loads by itself, but those that connect wait for each other.
            suspects = silent if earliest == Activity.LOADING else snapshots
            return self._stalled(
                snapshots, [actor_id for actor_id in suspects if snapshots[actor_id].activity == earliest]
            )
        others = [
            actor_id
            for actor_id, activity in silent.items()
            if actor_id.role != TARGET and activity == Activity.RUNNING
        ]
        return self._stalled(snapshots, others) if others else None

    def _stalled(self, snapshots: Snapshots, actor_ids: list[ActorId]) -> Finding:
        clauses = {}
        for actor_id in actor_ids:
            if (snapshot := snapshots.get(actor_id)) is None:
                clauses[actor_id] = "is missing"
            elif snapshot.is_suspended:
                return make_finding(
                    self._layout, snapshots, "suspended", {actor_id: f"is suspended{where(actor_id, snapshot)}"}
                )
            elif snapshot.activity < Activity.RUNNING:
                clauses[actor_id] = (
                    f"made no progress in {self._slow_timeout_s:g} s of {snapshot.activity.name.lower()}"
                )
            else:
                clauses[actor_id] = f"stalled{where(actor_id, snapshot)}"
        return make_finding(self._layout, snapshots, "stalled", clauses)

    def _find_stall(self, snapshots: Snapshots, dp_ranks: range) -> Finding | None:
        """These DP groups step together, so they are stuck only when none of their ranks moves."""
        # Steps go on while a new draft actor loads.
        present = {actor_id: each for actor_id, each in snapshots.items() if actor_id.role != DRAFT or each.has_started}
        members = {actor_id: snapshot for actor_id, snapshot in present.items() if actor_id.dp_rank in dp_ranks}
        is_still = self._unchanged_s(("work", dp_ranks), self._work(members)) >= self._timeout_s
        if not is_still or any(snapshot.activity < Activity.RUNNING for snapshot in members.values()):
            return None
        ranks = {actor_id: snapshot for actor_id, snapshot in members.items() if actor_id.role == TARGET}
        plans = {dp_rank: members[ActorId(SCHEDULER, dp_rank)].words for dp_rank in dp_ranks}
        silent = [actor_id for actor_id, snapshot in ranks.items() if self._is_silent(actor_id, snapshot)]
        owing = [ActorId(VERIFIER, dp_rank) for dp_rank, plan in plans.items() if plan[PLANNED] > plan[COMMITTED]]
        if not (silent or owing or any(plan[HAS_BATCH] for plan in plans.values())):
            return None

        places = {actor_id: self._place(actor_id, snapshot) for actor_id, snapshot in ranks.items()}
        laggards = [actor_id for actor_id, place in places.items() if place == min(places.values())]
        last = ranks[laggards[0]].position
        awaited = [(actor_id.dp_rank, Awaited(ranks[actor_id].words[AWAITED])) for actor_id in laggards]
        # The first of these that names anyone, from the surest sign of a fault to the weakest.
        culprits = (
            [actor_id for actor_id, snapshot in members.items() if snapshot.is_suspended]
            or [actor_id for actor_id in laggards if actor_id in silent]
            or [ActorId(_SUPPLIERS[what], dp_rank) for dp_rank, what in awaited if what]
            or [
                actor_id
                for actor_id in laggards
                if last.phase != Phase.ENDED or last.step + 1 < plans[actor_id.dp_rank][PLANNED]
            ]
            or silent
            or owing
            or [ActorId(COORDINATOR if self._layout.is_dp_ep else SCHEDULER, dp_ranks[0])]
        )
        return self._stalled(snapshots, culprits)

    def _work(self, members: Snapshots) -> Hashable:
        """What changes while the group makes progress.

        A pipeline's earlier stages take new steps while a later one is stuck, so only its oldest step counts.
        """
        work: dict[ActorId, Hashable] = {
            actor_id: (each.words[LAYERS:].tobytes(), each.trace[: layout.RING].tobytes())
            for actor_id, each in members.items()
        }
        if self._layout.pp_size > 1:
            steps = {own: self._place(own, each)[0] for own, each in members.items() if own.role == TARGET}
            oldest = min(steps.values(), default=0)
            work |= {actor_id: None for actor_id, step in steps.items() if step > oldest}
            for actor_id, each in members.items():
                if actor_id.role == SCHEDULER and each.words[PLANNED] > oldest:
                    work[actor_id] = int(each.words[COMMITTED])
        return tuple((each.activity, work[actor_id]) for actor_id, each in members.items())

    def _place(self, actor_id: ActorId, rank: BoardSnapshot) -> tuple[int, ...]:
        """How far a rank has come. Each step goes through the stages in turn, so they are rightly at different ones."""
        position, stage = rank.position, self._layout.pp_rank(actor_id)
        if position.phase == Phase.ENDED:
            return position.step + 1, stage
        if position.collectives and rank.collectives()[-1][3] == Operation.SEND:
            # It is as far as a next stage that waits to receive.
            return position.step, stage + 1, Phase.FORWARD, 0, 1
        return position.step, stage, *position[1:]

    def _find_lost_commits(self, snapshots: Snapshots, dp_rank: int) -> Finding | None:
        """The other DP groups go on without one whose steps are not committed, so `_find_stall` would miss it."""
        committed = int(snapshots[ActorId(SCHEDULER, dp_rank)].words[COMMITTED])
        is_owed = snapshots[ActorId(TARGET, dp_rank)].steps_ended > committed + _MAX_STEPS_AHEAD
        if self._unchanged_s(("commit", dp_rank), (committed, is_owed)) >= self._timeout_s and is_owed:
            return self._stalled(snapshots, [ActorId(VERIFIER, dp_rank)])
        return None

    def _find_lost_peers(self, snapshots: Snapshots) -> Finding | None:
        for actor_id, snapshot in snapshots.items():
            if snapshot.activity == Activity.LOST_PEERS:
                cause = snapshot.error.splitlines()[0]
                clause = f"failed{where(actor_id, snapshot)}, with no other fault in sight ({cause})"
                return make_finding(self._layout, snapshots, "disconnected", {actor_id: clause})
        return None

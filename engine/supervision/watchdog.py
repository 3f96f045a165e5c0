"""Holds each role's board against the plan, and tells a slow role from a stuck one."""

from collections.abc import Hashable

from ...kernels import trace as layout
from ...kernels.trace import Phase
from ..layout import COORDINATOR, DRAFT, SCHEDULER, TARGET, VERIFIER, Layout, Seat
from .board import AWAITED, COMMITTED, HAS_OFFER, LAYERS, PLANNED, TURNS, Activity, Awaited, Reading
from .findings import Finding, Readings, conclude, name_ranks, where

POLL_S = 0.2
# If the watchdog itself was held up, so was the whole machine, perhaps. That time is held against nobody.
_LONGEST_COUNTED_GAP_S = 2.0
_MOST_STEPS_AHEAD = 2
_SUPPLIERS = {Awaited.DRAFTS: DRAFT, Awaited.MASKS: VERIFIER}


class Watchdog:
    """For one epoch. `slow_timeout_s` applies to a role that is loading, connecting or compiling."""

    def __init__(self, layout: Layout, timeout_s: float, slow_timeout_s: float) -> None:
        self._layout, self._timeout_s, self._slow_timeout_s = layout, timeout_s, max(timeout_s, slow_timeout_s)
        self._seen: dict[Hashable, tuple[Hashable, float]] = {}  # each watched value, and when it last changed
        self._last_poll_s: float | None = None
        self._now_s = 0.0
        self._has_suspicion = False

    def check(self, readings: Readings, now_s: float) -> Finding | None:
        """A fault must show in two polls running. By then the other ranks have come to rest, and no word is torn."""
        if self._last_poll_s is not None:
            self._now_s += min(now_s - self._last_poll_s, _LONGEST_COUNTED_GAP_S)
        self._last_poll_s = now_s
        # Causes before their effects. Each rule runs on every poll, to keep its clocks.
        findings = [
            self._find_divergence(readings),
            self._find_failure(readings),
            self._find_silence(readings),
            *(self._find_stall(readings, groups) for groups in self._layout.lockstep_groups()),
            *(self._find_lost_commits(readings, group) for group in range(self._layout.num_groups)),
            self._find_lost_peers(readings),
        ]
        finding = next(filter(None, findings), None)
        was_suspected, self._has_suspicion = self._has_suspicion, finding is not None
        return self._lay_to_host(finding, readings) if finding and was_suspected else None

    def _lay_to_host(self, finding: Finding, readings: Readings) -> Finding:
        """The roles of a host that is cut off look stalled, and their peers look broken."""
        lost = [seat for seat, reading in readings.items() if reading.is_out_of_reach]
        if not lost or (finding.kind != "disconnected" and set(lost).isdisjoint(finding.culprits)):
            return finding
        ranks = name_ranks(self._layout, [seat for seat in lost if seat.role == TARGET])
        return Finding("disconnected", f"the host of {ranks} does not answer", lost)

    def _unchanged_s(self, key: Hashable, value: Hashable) -> float:
        if key not in self._seen or self._seen[key][0] != value:
            self._seen[key] = (value, self._now_s)
        return self._now_s - self._seen[key][1]

    def _limit_s(self, reading: Reading) -> float:
        return self._slow_timeout_s if reading.activity < Activity.RUNNING else self._timeout_s

    def _is_silent(self, seat: Seat, reading: Reading) -> bool:
        signs = (reading.activity, *reading.words[[TURNS, LAYERS]].tolist())
        return self._unchanged_s(("signs", seat), signs) >= self._limit_s(reading)

    def _find_divergence(self, readings: Readings) -> Finding | None:
        for seat, rank in readings.items():
            plan = readings.get(Seat(SCHEDULER, seat.group))
            if seat.role != TARGET or plan is None:
                continue
            planned = int(plan.words[PLANNED])
            step, oldest = min(planned, rank.steps_ended) - 1, planned - layout.HISTORY_STEPS // 2
            if step <= oldest or rank.passes_through(step) == plan.passes_through(step):
                continue
            while step > oldest and rank.passes_through(step - 1) != plan.passes_through(step - 1):
                step -= 1
            ran, wanted = (each.passes_through(step) - each.passes_through(step - 1) for each in (rank, plan))
            clause = f"ran {ran} of {wanted} draft passes in step {step}"
            return conclude(self._layout, readings, "diverged", {seat: clause}, step)
        return None

    def _find_failure(self, readings: Readings) -> Finding | None:
        raised, died, suspended = {}, {}, {}
        for seat, reading in readings.items():
            if reading.activity == Activity.FAILED:
                raised[seat] = f"raised{where(seat, reading)} ({reading.error.splitlines()[0]})"
            elif not reading.is_alive:
                died[seat] = f"died{where(seat, reading)}"
            if self._unchanged_s(("suspended", seat), reading.is_suspended) >= self._timeout_s and reading.is_suspended:
                suspended[seat] = f"is suspended{where(seat, reading)}"
        for kind, clauses in (("raised", raised), ("died", died), ("suspended", suspended)):
            if clauses:
                return conclude(self._layout, readings, kind, clauses)
        return None

    def _find_silence(self, readings: Readings) -> Finding | None:
        """A running rank can be silent through another's fault, so `_find_stall` judges those."""
        silent = {seat: reading.activity for seat, reading in readings.items() if self._is_silent(seat, reading)}
        # Those further on in their start only wait for the last, however long these take while they make progress.
        earliest = min(reading.activity for reading in readings.values())
        is_overdue = self._unchanged_s("earliest", earliest) >= self._slow_timeout_s
        # A download can take hours, and has the hub client's own deadlines.
        if any(reading.activity == Activity.DOWNLOADING for reading in readings.values()):
            return None
        if earliest < Activity.RUNNING and is_overdue and earliest in silent.values():
            # Each loads by itself, but those that connect wait for each other.
            suspects = silent if earliest == Activity.LOADING else readings
            return self._stalled(readings, [seat for seat in suspects if readings[seat].activity == earliest])
        others = [seat for seat, activity in silent.items() if seat.role != TARGET and activity == Activity.RUNNING]
        return self._stalled(readings, others) if others else None

    def _stalled(self, readings: Readings, seats: list[Seat]) -> Finding:
        clauses = {}
        for seat in seats:
            if (reading := readings.get(seat)) is None:
                clauses[seat] = "is missing"
            elif reading.is_suspended:
                return conclude(self._layout, readings, "suspended", {seat: f"is suspended{where(seat, reading)}"})
            elif reading.activity < Activity.RUNNING:
                clauses[seat] = f"made no progress in {self._slow_timeout_s:g} s of {reading.activity.name.lower()}"
            else:
                clauses[seat] = f"stalled{where(seat, reading)}"
        return conclude(self._layout, readings, "stalled", clauses)

    def _find_stall(self, readings: Readings, groups: range) -> Finding | None:
        """These groups take their steps together, so they are stuck only when none of their ranks moves."""
        # Steps go on while a new draft actor loads.
        present = {seat: each for seat, each in readings.items() if seat.role != DRAFT or each.has_started}
        members = {seat: reading for seat, reading in present.items() if seat.group in groups}
        work = tuple(
            (each.activity, each.words[LAYERS:].tobytes(), each.trace[: layout.RING].tobytes())
            for each in members.values()
        )
        is_still = self._unchanged_s(("work", groups), work) >= self._timeout_s
        if not is_still or any(reading.activity < Activity.RUNNING for reading in members.values()):
            return None
        ranks = {seat: reading for seat, reading in members.items() if seat.role == TARGET}
        plans = {group: members[Seat(SCHEDULER, group)].words for group in groups}
        silent = [seat for seat, reading in ranks.items() if self._is_silent(seat, reading)]
        owing = [Seat(VERIFIER, group) for group, plan in plans.items() if plan[PLANNED] > plan[COMMITTED]]
        if not (silent or owing or any(plan[HAS_OFFER] for plan in plans.values())):
            return None

        last = min(reading.position for reading in ranks.values())
        laggards = [seat for seat, reading in ranks.items() if reading.position == last]
        awaited = [(seat.group, Awaited(ranks[seat].words[AWAITED])) for seat in laggards]
        culprits = (
            [seat for seat, reading in members.items() if reading.is_suspended]
            or [seat for seat in laggards if seat in silent]
            or [Seat(_SUPPLIERS[what], group) for group, what in awaited if what]
            or [seat for seat in laggards if last.phase != Phase.ENDED or last.step + 1 < plans[seat.group][PLANNED]]
            or silent
            or owing
            or [Seat(COORDINATOR)]
        )
        return self._stalled(readings, culprits)

    def _find_lost_commits(self, readings: Readings, group: int) -> Finding | None:
        """The other groups go on without one whose steps are not committed, so that is no stall."""
        committed = int(readings[Seat(SCHEDULER, group)].words[COMMITTED])
        is_owed = readings[Seat(TARGET, group)].steps_ended > committed + _MOST_STEPS_AHEAD
        if self._unchanged_s(("commit", group), (committed, is_owed)) >= self._timeout_s and is_owed:
            return self._stalled(readings, [Seat(VERIFIER, group)])
        return None

    def _find_lost_peers(self, readings: Readings) -> Finding | None:
        for seat, reading in readings.items():
            if reading.activity == Activity.LOST_PEERS:
                cause = reading.error.splitlines()[0]
                clause = f"failed{where(seat, reading)}, with no other fault in sight ({cause})"
                return conclude(self._layout, readings, "disconnected", {seat: clause})
        return None

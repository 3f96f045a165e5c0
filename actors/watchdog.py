"""The watchdog actor. It reads boards, and asks nothing of a role that the role could fail to answer."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from ray.exceptions import RayError

from ..engine.layout import SCHEDULER, Layout, Seat
from ..engine.supervision.board import COMMITTED, Board, Reading
from ..engine.supervision.findings import Finding
from ..engine.supervision.report import Report, make_report
from ..engine.supervision.watchdog import POLL_S, Watchdog
from .probe import Probe, Process, this_process
from .shell import Identity

T = TypeVar("T")

CALL_TIMEOUT_S = 5.0
_WATCH_S = 1.0
_REMOTE_READ_TIMEOUT_S = 1.0
_STACK_TIMEOUT_S = 0.5


class Member(NamedTuple):
    actor: Any
    identity: Identity


class Alarm(NamedTuple):
    culprits: list[Seat]
    report: Report
    has_committed: bool = False
    advancing_ids: Sequence[str] = ()  # the running requests that have made tokens in this epoch


async def within(timeout_s: float, call: Awaitable[T]) -> T:
    """Python 3.11's `asyncio.wait_for` swallows a cancellation that arrives together with the answer."""
    async with asyncio.timeout(timeout_s):
        return await call


async def answer_within(timeout_s: float, call: Awaitable[T]) -> T | None:
    """None from an actor that is dead or does not answer."""
    try:
        return await within(timeout_s, call)
    except (RayError, TimeoutError):
        return None


class OutriderWatchdog:
    def __init__(self, layout: Layout, timeout_s: float, slow_timeout_s: float) -> None:
        self._layout, self._timeouts_s = layout, (timeout_s, slow_timeout_s)
        self._probe = Probe()
        self._members: Mapping[Seat, Member] = {}
        self._remote_probes: Mapping[str, Any] = {}
        self._readings: dict[Seat, Reading] = {}

    async def introduce(self) -> Process:
        return this_process()

    async def begin(self, members: Mapping[Seat, Member], remote_probes: Mapping[str, Any]) -> None:
        """`remote_probes` has an actor for each node but this one."""
        self._members, self._remote_probes, self._readings = members, remote_probes, {}
        self._watchdog = Watchdog(self._layout, *self._timeouts_s)

    async def watch(self) -> Alarm | None:
        """Returns within moments even if all is well, so that its caller can tell that it lives."""
        clock = asyncio.get_running_loop().time
        watchdog, end_s = self._watchdog, clock() + _WATCH_S
        while clock() < end_s:
            readings = await self.read()
            if watchdog is not self._watchdog:
                break
            if finding := watchdog.check(readings, clock()):
                return await self._alarm(finding, readings)
            await asyncio.sleep(POLL_S)
        return None

    async def read(self) -> dict[Seat, Reading]:
        members, seats_by_node = self._members, defaultdict(list)
        for seat, member in members.items():
            seats_by_node[member.identity.address.node_id].append(seat)
        parts = await asyncio.gather(*(self._read_node(node, seats, members) for node, seats in seats_by_node.items()))
        found = {seat: reading for part in parts for seat, reading in part.items()}
        readings = {seat: found[seat] for seat in members}
        if members is self._members:
            self._readings = readings
        return readings

    async def _read_node(self, node: str, seats: list[Seat], members: Mapping[Seat, Member]) -> dict[Seat, Reading]:
        processes = [members[seat].identity.process for seat in seats]
        if node not in self._remote_probes:
            return dict(zip(seats, self._probe.read(processes), strict=True))
        try:
            call = self._remote_probes[node].read.remote(processes)
            return dict(zip(seats, await within(_REMOTE_READ_TIMEOUT_S, call), strict=True))
        except (RayError, TimeoutError) as error:
            # A host that is only silent shows no progress, and so runs into the timeout.
            last = {seat: self._readings.get(seat) or Board().read() for seat in seats}
            is_silent = isinstance(error, TimeoutError)
            return {seat: each._replace(is_alive=is_silent, is_out_of_reach=is_silent) for seat, each in last.items()}

    async def _alarm(self, finding: Finding, readings: dict[Seat, Reading]) -> Alarm:
        async def details(member: Member, reading: Reading) -> dict[str, Any]:
            can_answer = reading.is_alive and not (reading.is_suspended or reading.is_out_of_reach)
            stack = await answer_within(_STACK_TIMEOUT_S, member.actor.stack.remote()) if can_answer else None
            return {"host": member.identity.host, "pid": member.identity.process.pid, "stack": stack}

        found = await asyncio.gather(*(details(self._members[seat], each) for seat, each in readings.items()))
        report = make_report(self._layout, finding, readings, dict(zip(readings, found, strict=True)))
        has_committed = any(each.words[COMMITTED] for seat, each in readings.items() if seat.role == SCHEDULER)
        advancing_ids = [each for reading in readings.values() for each in reading.advancing_ids.split()]
        return Alarm(finding.culprits, report, has_committed, advancing_ids)

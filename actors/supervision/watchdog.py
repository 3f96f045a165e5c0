"""The watchdog actor. It reads status boards, so it does not depend on a stuck role's answer."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from ray.exceptions import RayError

from ...engine.config.parallel import SCHEDULER, ActorId, ParallelLayout
from ...engine.supervision.board import COMMITTED, BoardSnapshot, StatusBoard
from ...engine.supervision.findings import Finding
from ...engine.supervision.report import Report, make_report
from ...engine.supervision.watchdog import POLL_S, Watchdog
from ..role_actor import Identity
from .probe import Probe, Process, this_process

T = TypeVar("T")

CALL_TIMEOUT_S = 5.0
_WATCH_S = 1.0
_REMOTE_READ_TIMEOUT_S = 1.0
_STACK_TIMEOUT_S = 0.5


class Member(NamedTuple):
    actor: Any
    identity: Identity


class Alarm(NamedTuple):
    culprits: list[ActorId]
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
    def __init__(self, layout: ParallelLayout, timeout_s: float, slow_timeout_s: float) -> None:
        self._layout, self._timeouts_s = layout, (timeout_s, slow_timeout_s)
        self._probe = Probe()
        self._members: Mapping[ActorId, Member] = {}
        self._remote_probes: Mapping[str, Any] = {}
        self._snapshots: dict[ActorId, BoardSnapshot] = {}

    async def identify(self) -> Process:
        return this_process()

    async def begin(self, members: Mapping[ActorId, Member], remote_probes: Mapping[str, Any]) -> None:
        """`remote_probes` has an actor for each node but this one."""
        self._members, self._remote_probes, self._snapshots = members, remote_probes, {}
        self._watchdog = Watchdog(self._layout, *self._timeouts_s)

    async def watch(self) -> Alarm | None:
        """Returns within about a second even if all is well, which shows its caller that it is alive."""
        clock = asyncio.get_running_loop().time
        watchdog, end_s = self._watchdog, clock() + _WATCH_S
        while clock() < end_s:
            snapshots = await self.read()
            if watchdog is not self._watchdog:
                break
            if finding := watchdog.check(snapshots, clock()):
                return await self._alarm(finding, snapshots)
            await asyncio.sleep(POLL_S)
        return None

    async def read(self) -> dict[ActorId, BoardSnapshot]:
        members, ids_by_node = self._members, defaultdict(list)
        for actor_id, member in members.items():
            ids_by_node[member.identity.address.node_id].append(actor_id)
        parts = await asyncio.gather(
            *(self._read_node(node, actor_ids, members) for node, actor_ids in ids_by_node.items())
        )
        found = {actor_id: snapshot for part in parts for actor_id, snapshot in part.items()}
        snapshots = {actor_id: found[actor_id] for actor_id in members}
        if members is self._members:
            self._snapshots = snapshots
        return snapshots

    async def _read_node(
        self, node: str, actor_ids: list[ActorId], members: Mapping[ActorId, Member]
    ) -> dict[ActorId, BoardSnapshot]:
        processes = [members[actor_id].identity.process for actor_id in actor_ids]
        if node not in self._remote_probes:
            return dict(zip(actor_ids, self._probe.read(processes), strict=True))
        try:
            call = self._remote_probes[node].read.remote(processes)
            return dict(zip(actor_ids, await within(_REMOTE_READ_TIMEOUT_S, call), strict=True))
        except (RayError, TimeoutError) as error:
            # A silent host shows no progress, and so runs into the timeout.
            last = {actor_id: self._snapshots.get(actor_id) or StatusBoard().read() for actor_id in actor_ids}
            is_silent = isinstance(error, TimeoutError)
            return {
                actor_id: each._replace(is_alive=is_silent, is_out_of_reach=is_silent)
                for actor_id, each in last.items()
            }

    async def _alarm(self, finding: Finding, snapshots: dict[ActorId, BoardSnapshot]) -> Alarm:
        async def details(member: Member, snapshot: BoardSnapshot) -> dict[str, Any]:
            can_answer = snapshot.is_alive and not (snapshot.is_suspended or snapshot.is_out_of_reach)
            stack = await answer_within(_STACK_TIMEOUT_S, member.actor.stack.remote()) if can_answer else None
            return {"host": member.identity.host, "pid": member.identity.process.pid, "stack": stack}

        found = await asyncio.gather(*(details(self._members[actor_id], each) for actor_id, each in snapshots.items()))
        report = make_report(self._layout, finding, snapshots, dict(zip(snapshots, found, strict=True)))
        has_committed = any(each.words[COMMITTED] for actor_id, each in snapshots.items() if actor_id.role == SCHEDULER)
        advancing_ids = [each for snapshot in snapshots.values() for each in snapshot.advancing_ids.split()]
        return Alarm(finding.culprits, report, has_committed, advancing_ids)

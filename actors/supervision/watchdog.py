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


class _Watch(NamedTuple):
    layout: ParallelLayout
    watchdog: Watchdog
    members: Mapping[ActorId, Member]
    remote_probes: Mapping[str, Any]
    last_snapshots: dict[ActorId, BoardSnapshot]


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
    """Watches each set of DP groups by itself, so that one can be rebuilt while the others run."""

    def __init__(self, timeout_s: float, slow_timeout_s: float) -> None:
        self._timeouts_s = timeout_s, slow_timeout_s
        self._probe = Probe()
        self._watches: dict[range, _Watch] = {}

    async def identify(self) -> Process:
        return this_process()

    async def begin(
        self,
        layout: ParallelLayout,
        dp_ranks: range,
        members: Mapping[ActorId, Member],
        remote_probes: Mapping[str, Any],
    ) -> None:
        """`remote_probes` has an actor for each node but this one."""
        await self.forget(dp_ranks)
        watchdog = Watchdog(layout, *self._timeouts_s, dp_ranks)
        self._watches[dp_ranks] = _Watch(layout, watchdog, members, remote_probes, {})

    async def forget(self, dp_ranks: range) -> None:
        self._watches = {others: each for others, each in self._watches.items() if set(others).isdisjoint(dp_ranks)}

    async def watch(self, dp_ranks: range) -> Alarm | None:
        """Returns within about a second even if all is well, which shows its caller that it is alive."""
        clock = asyncio.get_running_loop().time
        watch, end_s = self._watches[dp_ranks], clock() + _WATCH_S
        while clock() < end_s:
            snapshots = await self._read(watch)
            if watch is not self._watches.get(dp_ranks):
                break
            if finding := watch.watchdog.check(snapshots, clock()):
                return await self._alarm(watch, finding, snapshots)
            await asyncio.sleep(POLL_S)
        return None

    async def read(self) -> dict[ActorId, BoardSnapshot]:
        parts = await asyncio.gather(*map(self._read, self._watches.values()))
        return {actor_id: snapshot for part in parts for actor_id, snapshot in part.items()}

    async def _read(self, watch: _Watch) -> dict[ActorId, BoardSnapshot]:
        ids_by_node = defaultdict(list)
        for actor_id, member in watch.members.items():
            ids_by_node[member.identity.address.node_id].append(actor_id)
        for part in await asyncio.gather(*(self._read_node(watch, *each) for each in ids_by_node.items())):
            watch.last_snapshots.update(part)
        return {actor_id: watch.last_snapshots[actor_id] for actor_id in watch.members}

    async def _read_node(self, watch: _Watch, node: str, actor_ids: list[ActorId]) -> dict[ActorId, BoardSnapshot]:
        processes = [watch.members[actor_id].identity.process for actor_id in actor_ids]
        if node not in watch.remote_probes:
            return dict(zip(actor_ids, self._probe.read(processes), strict=True))
        try:
            call = watch.remote_probes[node].read.remote(processes)
            return dict(zip(actor_ids, await within(_REMOTE_READ_TIMEOUT_S, call), strict=True))
        except (RayError, TimeoutError) as error:
            # A silent host shows no progress, and so runs into the timeout.
            last = {actor_id: watch.last_snapshots.get(actor_id) or StatusBoard().read() for actor_id in actor_ids}
            is_silent = isinstance(error, TimeoutError)
            return {
                actor_id: each._replace(is_alive=is_silent, is_out_of_reach=is_silent)
                for actor_id, each in last.items()
            }

    async def _alarm(self, watch: _Watch, finding: Finding, snapshots: dict[ActorId, BoardSnapshot]) -> Alarm:
        async def details(member: Member, snapshot: BoardSnapshot) -> dict[str, Any]:
            can_answer = snapshot.is_alive and not (snapshot.is_suspended or snapshot.is_out_of_reach)
            stack = await answer_within(_STACK_TIMEOUT_S, member.actor.stack.remote()) if can_answer else None
            return {"host": member.identity.host, "pid": member.identity.process.pid, "stack": stack}

        found = await asyncio.gather(*(details(watch.members[actor_id], each) for actor_id, each in snapshots.items()))
        report = make_report(watch.layout, finding, snapshots, dict(zip(snapshots, found, strict=True)))
        has_committed = any(each.words[COMMITTED] for actor_id, each in snapshots.items() if actor_id.role == SCHEDULER)
        advancing_ids = [each for snapshot in snapshots.values() for each in snapshot.advancing_ids.split()]
        return Alarm(finding.culprits, report, has_committed, advancing_ids)

"""Elastic EP: changes the number of DP groups, on request and when hosts come and go. A new size is a new epoch."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from ...engine.config.elastic import check_dp_size
from ...models.errors import StartupError
from .group import GroupSupervisor, ReplicaState
from .launcher import Launcher
from .watchdog import Alarm

logger = logging.getLogger("ray.serve")

POLL_S = 0.5
# How long a lost host's successor is waited for. A rebuild on one that Ray already has is quicker than two resizes.
_HOST_WAIT_S = 10.0
_REGROW_PAUSE_S = 60.0
_REBUILDING = "the engine is being rebuilt"

Phase = Literal["idle", "preparing", "committing", "completed", "failed"]


class ScaleState(NamedTuple):
    phase: Phase = "idle"
    epoch: int = 0  # the changes that have begun
    error: str | None = None
    requested_data_parallel_size: int | None = None


class ScaleFailed(Exception):
    """The engine keeps its size."""


class NoRoom(ScaleFailed):
    pass


class _Switch(NamedTuple):
    dp_size: int
    failure: asyncio.Future[str | None]


async def _first_of(*works: Coroutine[Any, Any, Any]) -> Any:
    tasks = [asyncio.create_task(each) for each in works]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(each for each in tasks if each.done()).result()
    finally:
        for task in tasks:
            task.cancel()


class ElasticSupervisor(GroupSupervisor):
    def __init__(self, replica: ReplicaState, dp_ranks: range) -> None:
        super().__init__(replica, dp_ranks)
        self.state, self._wanted_size = ScaleState(), len(dp_ranks)
        self._changing = asyncio.Lock()
        self._switch: _Switch | None = None
        self._is_asked = asyncio.Event()

    @property
    def _size(self) -> int:
        return len(self._dp_ranks)

    def _set_size(self, dp_size: int) -> None:
        self._dp_ranks = range(dp_size)
        self._pool.layout = self._pool.layout._replace(dp_size=dp_size)
        self._launcher = self._launcher_for(self._dp_ranks)

    def _launcher_for(self, dp_ranks: range) -> Launcher:
        launcher = Launcher(self._pool, self._replica.watchdog, dp_ranks)
        launcher.has_served = True
        return launcher

    async def scale(self, dp_size: int, patience_s: float) -> None:
        """`patience_s` is how long it waits for Ray to have room."""
        async with self._changing:
            try:
                await self._change(dp_size, patience_s)
                self._wanted_size = dp_size
            finally:
                self._pool.release(self._wanted_size)

    async def regrow(self) -> None:
        """Never returns. It takes back the DP groups whose hosts were lost, once Ray has placed them again."""
        while True:
            await asyncio.sleep(POLL_S)
            if self._size == self._wanted_size or not self.endpoint.is_ready:
                continue
            try:
                async with self._changing:
                    if (dp_size := min(self._wanted_size, sum(await self._pool.bundles.placed()))) > self._size:
                        await self._change(dp_size, _HOST_WAIT_S)
            except ScaleFailed:
                await asyncio.sleep(_REGROW_PAUSE_S)

    async def _change(self, dp_size: int, patience_s: float) -> None:
        if dp_size == self._size:
            return
        before, began_s = self._size, self._clock()
        logger.info("Scaling from %d to %d DP groups.", before, dp_size)
        self.state = ScaleState("preparing", self.state.epoch + 1, None, dp_size)
        try:
            if not self.endpoint.is_ready:
                raise ScaleFailed(_REBUILDING)
            if dp_size > before:
                await self._prepare(range(before, dp_size), patience_s)
            await self._commit(dp_size)
        except ScaleFailed as error:
            await self._pool.remove(range(before, dp_size))
            self.state = self.state._replace(phase="failed", error=str(error))
            logger.warning("The engine keeps its %d DP groups: %s.", before, error)
            raise
        self.state = self.state._replace(phase="completed")
        logger.info("Scaled to %d DP groups in %.1f s.", dp_size, self._clock() - began_s)

    async def _prepare(self, new: range, patience_s: float) -> None:
        """The new groups load while the old ones serve."""
        bundles, deadline_s = self._pool.bundles, self._clock() + patience_s
        bundles.book(new.stop)
        while sum((placed := await bundles.placed())[new.start :]) < len(new):
            if self._clock() > deadline_s:
                raise NoRoom(f"Ray had no room for {new.stop} DP groups within {patience_s:g} s")
            await asyncio.sleep(POLL_S)
        bundles.fill_gaps(placed, new)
        alarm = await self._launcher_for(new).load_missing()
        await self._replica.watchdog.forget(new)
        if alarm:
            self._replica.report(alarm)
            raise ScaleFailed(alarm.report["summary"])
        if not self._pool.has_room_for_cache(new):
            raise ScaleFailed("a new rank's GPU has too little memory for a KV cache as large as the others'")

    async def _commit(self, dp_size: int) -> None:
        # The ranks' counts begin anew in the next epoch.
        await self._replica.telemetry.collect(self._replica.watchdog.actor)
        if not self.endpoint.is_ready:
            raise ScaleFailed(_REBUILDING)
        self._switch = switch = _Switch(dp_size, asyncio.get_running_loop().create_future())
        self._is_asked.set()
        if failure := await switch.failure:
            raise ScaleFailed(failure)

    def _answer(self, failure: str | None) -> None:
        if self._switch:
            self._switch.failure.set_result(failure)
        self._switch = None
        self._is_asked.clear()

    async def _run_epoch(self) -> None:
        await _first_of(super()._run_epoch(), self._is_asked.wait())

    async def _after_epoch(self, alarm: Alarm | None) -> None:
        if alarm:
            self._answer(alarm.report["summary"])
            return await self._recover(alarm)
        assert self._switch is not None
        pool, before, dp_size = self._pool, self._size, self._switch.dp_size
        self.state = self.state._replace(phase="committing")
        self._publish(is_ready=False, is_resizing=True)
        await pool.halt(self._dp_ranks)
        self._set_size(dp_size)
        # Nothing is loaded here, since streams would wait for it.
        lacking = ", ".join(map(pool.layout.name, pool.lacking(self._dp_ranks)))
        if not lacking and not (alarm := await self.start_epoch()):
            await pool.remove(range(dp_size, before))
            return self._answer(None)
        if alarm:
            self._replica.report(alarm)
            await pool.kill(alarm.culprits)
        await pool.remove(range(before, dp_size))
        self._set_size(before)
        self._answer(alarm.report["summary"] if alarm else f"{lacking} did not stop")
        await self._rebuild(None)

    async def _load_missing(self) -> Alarm | None:
        while isinstance(found := await _first_of(super()._load_missing(), self._await_lost_hosts()), list):
            before, dp_size = self._size, min(self._size, sum(found))
            logger.warning("A host is gone, and no other has come. The engine goes on with %d DP groups.", dp_size)
            # This ends the actors that were waiting for a host.
            await self._pool.halt(self._dp_ranks)
            await self._pool.remove(range(dp_size, before))
            self._pool.bundles.fill_gaps(found, range(dp_size))
            self._set_size(dp_size)
        return found

    async def _await_lost_hosts(self) -> list[bool]:
        """Returns which bookings are placed, once the engine lacks some for long enough and can do without them."""
        whole_s = self._clock()
        while True:
            await asyncio.sleep(POLL_S)
            if all((placed := await self._pool.bundles.placed())[: self._size]):
                whole_s = self._clock()
            elif self._clock() - whole_s > _HOST_WAIT_S and not self._changing.locked():
                with suppress(StartupError):
                    check_dp_size(self._pool.config, min(self._size, sum(placed)))
                    return placed

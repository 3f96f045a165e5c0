"""Answers a `RemoteEngine`'s calls. To the engine it is an ingress, so a request goes on after a rebuild."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

import msgspec
import ray
import zmq
import zmq.asyncio
from msgspec.structs import replace
from ray.exceptions import RayError, RayTaskError

from ...actors.client.endpoint import Endpoint, EngineDown
from ...actors.client.engine_client import EngineClient
from ...actors.supervision.watchdog import CALL_TIMEOUT_S, within
from ...engine.config.timeouts import ready_timeout_s
from ...engine.logs import configure_logs
from ...engine.offline.calls import SIGN_OF_LIFE, Call, Launch, Reply
from ...engine.requests.merging import merge_outputs
from ...engine.requests.types import Output, Request
from ...models.errors import StartupError, first_line
from ..runtime.ray_watch import RayWatch, silence_limit_s
from .cluster import book_bundles, place_owner

# The caller shows progress and notices signals between two calls.
_ADVANCE_S = 0.2
_CHECK_PERIOD_S = 0.5
_SIGN_OF_LIFE_S = 1.0
# The owner waits for actors that it kills.
_OWNER_SILENCE_S = 60.0


def drive(launch: Launch, clean_ups: list[Callable[[], None]]) -> None:
    """Never returns. It adds to `clean_ups` what another thread is to call at the end, the last first."""
    configure_logs(launch.options)
    asyncio.run(_Driver(launch, clean_ups).run())


def _cause_of(error: BaseException) -> str:
    cause = error.cause if isinstance(error, RayTaskError) else error
    if isinstance(cause, StartupError | EngineDown):
        return str(cause)
    if isinstance(cause, TimeoutError):
        return "the actor that owns it does not answer."
    return f"{type(cause).__name__}: {first_line(cause)}"


class _Driver:
    def __init__(self, launch: Launch, clean_ups: list[Callable[[], None]]) -> None:
        self._launch, self._clean_ups = launch, clean_ups
        self._owner: Any = None
        self._running: dict[str, asyncio.Task[None]] = {}
        self._finished: list[Output] = []
        self._has_finished, self._has_started = asyncio.Event(), False
        self._capture_failure: str | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        self._failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._socket = zmq.asyncio.Context().socket(zmq.DEALER)
        self._socket.bind(self._launch.address)
        answering = None
        while True:
            call = msgspec.msgpack.decode(await self._socket.recv(), type=Call)
            # Its caller was interrupted, and has given up on it.
            if answering:
                answering.cancel()
            for request_id in call.aborted_ids:
                if task := self._running.pop(request_id, None):
                    task.cancel()
            for request in call.requests:
                self._running[request.request_id] = self._spawn(self._generate(request))
            answering = asyncio.create_task(self._answer(call))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """An error in the task ends the engine."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._note_end)
        return task

    def _note_end(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            self._fail(_cause_of(error))

    def _fail(self, cause: str) -> None:
        if not self._failure.done():
            self._failure.set_result(cause)

    async def _answer(self, call: Call) -> None:
        working = asyncio.create_task(self._work(call))
        awaited: list[asyncio.Future[Any]] = [working, self._failure]
        try:
            while not (await asyncio.wait(awaited, timeout=_SIGN_OF_LIFE_S, return_when=asyncio.FIRST_COMPLETED))[0]:
                await self._socket.send(msgspec.msgpack.encode(Reply(SIGN_OF_LIFE)))
            if working.done() and (error := working.exception()):
                self._fail(_cause_of(error))
            reply = Reply(call.number, failure=self._failure.result()) if self._failure.done() else working.result()
            await self._socket.send(msgspec.msgpack.encode(replace(reply, capture_failure=self._capture_failure)))
        finally:
            working.cancel()

    async def _work(self, call: Call) -> Reply:
        if call.name == "start":
            await self._start()
        elif call.name == "advance":
            with suppress(TimeoutError):
                await within(_ADVANCE_S, self._has_finished.wait())
            outputs, self._finished = self._finished, []
            self._has_finished.clear()
            return Reply(call.number, outputs)
        elif call.name == "metrics":
            return Reply(call.number, text=await self._owner.metrics.remote())
        elif self._launch.options.save_hidden_states_config:
            self._capture_failure = await self._owner.flush.remote()
        return Reply(call.number)

    async def _start(self) -> None:
        launch, loop = self._launch, asyncio.get_running_loop()
        bundles = book_bundles(launch)
        if launch.ray_address:
            self._clean_ups += [ray.shutdown, partial(ray.util.remove_placement_group, bundles)]

        def lose_ray(cause: str) -> None:
            loop.call_soon_threadsafe(self._fail, f"{cause}.")

        RayWatch(silence_limit_s(launch.options), launch.ray_address is None, lose_ray)
        self._owner = await place_owner(bundles)
        await within(ready_timeout_s(), self._owner.create.remote(launch.options))
        self._clean_ups.append(lambda: ray.get(self._owner.stop.remote()))
        self._spawn(self._watch_owner())
        await self._owner.start.remote()
        place = (ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address())
        self._client = EngineClient(self._locate, launch.options.block_size, *place)
        self._clean_ups.append(self._client.close)
        await self._client.start()
        self._has_started = True

    async def _watch_owner(self) -> None:
        """Nobody would replace it. A failed start is told by its own error."""
        while True:
            call = self._owner.check if self._has_started else self._owner.ping
            failure = await within(_OWNER_SILENCE_S, call.remote())
            self._capture_failure = self._capture_failure or failure
            await asyncio.sleep(_CHECK_PERIOD_S)

    async def _locate(self, versions: dict[str, int], trials: set[str]) -> list[Endpoint]:
        while True:
            # The client would take the engine for gone, and whether it is, `_watch_owner` decides.
            with suppress(RayError, TimeoutError):
                return await within(CALL_TIMEOUT_S, self._owner.endpoints.remote(versions, trials))
            await asyncio.sleep(_CHECK_PERIOD_S)

    async def _generate(self, request: Request) -> None:
        async with aclosing(self._client.generate([request])) as stream:
            parts = [output async for news in stream for _, output in news]
        del self._running[request.request_id]
        self._finished.append(merge_outputs(parts))
        self._has_finished.set()

"""An ingress's handle on all the replicas of one model deployment."""

import asyncio
import time
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import DeploymentUnavailableError, RayServeException
from ray.serve.handle import DeploymentBroadcastResponse, DeploymentHandle

from ...actors.client.endpoint import Endpoint, EngineDown
from ...engine.config.engine_config import EngineConfig
from ...engine.config.options import Options
from ...engine.text.tokenizer_files import TokenizerFiles

_ANSWER_TIMEOUT_S = 10.0
# Serve takes a replica off its list for a moment when its `user_config` changes, which must not cost a 503.
_UNLISTED_S = 2.0
_NO_ANSWER = "the engine cannot answer now. Try again shortly."


async def _hold(call: DeploymentBroadcastResponse) -> None:
    """Ray aborts a process that drops a result above 100 KiB before Serve's own callback has seen it."""
    with suppress(RayError, RayServeException):
        await call.results_async(return_exceptions=True)


def _results_of(call: DeploymentBroadcastResponse, timeout_s: float, loop: asyncio.AbstractEventLoop) -> list[Any]:
    try:
        # Only the blocking form times each replica by itself. In the other, one that is frozen fails them all.
        return call.results(timeout_s=timeout_s, return_exceptions=True)
    finally:
        asyncio.run_coroutine_threadsafe(_hold(call), loop)


class Replicas:
    def __init__(self, handle: DeploymentHandle, options: Options) -> None:
        self._handle, self.options = handle, options
        # Scrapes that wait for a frozen replica must not delay the endpoints of the others.
        self._locating = ThreadPoolExecutor(1, thread_name_prefix="locate")

    async def config(self) -> EngineConfig | None:
        """None while no replica runs. During an update, an old one answers until Serve has stopped it."""
        with suppress(EngineDown):
            return next((each for each in await self.ask_all("config") if each.options == self.options), None)
        return None

    async def tokenizer_files(self) -> TokenizerFiles | None:
        with suppress(EngineDown):
            return next(filter(None, await self.ask_all("tokenizer_files", self.options)), None)
        return None

    async def _broadcast(self, threads: Executor | None, timeout_s: float, method: str, *args: Any) -> list[Any]:
        """Each replica's answer or error."""
        loop, deadline_s = asyncio.get_running_loop(), time.monotonic() + _UNLISTED_S
        while True:
            call = self._handle.broadcast(method, *args)
            try:
                return await loop.run_in_executor(threads, _results_of, call, timeout_s, loop)
            except DeploymentUnavailableError:
                if time.monotonic() > deadline_s:
                    raise
                await asyncio.sleep(0.1)

    async def _call_all(self, threads: Executor | None, timeout_s: float, method: str, *args: Any) -> list[Any]:
        """Leaves out the replicas that fail, unless all do."""
        results = await self._broadcast(threads, timeout_s, method, *args)
        if answers := [each for each in results if not isinstance(each, BaseException)]:
            return answers
        raise EngineDown("no replica answers.") from next(iter(results), None)

    async def locate(self, known_versions: dict[str, int], trials: set[str]) -> list[Endpoint]:
        args = (self.options, known_versions, trials)
        answers = await self._call_all(self._locating, _ANSWER_TIMEOUT_S, "endpoints", *args)
        return [endpoint for answer in answers for endpoint in answer]

    async def all_confirm(self, method: str, *args: Any) -> bool:
        """Whether every replica answers True."""
        with suppress(RayError, RayServeException, TimeoutError):
            results = await self._broadcast(None, _ANSWER_TIMEOUT_S, method, *args)
            return bool(results) and all(each is True for each in results)
        return False

    async def ask_each(self, method: str, *args: Any, timeout_s: float) -> list[Any]:
        """Each replica's answer or error."""
        with suppress(RayError, RayServeException, TimeoutError):
            if results := await self._broadcast(None, timeout_s, method, *args):
                return results
        raise EngineDown(_NO_ANSWER)

    async def ask_all(self, method: str, *args: Any, timeout_s: float = _ANSWER_TIMEOUT_S) -> list[Any]:
        try:
            return await self._call_all(None, timeout_s, method, *args)
        except (RayError, RayServeException, TimeoutError, EngineDown):
            raise EngineDown(_NO_ANSWER) from None

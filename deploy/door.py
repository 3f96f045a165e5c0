"""Counts the generation requests that an ingress holds, and turns new ones away once it is full or drains."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from ..actors.endpoint import EngineDown
from ..engine.config.options import Options

SHUTTING_DOWN = "the server is shutting down. Send the request to another."


class Door:
    def __init__(self, options: Options) -> None:
        self._most_inside = options.max_num_queued_reqs
        self._is_open, self._num_inside = True, 0
        self._is_empty = asyncio.Event()
        self._is_empty.set()

    def require_open(self) -> None:
        if not self._is_open:
            raise EngineDown(SHUTTING_DOWN)

    @contextmanager
    def holding(self) -> Iterator[None]:
        self._num_inside += 1
        self._is_empty.clear()
        try:
            yield
        finally:
            self._num_inside -= 1
            if not self._num_inside:
                self._is_empty.set()

    def guard(self, route: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            self.require_open()
            if self._num_inside >= self._most_inside:
                full = f"the server has {self._most_inside} open requests, its max_num_queued_reqs. Try again shortly."
                raise HTTPException(429, full, {"Retry-After": "1"})
            with self.holding():
                await route(scope, receive, send)

        return guarded

    async def close(self, timeout_s: float) -> None:
        """Returns once the last reply is sent, or after the timeout."""
        self._is_open = False
        with suppress(TimeoutError):
            await asyncio.wait_for(self._is_empty.wait(), timeout_s)

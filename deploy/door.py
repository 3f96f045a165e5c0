"""Counts the generation requests that an ingress holds, and turns new ones away once it drains."""

import asyncio
from contextlib import suppress

from starlette.types import ASGIApp, Receive, Scope, Send

from ..actors.endpoint import EngineDown

SHUTTING_DOWN = "the server is shutting down. Send the request to another."


class Door:
    def __init__(self) -> None:
        self._is_open, self._num_inside = True, 0
        self._is_empty = asyncio.Event()
        self._is_empty.set()

    def require_open(self) -> None:
        if not self._is_open:
            raise EngineDown(SHUTTING_DOWN)

    def guard(self, route: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            self.require_open()
            self._num_inside += 1
            self._is_empty.clear()
            try:
                await route(scope, receive, send)
            finally:
                self._num_inside -= 1
                if not self._num_inside:
                    self._is_empty.set()

        return guarded

    async def close(self, timeout_s: float) -> None:
        """Returns once the last reply is sent, or after the timeout."""
        self._is_open = False
        with suppress(TimeoutError):
            await asyncio.wait_for(self._is_empty.wait(), timeout_s)

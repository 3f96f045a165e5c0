"""Closes the HTTP connections that make no progress. uvicorn itself times only the pause between two requests."""

import asyncio
import resource
import socket
from collections import OrderedDict
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEADER_TIMEOUT_S = 30.0
# For a client that takes no byte of a reply, once the buffers between are full.
SEND_TIMEOUT_S = 60.0
MAX_IDLE_CONNECTIONS = 8192


def guarded_protocol() -> type[HttpToolsProtocol]:
    """uvicorn's protocol class for one server.

    A connection is idle until a whole request has come. Beyond the limit, the one that has been idle longest is closed,
    so that a flood never keeps a new client out.
    """
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    max_idle = min(MAX_IDLE_CONNECTIONS, max_files // 2)
    idle: OrderedDict[HttpToolsProtocol, None] = OrderedDict()

    class GuardedProtocol(HttpToolsProtocol):
        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            options = (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(SEND_TIMEOUT_S * 1000))
            transport.get_extra_info("socket").setsockopt(*options)
            self._await_request(HEADER_TIMEOUT_S)

        def _await_request(self, timeout_s: float) -> None:
            self._header_timer: asyncio.TimerHandle = self.loop.call_later(timeout_s, self.transport.close)
            idle[self] = None
            idle.move_to_end(self)
            if len(idle) > max_idle:
                idle.popitem(last=False)[0].transport.abort()

        def _forget(self) -> None:
            self._header_timer.cancel()
            idle.pop(self, None)

        def on_headers_complete(self) -> None:
            self._header_timer.cancel()
            super().on_headers_complete()

        def on_message_complete(self) -> None:
            super().on_message_complete()
            if self.cycle and not self.cycle.response_complete:
                idle.pop(self, None)

        def on_response_complete(self) -> None:
            super().on_response_complete()
            # Any byte stops uvicorn's own timer. `cycle` is unfinished if another request was pipelined.
            if self.cycle.response_complete and not self.transport.is_closing():
                self._await_request(self.timeout_keep_alive + HEADER_TIMEOUT_S)

        def handle_websocket_upgrade(self) -> None:
            """Another application behind Serve's proxy may have these."""
            self._forget()
            super().handle_websocket_upgrade()

        def connection_lost(self, exc: Exception | None) -> None:
            self._forget()
            super().connection_lost(exc)

    return GuardedProtocol


def guard_proxy(proxy: Any) -> None:
    """Runs inside Serve's proxy actor, which has no setting for any of this. HAProxy has limits of its own."""
    if not (starting := getattr(proxy, "_start_http_server_task", None)):
        return
    server: uvicorn.Server = starting.result()[1]

    def close_if_unused(connections: list[Any]) -> None:
        for each in connections:
            if each.cycle is None:
                each.transport.close()

    def install() -> None:
        if server.config.http_protocol_class.__module__ != __name__:
            server.config.http_protocol_class = guarded_protocol()
            earlier = [each for each in server.server_state.connections if hasattr(each, "cycle")]
            starting.get_loop().call_later(HEADER_TIMEOUT_S, close_if_unused, earlier)

    starting.get_loop().call_soon_threadsafe(install)

"""Closes the HTTP connections that make no progress. uvicorn itself times only the pause between two requests."""

import asyncio
import resource
import socket
import ssl
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEADER_TIMEOUT_S = 30.0
# For a client that takes no byte of a reply, once the buffers between are full.
SEND_TIMEOUT_S = 60.0
MAX_IDLE_CONNECTIONS = 8192
_ACCEPT_RETRY_S = 0.1


class IdleConnections:
    """Those of one server on which no whole request has come.

    Beyond the limit, the one that has been idle longest is closed, so that a flood never keeps a new client out.
    """

    def __init__(self) -> None:
        _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
        self._limit = min(MAX_IDLE_CONNECTIONS, max_files // 2)
        self._aborts: OrderedDict[object, Callable[[], object]] = OrderedDict()

    def add(self, connection: object, abort: Callable[[], object]) -> None:
        self._aborts[connection] = abort
        self._aborts.move_to_end(connection)
        if len(self._aborts) > self._limit:
            self._aborts.popitem(last=False)[1]()

    def discard(self, connection: object) -> None:
        self._aborts.pop(connection, None)


def guarded_protocol(idle: IdleConnections) -> type[HttpToolsProtocol]:
    """uvicorn's protocol class for one server."""

    class GuardedProtocol(HttpToolsProtocol):
        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            options = (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(SEND_TIMEOUT_S * 1000))
            transport.get_extra_info("socket").setsockopt(*options)
            self._await_request(HEADER_TIMEOUT_S)

        def _await_request(self, timeout_s: float) -> None:
            self._header_timer: asyncio.TimerHandle = self.loop.call_later(timeout_s, self.transport.close)
            idle.add(self, self.transport.abort)

        def _forget(self) -> None:
            self._header_timer.cancel()
            idle.discard(self)

        def on_headers_complete(self) -> None:
            self._header_timer.cancel()
            super().on_headers_complete()

        def on_message_complete(self) -> None:
            super().on_message_complete()
            if self.cycle and not self.cycle.response_complete:
                idle.discard(self)

        def on_response_complete(self) -> None:
            super().on_response_complete()
            if self.transport.is_closing():
                # TLS waits for the client's own goodbye.
                idle.add(self, self.transport.abort)
            # Any byte stops uvicorn's own timer. `cycle` is unfinished if another request was pipelined.
            elif self.cycle.response_complete:
                self._await_request(self.timeout_keep_alive + HEADER_TIMEOUT_S)

        def handle_websocket_upgrade(self) -> None:
            """Another application behind Serve's proxy may have these."""
            self._forget()
            super().handle_websocket_upgrade()

        def connection_lost(self, exc: Exception | None) -> None:
            self._forget()
            super().connection_lost(exc)

    return GuardedProtocol


async def accept_tls(
    listening: socket.socket, context: ssl.SSLContext, protocol: Callable[[], asyncio.Protocol], idle: IdleConnections
) -> None:
    """Runs until it is cancelled. asyncio's own server would hide a connection until its handshake is done."""
    loop = asyncio.get_running_loop()

    async def shake_hands(connection: socket.socket) -> None:
        with suppress(OSError):
            await loop.connect_accepted_socket(
                protocol, connection, ssl=context, ssl_handshake_timeout=HEADER_TIMEOUT_S
            )

    listening.setblocking(False)
    while True:
        try:
            connection, _ = await loop.sock_accept(listening)
        except OSError:  # as when no file can be opened
            await asyncio.sleep(_ACCEPT_RETRY_S)
            continue
        handshake = asyncio.create_task(shake_hands(connection))
        handshake.add_done_callback(idle.discard)
        idle.add(handshake, handshake.cancel)
        # In a flood, `sock_accept` never has to wait.
        await asyncio.sleep(0)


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
            server.config.http_protocol_class = guarded_protocol(IdleConnections())
            earlier = [each for each in server.server_state.connections if hasattr(each, "cycle")]
            starting.get_loop().call_later(HEADER_TIMEOUT_S, close_if_unused, earlier)

    starting.get_loop().call_soon_threadsafe(install)

"""The HTTP port of `outrider serve`. The ingress serves it directly, which is faster than Serve's proxy."""

import asyncio
import os
import socket
import ssl
import struct
import threading
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ....models.errors import StartupError
from .connections import IdleConnections, accept_tls, guarded_protocol

# As behind Serve's proxy.
_KEEP_ALIVE_S = 90


class HttpAddress(NamedTuple):
    host: str
    port: int

    def url(self, has_tls: bool) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host or "0.0.0.0"
        return f"{'https' if has_tls else 'http'}://{host}:{self.port}"


def _listen(address: HttpAddress) -> socket.socket:
    bound = socket.socket(socket.AF_INET6 if ":" in address.host else socket.AF_INET)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        bound.bind(tuple(address))
        bound.listen()
    except (OSError, OverflowError) as error:
        bound.close()
        where = f"{address.host}:{address.port}"
        raise StartupError(f"cannot listen on {where} ({error}). Choose another --host or --port.") from None
    return bound


class ReservedPort:
    """Keeps a port from every other server, and lends its socket to one ingress at a time.

    Without an ingress it refuses connections, since launch scripts take an open port for a server that is ready.
    """

    def __init__(self, address: HttpAddress) -> None:
        if not address.port:
            # Linux takes a port of its own choice back when the socket stops listening.
            with _listen(address) as probe:
                address = address._replace(port=probe.getsockname()[1])
        self.address, self._socket = address, _listen(address)
        self._stop_listening()
        self._lender = socket.socket(socket.AF_UNIX)
        self._lender.bind("")
        self._lender.listen()
        self.lender_address: bytes = self._lender.getsockname()
        threading.Thread(target=self._lend, name="port", daemon=True).start()

    def _stop_listening(self) -> None:
        # With SO_REUSEADDR, a socket that does not listen keeps nobody out.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        self._socket.shutdown(socket.SHUT_RD)
        self.is_lent = False

    def _lend(self) -> None:
        with self._socket, self._lender, suppress(OSError):
            while True:
                with self._lender.accept()[0] as loan:
                    _, user, _ = struct.unpack("iII", loan.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                    if user != os.geteuid():
                        continue
                    self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    self._socket.listen()
                    self.is_lent = True
                    with suppress(ConnectionError):
                        socket.send_fds(loan, [b"port"], [self._socket.fileno()])
                        loan.recv(1)
                    self._stop_listening()

    def close(self) -> None:
        """The port is free once no ingress has it."""
        self._lender.shutdown(socket.SHUT_RDWR)


class Listener:
    """Serves a `ReservedPort` from the running event loop."""

    def __init__(self, application: ASGIApp, tls: ssl.SSLContext | None = None) -> None:
        self._application, self._tls, self._idle = application, tls, IdleConnections()
        self._protocol = guarded_protocol(self._idle)
        self._accepting: asyncio.Task[None] | None = None
        config = uvicorn.Config(
            self._handle,
            interface="asgi3",
            http=self._protocol,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        self._server = uvicorn.Server(config)

    async def start(self, lender_address: bytes) -> None:
        """Waits until the last ingress has let go of the port."""
        loan = socket.socket(socket.AF_UNIX)
        loan.connect(lender_address)
        _, [descriptor], *_ = await asyncio.to_thread(socket.recv_fds, loan, 16, 1)
        os.set_inheritable(descriptor, False)
        listening, server = socket.socket(fileno=descriptor), self._server
        if self._tls:
            listening.listen(server.config.backlog)
            protocol = partial(self._protocol, server.config, server.server_state, {})
            self._accepting = asyncio.create_task(accept_tls(listening, self._tls, protocol, self._idle))
            self._accepting.add_done_callback(lambda _: listening.close())
        self._serving = asyncio.create_task(server.serve([] if self._tls else [listening]))
        self._serving.add_done_callback(lambda _: loan.close())

    def close(self) -> None:
        self._server.should_exit = True
        if self._accepting:
            self._accepting.cancel()

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Cancels the route when its client disconnects, as Serve does."""
        # From this version on, Starlette starts no task group of its own to watch each stream for a disconnect.
        scope["asgi"] = {**scope["asgi"], "spec_version": "2.4"}
        body: asyncio.Queue[Message] = asyncio.Queue(1)
        answering = asyncio.ensure_future(self._application(scope, body.get, send))

        async def watch() -> None:
            while (message := await receive())["type"] != "http.disconnect":
                await body.put(message)
            answering.cancel()

        watching = asyncio.create_task(watch())
        try:
            await answering
        except asyncio.CancelledError:
            if not watching.done():
                raise
        finally:
            watching.cancel()

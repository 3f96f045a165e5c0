"""An HTTP port that the ingress answers itself, as `outrider serve` has it. Serve's proxy is the slower way in."""

import asyncio
import socket
from typing import NamedTuple

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..models.errors import StartupError

# The same limits as behind Serve's proxy.
_MAX_CONNECTIONS, _KEEP_ALIVE_S = 8192, 90


class HttpAddress(NamedTuple):
    host: str
    port: int


def bind(address: HttpAddress, listens: bool = False) -> socket.socket:
    """Until it listens, the socket only keeps the system from giving the port away. An ingress can still take it."""
    bound = socket.socket(socket.AF_INET6 if ":" in address.host else socket.AF_INET)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        bound.bind(tuple(address))
        if listens:
            bound.listen()
    except (OSError, OverflowError) as error:
        bound.close()
        where = f"{address.host}:{address.port}"
        raise StartupError(f"cannot listen on {where} ({error}). Choose another --host or --port.") from None
    return bound


def is_listening(address: HttpAddress) -> bool:
    try:
        socket.create_connection(address, timeout=1).close()
    except OSError:
        return False
    return True


class Listener:
    """Serves from the running event loop."""

    def __init__(self, application: ASGIApp, address: HttpAddress) -> None:
        self._application = application
        config = uvicorn.Config(
            self._handle,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            limit_concurrency=_MAX_CONNECTIONS,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        self._server = uvicorn.Server(config)
        self._serving = asyncio.create_task(self._server.serve([bind(address, listens=True)]))

    def close(self) -> None:
        self._server.should_exit = True

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Cancels the route when its client disconnects, as Serve does."""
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
